"""Reduces rows of partial sums (`SumsLayout` in buffers.py) for a range of experts."""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_fused.kernels.numerics import as_int32


class Totals(NamedTuple):
    probs: tl.tensor  # [experts, leaves]: Σq
    counts: tl.tensor  # [experts, 1]
    loss_counts: tl.tensor  # [experts, 1]: the counts for the balance loss
    scalars: tl.tensor  # the SUM_ values, and then the leaves' masses


@triton.jit
def reduce_rows(
    rows: tl.tensor, count: tl.tensor, first: tl.tensor, layout: tl.constexpr, block: tl.constexpr, meta: tl.constexpr
) -> Totals:
    """Sum `count` rows, `block.rows` per step, for the `block.experts` experts from `first` on."""
    size: tl.constexpr = block.experts * layout.leaf_block
    offsets = first * layout.leaf_block + tl.arange(0, size)[None, :]
    experts, lanes = first + tl.arange(0, block.experts)[None, :], tl.arange(0, layout.scalar_block)[None, :]
    probs, scalars = tl.zeros((block.rows, size), tl.float32), tl.zeros((block.rows, lanes.numel), tl.float32)
    counts = tl.zeros((block.rows, block.experts), tl.int64)
    plain_counts, indices = counts, tl.arange(0, block.rows)[:, None]
    while count > 0:
        pointers, mask = rows + indices * layout.width, indices < count
        probs += tl.load(pointers + offsets, mask & (offsets < meta.experts * layout.leaf_block), 0.0)
        scalars += tl.load(pointers + layout.scalars + lanes, mask, 0.0)
        counts += tl.load(as_int32(pointers) + layout.counts + experts, mask & (experts < meta.experts), 0)
        if meta.config.count_plain:
            plain_counts += tl.load(
                as_int32(pointers) + layout.plain_counts + experts, mask & (experts < meta.experts), 0
            )
        rows += block.rows * layout.width
        count -= block.rows
    probs, counts = tl.reshape(tl.sum(probs, 0), (block.experts, layout.leaf_block)), tl.sum(counts, 0)[:, None]
    loss_counts = tl.sum(plain_counts, 0)[:, None] if meta.config.count_plain else counts
    return Totals(probs, counts, loss_counts, tl.sum(scalars, 0))


@triton.jit
def get_scalar_total(totals: Totals, scalar_index: tl.constexpr) -> tl.tensor:
    """Return the total with the SUM_ index `scalar_index`."""
    return tl.sum(tl.where(tl.arange(0, totals.scalars.shape[0]) == scalar_index, totals.scalars, 0.0), 0)
