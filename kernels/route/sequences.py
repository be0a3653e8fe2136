"""Computes each sequence's balance loss from its tiles' sums, in additional programs of `finalize_kernel`.

With balance_scope="sequence", each sequence is normalized by its own active tokens. With "interleaved", as in Megatron,
all B sequences are normalized by the same length, ⌊active tokens / B⌋, which only `average_sequences` knows.
"""

import triton
import triton.language as tl

from moe_fused.kernels.buffers import SUM_SELECTIONS, SUM_TOKENS
from moe_fused.kernels.numerics import reciprocal_or_zero
from moe_fused.kernels.route.totals import get_scalar_total, reduce_rows

TERMS_BLOCK = tl.constexpr(256)


@triton.jit
def compute_sequence_balance(
    tile_sums: tl.tensor,
    tiles: tl.tensor,
    index: tl.tensor,
    sequence_loss_sums: tl.tensor,
    sequence_grads: tl.tensor,
    meta: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Store d balance / dq for `block.experts` experts of one sequence, which has `tiles` tiles.

    Row `index` of `sequence_loss_sums` receives these experts' part of the loss, and a flag. The flag is 1 only in the
    first part of a sequence that the mean includes, so the sum of the flags is the number of such sequences.
    """
    layout: tl.constexpr = meta.sums.tile
    parts: tl.constexpr = triton.cdiv(meta.experts, block.experts)
    sequence, first = (index // parts).to(tl.int64), index % parts * block.experts
    totals = reduce_rows(tile_sums + sequence * tiles * layout.width, tiles, first, layout, block, meta)
    tokens, selections = get_scalar_total(totals, SUM_TOKENS), get_scalar_total(totals, SUM_SELECTIONS)
    if meta.config.balance_scope == "interleaved":
        per_selection, is_included = 1.0, first == 0
    else:
        per_selection = reciprocal_or_zero(selections, meta) * reciprocal_or_zero(tokens, meta)
        is_included = (tokens > 0) & (first == 0)
    load, experts = totals.loss_counts.to(tl.float32) * meta.experts, first + tl.arange(0, block.experts)[:, None]
    grad = (load - selections) * per_selection  # minus its mean, as in finalize.py
    tl.store(sequence_grads + sequence * meta.experts + experts, grad, experts < meta.experts)
    row = sequence_loss_sums + 2 * index.to(tl.int64)
    tl.store(row, tl.sum(load * totals.probs) * per_selection)
    tl.store(row + 1, tl.where(is_included, 1.0, 0.0))


@triton.jit
def average_sequences(sequence_loss_sums: tl.tensor, rows: tl.tensor, tokens: tl.tensor, meta: tl.constexpr) -> tuple:
    """Return the mean balance loss, and the factor that converts the sum of `sequence_loss_sums` to it."""
    totals = tl.zeros((TERMS_BLOCK, 2), tl.float32)
    start = rows * 0
    while start < rows:
        indices = start + tl.arange(0, TERMS_BLOCK)[:, None]
        totals += tl.load(
            sequence_loss_sums + 2 * indices + tl.arange(0, 2)[None, :], indices < rows, 0.0, volatile=True
        )
        start += TERMS_BLOCK
    balance, count = tl.split(tl.sum(totals, 0))
    per_sequence = reciprocal_or_zero(count, meta)
    if meta.config.balance_scope == "interleaved":
        length = tl.maximum(tokens.to(tl.int32) // tl.maximum(count.to(tl.int32), 1), 1).to(tl.float32)
        per_sequence /= length * length * meta.top_k
    return balance * per_sequence, per_sequence
