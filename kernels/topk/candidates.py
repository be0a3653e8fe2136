"""Reduces a wide row to a few candidates before the top-k, which costs k rounds over every candidate.

The experts are split into short blocks, which are ranked by their best selection score, with ties to the lowest index.
Fewer than k blocks can outrank the block of a top-k expert, so the k best blocks contain the top-k. For the top-8 of
256 experts in blocks of 8, the rounds cover 32 block maxima and then 64 experts, instead of 256.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_fused.kernels.memory.chunks import gather_blocks, load_chunk
from moe_fused.kernels.numerics import INF
from moe_fused.kernels.stages.projection import ScoredTile
from moe_fused.kernels.stages.scores import compute_block_maxima
from moe_fused.kernels.topk.selection_scores import compute_selection_scores, reduce_blocks, restrict_to_groups


class Candidates(NamedTuple):
    """The groups and blocks that a token may select from."""

    groups: tl.tensor  # [rows]: a bit mask of the kept groups
    blocks: tl.tensor  # [rows, n]: the candidate blocks, after `select_blocks`


@triton.jit
def score_blocks(start: tl.tensor, candidates: Candidates, scored: ScoredTile, meta: tl.constexpr) -> tuple:
    """Return the best selection score of each block in the chunk at `start`, and the block indices."""
    block_size: tl.constexpr = meta.tiling.block_size
    if meta.topk.rank_by == "logit":  # a block's best score is its largest logit
        logits = load_chunk(scored.tile, start, meta.tiling.chunk, meta).logits
        selection = compute_selection_scores(compute_block_maxima(logits, meta), None, scored, meta)
    else:
        selection = reduce_blocks(start, scored, meta)[0]
    blocks = start // block_size + tl.arange(0, meta.tiling.chunk.width // block_size)[None, :]
    return restrict_to_groups(selection, blocks * block_size, candidates.groups, meta), blocks


@triton.jit
def score_candidates(candidates: Candidates, scored: ScoredTile, meta: tl.constexpr) -> tuple:
    """Return the selection scores and ids of the experts in the candidate blocks. Unused slots score -inf."""
    block_size: tl.constexpr = meta.tiling.block_size
    bias = (
        gather_blocks(scored.tile.bias, scored.tile, candidates.blocks, block_size, meta)
        if meta.inputs.has_bias
        else None
    )
    selection = compute_selection_scores(
        gather_blocks(scored.tile.logits, scored.tile, candidates.blocks, block_size, meta), bias, scored, meta
    )
    slots: tl.constexpr = candidates.blocks.shape[1]
    selection = tl.reshape(selection, (meta.rows, block_size, slots))
    if meta.topk.group_size:
        ceiling = restrict_to_groups(INF.value, candidates.blocks * block_size, candidates.groups, meta)
        selection = tl.minimum(selection, ceiling[:, None, :])
    selection = tl.where(tl.arange(0, slots)[None, None, :] < meta.top_k, selection, -INF)
    experts = candidates.blocks[:, None, :] * block_size + tl.arange(0, block_size)[None, :, None]
    return tl.reshape(selection, (meta.rows, block_size * slots)), tl.reshape(experts, (meta.rows, block_size * slots))
