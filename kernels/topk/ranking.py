"""One pass over the items to rank, with packed keys or with exact rounds.

`among` is "blocks" for the blocks of candidates.py, or "experts". With candidate blocks, only their experts are ranked.
"""

import triton
import triton.language as tl

from moe_fused.kernels.memory.chunks import load_chunk
from moe_fused.kernels.numerics import INF, to_sortable_bits
from moe_fused.kernels.stages.projection import ScoredTile, compute_raw_scores, compute_v_bound
from moe_fused.kernels.topk.candidates import Candidates, score_blocks, score_candidates
from moe_fused.kernels.topk.merge import Ranked, interleave_lanes, merge_keys, merge_values, pack_keys, to_fixed_bits
from moe_fused.kernels.topk.selection_scores import compute_selection_scores, restrict_to_groups


@triton.jit
def load_ranking_input(
    start: tl.tensor,
    layout: tl.constexpr,
    among: tl.constexpr,
    candidates: Candidates,
    scored: ScoredTile,
    meta: tl.constexpr,
) -> tuple:
    if among == "blocks":
        selection, ids = score_blocks(start, candidates, scored, meta)
    elif meta.tiling.block_size:
        selection, ids = score_candidates(candidates, scored, meta)
    else:
        chunk = load_chunk(scored.tile, start, layout, meta)
        raw = compute_raw_scores(chunk, start, layout, scored, meta)
        selection, ids = compute_selection_scores(raw, chunk.bias, scored, meta), chunk.experts[None, :]
        selection = restrict_to_groups(selection, ids, candidates.groups, meta)
        if meta.inputs.contiguous and not layout.fragments:
            selection, ids = interleave_lanes(selection, layout.vector), interleave_lanes(ids, layout.vector)
    return selection, ids


@triton.jit
def rank_exactly(
    among: tl.constexpr, slots: tl.constexpr, candidates: Candidates, scored: ScoredTile, meta: tl.constexpr
) -> tuple:
    """Return the k best selection scores and their ids [rows, slots], and Σ score² (the norm, if v is ranked)."""
    layout: tl.constexpr = meta.tiling.narrow_chunk
    end: tl.constexpr = 1 if among == "experts" and meta.tiling.block_size else meta.inputs.experts
    best, best_ids = tl.full((meta.rows, slots), -INF, tl.float32), tl.zeros((meta.rows, slots), tl.int32)
    norm = tl.zeros((meta.rows,), tl.float32)
    for start in range(0, end, layout.width):
        selection, ids = load_ranking_input(start, layout, among, candidates, scored, meta)
        norm += tl.sum(selection * selection, 1)
        best, best_ids = merge_values(best, best_ids, selection, ids, meta.top_k, end > layout.width)
    return best, best_ids, norm


@triton.jit
def rank_keys(
    among: tl.constexpr,
    count: tl.constexpr,
    slots: tl.constexpr,
    span: tl.constexpr,
    candidates: Candidates,
    scored: ScoredTile,
    meta: tl.constexpr,
) -> tuple:
    """Return the `count` best keys, whose ids are below `span`, and Σ score²."""
    end: tl.constexpr = 1 if among == "experts" and meta.tiling.block_size else meta.inputs.experts
    no_gap = tl.zeros((meta.rows,), tl.uint32)
    best = Ranked(tl.zeros((meta.rows, slots), tl.uint32), no_gap, no_gap)
    norm = tl.zeros((meta.rows,), tl.float32)
    bound = compute_v_bound(scored, meta)
    for start in range(0, end, meta.tiling.chunk.width):
        selection, ids = load_ranking_input(start, meta.tiling.chunk, among, candidates, scored, meta)
        norm += tl.sum(selection * selection, 1)
        bits = to_fixed_bits(selection, bound) if meta.topk.keys == "fixed" else to_sortable_bits(selection)
        best = merge_keys(best.keys, pack_keys(bits, ids, span), count, end > meta.tiling.chunk.width, meta.top_k)
    return best, norm
