"""The gradients of the experts' matrices and of the routing weights. Each sum has a fixed order and no atomics."""

import triton
import triton.language as tl

from moe_fused.kernels.dispatch.permute import find_rows
from moe_fused.kernels.dispatch.rows import load_rows, make_tile_mask, store_rows
from moe_fused.kernels.experts.primitives import accumulate_dot, dynamic_range
from moe_fused.kernels.experts.tiles import load_segment_start, split_tile_index


@triton.jit
def matrix_gradient_kernel(
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    order_ptr: tl.tensor,  # None if neither operand is gathered
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    LEFT_WIDTH: tl.constexpr,
    RIGHT_WIDTH: tl.constexpr,
    tile: tl.constexpr,
    GATHERED: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """out[expert] = left[its segment]ᵀ @ right[its segment], which is 0 for an empty segment.

    `GATHERED` is "left" or "right" for an operand that has a row for each token, and None if both have the plan's rows.
    """
    ROW_TILES: tl.constexpr = (LEFT_WIDTH + tile.rows - 1) // tile.rows
    COLUMN_TILES: tl.constexpr = (RIGHT_WIDTH + tile.columns - 1) // tile.columns
    row_tile, column_tile = split_tile_index(tl.program_id(0), COLUMN_TILES, tile.group)
    expert = row_tile // ROW_TILES
    left_columns = row_tile % ROW_TILES * tile.rows + tl.arange(0, tile.rows)
    right_columns = column_tile * tile.columns + tl.arange(0, tile.columns)
    start_row, end_row = load_segment_start(offsets_ptr, expert), tl.load(offsets_ptr + expert)

    total = tl.full((tile.rows, tile.columns), 0.0, tl.float32)
    for first_row in dynamic_range(start_row, end_row, tile.depth):
        rows = first_row + tl.arange(0, tile.depth)
        if GATHERED is not None:
            tokens = (tl.load(order_ptr + rows, mask=rows < end_row, other=0).to(tl.uint32) // TOP_K).to(tl.int32)
        left_rows = tokens if GATHERED == "left" else rows
        right_rows = tokens if GATHERED == "right" else rows
        right_mask = make_tile_mask(rows < end_row, right_columns, RIGHT_WIDTH)
        # Loaded as its transpose. With `.T` after the load, `mma.sync` targets would not pipeline it.
        left_ptrs = left_ptr + left_rows.to(tl.int64)[None, :] * LEFT_WIDTH + left_columns[:, None]
        left = tl.load(left_ptrs, mask=(rows < end_row)[None, :] & (left_columns < LEFT_WIDTH)[:, None], other=0.0)
        right = load_rows(right_ptr, None, None, right_rows, right_columns, right_mask, RIGHT_WIDTH)
        total = accumulate_dot(left, right, total, tile)
    out_ptr += expert.to(tl.int64) * (LEFT_WIDTH * RIGHT_WIDTH)
    mask = make_tile_mask(left_columns < LEFT_WIDTH, right_columns, RIGHT_WIDTH)
    store_rows(out_ptr, left_columns, right_columns, total, mask, RIGHT_WIDTH)


@triton.jit(do_not_specialize=["num_slots"])
def routing_weight_gradient_kernel(
    partial_sums_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_slots: tl.int32,
    E: tl.constexpr,
    COLUMN_TILES: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
) -> None:
    """out[slot] = the sum of its row of `partial_sums`, or 0 if the slot is not kept."""
    slots = tl.program_id(0) * BLOCK_SLOTS + tl.arange(0, BLOCK_SLOTS)
    rows, kept = find_rows(inverse_ptr, slots, slots < num_slots, tl.load(offsets_ptr + (E - 1)))
    columns = tl.arange(0, triton.next_power_of_2(COLUMN_TILES))
    partial_sums = load_rows(
        partial_sums_ptr, None, None, rows, columns, make_tile_mask(kept, columns, COLUMN_TILES), COLUMN_TILES
    )
    tl.store(out_ptr + slots, tl.sum(partial_sums, 1), mask=slots < num_slots)
