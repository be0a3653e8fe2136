"""The input of the top-k: each expert's selection score, and the groups that a token may select from."""

import triton
import triton.language as tl

from moe_fused.kernels.memory.basis import load_basis
from moe_fused.kernels.memory.chunks import Chunk, load_chunk, load_matrix
from moe_fused.kernels.memory.layout import from_stack, get_stack_offsets
from moe_fused.kernels.memory.tile import Tile, get_slot_indices
from moe_fused.kernels.numerics import INF, sum_pairwise, to_sortable_bits
from moe_fused.kernels.stages.projection import ScoredTile, compute_final_scores, compute_raw_scores, is_unmasked
from moe_fused.kernels.stages.scores import MASKED_LOGIT_THRESHOLD
from moe_fused.kernels.topk.merge import merge_values, reduce_top_two

# Three tiers, in descending order: an unmasked expert, whose bias is clamped to -BIAS_LIMIT; a masked expert; an expert
# in a dropped group. Each tier is below any sum of 32 scores of the previous tier. -inf is reserved for removing a
# selected expert.
BIAS_LIMIT = tl.constexpr(1e30)
MASKED_SCORE = tl.constexpr(-1e35)
DROPPED_SCORE = tl.constexpr(-1e38)


@triton.jit
def compute_selection_scores(
    raw: tl.tensor, bias: tl.tensor, scored: ScoredTile, meta: tl.constexpr, check_mask: tl.constexpr = True
) -> tl.tensor:
    """Return selection scores, never NaN. Padding at most ties with the worst expert, and then loses by its index.

    `check_mask=False` omits the test for masked logits, and is valid only for a tile without `stats.any_mask`.
    """
    if meta.topk.rank_by == "logit":
        return tl.where(raw > MASKED_LOGIT_THRESHOLD, raw, MASKED_LOGIT_THRESHOLD) + 0.0  # adding 0 turns -0 into 0
    elif meta.topk.rank_by == "v":
        return raw
    else:
        selection = compute_final_scores(raw, scored, meta)
        if meta.inputs.has_bias:
            selection += tl.where(bias > -BIAS_LIMIT, bias, -BIAS_LIMIT)
        return tl.where(is_unmasked(raw, scored.stats, meta), selection, MASKED_SCORE) if check_mask else selection


@triton.jit
def score_chunk(chunk: Chunk, scored: ScoredTile, meta: tl.constexpr, check_mask: tl.constexpr = True) -> tl.tensor:
    raw = compute_raw_scores(chunk, None, None, scored, meta)
    return compute_selection_scores(raw, chunk.bias, scored, meta, check_mask)


@triton.jit
def restrict_to_groups(selection: tl.tensor, experts: tl.tensor, kept: tl.tensor, meta: tl.constexpr) -> tl.tensor:
    """Set `selection` to DROPPED_SCORE for padding, and outside the groups in the bit mask `kept` [rows]."""
    if meta.topk.group_size:
        groups = tl.minimum(experts // meta.topk.group_size, meta.config.groups.count - 1).to(kept.dtype)
        bits = (experts < meta.experts).to(kept.dtype) << groups
        selection = tl.where((kept[:, None] & bits) != 0, selection, DROPPED_SCORE)
    return selection


@triton.jit
def get_group_members(columns: tl.tensor, first: tl.tensor, member: tl.tensor, meta: tl.constexpr) -> tuple:
    """Return the expert in each column of `load_groups`, and whether the column is not padding."""
    groups, members = first + columns // meta.topk.group_lanes, member + columns % meta.topk.group_lanes
    size: tl.constexpr = meta.topk.group_size
    return groups * size + members, (groups < meta.config.groups.count) & (members < size)


@triton.jit
def load_groups(tile: Tile, first: tl.tensor, member: tl.tensor, meta: tl.constexpr) -> Chunk:
    """Load `group_lanes` members from `member` on, of each of the `groups_per_step` groups from `first` on."""
    size: tl.constexpr = meta.topk.group_size
    if meta.topk.group_lanes == size and not (meta.tiling.chunk.fragments and size < 32):
        return load_chunk(tile, first * size, meta.tiling.chunk, meta)
    else:  # in an ordinary chunk a group would not occupy its own adjacent columns
        layout: tl.constexpr = meta.topk.group_chunk
        rows, columns = get_stack_offsets(tile.logits.start, layout)
        experts, valid = get_group_members(columns, first, member, meta)
        rows = tl.minimum(rows, tile.last)
        logits = from_stack(load_matrix(tile.logits, rows, experts, valid, -INF), layout).to(tl.float32)
        bias = logits
        if meta.inputs.has_bias:
            bias = from_stack(load_matrix(tile.bias, rows, experts, valid, -INF), layout)
        experts, valid = get_group_members(tl.arange(0, layout.width), first, member, meta)
        return Chunk(experts, valid, logits, bias.to(tl.float32), load_basis(tile.basis.start, experts, valid, meta))


@triton.jit
def reduce_blocks(start: tl.tensor, scored: ScoredTile, meta: tl.constexpr) -> tuple:
    """Return the two best selection scores of each candidate block in the chunk at `start`."""
    chunk = load_chunk(scored.tile, start, meta.tiling.chunk, meta)
    best, second = reduce_top_two(score_chunk(chunk, scored, meta, False), meta.tiling.block_size)
    if scored.stats.any_mask:  # the chunk is reloaded, to free the common path's registers
        chunk = load_chunk(scored.tile, start, meta.tiling.chunk, meta)
        best, second = reduce_top_two(score_chunk(chunk, scored, meta), meta.tiling.block_size)
    return best, second


@triton.jit
def merge_group_blocks(scored: ScoredTile, meta: tl.constexpr) -> tuple:
    """Return each group's two best selection scores [rows, groups], from those of its candidate blocks.

    A group of 48 experts does not fit a power-of-two reshape, and `load_groups` reads it with uncoalesced loads. But
    it consists of 6 blocks of 8, whose scores the top-k computes anyway. The group's runner-up is either the runner-up
    of its best block or the best of another block. The row must be a single chunk.
    """
    blocks: tl.constexpr = meta.topk.group_size // meta.tiling.block_size
    members: tl.constexpr = triton.next_power_of_2(blocks)
    groups: tl.constexpr = triton.next_power_of_2(meta.config.groups.count)
    columns = get_slot_indices(members * groups, meta)
    valid = (columns // groups < blocks) & (columns % groups < meta.config.groups.count)
    source = tl.where(valid, columns % groups * blocks + columns // groups, 0)
    one, two = reduce_blocks(0, scored, meta)
    one = tl.reshape(tl.where(valid, tl.gather(one, source, 1), -INF), (meta.rows, members, groups))
    two = tl.reshape(tl.where(valid, tl.gather(two, source, 1), -INF), (meta.rows, members, groups))
    best = tl.max(one, 1)
    is_best = one == best[:, None, :]
    ties = tl.sum(is_best.to(tl.float32), 1)
    return best, tl.where(ties > 1, best, tl.max(tl.where(is_best, two, one), 1))


@triton.jit
def score_groups(first: tl.tensor, scored: ScoredTile, meta: tl.constexpr, from_blocks: tl.constexpr) -> tl.tensor:
    """Return the sum of each group's `top` best selection scores, excluding masked experts.

    The result has `groups_per_step` columns, from group `first` on. With `from_blocks` it covers all groups.
    """
    top: tl.constexpr = meta.config.groups.top
    lanes: tl.constexpr = meta.topk.group_lanes
    if from_blocks:
        best, second = merge_group_blocks(scored, meta)
    elif top <= 2:
        best = tl.full((meta.rows, meta.topk.groups_per_step), -INF, tl.float32)
        second = best
        for member in range(0, meta.topk.group_size, lanes):
            chunk = load_groups(scored.tile, first, member, meta)
            one, two = reduce_top_two(score_chunk(chunk, scored, meta, not meta.topk.defers_mask_check), lanes)
            if meta.topk.defers_mask_check and scored.stats.any_mask:
                chunk = load_groups(scored.tile, first, member, meta)  # reloaded, to free the common path's registers
                one, two = reduce_top_two(score_chunk(chunk, scored, meta), lanes)
            if meta.topk.group_size > lanes:
                one, two = tl.maximum(best, one), tl.maximum(tl.minimum(best, one), tl.maximum(second, two))
            best, second = one, two
    else:  # each (token, group) is ranked as one row
        pairs: tl.constexpr = meta.rows * meta.topk.groups_per_step
        top_scores = tl.full((pairs, triton.next_power_of_2(top)), -INF, tl.float32)
        ids = tl.zeros(top_scores.shape, tl.int32)
        for member in range(0, meta.topk.group_size, lanes):
            selection = score_chunk(load_groups(scored.tile, first, member, meta), scored, meta)
            selection, members = tl.reshape(selection, (pairs, lanes)), member + tl.arange(0, lanes)[None, :]
            top_scores, ids = merge_values(top_scores, ids, selection, members, top, meta.topk.group_size > lanes)
        best = tl.reshape(tl.max(top_scores, 1), (meta.rows, meta.topk.groups_per_step))
        total = tl.reshape(sum_pairwise(tl.where(top_scores > MASKED_SCORE, top_scores, 0.0)), best.shape)
    if top <= 2:
        total = best + tl.where(second > MASKED_SCORE, second, 0.0) if top == 2 else best
    return tl.where(best > MASKED_SCORE, tl.maximum(total, -BIAS_LIMIT), MASKED_SCORE)


@triton.jit
def compute_ranks(scores: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """Return each score's rank among the row's first `count` scores: 0 for the largest, ties to the lowest index."""
    # The ranks are floats, because LLVM can compile an integer sum of flags to a popcount through local memory.
    columns, ranks = tl.arange(0, scores.shape[1])[None, :], tl.zeros(scores.shape, tl.float32)
    bits = to_sortable_bits(scores).to(tl.uint32, bitcast=True)
    for column in tl.static_range(count):
        other_bits = tl.max(tl.where(columns == column, bits, 0), 1)[:, None]  # `tl.gather` would change the layout
        ranks += (other_bits + (columns > column).to(tl.uint32) > bits).to(tl.float32)
    return ranks


@triton.jit
def select_groups(scored: ScoredTile, meta: tl.constexpr) -> tl.tensor:
    """Return a bit mask [rows] of each token's best groups."""
    if meta.topk.group_size:
        groups: tl.constexpr = meta.config.groups
        step: tl.constexpr = meta.topk.groups_per_step
        is_irregular: tl.constexpr = meta.topk.group_size != triton.next_power_of_2(meta.topk.group_size)
        has_blocks: tl.constexpr = meta.topk.defers_mask_check and meta.experts <= meta.tiling.chunk.width
        from_blocks: tl.constexpr = is_irregular and has_blocks and groups.top <= 2 and groups.count <= 16
        if from_blocks or groups.count <= min(step, 16):  # comparing all pairs is faster than sequential rounds
            scores = score_groups(0, scored, meta, from_blocks)
            ids = tl.arange(0, scores.shape[1])[None, :]
            kept = (compute_ranks(scores, groups.count) < groups.kept) & (ids < groups.count)
        else:
            best = tl.full((meta.rows, triton.next_power_of_2(groups.kept)), -INF, tl.float32)
            ids = tl.zeros(best.shape, tl.int32)
            for first in range(0, groups.count, step):
                scores, indices = score_groups(first, scored, meta, False), first + tl.arange(0, step)[None, :]
                best, ids = merge_values(best, ids, scores, indices, groups.kept, groups.count > step)
            kept = tl.arange(0, ids.shape[1])[None, :] < groups.kept
        one = tl.full(ids.shape, 1, tl.int64 if groups.count > 32 else tl.int32)
        return tl.sum(tl.where(kept, one << ids.to(one.dtype), 0), 1)
    else:
        return tl.zeros((meta.rows,), tl.int32)
