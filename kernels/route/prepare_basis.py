"""Splits a large basis into fp16 parts once, before the forward kernel, instead of in every pass of every tile.

Above rank E/2 it prepares the complement V instead, since U Uᵀ x = x - V Vᵀ x and V has fewer columns. For that, a
`FisherRao` stores the completed orthogonal basis [U V], here `completed`. A basis can be overwritten without any Python
code noticing, so every call compares it with the stored U, and recomputes V if they differ. A basis that is no longer
orthonormal has no complement: V is filled with NaN, which makes every token invalid.
"""

import triton
import triton.language as tl

from moe_fused import limits
from moe_fused.kernels.memory.basis import store_prepared
from moe_fused.kernels.memory.tile import Matrix
from moe_fused.kernels.numerics import as_int32, make_nan_if

COLUMNS = tl.constexpr(16)  # columns per step
FRAME_PADDING = tl.constexpr(limits.COMPLETED_BASIS_PADDING)
TOLERANCE = tl.constexpr(limits.ORTHONORMAL_TOLERANCE)
ARRIVAL_INCREMENT = tl.constexpr(1 << 16)


@triton.jit
def get_column_block(matrix: Matrix, first: tl.tensor, end: tl.tensor, meta: tl.constexpr) -> tuple:
    """Return pointers [experts, COLUMNS] to the columns from `first` on, and the mask of those before `end`."""
    experts, columns = tl.arange(0, meta.expert_block)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    return matrix.start + (experts * matrix.row_stride + columns), (experts < meta.experts) & (columns < end)


@triton.jit
def copy_columns(basis: Matrix, completed: Matrix, rank: tl.constexpr, meta: tl.constexpr) -> tl.tensor:
    """Copy `basis` into `completed`, and return the squared norm [experts] of each row."""
    squares = tl.zeros((meta.expert_block,), tl.float32)
    for first in range(0, rank, COLUMNS):
        pointers, mask = get_column_block(basis, first, rank, meta)
        values = tl.load(pointers, mask, 0.0)
        tl.store(get_column_block(completed, first, rank, meta)[0], values, mask)
        squares += tl.sum(values * values, 1)
    return squares


@triton.jit
def is_orthonormal(basis: Matrix, rank: tl.constexpr, meta: tl.constexpr) -> tl.tensor:
    """Return whether UᵀU is the identity, within the tolerance that `FisherRao` applies to a new basis."""
    experts, violations = tl.arange(0, meta.expert_block), tl.zeros((COLUMNS,), tl.int32)
    for column in range(rank):
        vector = tl.load(basis.start + experts * basis.row_stride + column, experts < meta.experts, 0.0)
        for first in range(0, column + 1, COLUMNS):
            pointers, mask = get_column_block(basis, first, column + 1, meta)
            identity = (first + tl.arange(0, COLUMNS) == column).to(tl.float32)
            error = tl.sum(tl.load(pointers, mask, 0.0) * vector[:, None], 0) - identity
            violations |= tl.where(tl.abs(error) <= TOLERANCE, 0, 1)
    return tl.max(violations) == 0


@triton.jit
def complete_basis(basis: Matrix, completed: Matrix, rank: tl.constexpr, meta: tl.constexpr) -> None:
    """Complete `basis` by Gram–Schmidt.

    Each new column starts as the unit vector of the expert whose row has the smallest norm so far. That vector has the
    largest component outside the span of the earlier columns, so normalizing it is well conditioned.
    """
    experts, nan_if_invalid = tl.arange(0, meta.expert_block), make_nan_if(~is_orthonormal(basis, rank, meta))
    row_squares = tl.where(experts < meta.experts, copy_columns(basis, completed, rank, meta), 2.0)
    for column in range(rank, meta.experts):
        tl.debug_barrier()  # other threads wrote the columns so far
        vector = (experts == tl.min(tl.where(row_squares == tl.min(row_squares), experts, meta.experts))).to(tl.float32)
        for _ in range(2):  # the second pass removes the rounding error of the first
            for first in range(0, column, COLUMNS):
                pointers, mask = get_column_block(completed, first, column, meta)
                earlier = tl.load(pointers, mask, 0.0)
                vector -= tl.sum(earlier * tl.sum(earlier * vector[:, None], 0)[None, :], 1)
        vector *= tl.rsqrt(tl.sum(vector * vector))
        tl.store(
            completed.start + experts * completed.row_stride + column, vector + nan_if_invalid, experts < meta.experts
        )
        row_squares += vector * vector
    tl.debug_barrier()


@triton.jit
def compare_rows(basis: Matrix, completed: Matrix, rank: tl.constexpr, meta: tl.constexpr) -> tl.tensor:
    """Return an elementwise mask of where the bits of `basis` and `completed` differ, in this program's rows."""
    rows: tl.constexpr = meta.tiling.prepared_rows
    experts = tl.program_id(0) * rows + tl.arange(0, rows)[:, None]
    columns = tl.arange(0, triton.next_power_of_2(rank))[None, :]
    mask = (experts < meta.experts) & (columns < rank)
    current = tl.load(as_int32(basis.start) + (experts * basis.row_stride + columns), mask, 0)
    return current != tl.load(as_int32(completed.start) + (experts * completed.row_stride + columns), mask, 0)


@triton.jit
def prepare_basis_kernel(basis: tl.tensor, completed: tl.tensor, prepared: tl.tensor, meta: tl.constexpr) -> None:
    """Prepare `meta.tiling.prepared_rows` experts per program. The number of programs is a power of two."""
    index, programs = tl.program_id(0), tl.num_programs(0)
    if meta.inputs.complement:
        rank: tl.constexpr = meta.experts - meta.rank
        stride: tl.constexpr = meta.experts + FRAME_PADDING
        current, stored = Matrix(basis, rank, 1), Matrix(completed, stride, 1)
        differs = compare_rows(current, stored, rank, meta)
        store_prepared(prepared, completed + rank, stride, index, programs, meta)

        # The padding of `completed` contains a counter. Its high 16 bits count finished programs, and are not reset
        # between calls. Its low 16 bits count the programs that found a difference. If there was one, the last program
        # of this call recomputes the complement and prepares all of it again.
        counter, increment = as_int32(completed) + meta.experts, tl.max(differs.to(tl.int32)) + ARRIVAL_INCREMENT
        tl.debug_barrier()
        total = tl.atomic_add(counter, increment, sem="acq_rel") + increment
        if (total & ((programs - 1) * ARRIVAL_INCREMENT) == 0) & (total & (ARRIVAL_INCREMENT - 1) != 0):
            tl.store(counter, 0)
            complete_basis(current, stored, rank, meta)
            store_prepared(prepared, completed + rank, stride, 0 * index, 1, meta)
    else:
        store_prepared(prepared, basis, meta.rank, index, programs, meta)
