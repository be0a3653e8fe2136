"""The plan as stable sorts, and the permutations as indexing. `indices` is [T, k]; tokens and rows are matrices."""

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_fused.activation import Activation
from moe_fused.checks import HALF_DTYPES
from moe_fused.types import DispatchPlan


def count_rows(num_slots: int, num_experts: int, align: int) -> int:
    """Return the least multiple of `align` that fits every slot and the worst-case padding of non-empty segments."""
    if align == 1:
        return num_slots
    num_segments = cast(int, torch.sym_min(num_slots, num_experts))  # `min` would add a guard to a compiled graph
    return (num_slots + (num_segments + 1) * (align - 1)) // align * align


def dispatch_plan(
    indices: Tensor, num_experts: int, mask: Tensor | None, capacity: int | None, priority: Tensor | None, align: int
) -> DispatchPlan:
    experts = indices.flatten().long()
    kept = (experts >= 0) & (experts < num_experts)
    if mask is not None:
        kept = kept & (mask.expand(indices.shape).flatten() != 0)
    if capacity is not None:
        kept = kept & (rank_slots(experts.masked_fill(~kept, num_experts), priority) < capacity)
    segments, slots = experts.masked_fill(~kept, num_experts).sort(stable=True)  # segment E has the dropped slots
    ends = torch.searchsorted(segments, torch.arange(num_experts, device=segments.device), right=True)

    # Each segment's padding shifts all later rows.
    counts = ends.diff(prepend=ends.new_zeros(1))
    padding_before = F.pad((-counts % align).cumsum(0), (1, 0))
    rows = torch.arange(segments.shape[0], device=segments.device) + padding_before[segments]
    order = slots.new_full((count_rows(segments.shape[0], num_experts, align),), -1).scatter(0, rows, slots)
    offsets = (ends + padding_before[1:]).int()
    return DispatchPlan(order, rows.scatter(0, slots, rows), offsets, kept.view(indices.shape))


def rank_slots(experts: Tensor, priority: Tensor | None) -> Tensor:
    """For each slot, count its expert's slots that have a higher priority, or an equal one and a lower index."""
    queue = positions = torch.arange(experts.shape[0], device=experts.device)
    if priority is not None:
        queue = priority.flatten().nan_to_num(-math.inf, math.inf, -math.inf).argsort(descending=True, stable=True)
    segments, by_expert = experts[queue].sort(stable=True)
    return positions.scatter(0, queue[by_expert], positions) - torch.searchsorted(segments, experts)


def dispatch_tokens(tokens: Tensor, plan: DispatchPlan) -> Tensor:
    # Upcast before repeating, so that the gradient's sum over a token's k slots is rounded once.
    return gather_rows(upcast_half(tokens).repeat_interleave(plan.kept.shape[-1], 0), plan).to(tokens.dtype)


def weighted_activation(
    rows: Tensor, plan: DispatchPlan, weights: Tensor | None, bias: Tensor | None, activation: Activation
) -> Tensor:
    is_used = compute_row_mask(plan)
    out = activation(upcast_half(add_bias(rows, plan, bias).where(is_used, 0)))
    if weights is not None:
        out = out * gather_rows(weights.reshape(-1, 1), plan).to(out.dtype)
    return out.to(rows.dtype).where(is_used, 0)


def combine_tokens(rows: Tensor, plan: DispatchPlan, weights: Tensor | None, bias: Tensor | None) -> Tensor:
    kept = plan.kept
    by_slot = upcast_half(add_bias(rows, plan, bias).index_select(0, plan.inverse).where(kept.reshape(-1, 1), 0))
    if weights is not None:
        by_slot = by_slot * weights.where(kept, 0).reshape(-1, 1).to(by_slot.dtype)
    return by_slot.unflatten(0, (-1, kept.shape[-1])).sum(1).to(rows.dtype)


def add_bias(rows: Tensor, plan: DispatchPlan, bias: Tensor | None) -> Tensor:
    """Add to each row its expert's bias. Rows past the last segment get the last expert's."""
    if bias is None:
        return rows
    rows, positions = upcast_half(rows), torch.arange(rows.shape[0], device=rows.device)
    experts = torch.searchsorted(plan.offsets, positions, right=True).clamp(max=bias.shape[0] - 1)
    return rows + F.embedding(experts, bias.to(rows.dtype))  # on the CPU, indexing's gradient is not deterministic


def compute_row_mask(plan: DispatchPlan) -> Tensor:
    """Return [rows, 1] bool: True for the row of a kept slot. Clear the others with `where`, since 0 · NaN is NaN."""
    return F.pad(plan.kept.flatten(), (0, 1))[plan.order].unsqueeze(1)  # padding's -1 indexes the appended False


def gather_rows(by_slot: Tensor, plan: DispatchPlan) -> Tensor:
    """Permute from slot order to row order. A row without a kept slot reads an appended row of zeros."""
    slots = plan.order.where(compute_row_mask(plan)[:, 0], by_slot.shape[0])
    return F.pad(by_slot, (0, 0, 0, 1)).index_select(0, slots)


def upcast_half(values: Tensor) -> Tensor:
    return values.float() if values.dtype in HALF_DTYPES else values
