"""The Takagi loss of a range of experts, and its derivatives. Tensors are [experts, leaves].

The loop ascends the tree without changing shapes: at each level, every leaf contains the value of its ancestor.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_fused import limits
from moe_fused.kernels.numerics import reciprocal_or_zero

EMPTY_NODE = tl.constexpr(limits.MIN_NODE_MASS)
SUBGRADIENT_STEP = tl.constexpr(limits.PROFILE_DERIVATIVE_OFFSET)


class Penalty(NamedTuple):
    variation: tl.tensor  # [experts]: B
    profile: tl.tensor  # [experts]: T
    value: tl.tensor  # [experts]: the expert's term of R
    grad_sums: tl.tensor  # its derivative with respect to the expert's S in each leaf, at fixed masses
    grad_mass: tl.tensor  # its derivative with respect to each leaf's mass


@triton.jit
def sum_siblings(values: tl.tensor, span: tl.tensor) -> tl.tensor:
    """Sum each three sibling nodes of `span` leaves. For `span` = 1, [a, b, c] becomes [a+b+c, a+b+c, a+b+c]."""
    last: tl.constexpr = values.shape[1] - 1
    first = tl.broadcast_to(tl.arange(0, last + 1)[None, :] // (3 * span) * (3 * span), values.shape)
    total = tl.gather(values, first, 1) + tl.gather(values, tl.minimum(first + span, last), 1)
    return total + tl.gather(values, tl.minimum(first + 2 * span, last), 1)


@triton.jit
def invert_mass(mass: tl.tensor, meta: tl.constexpr) -> tl.tensor:
    """Return 1 / mass, or 0 for an empty node, which then adds no variation."""
    return tl.where(mass < EMPTY_NODE, 0.0, reciprocal_or_zero(mass, meta))


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))


@triton.jit
def compute_offset_from_half(x: tl.tensor) -> tl.tensor:
    return x - tl.floor(x) - 0.5


@triton.jit
def compute_psi_derivative(x: tl.tensor) -> tl.tensor:
    offset = compute_offset_from_half(x)
    return tl.where(tl.abs(offset) < 1 / 6, 2 / 3, -4 / 3) * sign(offset)


@triton.jit
def compute_takagi_profile(x: tl.tensor, depth: tl.constexpr) -> tuple:
    """Return T(x) and the mean of its one-sided derivatives. A balanced load can be a non-differentiable point."""
    value, derivative = tl.zeros(x.shape, tl.float32), tl.zeros(x.shape, tl.float32)
    for level in tl.static_range(depth):
        # With d the distance to the nearest integer, ψ is min(2 - 2d, 4d) / 3, which keeps a small x exact.
        scaled = x * 3**level
        distance = tl.abs(scaled - tl.floor(scaled + 0.5))
        value += tl.minimum(2 - 2 * distance, 4 * distance) * (1 / 3 ** (level + 1))
        derivative += 0.5 * (
            compute_psi_derivative((x - SUBGRADIENT_STEP) * 3**level)
            + compute_psi_derivative((x + SUBGRADIENT_STEP) * 3**level)
        )
    return value, derivative


@triton.jit
def compute_leaf_widths(meta: tl.constexpr) -> tl.tensor:
    """Return each leaf's w [1, leaves]: its fraction of the experts, or 1 / leaves if the caller passed `leaves`."""
    leaves = tl.arange(0, meta.sums.leaf_block)[None, :]
    if meta.inputs.has_leaves:
        width = 1 / meta.sums.leaves
    else:
        expert_count = tl.cdiv((leaves + 1) * meta.experts, meta.sums.leaves) - tl.cdiv(
            leaves * meta.experts, meta.sums.leaves
        )
        width = expert_count * (1 / meta.experts)
    return tl.where(leaves < meta.sums.leaves, width, 0.0)


@triton.jit
def compute_penalty(sums: tl.tensor, mass: tl.tensor, is_warm: tl.tensor, meta: tl.constexpr) -> Penalty:
    """`mass` is [1, leaves]. The gradient flows through the argument x of T only if `is_warm`."""
    mass = tl.broadcast_to(mass, sums.shape)
    leaf_width = tl.broadcast_to(compute_leaf_widths(meta), sums.shape)
    width, per_mass = leaf_width, invert_mass(mass, meta)
    terms = tl.zeros(sums.shape, tl.float32)
    grad_sums, grad_mass = terms, terms
    span = tl.full((), 1, tl.int32)
    for _ in tl.range(meta.config.depth, loop_unroll_factor=meta.config.depth if meta.config.depth <= 3 else 1):
        parent_sums, mass = sum_siblings(sums, span), sum_siblings(mass, span)
        parent_inverse = invert_mass(mass, meta)
        mean, parent_mean = sums * per_mass, parent_sums * parent_inverse
        gap = tl.where(per_mass > 0, mean - parent_mean, 0.0)
        terms += leaf_width * tl.abs(gap)  # the widths of a node's leaves sum to the node's width
        grad_gap = width * sign(gap)
        grad_node, grad_parent = grad_gap * per_mass, sum_siblings(grad_gap, span) * parent_inverse
        grad_sums += grad_node - grad_parent
        grad_mass += grad_parent * parent_mean - grad_node * mean
        sums, per_mass, width = parent_sums, parent_inverse, sum_siblings(width, span)
        span *= 3

    variation = tl.sum(terms, 1)
    x = tl.sum(tl.where(tl.arange(0, meta.sums.leaf_block)[None, :] == 0, sums * per_mass, 0.0), 1)
    profile, derivative = compute_takagi_profile(x, meta.config.depth)
    shortfall = profile - variation
    if not meta.config.squared:
        shortfall = tl.maximum(shortfall, 0.0)
    through_x, outer = tl.where(is_warm, derivative, 0.0)[:, None] * per_mass, 2 * shortfall[:, None]
    grad_sums, grad_mass = outer * (through_x - grad_sums), outer * (-through_x * x[:, None] - grad_mass)
    return Penalty(variation, profile, shortfall * shortfall, grad_sums, grad_mass)
