"""Quantile balancing: a histogram of margins for each expert.

A token's *cutoff* is the largest s + bias among the experts that it did not select. An expert's *margin* is that cutoff
minus its own s: the bias at which the token would select it. The forward pass stores one cutoff per token.
`margins_kernel` recomputes the scores and counts the margins, so no [tokens, experts] tensor is allocated.

A framework's histogram has uniform bins. `QuantileBalancer`'s has logarithmic bins around each expert's bias (see
limits.py), and its cutoff is midway between the k-th and the (k + 1)-th largest s + bias.
"""

import triton
import triton.language as tl

from moe_fused import limits
from moe_fused.kernels.memory.chunks import load_chunk
from moe_fused.kernels.memory.tile import get_column_pointers, get_slot_indices, get_tile_bounds, make_tile
from moe_fused.kernels.numerics import INF, approximate_log2
from moe_fused.kernels.route.saved import RoutedTile, load_saved
from moe_fused.kernels.stages.projection import compute_final_scores, compute_raw_scores, is_unmasked
from moe_fused.kernels.topk.selection_scores import compute_selection_scores, score_chunk

NEAR_TIE = tl.constexpr(2.0**-22)  # relative: a recomputed score can round differently
INVERSE_RESOLUTION = tl.constexpr(1 / limits.MARGIN_RESOLUTION)
LOG_RANGE = tl.constexpr(limits.MARGIN_LOG_RANGE)
MARGIN_OF_TIE = tl.constexpr(limits.MARGIN_OF_TIE)


@triton.constexpr_function
def get_header_size(experts: int) -> int:
    """Return the offset in `cutoffs` of the tokens' cutoffs, which are +inf for a token that is not counted.

    The header contains a balancer's bias as of the forward pass, or the two bounds of a framework's bins.
    """
    return (experts + 3) // 4 * 4


@triton.jit
def store_cutoffs(cutoffs: tl.tensor, bounds: tl.tensor, routed: RoutedTile, meta: tl.constexpr) -> None:
    """Store each token's cutoff, in the forward pass.

    Comparing every expert with the k selected ids would take k steps. Instead, let `last` be the k-th selection score.
    The cutoff is the largest score below `last`, unless more than k experts reach `last`. In that case an unselected
    expert ties with it, and the cutoff is `last`.
    """
    if meta.config.bins:
        scored, status, selected = routed
        tile = scored.tile
        layout: tl.constexpr = meta.tiling.chunk
        mask = get_slot_indices(meta.slots, meta) < meta.top_k
        selected_bias = tl.load(tile.bias.start + selected.experts, mask, 0.0).to(tl.float32)
        top_scores = compute_selection_scores(selected.raw, selected_bias, scored, meta)
        tolerances = NEAR_TIE * (tl.abs(top_scores) + tl.abs(selected_bias))
        last = tl.min(tl.where(mask, top_scores, INF), 1)
        level = tl.min(tl.where(mask, top_scores - tolerances, INF), 1)

        best_below, reaching = tl.full((meta.rows,), -INF, tl.float32), tl.zeros((meta.rows,), tl.int32)
        for start in range(0, meta.experts, layout.width):
            selection = score_chunk(load_chunk(tile, start, layout, meta), scored, meta)
            below = selection < level[:, None]
            best_below = tl.maximum(best_below, tl.max(tl.where(below, selection, -INF), 1))
            reaching += tl.sum(tl.where(below, 0, 1), 1)
        cutoff = tl.where(reaching > meta.top_k, last, best_below)
        if meta.config.has_balancer:
            cutoff = 0.5 * (cutoff + last)
        cutoff = tl.where(status.active & ~status.unroutable, cutoff, INF)
        tl.store(get_column_pointers(cutoffs + get_header_size(meta.experts), tile, 1, 0), cutoff, tile.in_bounds)

        if tile.first == 0:
            store_header(cutoffs, bounds, tile.bias.start, meta)


@triton.jit
def store_header(cutoffs: tl.tensor, bounds: tl.tensor, bias: tl.tensor, meta: tl.constexpr) -> None:
    """Store a balancer's bias, or the caller's `bounds`, or else the range of all margins for scores in [0, 1]."""
    offsets = tl.arange(0, max(meta.expert_block, 4))
    if bounds is None:
        values = tl.load(bias + tl.minimum(offsets, meta.experts - 1)).to(tl.float32)
        if not meta.config.has_balancer:
            values = tl.where(offsets == 0, tl.min(values, 0) - 1.0, tl.max(values, 0) + 1.0)
    else:
        values = tl.load(bounds + tl.minimum(offsets, 1))
    tl.store(cutoffs + offsets, values, offsets < get_header_size(meta.experts))


@triton.jit
def compute_bin_positions(
    cutoff: tl.tensor, scores: tl.tensor, experts: tl.tensor, header: tl.tensor, meta: tl.constexpr
) -> tl.tensor:
    """Return each margin's position in units of bins, before clamping."""
    bins: tl.constexpr = meta.config.bins
    if meta.config.has_balancer:
        offset = cutoff - (scores + tl.load(header + tl.minimum(experts, meta.experts - 1))[None, :])
        offset = tl.where(offset == 0, -MARGIN_OF_TIE * tl.abs(cutoff), offset)
        distance = approximate_log2(1.0 + tl.abs(offset) * INVERSE_RESOLUTION, meta) * (bins / 2 / LOG_RANGE)
        return bins / 2 + tl.where(offset < 0, -distance, distance)
    else:
        low = tl.load(header)
        return (cutoff - scores - low) * (bins / (tl.load(header + 1) - low))


@triton.jit(do_not_specialize=["num_tokens"])
def margins_kernel(
    logits: tl.tensor,
    basis: tl.tensor,
    saved: tl.tensor,
    cutoffs: tl.tensor,
    counts: tl.tensor,
    histogram: tl.tensor,
    token_stride: tl.tensor,
    expert_stride: tl.tensor,
    width: tl.tensor,
    num_tokens: tl.int64,
    meta: tl.constexpr,
    bin_block: tl.constexpr,
) -> None:
    """Add to `histogram` [E, bins]. A program processes one chunk of experts in every `num_programs(1)`-th tile.

    With `bin_block` > 0 the tiles are tall and narrow, and the program counts in shared memory first. Otherwise it
    issues one atomic per margin.
    """
    layout: tl.constexpr = meta.tiling.chunk
    bins: tl.constexpr = meta.config.bins
    start, index = tl.program_id(0) * layout.width, tl.program_id(1).to(tl.int64)
    if meta.config.has_balancer:
        num_tokens = tl.where(tl.load(counts + meta.experts) == 0, num_tokens, 0)  # that element flags an invalid batch
    token_cutoffs = cutoffs + get_header_size(meta.experts)

    local_counts = tl.zeros((layout.width * max(bin_block, 1),), tl.int32)
    while index * meta.rows < num_tokens:
        first, end, _ = get_tile_bounds(index, num_tokens, 0, meta)
        tile = make_tile(first, end, logits, token_stride, expert_stride, width, basis, None, meta)
        scored = load_saved(saved, tile, meta).scored
        chunk = load_chunk(tile, start, layout, meta)
        raw = compute_raw_scores(chunk, None, None, scored, meta)
        scores = compute_final_scores(raw, scored, meta)
        if meta.config.fisher:  # without `fisher`, the score of a masked logit is already 0
            scores = tl.where(is_unmasked(raw, scored.stats, meta), scores, 0.0)

        cutoff = tl.load(get_column_pointers(token_cutoffs, tile, 1, 0), tile.in_bounds, INF)[:, None]
        counted = cutoff < INF
        # A mask would cost a branch per value, so uncounted tokens go to an extra bin after the last.
        min_bin, max_bin = tl.where(counted, 0.0, bins), tl.where(counted, bins - 1.0, bins)
        position = compute_bin_positions(cutoff, scores, chunk.experts, cutoffs, meta)
        bin_index = tl.minimum(tl.where(position > min_bin, position, min_bin), max_bin).to(tl.int32)
        if bin_block:
            flat_bins = (chunk.experts - start)[None, :] * bin_block | bin_index & (bin_block - 1)
            local_counts += tl.histogram(tl.reshape(flat_bins, (flat_bins.numel,)), local_counts.numel)
        else:
            pointers = histogram + chunk.experts[None, :] * bins + bin_index
            tl.atomic_add(pointers, 1, counted & chunk.valid[None, :], sem="relaxed")
        if meta.config.has_balancer and start == 0:
            selections = meta.top_k * tl.sum(counted.to(tl.int32))
            tl.atomic_add(histogram + meta.experts * bins, selections.to(tl.int64), sem="relaxed")
        index += tl.num_programs(1)

    if bin_block:
        experts, indices = (
            start + tl.arange(0, local_counts.numel) // bin_block,
            tl.arange(0, local_counts.numel) % bin_block,
        )
        mask = (local_counts > 0) & (experts < meta.experts) & (indices < bins)
        tl.atomic_add(
            histogram + experts * bins + indices, local_counts.to(histogram.dtype.element_ty), mask, sem="relaxed"
        )
