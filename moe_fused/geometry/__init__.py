"""The Fisher–Rao geometry of distributions: x = 2√p maps the simplex onto a sphere of radius 2.

Every function works along the last dimension, broadcasts over the others, and computes in at least fp32.
Values are not checked, since that would synchronize with the GPU: a negative probability gives NaN.
"""

import torch
from torch import Tensor

from moe_fused import checks
from moe_fused.reference.tokens import project_fisher_rao


def to_sphere(p: Tensor) -> Tensor:
    """Maps distributions to the sphere.

    Args:
        p: probabilities `[..., E]`, floats.

    Returns:
        2√p, with the shape and dtype of `p`. At p = 0, where the derivative is infinite, the gradient is 0.
    """
    checks.check_rows("p", p)
    return 2 * p.masked_fill(p == 0, 1).sqrt().masked_fill(p == 0, 0)


def from_sphere(x: Tensor) -> Tensor:
    """Maps points of any radius and any signs to distributions.

    Args:
        x: `[..., E]`, floats.

    Returns:
        x² / Σx², with the shape and dtype of `x`.
    """
    checks.check_rows("x", x)
    squares = _upcast(x).square()
    return (squares / squares.sum(-1, keepdim=True)).to(x.dtype)


def distance(p: Tensor, q: Tensor) -> Tensor:
    """Computes the Fisher–Rao distance.

    Args:
        p, q: probabilities `[..., E]`, floats.

    Returns:
        2·arccos Σ√(pq), from 0 to π: `[...]` in the promoted dtype of `p` and `q`.
    """
    _check_pair(p, "q", q)
    return (2 * _compute_angle(_upcast(p), _upcast(q))).squeeze(-1).to(torch.promote_types(p.dtype, q.dtype))


def slerp(p: Tensor, q: Tensor, t: float | Tensor) -> Tensor:
    """Interpolates along the geodesic from `p` to `q`, at constant speed.

    Args:
        p, q: probabilities `[..., E]`, floats.
        t: the fraction of the geodesic's length: a number, or a tensor `[]` or `[..., 1]`.

    Returns:
        Probabilities `[..., E]` in the promoted dtype of `p` and `q`.
    """
    _check_pair(p, "q", q)
    _check_per_row("t", t, p, q)
    angle = _clamp_above_zero(_compute_angle(_upcast(p), _upcast(q)))
    t = t.to(angle.dtype) if isinstance(t, Tensor) else t
    x = torch.sin((1 - t) * angle) * to_sphere(_upcast(p)) + torch.sin(t * angle) * to_sphere(_upcast(q))
    return from_sphere(x / angle.sin()).to(torch.promote_types(p.dtype, q.dtype))


def project(p: Tensor, basis: Tensor | None, *, eps: float = 1e-8, floor: float = 1e-6) -> Tensor:
    """Applies the projection of `FisherRao` to distributions: v = max(U Uᵀ 2√(p + eps), floor), then v² / Σv².

    Args:
        p: probabilities `[..., E]`, floats.
        basis: U, `[E, r]` floats with orthonormal columns. None is the identity.
        eps, floor: positive constants of the formula.

    Returns:
        Probabilities with the shape and dtype of `p`.
    """
    checks.check_rows("p", p)
    checks.check_float("eps", eps, above=True)
    checks.check_float("floor", floor, above=True)
    if basis is not None:
        checks.check_rows("basis", basis)
        checks.check_tensor("basis", basis, checks.FLOAT_DTYPES, (p.shape[-1], basis.shape[-1]), p.device)
    is_masked = torch.zeros_like(p, dtype=torch.bool)
    return project_fisher_rao(_upcast(p), is_masked, basis, eps, floor).exp().to(p.dtype)


def geodesic_step(p: Tensor, grad: Tensor, lr: float | Tensor) -> Tensor:
    """Follows the geodesic of steepest descent from `p`.

    To first order this is the natural-gradient step −lr·p·(grad − Σ p·grad). A geodesic that reaches a face
    of the simplex is reflected by it.

    Args:
        p: probabilities `[..., E]`, floats.
        grad: ∂L/∂p, `[..., E]` floats.
        lr: the time for which the geodesic is followed: a number, or a tensor `[]` or `[..., 1]`.

    Returns:
        Probabilities `[..., E]` in the dtype of `p`.
    """
    _check_pair(p, "grad", grad)
    _check_per_row("lr", lr, p, grad)
    x = to_sphere(_upcast(p))
    end, _ = follow_geodesic(x, -compute_sphere_gradient(x, _upcast(grad)), lr)
    return from_sphere(end).to(p.dtype)


def project_to_tangent(x: Tensor, vector: Tensor) -> Tensor:
    """Returns the component of `vector` that is tangent to the sphere at x."""
    return vector - x * (x * vector).sum(-1, keepdim=True) / x.square().sum(-1, keepdim=True)


def compute_sphere_gradient(x: Tensor, grad: Tensor) -> Tensor:
    """Returns the gradient on the sphere at x, from ∂L/∂p. The chain rule gives x / 2, as p = x² / 4."""
    return project_to_tangent(x, grad * x / 2)


def follow_geodesic(x: Tensor, velocity: Tensor, time: float | Tensor) -> tuple[Tensor, Tensor]:
    """Returns the position and velocity after `time` on the great circle that leaves x with a tangent `velocity`."""
    angular_speed = _clamp_above_zero(velocity.norm(dim=-1, keepdim=True) / 2)
    cos, sin = torch.cos(angular_speed * time), torch.sin(angular_speed * time)
    return x * cos + velocity * (sin / angular_speed), velocity * cos - x * (sin * angular_speed)


def _compute_angle(p: Tensor, q: Tensor) -> Tensor:
    """Returns the angle `[..., 1]` between √p and √q. An arccos would lose half the digits near 0."""
    total = to_sphere(p) + to_sphere(q)
    chord = 4 * (p - q) / total.masked_fill(total == 0, 1)  # 2√p − 2√q, without subtracting rounded roots
    return 2 * torch.atan2(chord.norm(dim=-1, keepdim=True), total.norm(dim=-1, keepdim=True))


def _clamp_above_zero(angle: Tensor) -> Tensor:
    """Keeps sin(t·angle) / angle away from 0/0. At this size the quotient is t to the last bit."""
    return angle.clamp_min(torch.finfo(angle.dtype).eps)


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _check_pair(p: Tensor, name: str, other: Tensor) -> None:
    checks.check_rows("p", p)
    checks.check_rows(name, other)
    checks.check_tensor(name, other, checks.FLOAT_DTYPES, (*other.shape[:-1], p.shape[-1]), p.device)
    _check_broadcast(name, other, p)


def _check_per_row(name: str, value: float | Tensor, *rows: Tensor) -> None:
    if not isinstance(value, Tensor):
        checks.check_float(name, value, -checks.FLOAT_MAX)
    elif value.shape[-1:] not in ((), (1,)):
        raise ValueError(f"{name} must be a number or have shape [..., 1], got {list(value.shape)}")
    elif value.dim() > 0 or not value.is_cpu:  # PyTorch accepts a CPU scalar with tensors on any device
        if value.device != rows[0].device:
            raise ValueError(f"{name} must be on the input's device, {rows[0].device}, got {value.device}")
        for other in rows:
            _check_broadcast(name, value, other)


def _check_broadcast(name: str, value: Tensor, other: Tensor) -> None:
    if any(a != b and a != 1 and b != 1 for a, b in zip(value.shape[::-1], other.shape[::-1], strict=False)):
        raise ValueError(f"{name} must broadcast with shape {list(other.shape)}, got {list(value.shape)}")
