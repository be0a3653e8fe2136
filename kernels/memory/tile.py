"""A tile: the tokens that a program processes together, and their addresses."""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_fused.kernels.memory.basis import Basis, load_basis
from moe_fused.kernels.memory.layout import get_column_order


class Matrix(NamedTuple):
    """A strided [rows, experts] tensor."""

    start: tl.tensor
    row_stride: tl.tensor
    expert_stride: tl.tensor


class Tile(NamedTuple):
    first: tl.tensor  # the first token, int64. It is added to scalar pointers, so offsets in a tile are 32-bit
    rows: tl.tensor  # [rows] relative to `first`. Rows past the end repeat the last token, so loads need no mask
    in_bounds: tl.tensor  # [rows]: not past the end
    last: tl.tensor  # the last row that is in bounds
    logits: Matrix
    width: tl.tensor  # experts
    basis: Basis  # with the first chunk's rows, so that a single chunk is loaded only once
    bias: Matrix
    step: tl.tensor  # row r is token first + r · step: see `get_token_step`


@triton.jit
def make_strided_matrix(
    pointer: tl.tensor, first: tl.tensor, step: tl.tensor, token_stride: tl.tensor, expert_stride: tl.tensor
) -> Matrix:
    row_stride = tl.cast(token_stride, tl.int64) * step
    return Matrix(pointer + first * token_stride, row_stride, tl.cast(expert_stride, tl.int64))


@triton.jit
def make_tile(
    first: tl.tensor,
    end: tl.tensor,
    logits: tl.tensor,
    token_stride: tl.tensor,
    expert_stride: tl.tensor,
    width: tl.tensor,
    basis: tl.tensor,
    bias: tl.tensor,
    meta: tl.constexpr,
    step: tl.tensor = 1,
) -> Tile:
    rows = tl.arange(0, meta.rows)
    last = tl.minimum(end - first, meta.rows).to(tl.int32) - 1
    basis, bias = logits if basis is None else basis, logits if bias is None else bias  # a tuple cannot return None
    if meta.inputs.contiguous:  # constants tell the compiler the alignment
        matrix = Matrix(logits + first * meta.experts, step * meta.experts, 1)
    else:
        matrix = make_strided_matrix(logits, first, step, token_stride, expert_stride)
    width = meta.experts if meta.experts else width
    experts = get_column_order(meta.tiling.chunk)
    first_rows = load_basis(basis, experts, experts < width, meta)
    return Tile(first, tl.minimum(rows, last), rows <= last, last, matrix, width, first_rows, Matrix(bias, 0, 1), step)


@triton.jit
def get_pointers(pointer: tl.tensor, tile: Tile, width: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Return pointers to `columns` ([1, n] or [rows, n]) of the tile's rows in a contiguous [tokens, width] tensor."""
    return pointer + tile.first * width + (tile.rows[:, None] * tile.step * width + columns)


@triton.jit
def get_column_pointers(pointer: tl.tensor, tile: Tile, width: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return pointers [rows] to column `index` of the tile's rows in a contiguous [tokens, width] tensor."""
    return pointer + tile.first * width + (tile.rows * tile.step * width + index)


@triton.jit
def get_slot_indices(slots: tl.constexpr, meta: tl.constexpr) -> tl.tensor:
    """Return [rows, slots] with 0, 1, 2, … in every row. A slot contains one of a token's selected experts."""
    return tl.broadcast_to(tl.arange(0, slots)[None, :], (meta.rows, slots))


@triton.jit
def get_token_step(num_tokens: tl.tensor, sequence_length: tl.tensor, meta: tl.constexpr) -> tl.tensor:
    """Return the distance between a sequence's consecutive tokens: B for the B interleaved sequences of [S, B, E]."""
    if meta.config.balance_scope == "interleaved":
        return tl.cast(num_tokens, tl.int64) // sequence_length
    else:
        return 1


@triton.jit
def get_tile_bounds(index: tl.tensor, num_tokens: tl.tensor, sequence_length: tl.tensor, meta: tl.constexpr) -> tuple:
    """Return tile `index`'s first token, that token plus the number of tokens left for the tile, and its sequence.

    With a per-sequence balance loss, no tile spans two sequences.
    """
    if meta.config.sequence_length:
        tiles = tl.cdiv(sequence_length, meta.rows).to(tl.int32)
        sequence = index.to(tl.int32) // tiles  # grid indices fit in 32 bits, and 64-bit division is slow
        position = (index - sequence * tiles) * meta.rows
        if meta.config.balance_scope == "interleaved":
            first = position * get_token_step(num_tokens, sequence_length, meta) + sequence
        else:
            first = position + sequence.to(tl.int64) * sequence_length
        return first, first + sequence_length - position, sequence
    else:
        return index * meta.rows, num_tokens, 0
