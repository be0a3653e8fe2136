"""The experts' biases, a contiguous [E, WIDTH] tensor: the lookup for each row, and the biases' gradient."""

import triton
import triton.language as tl

from moe_fused.kernels.dispatch.rows import load_rows, make_tile_mask


@triton.jit
def find_experts(offsets_ptr: tl.tensor, rows: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """Return the expert whose segment contains each row, by binary search. It is undefined past the last segment."""
    experts = tl.zeros(rows.shape, tl.int32)
    for level in tl.static_range((E - 1).bit_length() - 1, -1, -1):
        ahead = experts + (1 << level)
        experts = tl.where(tl.load(offsets_ptr + tl.minimum(ahead, E) - 1) <= rows, ahead, experts)
    return experts


@triton.jit
def load_bias(
    bias_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    E: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return the biases of the experts of `rows`, as an fp32 tile."""
    return load_rows(bias_ptr, None, None, find_experts(offsets_ptr, rows, E), columns, mask, WIDTH).to(tl.float32)


@triton.jit
def sum_segments(
    rows_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """out[expert] = the sum of the rows of its segment. Each program sums a block of columns, in a fixed order."""
    PROGRAMS_PER_SEGMENT: tl.constexpr = (WIDTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    expert = tl.program_id(0) // PROGRAMS_PER_SEGMENT
    columns = tl.program_id(0) % PROGRAMS_PER_SEGMENT * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    first, end = tl.load(offsets_ptr + expert - 1, mask=expert > 0, other=0), tl.load(offsets_ptr + expert)
    sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    while first < end:
        rows = first + tl.arange(0, BLOCK_ROWS)
        mask = make_tile_mask(rows < end, columns, WIDTH)
        sums += load_rows(rows_ptr, None, None, rows, columns, mask, WIDTH).to(tl.float32)
        first += BLOCK_ROWS
    tl.store(out_ptr + expert.to(tl.int64) * WIDTH + columns, tl.sum(sums, 0), mask=columns < WIDTH)
