"""The per-token values that the forward pass saves, about 2k + rank words. The backward pass recomputes the rest.

`SavedLayout` in buffers.py has the order. Each saved id shares its word with the flags below and the token's leaf.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_fused.kernels.buffers import SAVED_EXP_TOTAL, SAVED_MAX, SAVED_NORM, SAVED_SCALARS, SAVED_TOTAL
from moe_fused.kernels.memory.tile import Tile, get_column_pointers, get_pointers, get_slot_indices
from moe_fused.kernels.numerics import INF, as_int32, reduce_any
from moe_fused.kernels.stages.projection import ScoredTile, is_unmasked
from moe_fused.kernels.stages.scores import MASKED_LOGIT_THRESHOLD, ScoreStats
from moe_fused.kernels.stages.status import TokenStatus, is_invalid
from moe_fused.kernels.stages.weights import SelectedExperts

EXPERT_BITS = tl.constexpr(0xFFF)
COUNTED = tl.constexpr(1 << 12)
ACTIVE = tl.constexpr(1 << 13)
UNROUTABLE = tl.constexpr(1 << 14)
NEEDS_MASK = tl.constexpr(1 << 15)
LEAF_SHIFT = tl.constexpr(16)


class RoutedTile(NamedTuple):
    """A tile with the results of all forward stages."""

    scored: ScoredTile
    status: TokenStatus
    selected: SelectedExperts


@triton.jit
def is_counted(routed: RoutedTile, meta: tl.constexpr) -> tl.tensor:
    """Return the mask [rows, slots] of the slots that are included in the counts."""
    is_selected = (get_slot_indices(meta.slots, meta) < meta.top_k) & routed.status.active[:, None]
    return is_selected & (
        is_unmasked(routed.selected.raw, routed.scored.stats, meta) | is_invalid(routed.status)[:, None]
    )


@triton.jit
def save_for_backward(saved: tl.tensor, routed: RoutedTile, meta: tl.constexpr) -> None:
    scored, status, selected = routed
    tile, stats = scored.tile, scored.stats
    layout: tl.constexpr = meta.saved
    flags = tl.where(status.active, ACTIVE, 0) | tl.where(status.unroutable, UNROUTABLE, 0)
    flags |= tl.where(stats.needs_mask, NEEDS_MASK, 0) | (status.leaf << LEAF_SHIFT)
    words = selected.experts | tl.where(is_counted(routed, meta), COUNTED, 0) | flags[:, None]
    slots, in_bounds = get_slot_indices(meta.slots, meta), tile.in_bounds[:, None]
    mask = in_bounds & (slots < max(meta.top_k, 1))
    tl.store(get_pointers(as_int32(saved), tile, layout.width, slots + layout.ids), words, mask)
    if meta.top_k:
        tl.store(get_pointers(saved, tile, layout.width, slots + layout.raw), selected.raw, mask)
    if meta.rank:
        columns = tl.arange(0, meta.rank_block)[None, :]
        tl.store(get_pointers(saved, tile, layout.width, columns), scored.coords, in_bounds & (columns < layout.raw))
    if meta.needs_total:
        # Joining interleaves, so this is the order of the SAVED_ constants.
        scalars = tl.join(tl.join(stats.max_logit, stats.exp_total), tl.join(stats.total, scored.inverse_norm))
        indices = tl.arange(0, SAVED_SCALARS)[None, :]
        pointers = get_pointers(saved, tile, layout.width, indices + layout.scalars)
        tl.store(pointers, tl.reshape(scalars, (meta.rows, SAVED_SCALARS)), in_bounds)
        gap: tl.constexpr = layout.scalars - layout.ids - max(meta.top_k, 1)
        if gap:  # an operator's outputs must contain no uninitialized memory
            tl.store(pointers - gap, 0.0, in_bounds & (indices < gap))


@triton.jit
def load_saved(saved: tl.tensor, tile: Tile, meta: tl.constexpr) -> RoutedTile:
    layout: tl.constexpr = meta.saved
    word = tl.load(get_column_pointers(as_int32(saved), tile, layout.width, layout.ids))
    status = TokenStatus((word & ACTIVE) != 0, (word & UNROUTABLE) != 0, word >> LEAF_SHIFT)

    slots = get_slot_indices(meta.slots, meta)
    pointers = get_pointers(saved, tile, layout.width, slots)
    words = tl.load(as_int32(pointers) + layout.ids, slots < meta.top_k, 0)
    raw = tl.load(pointers + layout.raw, slots < meta.top_k, -INF)

    if meta.needs_total:
        scalars = get_column_pointers(saved, tile, layout.width, layout.scalars)
        max_logit, total = tl.load(scalars + SAVED_MAX), tl.load(scalars + SAVED_TOTAL)
        exp_total, inverse_norm = tl.load(scalars + SAVED_EXP_TOTAL), tl.load(scalars + SAVED_NORM)
    else:
        max_logit = tl.zeros((meta.rows,), tl.float32)
        total, exp_total, inverse_norm = max_logit, max_logit, max_logit
    threshold, needs_mask = tl.where(status.unroutable, INF, MASKED_LOGIT_THRESHOLD), (word & NEEDS_MASK) != 0
    stats = ScoreStats(threshold, max_logit, total, exp_total, needs_mask, reduce_any(needs_mask, 0))

    columns = tl.arange(0, meta.rank_block)[None, :]
    coords = tl.load(get_pointers(saved, tile, layout.width, columns), columns < layout.raw, 0.0)
    return RoutedTile(ScoredTile(tile, stats, coords, inverse_norm), status, SelectedExperts(words & EXPERT_BITS, raw))
