"""Controls which thread has which value of a `[rows, n]` chunk.

Triton derives the layout from the shape of a load, so a chunk is loaded as a *stack* of narrow strips. For example,
with 4 lanes per row that load 4 values each, an [8, 64] chunk is loaded as [32, 16]: columns 0-15 of all 8 rows, then
columns 16-31, and so on. Each row then lies in a few lanes of one warp, so one shuffle reduces several rows, and each
thread repeats the per-token arithmetic for only a few rows. Stacking and unstacking only rename registers.

With matmuls, the stack also matches the tensor cores' fragments, in which a warp has 16 rows and the 4 lanes of a row
alternate in pairs of columns. A lane loads more than one pair, so the columns of such a chunk contain the experts in
the order of `get_column_order`. Matmul operands and results then need no conversion through shared memory.
"""

import triton
import triton.language as tl


@triton.jit
def get_column_order(layout: tl.constexpr) -> tl.tensor:
    """Return the offset in memory [width] of each column of a chunk."""
    columns = tl.arange(0, layout.width)
    if layout.fragments:  # `|`, here and below: Triton 3.6 overestimates the alignment of the equivalent sum
        register, lane = columns // 8 * 2 | columns % 2, columns // 2 % 4
        columns = (register // layout.vector * 4 | lane) * layout.vector | register % layout.vector
    return columns


@triton.jit
def get_stack_offsets(pointer: tl.tensor, layout: tl.constexpr) -> tuple:
    """Return the row [stack] of each entry of a stack, and its columns [stack, strip] in that row.

    A lane loads at most 16 bytes per instruction, so a longer vector needs several strips. If 4 lanes have 8 fp32
    values each, the first strip is columns 0-3, 8-11, 16-19 and 24-27, and the second is the columns between them.
    """
    load: tl.constexpr = min(layout.vector, 128 // pointer.dtype.element_ty.primitive_bitwidth)
    loads: tl.constexpr = layout.vector // load
    entries = tl.arange(0, layout.width // (layout.lanes * load) * layout.rows)
    strip = tl.arange(0, layout.lanes * load)
    rows, step = entries % layout.rows, entries // layout.rows
    if layout.fragments and layout.lane_rows == 2:
        # A load assigns entries to warps 8 at a time, but the tensor cores give each warp 16 consecutive rows. For two
        # warps the entries are therefore rows 0-7, 16-23, 8-15, 24-31, so that the first warp gets rows 0-15.
        half, offset = rows // (layout.rows // 2), rows % (layout.rows // 2)
        rows = half * 8 | offset // 8 * 16 | rows % 8
    starts = step // loads * (layout.lanes * layout.vector) + step % loads * load
    if loads > 1:
        strip = strip // load * layout.vector + strip % load
    # Triton uses the widest load that the alignment allows, and derives the layout from it. Declaring an alignment of
    # exactly `load` gives a bf16 bias the same layout as fp32 logits.
    return rows, tl.multiple_of(starts[:, None] + strip[None, :], [1, load])


@triton.jit
def expand_to_stack(values: tl.tensor, entries: tl.constexpr, layout: tl.constexpr) -> tl.tensor:
    """Expand per-token `values` [rows] to one value per entry of a stack."""
    if layout.fragments and layout.lane_rows == 2:
        values = tl.reshape(tl.permute(tl.reshape(values, (layout.rows // 16, 2, 8)), (1, 0, 2)), (layout.rows,))
    return tl.reshape(tl.broadcast_to(values[None, :], (entries // layout.rows, layout.rows)), (entries,))


@triton.jit
def from_stack(stack: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    """Convert a loaded `stack` to the chunk [rows, width]."""
    strips: tl.constexpr = stack.shape[0] // layout.rows
    size: tl.constexpr = strips * stack.shape[1]
    vector: tl.constexpr = stack.shape[1] // layout.lanes
    if layout.fragments:
        values = tl.reshape(stack, (strips, layout.lane_rows, layout.rows // layout.lane_rows // 8, 8, 4, vector))
        values = tl.permute(values, (2, 1, 3, 0, 5, 4))
        values = tl.permute(tl.reshape(values, (layout.rows, size // 8, 2, 4)), (0, 1, 3, 2))
    else:
        loads: tl.constexpr = layout.vector // vector
        values = tl.reshape(stack, (strips // loads, loads, layout.rows, layout.lanes, vector))
        values = tl.permute(values, (2, 0, 3, 1, 4))
    return tl.reshape(values, (layout.rows, size))


@triton.jit
def to_stack(values: tl.tensor, strip: tl.constexpr, layout: tl.constexpr) -> tl.tensor:
    """Invert `from_stack`, for a store whose strips are `strip` values wide."""
    strips: tl.constexpr = values.shape[1] // strip
    vector: tl.constexpr = strip // layout.lanes
    if layout.fragments:
        stack = tl.permute(tl.reshape(values, (layout.rows, values.shape[1] // 8, 4, 2)), (0, 1, 3, 2))
        stack = tl.reshape(stack, (layout.rows // layout.lane_rows // 8, layout.lane_rows, 8, strips, vector, 4))
        stack = tl.permute(stack, (3, 1, 0, 2, 5, 4))
    else:
        loads: tl.constexpr = layout.vector // vector
        stack = tl.reshape(values, (layout.rows, strips // loads, layout.lanes, loads, vector))
        stack = tl.permute(stack, (1, 3, 0, 2, 4))
    return tl.reshape(stack, (strips * layout.rows, strip))
