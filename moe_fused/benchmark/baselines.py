"""Minimal eager PyTorch implementations of each benchmark case.

These handle no padding, masked logits, NaN or ties, keep no moving average, and count only where a loss needs it.
So they do less work than `route`, and a ratio against them errs in their favour.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_fused.reference import tree
from moe_fused.types import Groups, Score


def route_softmax(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Softmax top-k. Normalised weights need a softmax over the selected logits only."""
    if top_k == 1:
        return tuple(logits.softmax(-1, dtype=torch.float32).max(-1, keepdim=True))  # type: ignore[return-value]
    best, indices = logits.topk(top_k)
    return best.softmax(-1, dtype=torch.float32), indices


def route_grouped_sigmoid(
    logits: Tensor, top_k: int, bias: Tensor, groups: Groups | None, scale: float
) -> tuple[Tensor, Tensor]:
    """DeepSeek-V3's router: sigmoid scores, an expert bias, and only the best groups. Kimi's has no groups."""
    return _select_with_bias(logits.float().sigmoid(), top_k, bias, groups, scale)


def route_grouped_sigmoid_with_loss(
    logits: Tensor, top_k: int, bias: Tensor, groups: Groups, scale: float, balance_weight: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The same, with its balance loss over each sequence of the logits `[B, S, E]`."""
    scores = logits.float().sigmoid()
    weights, indices = _select_with_bias(scores, top_k, bias, groups, scale)
    sequences, length, num_experts = scores.shape
    first_bins = num_experts * torch.arange(sequences, device=logits.device)[:, None, None]
    counts = count_experts(first_bins + indices, sequences * num_experts).view(sequences, num_experts)
    mean_probs = (scores / scores.sum(-1, keepdim=True)).mean(1)
    return weights, indices, balance_weight * num_experts / (sequences * length * top_k) * (counts * mean_probs).sum()


def route_grouped_softmax(logits: Tensor, top_k: int, groups: Groups) -> tuple[Tensor, Tensor]:
    """DeepSeek-V2's router: softmax scores, only the best groups, and weights that are not normalised."""
    probs = logits.softmax(-1, dtype=torch.float32)
    indices = _select_within_groups(probs.detach(), top_k, groups)
    return probs.gather(-1, indices), indices


def _select_with_bias(
    scores: Tensor, top_k: int, bias: Tensor, groups: Groups | None, scale: float
) -> tuple[Tensor, Tensor]:
    indices = _select_within_groups(scores.detach() + bias, top_k, groups)
    weights = scores.gather(-1, indices)
    return weights * (scale / weights.sum(-1, keepdim=True)), indices


def _select_within_groups(selection_scores: Tensor, top_k: int, groups: Groups | None) -> Tensor:
    if groups is None:
        return selection_scores.topk(top_k).indices
    by_group = selection_scores.unflatten(-1, (groups.count, -1))
    group_scores = by_group.amax(-1) if groups.top == 1 else by_group.topk(groups.top).values.sum(-1)
    best_groups = group_scores.topk(groups.kept, sorted=False).indices
    penalty = torch.full_like(group_scores, -math.inf).scatter_(-1, best_groups, 0.0)
    return (by_group + penalty[..., None]).flatten(-2).topk(top_k).indices


def compute_projected_softmax(logits: Tensor, basis: Tensor | None) -> Tensor:
    return _project_probs(logits.softmax(-1, dtype=torch.float32), basis)


def _project_probs(probs: Tensor, basis: Tensor | None, eps: float = 1e-8, floor: float = 1e-6) -> Tensor:
    squares = probs + eps
    if basis is not None:  # the factor 2 of x = 2√p cancels everywhere but in the floor
        squares = (squares.sqrt() @ basis @ basis.T).clamp_min(floor / 2).square()
    return squares / squares.sum(-1, keepdim=True)


class TreeTables(NamedTuple):
    """Constants that turn the tree traversal into a few matmuls."""

    expert_leaves: Tensor  # [E]
    nodes: tree.Nodes
    powers: Tensor  # [depth, 1]: 3^j

    @classmethod
    def build(cls, num_experts: int, depth: int, device: torch.device) -> "TreeTables":
        powers = 3.0 ** torch.arange(depth, device=device)[:, None]
        expert_leaves = tree.get_expert_leaves(torch.arange(num_experts, device=device), num_experts, depth)
        return cls(expert_leaves, tree.Nodes.build(num_experts, depth, powers), powers)


def compute_tree_loss(probs: Tensor, first_experts: Tensor, tables: TreeTables, *, one_hot: bool = False) -> Tensor:
    """The hinge form of R, after warm-up.

    Each leaf's tokens are summed by `index_add`, whose atomics contend on a GPU as there are few leaves, or else by a
    matmul with a one-hot matrix. Which is faster depends on the shape, so time both.
    """
    leaves, num_leaves = tables.expert_leaves[first_experts], tables.nodes.members.shape[1]
    if one_hot:
        leaf_sums = (torch.arange(num_leaves, device=probs.device)[:, None] == leaves).to(probs.dtype) @ probs
    else:
        leaf_sums = probs.new_zeros(num_leaves, probs.shape[1]).index_add(0, leaves, probs)
    means, gaps = tree.compute_node_deviations(tables.nodes.members @ leaf_sums, tables.nodes)
    variation = tables.nodes.widths @ gaps.abs()
    distance = ((tables.powers * means[0]).frac() - 0.5).abs()
    profile = (torch.minimum(1 + 2 * distance, 2 - 4 * distance) / (3 * tables.powers)).sum(0)
    return (profile - variation).relu().square().sum()


def route_with_losses(
    logits: Tensor,
    top_k: int,
    basis: Tensor | None,
    tables: TreeTables | None,
    balance_weight: float,
    *,
    one_hot: bool = False,
    score: Score = "softmax",
    bias: Tensor | None = None,
    groups: Groups | None = None,
    normalize: bool | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Projection, top-k, the balance loss, and the Takagi loss at weight 1. None disables a method."""
    scores, probs = _compute_scores_and_probs(logits, score, basis)
    if bias is None and groups is None:
        weights, indices = scores.topk(top_k)
    else:
        selection = scores.detach() if bias is None else scores.detach() + bias
        indices = _select_within_groups(selection, top_k, groups)
        weights = scores.gather(-1, indices)
    if top_k > 1 if normalize is None else normalize:
        weights = weights / weights.sum(-1, keepdim=True)
    if scale != 1:
        weights = scale * weights
    num_experts = probs.shape[1]
    loss = balance_weight * num_experts / indices.numel() * (count_experts(indices, num_experts) @ probs.mean(0))
    if tables is not None:
        loss = loss + compute_tree_loss(probs, indices[:, 0], tables, one_hot=one_hot)
    return weights, indices, loss


def _compute_scores_and_probs(logits: Tensor, score: Score, basis: Tensor | None) -> tuple[Tensor, Tensor]:
    if score == "softmax":
        probs = logits.softmax(-1, dtype=torch.float32) if basis is None else compute_projected_softmax(logits, basis)
        return probs, probs
    scores = logits.float().sigmoid() if score == "sigmoid" else F.softplus(logits.float()).sqrt()
    total = scores.sum(-1, keepdim=True)
    if basis is None:
        return scores, scores / total
    probs = _project_probs(scores / total, basis)
    return probs * total, probs


def count_experts(indices: Tensor, num_experts: int) -> Tensor:
    """Unlike `bincount`, this does not synchronize with the host."""
    return torch.histc(indices.float(), num_experts, 0, num_experts)


def sort_by_expert(indices: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """Return the `order` and `offsets` of a `DispatchPlan`."""
    return indices.flatten().argsort(stable=True), count_experts(indices, num_experts).cumsum(0, dtype=torch.int32)


def apply_swiglu_experts(hidden: Tensor, weights: Tensor, indices: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Sort the tokens by expert, run two grouped GEMMs, and sum each token's weighted rows."""
    order, offsets = sort_by_expert(indices, len(gate_up))
    gate, up = F.grouped_mm(hidden.index_select(0, order // indices.shape[1]), gate_up, offs=offsets).chunk(2, -1)
    rows = F.grouped_mm(F.silu(gate) * up, down, offs=offsets)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return (rows.index_select(0, inverse).unflatten(0, weights.shape) * weights.to(rows.dtype)[..., None]).sum(1)
