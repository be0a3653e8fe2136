"""The forward pass: scores, projection, top-k selection, weights, and the partial sums for the losses."""

import triton
import triton.language as tl

from moe_fused.kernels.memory.tile import get_tile_bounds, get_token_step, make_tile
from moe_fused.kernels.numerics import fill_zeros
from moe_fused.kernels.route.auxiliary import count_tile_programs, run_auxiliary_programs
from moe_fused.kernels.route.margins import store_cutoffs
from moe_fused.kernels.route.partial_sums import add_counts, clear_sums, sum_tile
from moe_fused.kernels.route.results import store_selection
from moe_fused.kernels.route.saved import RoutedTile, is_counted, save_for_backward
from moe_fused.kernels.stages.projection import invalidate_on_nan_basis, project_to_subsphere
from moe_fused.kernels.stages.scores import compute_score_stats, scan_logits
from moe_fused.kernels.stages.status import assign_leaves, classify_tokens, is_invalid
from moe_fused.kernels.topk.select import select_or_replay, select_top_k


@triton.jit(do_not_specialize=["num_tokens", "num_tiles", "sequence_length"])
def forward_kernel(
    logits: tl.tensor,
    basis: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    leaves: tl.tensor,
    replay: tl.tensor,
    ema: tl.tensor,
    bounds: tl.tensor,
    weights: tl.tensor,
    indices: tl.tensor,
    counts: tl.tensor,
    loss: tl.tensor,
    probs: tl.tensor,
    routing_map: tl.tensor,
    loss_map: tl.tensor,
    saved: tl.tensor,
    cutoffs: tl.tensor,
    prepared: tl.tensor,
    scratch: tl.tensor,
    tile_sums: tl.tensor,
    token_stride: tl.tensor,
    expert_stride: tl.tensor,
    width: tl.tensor,
    num_tokens: tl.int64,
    num_tiles: tl.int64,
    sequence_length: tl.int64,
    scale: tl.float32,
    meta: tl.constexpr,
) -> None:
    """Route one tile per program. With `return_stats` a program loops over tiles, so that there are few partial sums.

    The pointers up to `bounds` are inputs, and those from `weights` to `tile_sums` are outputs. partial_sums.py
    describes `scratch` and `tile_sums`. A pointer that the call does not use is None. The logits' strides and `width`
    (the number of experts) are None if `meta` fixes them.
    """
    if meta.tiling.auxiliary_programs and tl.program_id(0) >= count_tile_programs(meta):
        run_auxiliary_programs(basis, prepared, ema, scratch, meta)
        return
    clear_totals(counts, loss, scratch, meta)
    index = tl.program_id(0).to(tl.int64)
    step = get_token_step(num_tokens, sequence_length, meta)
    # Hoisting loop invariants would spill registers.
    while tl.condition(index < num_tiles, disable_licm=True) if meta.nvidia else index < num_tiles:
        first, end, _ = get_tile_bounds(index, num_tokens, sequence_length, meta)
        tile = make_tile(first, end, logits, token_stride, expert_stride, width, basis, bias, meta, step)
        max_logit, has_masked_logit = scan_logits(tile, meta)
        checked_max = invalidate_on_nan_basis(max_logit, tile, meta)
        status, replayed = classify_tokens(tile, checked_max, mask, leaves, replay, meta)
        stats = compute_score_stats(tile, max_logit, status.unroutable, has_masked_logit, meta)
        scored = project_to_subsphere(tile, stats, meta)
        selected, scored = select_or_replay(replayed, scored, meta)
        routed = RoutedTile(scored, assign_leaves(status, selected.experts, meta), selected)
        unbiased = select_top_k(scored, meta.unbiased)[0] if meta.config.count_plain else selected
        loss_selection = RoutedTile(scored, status, unbiased)
        store_selection(weights, indices, routing_map, loss_map, routed, loss_selection, scale, meta)
        save_for_backward(saved, routed, meta)
        store_cutoffs(cutoffs, bounds, routed, meta)
        count_single_tile(counts, routed, num_tiles, meta)
        sum_tile(probs, scratch, tile_sums, index, routed, unbiased, meta)
        index = index + count_tile_programs(meta) if meta.config.return_stats else num_tiles


@triton.jit
def clear_totals(counts: tl.tensor, loss: tl.tensor, scratch: tl.tensor, meta: tl.constexpr) -> None:
    if meta.config.return_stats:
        clear_sums(scratch, meta)
    elif meta.config.return_counts and tl.program_id(0) == 0:
        tl.store(loss, 0.0)
        fill_zeros(counts, meta.experts + meta.inputs.has_invalid_flag)


@triton.jit
def count_single_tile(counts: tl.tensor, routed: RoutedTile, num_tiles: tl.tensor, meta: tl.constexpr) -> None:
    """Accumulate `counts` here if `num_tiles == 1`.

    More programs would race with its zero fill, so `count_kernel` runs instead.
    """
    if meta.config.return_counts and not meta.config.return_stats and num_tiles == 1:
        tl.debug_barrier()  # other threads cleared the counts
        invalid = is_invalid(routed.status)
        add_counts(counts, routed.selected.experts, is_counted(routed, meta))
        if meta.inputs.has_invalid_flag:
            add_counts(counts, tl.full(invalid.shape, meta.experts, tl.int32), invalid)
