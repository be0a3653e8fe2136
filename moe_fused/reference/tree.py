"""The Takagi loss, from the leaf sums S [3^depth, E]."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from moe_fused import checks
from moe_fused.inputs import RouteConfig
from moe_fused.limits import MAX_DEPTH, MIN_NODE_MASS, PROFILE_DERIVATIVE_OFFSET
from moe_fused.reference.tokens import matmul_float64


def compute_psi(t: Tensor) -> Tensor:
    distance = (t - 0.5).abs()
    return torch.minimum(1 + 2 * distance, 2 - 4 * distance) / 3


def compute_psi_derivative(t: Tensor) -> Tensor:
    side = (t - 0.5).sign()
    return torch.where((t - 0.5).abs() < 1 / 6, 2 * side, -4 * side) / 3


def takagi_profile(x: Tensor, depth: int) -> Tensor:
    """Compute T(x) = Σ 3^-j ψ(frac(3^j x)) over j < depth: the least variation of a set of leaves of measure x.

    A balanced load can lie on a non-differentiable point, so the gradient is the mean of the derivatives at x ± 1e-6.

    Args:
        x: loads in [0, 1], of any shape and float dtype.
        depth: the tree's depth, from 1 to 5.

    Returns:
        T(x) in the shape and dtype of `x`, differentiable.
    """
    checks.check_dtype("x", x, checks.FLOAT_DTYPES)
    checks.check_int("depth", depth, 1, MAX_DEPTH)
    point = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    left, right = point - PROFILE_DERIVATIVE_OFFSET, point + PROFILE_DERIVATIVE_OFFSET
    value, derivative = torch.zeros_like(point), torch.zeros_like(point)
    for j in range(depth):
        value = value + compute_psi(3**j * point % 1) / 3**j
        both_sides = compute_psi_derivative(3**j * left % 1) + compute_psi_derivative(3**j * right % 1)
        derivative = derivative + both_sides / 2
    return (value + derivative * (x - point)).to(x.dtype)


def get_expert_leaves(experts: Tensor, num_experts: int, depth: int) -> Tensor:
    return experts * 3**depth // num_experts


class Nodes(NamedTuple):
    """The tree's nodes in level order. Node 0 is the root, which is its own parent."""

    members: Tensor  # [nodes, leaves]: 1 where the leaf is below the node
    parents: Tensor  # [nodes]
    widths: Tensor  # [nodes]: w

    @classmethod
    def build(cls, num_experts: int, depth: int, like: Tensor) -> Self:
        """A node's width is its fraction of the experts. With one expert per leaf, a level's widths are equal."""
        levels = [torch.eye(3**j, dtype=like.dtype, device=like.device) for j in range(depth + 1)]
        members = torch.cat([level.repeat_interleave(3**depth // len(level), 1) for level in levels])
        parents = (torch.arange(len(members), device=like.device) - 1).clamp_min(0) // 3
        expert_leaves = get_expert_leaves(torch.arange(num_experts, device=like.device), num_experts, depth)
        return cls(members, parents, members[:, expert_leaves].mean(1))


def compute_node_deviations(node_sums: Tensor, nodes: Nodes) -> tuple[Tensor, Tensor]:
    """Return the node means m [nodes, E], and m minus the parent's m, which is 0 for a node without mass."""
    mass = node_sums.sum(1, keepdim=True)
    means = node_sums / mass.clamp_min(MIN_NODE_MASS)
    return means, (means - means.index_select(0, nodes.parents)) * (mass >= MIN_NODE_MASS)


def compute_variation(sums: Tensor, nodes: Nodes) -> Tensor:
    """Return B [E] = Σ w |m - the parent's m| over the nodes."""
    _, deviations = compute_node_deviations(matmul_float64(nodes.members, sums), nodes)
    return matmul_float64(nodes.widths[None], deviations.abs())[0]


def compute_penalty(
    sums: Tensor, ema: Tensor, steps: Tensor, has_equal_widths: bool, config: RouteConfig
) -> tuple[Tensor, Tensor, Tensor]:
    """Return R [], B [E] and T [E]."""
    if config.ema_decay:  # the value is the moving average's; the batch gets the unscaled gradient
        sums = sums + torch.where(steps > 0, config.ema_decay * (ema.to(sums.dtype) - sums.detach()), 0)
    x = sums.sum(0) / sums.sum().clamp_min(MIN_NODE_MASS)
    profile = takagi_profile(torch.where(steps < config.warmup_steps, x.detach(), x), config.depth)
    nodes = Nodes.build(len(sums) if has_equal_widths else sums.shape[1], config.depth, sums)
    variation = compute_variation(sums, nodes)
    gap = profile - variation
    return (gap if config.squared else gap.clamp_min(0)).square().sum(), variation, profile
