"""Loads and stores tiles of a matrix whose rows are tokens or expert rows. Offsets are 64-bit.

Row indices and weights are loaded as vectors. Triton would load a [rows, 1] tensor once per column of a thread.
"""

import triton
import triton.language as tl


@triton.jit
def make_tile_mask(row_mask: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return the mask [rows, columns] of a tile."""
    return row_mask[:, None] & (columns < WIDTH)[None, :]


@triton.jit
def load_rows(
    pointer: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load a tile. Elements outside `mask` are 0 and are not read.

    The strides are None for a contiguous matrix. Triton only knows whether 16 divides a run-time stride, whereas the
    constant WIDTH enables 16-byte loads for every width that allows them.
    """
    if row_stride is None:
        offsets = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    else:
        offsets = rows.to(tl.int64)[:, None] * row_stride + columns.to(tl.int64)[None, :] * column_stride
    return tl.load(pointer + offsets, mask=mask, other=0)


@triton.jit
def store_rows(
    pointer: tl.tensor, rows: tl.tensor, columns: tl.tensor, values: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Store `values` in a contiguous matrix, rounded to its dtype."""
    tl.store(pointer + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], values, mask=mask)


@triton.jit
def load_weights(weights_ptr: tl.tensor, slots: tl.tensor, kept: tl.tensor) -> tl.tensor:
    """Return the weights [rows, 1] in fp32, with 0 for a slot that is not kept. Return 1 if `weights_ptr` is None."""
    if weights_ptr is None:
        return 1.0
    else:
        return tl.load(weights_ptr + slots, mask=kept, other=0.0).to(tl.float32)[:, None]


@triton.jit
def get_program_tile(
    program: tl.tensor, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, STEPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the rows and the first column of a program that processes STEPS blocks of columns.

    Consecutive programs process consecutive columns of the same rows.
    """
    SPAN: tl.constexpr = BLOCK_COLUMNS * STEPS
    PROGRAMS_PER_ROW: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    rows = program // PROGRAMS_PER_ROW * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    return rows, program % PROGRAMS_PER_ROW * SPAN
