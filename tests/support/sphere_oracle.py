"""Geodesics of the unit sphere from a matrix exponential, independent of the closed forms in `moe_fused.geometry`."""

import torch


def remove_radial_component(point, vector):
    return vector - point * (point * vector).sum(-1, keepdim=True)


def rotate_along_geodesic(point, velocity, time):
    """Returns the point and its transported velocity after `time`: both are rotated by exp(t (v xᵀ − x vᵀ))."""
    outer = (time * velocity)[..., :, None] * point[..., None, :]
    return (torch.linalg.matrix_exp(outer - outer.mT) @ torch.stack([point, velocity], -1)).unbind(-1)
