"""Sums over tokens. Each program has its own partial sums, so the summation order and the result are deterministic.

They are stored in `scratch`: see `SumsLayout` in buffers.py. A per-sequence balance loss also stores each tile's sums,
in `tile_sums`. `accumulate` is false for a program's first tile, which overwrites the uninitialized memory.
"""

import triton
import triton.language as tl

from moe_fused.kernels.buffers import SUM_ENTROPY, SUM_INVALID, SUM_SCALARS, SUM_SELECTIONS, SUM_TOKENS, SUM_Z
from moe_fused.kernels.memory.chunks import Chunk, load_chunk, store_chunk
from moe_fused.kernels.memory.layout import expand_to_stack, get_column_order, get_stack_offsets, to_stack
from moe_fused.kernels.numerics import LN2, approximate_log2, as_int32, fill_zeros, make_nan_if, mask_if, split_fp16
from moe_fused.kernels.route.saved import RoutedTile, is_counted
from moe_fused.kernels.stages.projection import compute_q, compute_raw_scores, get_reversed_start
from moe_fused.kernels.stages.scores import compute_logsumexp
from moe_fused.kernels.stages.status import TokenStatus, is_invalid
from moe_fused.kernels.stages.weights import SelectedExperts

TINY_PROB = tl.constexpr(1e-30)  # keeps the logarithm of q finite
PROB_SCALE = tl.constexpr(32768.0)  # scales q above fp16's subnormals


@triton.jit
def get_program_sums(scratch: tl.tensor, meta: tl.constexpr) -> tl.tensor:
    return scratch + meta.sums.header + tl.program_id(0) * meta.sums.width


@triton.jit
def clear_sums(scratch: tl.tensor, meta: tl.constexpr) -> None:
    """Zero this program's counts, and the arrival counter of `finalize_kernel`."""
    fill_zeros(as_int32(get_program_sums(scratch, meta)) + meta.sums.counts, meta.experts)
    if meta.config.count_plain:
        fill_zeros(as_int32(get_program_sums(scratch, meta)) + meta.sums.plain_counts, meta.experts)
    tl.store(as_int32(scratch), 0, tl.program_id(0) == 0)


@triton.jit
def add_counts(counts: tl.tensor, experts: tl.tensor, counted: tl.tensor) -> None:
    """Increment counts[experts] where `counted`. Integer atomics give the same sum in any order."""
    tl.atomic_add(counts + experts, tl.full(experts.shape, 1, counts.dtype.element_ty), counted, sem="relaxed")


@triton.jit
def add_to_leaves(
    partial: tl.tensor, chunk: Chunk, probs: tl.tensor, status: TokenStatus, accumulate: tl.tensor, meta: tl.constexpr
) -> None:
    """Add each token's q to its leaf, by a matmul with the one-hot leaves. Without a tree there is one leaf."""
    if meta.config.depth:
        layout: tl.constexpr = meta.tiling.leaf_sums
        high, low = split_fp16(
            (probs + TINY_PROB) * PROB_SCALE
        )  # shares the addition with the entropy; TINY_PROB rounds to 0 in fp16
        one_hot = (status.leaf[:, None] == get_column_order(layout)[None, :]).to(tl.float16)
        sums = tl.dot(tl.trans(high), one_hot, tl.dot(tl.trans(low), one_hot)) * (1 / PROB_SCALE)
        leaves = get_stack_offsets(partial, layout)[1]
        sums = to_stack(sums, leaves.shape[1], layout)
        experts = expand_to_stack(chunk.experts, leaves.shape[0], layout)[:, None]
        pointers = partial + experts * meta.sums.leaf_block + leaves
        mask = (experts < meta.experts) & (leaves < meta.sums.leaf_block)
    else:
        sums, pointers, mask = tl.sum(probs, 0), partial + chunk.experts, chunk.valid
    tl.store(pointers, sums + tl.load(pointers, mask_if(accumulate, mask), 0.0), mask)


@triton.jit
def add_scalars(
    partial: tl.tensor,
    tile_row: tl.tensor,
    loss_selection: RoutedTile,
    entropy: tl.tensor,
    accumulate: tl.tensor,
    meta: tl.constexpr,
) -> None:
    """Sum the per-token scalars over the tile. Each is one column of `terms`, so a single reduction sums them all."""
    status, stats, counted = loss_selection.status, loss_selection.scored.stats, is_counted(loss_selection, meta)
    mass = stats.total if meta.config.score == "given" else tl.full((meta.rows,), 1.0, tl.float32)
    z, lanes = compute_logsumexp(stats, meta), tl.arange(0, meta.sums.scalar_block)
    columns = lanes[None, :]
    terms = tl.where(
        columns - SUM_SCALARS == status.leaf[:, None], mass[:, None], (columns == SUM_TOKENS).to(tl.float32)
    )
    terms = tl.where(columns == SUM_SELECTIONS, tl.sum(counted.to(tl.float32), 1)[:, None], terms)
    terms = tl.where(columns == SUM_INVALID, status.unroutable.to(tl.float32)[:, None], terms)
    terms = tl.where(columns == SUM_Z, (z * z)[:, None], terms)
    totals = tl.where(lanes == SUM_ENTROPY, entropy, tl.sum(tl.where(status.active[:, None], terms, 0.0), 0))
    if meta.config.sequence_length:
        tl.store(tile_row + meta.sums.tile.scalars + lanes, totals, lanes < meta.sums.tile.scalar_block)
    pointers = partial + meta.sums.scalars + lanes
    tl.store(pointers, totals + tl.load(pointers, mask_if(accumulate, lanes < meta.sums.scalar_block), 0.0))


@triton.jit
def count_selections(
    partial: tl.tensor, tile_row: tl.tensor, routed: RoutedTile, loss_selection: RoutedTile, meta: tl.constexpr
) -> None:
    """The balance loss counts `loss_selection`, which differs from `routed` only with `count_plain`."""
    in_tile: tl.constexpr = meta.sums.tile.plain_counts if meta.config.count_plain else meta.sums.tile.counts
    if meta.config.sequence_length:
        fill_zeros(as_int32(tile_row) + in_tile, meta.experts)
    tl.debug_barrier()  # other threads cleared these counts, and wrote the last tile's sums
    add_counts(as_int32(partial) + meta.sums.counts, routed.selected.experts, is_counted(routed, meta))
    experts, counted = loss_selection.selected.experts, is_counted(loss_selection, meta)
    if meta.config.sequence_length:
        add_counts(as_int32(tile_row) + in_tile, experts, counted)
    if meta.config.count_plain:
        add_counts(as_int32(partial) + meta.sums.plain_counts, experts, counted)


@triton.jit
def sum_tile(
    probs: tl.tensor,
    scratch: tl.tensor,
    tile_sums: tl.tensor,
    index: tl.tensor,
    routed: RoutedTile,
    unbiased: SelectedExperts,
    meta: tl.constexpr,
) -> None:
    """Compute q for every expert, store it if `return_probs` is set, and add the tile to the partial sums.

    `unbiased` is the selection that the balance loss counts.
    """
    scored, status, tile = routed.scored, routed.status, routed.scored.tile
    layout: tl.constexpr = meta.tiling.sum_chunk
    if meta.config.return_stats:
        partial, loss_selection = get_program_sums(scratch, meta), RoutedTile(scored, status, unbiased)
        tile_row = tile_sums + index * meta.sums.tile.width if meta.config.sequence_length else None
        count_selections(partial, tile_row, routed, loss_selection, meta)
    if meta.config.return_stats or meta.config.return_probs:
        # In the fragment layout a row spans few lanes, so row sums are faster than a full reduction.
        entropy, accumulate = tl.zeros((meta.rows if layout.fragments else 1,), tl.float32), index != tl.program_id(0)
        for step in range(0, meta.inputs.experts, layout.width):
            start = get_reversed_start(step, layout, meta)
            chunk = load_chunk(tile, start, layout, meta)
            raw = compute_raw_scores(chunk, start, layout, scored, meta)
            if meta.config.return_probs:
                q = compute_q(raw, scored, 1.0, meta) + make_nan_if(is_invalid(status))[:, None]
                store_chunk(probs, tile, start, q, layout, meta)
            if meta.config.return_stats:
                q = compute_q(raw, scored, status.active.to(tl.float32), meta)
                entropy -= tl.sum(
                    (q + TINY_PROB) * approximate_log2(q + TINY_PROB, meta), 1 if layout.fragments else None
                )
                if meta.config.sequence_length:
                    tl.store(tile_row + chunk.experts, tl.sum(q, 0), chunk.valid)
                add_to_leaves(partial, chunk, q, status, accumulate, meta)
        if meta.config.return_stats:
            add_scalars(partial, tile_row, loss_selection, tl.sum(entropy, 0) * LN2, accumulate, meta)
