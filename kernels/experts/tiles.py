"""Maps a program to its tile of a grouped GEMM, from the plan's `offsets` on the device."""

import triton
import triton.language as tl


@triton.jit
def load_segment_start(offsets_ptr: tl.tensor, expert: tl.tensor) -> tl.tensor:
    return tl.load(offsets_ptr + expert - 1, mask=expert > 0, other=0)


@triton.jit
def compute_first_tile(start: tl.tensor, expert: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    """The index of the first row tile of `expert`, whose segment begins at row `start`.

    From one expert to the next, each of the two terms grows by at least the number of tiles in the segment, and so
    does their minimum. Tile indices therefore never collide, and no prefix sum is needed. Some indices stay unused.
    With 16 rows per tile, segments that start at rows 0, 20, 21 and 70 get the first tiles 0, 2, 3 and 7.
    """
    return tl.minimum(start // BLOCK_ROWS + expert, start)


def count_row_tiles(num_rows: int, num_experts: int, block_rows: int) -> int:
    """`compute_first_tile` past the last expert: a bound on the tile indices that depends on shapes alone."""
    return min(num_rows // block_rows + num_experts, num_rows)


@triton.jit
def find_row_tile(offsets_ptr: tl.tensor, tile: tl.tensor, E: tl.constexpr, BLOCK_ROWS: tl.constexpr) -> tuple:
    """The expert, the first row and the segment's end row of `tile`. An unused tile has `first_row >= end_row`."""
    expert = tl.zeros((), tl.int32)
    for level in tl.static_range((E - 1).bit_length() - 1, -1, -1):  # binary search for the last expert that fits
        candidate = tl.minimum(expert + (1 << level), E - 1)
        is_reached = compute_first_tile(tl.load(offsets_ptr + candidate - 1), candidate, BLOCK_ROWS) <= tile
        expert = tl.where(is_reached, candidate, expert)
    start = load_segment_start(offsets_ptr, expert)
    first_row = start + (tile - compute_first_tile(start, expert, BLOCK_ROWS)).to(tl.int64) * BLOCK_ROWS
    return expert, first_row, tl.load(offsets_ptr + expert)


@triton.jit
def split_tile_index(index: tl.tensor, COLUMN_TILES: tl.constexpr, GROUP: tl.constexpr) -> tuple:
    """The row tile and the column tile. `GROUP` row tiles traverse the columns together, to share operands in L2."""
    return index // (GROUP * COLUMN_TILES) * GROUP + index % GROUP, index // GROUP % COLUMN_TILES
