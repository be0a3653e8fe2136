"""Classifies tokens: which are active, and which cannot be routed."""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_fused.kernels.memory.tile import Tile, get_column_pointers, get_pointers, get_slot_indices
from moe_fused.kernels.numerics import INF, reduce_any
from moe_fused.kernels.stages.scores import MASKED_LOGIT_THRESHOLD


class TokenStatus(NamedTuple):
    """Each field is [rows]."""

    active: tl.tensor  # included in the counts and losses: not padding, and not all logits masked
    unroutable: tl.tensor  # has NaN, +inf or an out-of-range id, or all its logits are masked
    leaf: tl.tensor  # of the Takagi tree


@triton.jit
def is_invalid(status: TokenStatus) -> tl.tensor:
    """An invalid token is active but unroutable. It gets NaN results, and makes the batch's losses NaN."""
    return status.active & status.unroutable


@triton.jit
def load_ids(pointers: tl.tensor, mask: tl.tensor, count: tl.constexpr) -> tuple:
    """Return the caller's ids as int32, and a mask of those outside [0, count)."""
    ids = tl.load(pointers, mask, 0).to(tl.int64)
    return ids.to(tl.int32), (ids < 0) | (ids >= count)


@triton.jit
def classify_tokens(
    tile: Tile, max_logit: tl.tensor, mask: tl.tensor, leaves: tl.tensor, replay: tl.tensor, meta: tl.constexpr
) -> tuple:
    """Return the tokens' status and the experts to replay. All returned ids are in range."""
    invalid = max_logit == INF
    leaf, experts = tl.zeros((meta.rows,), tl.int32), get_slot_indices(meta.slots, meta)
    if meta.inputs.has_leaves:
        leaf, out_of_range = load_ids(get_column_pointers(leaves, tile, 1, 0), tile.in_bounds, meta.sums.leaves)
        leaf, invalid = tl.where(out_of_range, 0, leaf), invalid | out_of_range
    if meta.inputs.has_replay:
        ids, slots_out_of_range = load_ids(
            get_pointers(replay, tile, meta.top_k, experts), experts < meta.top_k, meta.experts
        )
        out_of_range = reduce_any(slots_out_of_range, 1)
        experts, invalid = tl.where(out_of_range[:, None], experts, ids), invalid | out_of_range
    all_masked = (max_logit <= (0.0 if meta.config.score == "given" else MASKED_LOGIT_THRESHOLD)) & ~invalid
    active = tile.in_bounds & ~all_masked
    if meta.inputs.has_mask:
        mask_values = tl.load(get_column_pointers(mask, tile, 1, 0))
        active &= mask_values == 0 if meta.config.mask_is_padding else mask_values != 0
    return TokenStatus(active, invalid | all_masked, leaf), experts


@triton.jit
def assign_leaves(status: TokenStatus, experts: tl.tensor, meta: tl.constexpr) -> TokenStatus:
    """Assign each token to the leaf of its first expert, unless the caller passed `leaves`."""
    leaf = status.leaf
    if meta.config.depth and not meta.inputs.has_leaves:
        leaf = (
            tl.sum(tl.where(get_slot_indices(meta.slots, meta) == 0, experts, 0), 1) * meta.sums.leaves // meta.experts
        )
    return TokenStatus(status.active, status.unroutable, leaf)
