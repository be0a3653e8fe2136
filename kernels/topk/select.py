"""The top-k selection.

The fast path packs an expert's selection score and its id into one 32-bit key. `meta.topk.keys` names the encoding:

    "lossless"   a 16-bit logit fits without loss
    "fixed"      v is bounded, so it is stored in fixed point, whose uniform steps suit scores that sum to 1
    "truncated"  any float loses its low bits; if two keys then collide, the exact scores determine their order
    "none"       no keys, only exact rounds: for k ≤ 2, and if there are fewer than k + 2 experts to rank

If the lost bits could change a token's selection, the token is *ambiguous*, and its tile is ranked again with exact
rounds. Only the ambiguous tokens use the new result, so a token's output never depends on the rest of its tile.
"""

import triton
import triton.language as tl

from moe_fused.kernels.memory.chunks import gather_blocks
from moe_fused.kernels.memory.tile import get_slot_indices
from moe_fused.kernels.numerics import from_sortable_bits, reduce_any, slice_columns
from moe_fused.kernels.stages.projection import RAW_SCALE, ScoredTile, attach_norm, compute_v_bound, gather_raw_scores
from moe_fused.kernels.stages.scores import MASKED_LOGIT_THRESHOLD
from moe_fused.kernels.stages.weights import SelectedExperts
from moe_fused.kernels.topk.candidates import Candidates
from moe_fused.kernels.topk.merge import FIXED_SPAN, from_fixed_bits, unpack_keys
from moe_fused.kernels.topk.ranking import rank_exactly, rank_keys
from moe_fused.kernels.topk.selection_scores import compute_selection_scores, restrict_to_groups, select_groups


@triton.jit
def select_blocks(candidates: Candidates, scored: ScoredTile, meta: tl.constexpr) -> Candidates:
    """Select the k best blocks. Their order is irrelevant, so only a tie of keys k and k + 1 needs exact rounds."""
    slots: tl.constexpr = max(meta.slots, meta.tiling.chunk.lanes)
    span: tl.constexpr = meta.expert_block // meta.tiling.block_size
    if meta.topk.keys == "none":
        blocks = rank_exactly("blocks", slots, candidates, scored, meta)[1]
    elif meta.topk.keys == "lossless":
        blocks = unpack_keys(rank_keys("blocks", meta.top_k, slots, span, candidates, scored, meta)[0].keys, span)[1]
    else:
        # Key k + 1 is kept only if a later chunk must merge with it.
        key_slots: tl.constexpr = max(slots, meta.topk.key_slots) if meta.experts > meta.tiling.chunk.width else slots
        ranked = rank_keys("blocks", meta.top_k + 1, key_slots, span, candidates, scored, meta)[0]
        blocks = slice_columns(unpack_keys(ranked.keys, span)[1], 0, slots)
        if reduce_any(ranked.gap_at_cut < span, 0):
            blocks = rank_exactly("blocks", slots, candidates, scored, meta)[1]
    # The block indices become addresses, and unused slots can contain any value.
    return Candidates(candidates.groups, tl.minimum(blocks, meta.experts // meta.tiling.block_size - 1))


@triton.jit
def select_exactly(candidates: Candidates, scored: ScoredTile, meta: tl.constexpr) -> tuple:
    raw, experts, norm = rank_exactly("experts", meta.slots, candidates, scored, meta)
    experts = tl.minimum(experts, meta.experts - 1)  # ids become addresses, so clamp them for any scores
    if meta.topk.rank_by == "score":
        raw = gather_raw_scores(experts, meta.top_k, scored, meta)
    return SelectedExperts(experts, raw), norm


@triton.jit
def reselect_ambiguous(
    ambiguous: tl.tensor, selected: SelectedExperts, candidates: Candidates, scored: ScoredTile, meta: tl.constexpr
) -> SelectedExperts:
    """Return `selected`, with the `ambiguous` tokens [rows] ranked again by exact rounds."""
    ambiguous &= scored.stats.threshold == MASKED_LOGIT_THRESHOLD  # an unroutable token's selection is discarded
    if reduce_any(ambiguous, 0):
        tl.debug_barrier()  # forces a reload here, so that the common path keeps no logits in registers
        exact = select_exactly(candidates, scored, meta)[0]
        experts = tl.where(ambiguous[:, None], exact.experts, selected.experts)
        selected = SelectedExperts(experts, tl.where(ambiguous[:, None], exact.raw, selected.raw))
    return selected


@triton.jit
def select_by_lossless_keys(candidates: Candidates, scored: ScoredTile, meta: tl.constexpr) -> tuple:
    """A 16-bit logit widened to fp32 ends in at least 13 zero bits, which the id replaces without loss."""
    span: tl.constexpr = meta.expert_block
    ranked, norm = rank_keys("experts", meta.top_k, meta.slots, span, candidates, scored, meta)
    bits, experts = unpack_keys(ranked.keys, span)
    # To recover the logit, restore the bits that the id replaced. `unpack_keys` leaves zeros there, which is right for
    # a positive logit. `to_sortable_bits` flipped all bits of a negative logit (top bit now 0), so it needs ones.
    return SelectedExperts(experts, from_sortable_bits(tl.where(bits < 0, bits, bits | (span - 1)))), norm


@triton.jit
def select_by_fixed_keys(candidates: Candidates, scored: ScoredTile, meta: tl.constexpr) -> tuple:
    """Quantize v to 2^23 equal steps between 0 and its upper bound."""
    ranked, norm = rank_keys("experts", meta.top_k, meta.slots, FIXED_SPAN, candidates, scored, meta)
    bits, experts = unpack_keys(ranked.keys, FIXED_SPAN)
    bound = compute_v_bound(scored, meta)
    raw, step = from_fixed_bits(bits, bound)
    # The steps are too coarse if the floor or masking removed most of v, or if a selected v is near the floor.
    near_floor = raw < 2 * tl.maximum(step, RAW_SCALE * meta.config.floor)[:, None]
    coarse = (8 * norm < bound * bound) | reduce_any(near_floor & (get_slot_indices(meta.slots, meta) < meta.top_k), 1)
    overflows = norm > bound * bound  # the bound holds only for an orthonormal basis
    return reselect_ambiguous(coarse | overflows, SelectedExperts(experts, raw), candidates, scored, meta), norm


@triton.jit
def select_by_truncated_keys(candidates: Candidates, scored: ScoredTile, meta: tl.constexpr) -> tuple:
    """Rank k + 2 keys, so that `resolve_key_collisions` can see the keys that collide with the k-th."""
    span: tl.constexpr = meta.expert_block
    ranked, norm = rank_keys("experts", meta.top_k + 2, meta.topk.key_slots, span, candidates, scored, meta)
    bits, experts = unpack_keys(ranked.keys, span)
    experts = tl.minimum(experts, meta.experts - 1)
    # Most tiles have no colliding keys and skip the check. The tall tiles used with a basis nearly always have some.
    if meta.rank > 0 or reduce_any(ranked.least_gap < span, 0):
        selected, ambiguous = resolve_key_collisions(experts, bits, candidates, scored, meta)
        selected = reselect_ambiguous(ambiguous, selected, candidates, scored, meta)
    else:
        top_ids = slice_columns(experts, 0, meta.slots)
        selected = SelectedExperts(top_ids, gather_raw_scores(top_ids, meta.top_k, scored, meta))
    return selected, norm


@triton.jit
def resolve_key_collisions(
    experts: tl.tensor, bits: tl.tensor, candidates: Candidates, scored: ScoredTile, meta: tl.constexpr
) -> tuple:
    """Sort the best k + 2 keys by their exact scores. Return the selection, and the ambiguous tokens [rows].

    Keys with equal truncated `bits` are ordered by id, which may be wrong. Suppose that keys keep one decimal digit.
    Then 0.9, 0.51, 0.58, 0.3 can arrive in that order, and one swap of adjacent keys corrects it. Three colliding keys,
    such as 0.51, 0.53, 0.58, can need more swaps. If they are the last three keys, a fourth, such as 0.59, may be
    missing. In both cases the token is ambiguous.
    """
    slots = get_slot_indices(meta.topk.key_slots, meta)
    last: tl.constexpr = meta.top_k + 1
    raw = gather_raw_scores(experts, last + 1, scored, meta)
    bias = gather_blocks(scored.tile.bias, scored.tile, experts, 1, meta) if meta.inputs.has_bias else None
    selection = restrict_to_groups(compute_selection_scores(raw, bias, scored, meta), experts, candidates.groups, meta)
    moves_down = (tl.gather(selection, tl.minimum(slots + 1, last), 1) > selection) & (slots < last)
    moves_up = (tl.gather(moves_down.to(tl.int32), tl.maximum(slots - 1, 0), 1) != 0) & (slots > 0)
    source = slice_columns(slots + moves_down.to(tl.int32) - moves_up.to(tl.int32), 0, meta.slots)

    first_of_three = (tl.gather(bits, tl.minimum(slots + 2, last), 1) == bits) & (slots < meta.top_k)
    needs_more_swaps = first_of_three & reduce_any(moves_down, 1)[:, None]
    may_miss_fourth = first_of_three & (slots == meta.top_k - 1)
    # With a basis a recomputed score can round differently, so swaps can overlap even where keys do not collide.
    ambiguous = needs_more_swaps | may_miss_fourth | (moves_down & moves_up)
    return SelectedExperts(tl.gather(experts, source, 1), tl.gather(raw, source, 1)), reduce_any(ambiguous, 1)


@triton.jit
def select_top_k(scored: ScoredTile, meta: tl.constexpr) -> tuple:
    """Return the selection, and `scored` with its norm. An unroutable token gets experts 0 … k - 1."""
    groups = select_groups(scored, meta)
    candidates = Candidates(groups, groups)
    if meta.tiling.block_size:
        candidates = select_blocks(candidates, scored, meta)
    if meta.topk.keys == "lossless":
        selected, norm = select_by_lossless_keys(candidates, scored, meta)
    elif meta.topk.keys == "fixed":
        selected, norm = select_by_fixed_keys(candidates, scored, meta)
    elif meta.topk.keys == "truncated":
        selected, norm = select_by_truncated_keys(candidates, scored, meta)
    else:
        selected, norm = select_exactly(candidates, scored, meta)
    if meta.topk.rank_by == "v":
        scored = attach_norm(scored, norm, meta)
    unroutable = (scored.stats.threshold != MASKED_LOGIT_THRESHOLD)[:, None]
    return SelectedExperts(
        tl.where(unroutable, get_slot_indices(meta.slots, meta), selected.experts), selected.raw
    ), scored


@triton.jit
def select_or_replay(replayed: tl.tensor, scored: ScoredTile, meta: tl.constexpr) -> tuple:
    """Run `select_top_k`, unless the caller passed `indices` or k is 0."""
    if meta.topk.rank_by == "none":
        return SelectedExperts(replayed, gather_raw_scores(replayed, meta.top_k, scored, meta)), scored
    else:
        return select_top_k(scored, meta)
