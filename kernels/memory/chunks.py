"""Loads and stores a tile's rows one chunk of experts at a time, which bounds the register usage."""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_fused.kernels.memory.basis import Basis, load_basis
from moe_fused.kernels.memory.layout import expand_to_stack, from_stack, get_column_order, get_stack_offsets, to_stack
from moe_fused.kernels.memory.tile import Matrix, Tile
from moe_fused.kernels.numerics import INF


class Chunk(NamedTuple):
    experts: tl.tensor  # [n]
    valid: tl.tensor  # [n]: not padding
    logits: tl.tensor  # [rows, n] fp32, -inf in the padding. The compiler removes the load if it is unused
    bias: tl.tensor  # [rows, n], loaded like the logits so that both have the same layout
    basis: Basis


@triton.jit
def is_valid_expert(tile: Tile, experts: tl.tensor, layout: tl.constexpr, meta: tl.constexpr) -> tl.tensor:
    if meta.experts and meta.experts % layout.width == 0:
        return tl.full(experts.shape, 1, tl.int1)
    else:
        return experts < tile.width


@triton.jit
def load_matrix(
    matrix: Matrix, rows: tl.tensor, experts: tl.tensor, valid: tl.tensor, other: tl.constexpr
) -> tl.tensor:
    """Load matrix[rows, experts]. `experts` is [1, n] if all rows use the same columns, else [rows, n]."""
    offsets = rows[:, None] * matrix.row_stride + experts * matrix.expert_stride
    return tl.load(matrix.start + offsets, valid, other)


@triton.jit
def load_matrix_chunk(
    matrix: Matrix,
    rows: tl.tensor,
    tile: Tile,
    start: tl.tensor,
    layout: tl.constexpr,
    other: tl.constexpr,
    meta: tl.constexpr,
) -> tl.tensor:
    """Load the fp32 chunk [rows, width] at column `start`. `rows=None` selects the tile's own rows."""
    tile_rows, columns = get_stack_offsets(matrix.start, layout)
    rows = tl.minimum(tile_rows, tile.last) if rows is None else expand_to_stack(rows, tile_rows.shape[0], layout)
    experts = start + columns
    stack = load_matrix(matrix, rows, experts, is_valid_expert(tile, experts, layout, meta), other)
    return from_stack(stack, layout).to(tl.float32)


@triton.jit
def gather_blocks(
    matrix: Matrix, tile: Tile, blocks: tl.tensor, block_size: tl.constexpr, meta: tl.constexpr
) -> tl.tensor:
    """Gather each row's `blocks` [rows, n] of `block_size` consecutive experts, as [rows, block_size · n] in fp32.

    The first value of every block comes first: blocks 5 and 2 of size 4 give experts 20, 8, 21, 9, 22, 10, 23, 11. With
    `block_size` = 1 this is an ordinary gather.

    The lane that has a block's index should also load the block, so that no value moves between threads. Triton assigns
    a load's entries to threads round-robin. The entries are therefore ordered as [parts, steps, rows, lanes], where the
    last two axes identify the thread. A thread loads `steps` blocks, each in `parts` loads of at most 16 bytes.
    """
    lanes: tl.constexpr = min(meta.tiling.chunk.lanes, blocks.shape[1])
    steps: tl.constexpr = blocks.shape[1] // lanes
    load: tl.constexpr = min(block_size, 128 // matrix.start.dtype.element_ty.primitive_bitwidth)
    parts: tl.constexpr = block_size // load
    entries = tl.arange(0, parts * blocks.numel)
    part, row = entries // blocks.numel, tl.minimum(entries // lanes % meta.rows, tile.last)
    indices = tl.permute(tl.reshape(blocks, (meta.rows, steps, lanes)), (1, 0, 2))[None, :, :, :]
    indices = tl.reshape(tl.broadcast_to(indices, (parts, steps, meta.rows, lanes)), entries.shape)
    columns = (indices * block_size + part * load)[:, None] + tl.arange(0, load)[None, :]
    values = load_matrix(matrix, row, columns, None, None)
    values = tl.reshape(values.to(tl.float32), (parts, steps, meta.rows, lanes, load))
    values = tl.permute(values, (2, 0, 4, 1, 3))  # [rows, index in the block (parts, load), block (steps, lanes)]
    return tl.reshape(values, (meta.rows, block_size * steps * lanes))


@triton.jit
def load_chunk(tile: Tile, start: tl.tensor, layout: tl.constexpr, meta: tl.constexpr) -> Chunk:
    experts = start + get_column_order(layout)
    logits = load_matrix_chunk(tile.logits, None, tile, start, layout, -INF, meta)
    bias = load_matrix_chunk(tile.bias, None, tile, start, layout, -INF, meta) if meta.inputs.has_bias else logits
    valid = is_valid_expert(tile, experts, layout, meta)
    is_single_chunk: tl.constexpr = meta.inputs.experts <= layout.width and layout.width == meta.tiling.chunk.width
    basis = tile.basis if is_single_chunk else load_basis(tile.basis.start, experts, valid, meta)
    return Chunk(experts, valid, logits, bias, basis)


@triton.jit
def store_chunk(
    pointer: tl.tensor, tile: Tile, start: tl.tensor, values: tl.tensor, layout: tl.constexpr, meta: tl.constexpr
) -> None:
    """Store `values` at column `start` of the tile's rows in a contiguous [tokens, experts] tensor."""
    rows, columns = get_stack_offsets(pointer, layout)
    experts = start + columns
    pointers = pointer + tile.first * tile.width + (rows[:, None] * tile.step * tile.width + experts)
    stack = to_stack(values.to(pointer.dtype.element_ty), columns.shape[1], layout)
    tl.store(pointers, stack, (rows <= tile.last)[:, None] & is_valid_expert(tile, experts, layout, meta))
