"""Loads the basis. Every call splits it into high and low fp16 parts again, so no cached copy can become stale.

Each call writes a *prepared* copy: [experts, rank_block] in fp32, followed by the high parts and the low parts. The
backward pass reads only that copy, so later changes to the module's tensor do not affect it. The forward pass reads the
copy if the basis is large (`meta.inputs.prepared`), and otherwise splits the module's tensor inline.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_fused.kernels.numerics import FP16_SCALE, split_fp16


class Basis(NamedTuple):
    start: tl.tensor
    high: tl.tensor  # [n, rank] fp16: high + low is the chunk's basis rows · FP16_SCALE
    low: tl.tensor


@triton.jit
def get_split_pointers(prepared: tl.tensor, meta: tl.constexpr) -> tuple:
    """Return the pointers to the high parts and to the low parts."""
    high = (prepared + meta.experts * meta.rank_block).to(tl.pointer_type(tl.float16))
    return high, high + meta.experts * meta.rank_block


@triton.jit
def store_prepared(
    prepared: tl.tensor,
    source: tl.tensor,
    row_stride: tl.constexpr,
    index: tl.tensor,
    programs: tl.tensor,
    meta: tl.constexpr,
) -> None:
    """Write row blocks `index`, `index + programs`, … of the prepared copy of `source`."""
    rows: tl.constexpr = meta.tiling.prepared_rows
    high_start, low_start = get_split_pointers(prepared, meta)
    first, columns = index * rows, tl.arange(0, meta.rank_block)[None, :]
    while first < meta.experts:
        experts = first + tl.arange(0, rows)[:, None]
        valid, offsets = experts < meta.experts, experts * meta.rank_block + columns
        values = tl.load(source + (experts * row_stride + columns), valid & (columns < meta.rank), 0.0).to(tl.float32)
        high, low = split_fp16(values * FP16_SCALE)
        tl.store(prepared + offsets, values, valid)
        tl.store(high_start + offsets, high, valid)
        tl.store(low_start + offsets, low, valid)
        first += programs * rows


@triton.jit
def load_basis_rows(basis: tl.tensor, experts: tl.tensor, valid: tl.tensor, meta: tl.constexpr) -> tl.tensor:
    """Return the basis rows [n, rank_block] of `experts`, with 0 where `valid` is false."""
    width: tl.constexpr = meta.rank_block if meta.inputs.prepared else meta.rank
    columns = tl.arange(0, meta.rank_block)[None, :]
    return tl.load(basis + columns + experts[:, None].to(tl.int64) * width, valid[:, None] & (columns < width), 0.0)


@triton.jit
def load_basis(basis: tl.tensor, experts: tl.tensor, valid: tl.tensor, meta: tl.constexpr) -> Basis:
    if meta.inputs.prepared:
        high_start, low_start = get_split_pointers(basis, meta)
        high, low = load_basis_rows(high_start, experts, valid, meta), load_basis_rows(low_start, experts, valid, meta)
    elif meta.rank:
        high, low = split_fp16(load_basis_rows(basis, experts, valid, meta).to(tl.float32) * FP16_SCALE)
    else:
        high, low = experts, experts
    return Basis(basis, high, low)
