"""From logits to scores s and probabilities p = s / Σs.

Sums use *relative* scores: the scores of logit - `shift`, which equal the true scores times a per-token constant. For
example, sigmoids of logits near -100 underflow, but those of logit + 78 have the same ratios, so neither 0/0 nor an
infinite gradient occurs. Only softmax also shifts large logits down.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_fused import limits
from moe_fused.kernels.memory.chunks import load_chunk
from moe_fused.kernels.memory.tile import Tile
from moe_fused.kernels.numerics import (
    INF,
    LN2,
    approximate_log2,
    compute_shifted_exp,
    exp,
    hide_from_compiler,
    reciprocal,
    reciprocal_or_zero,
    reduce_any,
    reduce_max_or_inf,
)

MASKED_LOGIT_THRESHOLD = tl.constexpr(limits.MASKED_LOGIT_THRESHOLD)
MAX_PROB = tl.constexpr(limits.MAX_PROB)
EXPONENTIAL_TAIL = tl.constexpr(-32 * LN2.value)  # below this logit (about -22) every score is an exponential
MAX_FUSED_SHIFT = tl.constexpr(4096.0)  # the largest |shift| for which one FMA is accurate


class ScoreValues(NamedTuple):
    """A score function's values at some logits. The compiler removes a field that the caller does not read."""

    value: tl.tensor
    grad_of_log: tl.tensor  # d ln s / d logit, before normalization


class ScoreStats(NamedTuple):
    """Per-token statistics over all experts, for any score function. Each is [rows], except `any_mask`."""

    threshold: tl.tensor  # a logit at or below this is masked; +inf for an unroutable token
    max_logit: tl.tensor
    total: tl.tensor  # the sum of the relative scores
    exp_total: tl.tensor  # Σ exp(logit - max_logit), for the z-loss
    needs_mask: tl.tensor  # unroutable, |max_logit| > MAX_FUSED_SHIFT, or (if detected) has a masked logit
    any_mask: tl.tensor  # scalar: whether any token of the tile needs the mask. Most tiles skip all tests for it


@triton.jit
def compute_score(logits: tl.tensor, shift: tl.tensor, meta: tl.constexpr) -> ScoreValues:
    """Evaluate the score function at logits - shift. reference/tokens.py has the same functions in PyTorch.

    Each must increase with the logit, be 0 at -inf with a finite `grad_of_log`, and be an exponential below
    EXPONENTIAL_TAIL. Except for softmax, its sum over 4,096 experts must fit in fp32 for all finite logits. "given" is
    not a score function: it marks `takagi(probs)`, whose input is already q.
    """
    if meta.config.score == "sigmoid":
        value = reciprocal(1.0 + compute_shifted_exp(-logits, -shift, meta), meta)
        return ScoreValues(value, 1.0 - value)
    elif meta.config.score == "sqrtsoftplus":
        # ln(1 + e) = 2 atanh(e / (2 + e)), whose series is accurate to 2e-8 for e ≤ 1.
        a = logits - shift
        e = exp(-tl.abs(a))
        inverse = reciprocal(2.0 + e, meta)
        z = e * inverse * e * inverse
        log_over_e = inverse * (2 + z * (2 / 3 + z * (2 / 5 + z * (2 / 7 + z * (2 / 9 + z * (2 / 11 + z * (2 / 13)))))))
        softplus = tl.maximum(a, 0.0) + e * log_over_e
        return ScoreValues(tl.sqrt(softplus), 0.5 * reciprocal((1.0 + e) * tl.where(a < 0, log_over_e, softplus), meta))
    else:
        tl.static_assert(meta.config.score == "softmax" or meta.config.score == "given", "the kernels lack this score")
        return ScoreValues(compute_shifted_exp(logits, shift, meta), 1.0)


@triton.jit
def compute_shift(max_logit: tl.tensor, meta: tl.constexpr) -> tl.tensor:
    """Return each token's shift. Except for softmax, a shift must leave all logits in the exponential tail."""
    return max_logit if meta.config.score == "softmax" else tl.minimum(max_logit - EXPONENTIAL_TAIL, 0.0)


@triton.jit
def compute_scores_near(logits: tl.tensor, best: tl.tensor, meta: tl.constexpr) -> tl.tensor:
    """Return the relative scores of `logits` whose maximum is `best` [rows, 1], without using `ScoreStats`."""
    shifted = (
        logits - best
        if meta.config.score == "softmax"
        else tl.where(best < EXPONENTIAL_TAIL, logits - best + EXPONENTIAL_TAIL, logits)
    )
    return compute_score(shifted, tl.zeros(best.shape, tl.float32), meta).value


@triton.jit
def apply_logit_mask(logits: tl.tensor, shift: tl.tensor, stats: ScoreStats, meta: tl.constexpr) -> tuple:
    """Return logits and a shift [rows, 1] with an unchanged difference, such that each masked logit scores 0.

    Most tiles need no work, because the exponential of a logit so far below the maximum underflows to 0. A tile with
    `any_mask` sets masked logits to -inf, and subtracts any shift that is too large for `compute_shifted_exp`.
    """
    large_shift = tl.where(tl.abs(shift) > MAX_FUSED_SHIFT, shift, 0.0)
    if stats.any_mask:
        unmasked = logits > hide_from_compiler(stats.threshold, meta)[:, None]
        logits = tl.where(unmasked, logits - hide_from_compiler(large_shift, meta)[:, None], -INF)
    return logits, (shift - large_shift)[:, None]


@triton.jit
def compute_relative_scores(logits: tl.tensor, stats: ScoreStats, meta: tl.constexpr) -> ScoreValues:
    logits, shift = apply_logit_mask(logits, compute_shift(stats.max_logit, meta), stats, meta)
    return compute_score(logits, shift, meta)


@triton.jit
def compute_exponentials(logits: tl.tensor, stats: ScoreStats, meta: tl.constexpr) -> tl.tensor:
    """Return exp(logit - max_logit), for any score function."""
    logits, shift = apply_logit_mask(logits, stats.max_logit, stats, meta)
    return compute_shifted_exp(logits, shift, meta)


@triton.jit
def compute_p(logits: tl.tensor, stats: ScoreStats, factor: tl.tensor, meta: tl.constexpr) -> tl.tensor:
    """Return p · `factor` [rows], which is 0 for a masked logit."""
    if meta.config.score == "given":
        return tl.where(logits > stats.threshold[:, None], logits, 0.0) * factor[:, None]
    else:
        return (
            compute_relative_scores(logits, stats, meta).value
            * (factor * reciprocal_or_zero(stats.total, meta))[:, None]
        )


@triton.jit
def compute_logsumexp(stats: ScoreStats, meta: tl.constexpr) -> tl.tensor:
    return stats.max_logit + LN2.value * approximate_log2(tl.maximum(stats.exp_total, 1.0), meta)


@triton.jit
def compute_score_scale(stats: ScoreStats, meta: tl.constexpr) -> tl.tensor:
    """Return the factor [rows] that converts a relative score to s."""
    if meta.config.score == "softmax":
        return reciprocal_or_zero(stats.total, meta)
    else:  # a shifted token's largest logit was moved to the tail's start
        zero = tl.zeros((meta.rows,), tl.float32)
        ratio = (
            compute_score(stats.max_logit, zero, meta).value / compute_score(zero + EXPONENTIAL_TAIL, zero, meta).value
        )
        return tl.where(stats.max_logit < EXPONENTIAL_TAIL, ratio, 1.0)


@triton.jit
def compute_block_maxima(logits: tl.tensor, meta: tl.constexpr) -> tl.tensor:
    """Return the largest logit of each candidate block."""
    block_size: tl.constexpr = meta.tiling.block_size
    return reduce_max_or_inf(tl.reshape(logits, (meta.rows, logits.shape[1] // block_size, block_size)), 2)


@triton.jit
def scan_logits(tile: Tile, meta: tl.constexpr) -> tuple:
    """Return each token's largest logit (+inf if it has a NaN or +inf), and whether it has a masked logit."""
    layout: tl.constexpr = meta.tiling.chunk if meta.tiling.block_size else meta.tiling.stats_chunk
    max_logit = tl.full((meta.rows,), -INF, tl.float32)
    lowest = tl.zeros((meta.rows,), tl.uint32)  # as unsigned integers, the most negative floats are the largest
    for start in range(0, meta.inputs.experts, layout.width):
        chunk = load_chunk(tile, start, layout, meta)
        logits = chunk.logits
        if meta.config.score == "given":
            logits = tl.where(((logits >= 0) & (logits <= MAX_PROB)) | ~chunk.valid[None, :], logits, INF)
        if meta.tiling.block_size and meta.topk.rank_by == "logit" and not meta.needs_total:
            # The compiler reuses these maxima for the candidate blocks. With `needs_total` that would force their
            # layout on the pass that sums the scores.
            logits = compute_block_maxima(logits, meta)
        max_logit = tl.maximum(max_logit, reduce_max_or_inf(logits, 1))
        if meta.detects_masked_logits:
            bits = tl.where(chunk.valid[None, :], chunk.logits, 0.0).to(tl.uint32, bitcast=True)
            lowest = tl.maximum(lowest, tl.max(bits, 1))
    return max_logit, lowest.to(tl.float32, bitcast=True) <= MASKED_LOGIT_THRESHOLD


@triton.jit
def compute_score_stats(
    tile: Tile, max_logit: tl.tensor, unroutable: tl.tensor, has_masked_logit: tl.tensor, meta: tl.constexpr
) -> ScoreStats:
    """Sum the scores. All logits of an unroutable token count as masked, so its NaN reaches no sum."""
    threshold, max_logit = tl.where(unroutable, INF, MASKED_LOGIT_THRESHOLD), tl.where(unroutable, 0.0, max_logit)
    needs_mask = has_masked_logit | unroutable | (tl.abs(max_logit) > MAX_FUSED_SHIFT)
    total, exp_total = tl.zeros((meta.rows,), tl.float32), tl.zeros((meta.rows,), tl.float32)
    partial_stats = ScoreStats(threshold, max_logit, total, exp_total, needs_mask, reduce_any(needs_mask, 0))
    if meta.needs_total:
        for start in range(0, meta.inputs.experts, meta.tiling.stats_chunk.width):
            logits = load_chunk(tile, start, meta.tiling.stats_chunk, meta).logits
            if meta.config.score == "given":
                total += tl.sum(tl.where(logits > threshold[:, None], logits, 0.0), 1)
            else:
                total += tl.sum(compute_relative_scores(logits, partial_stats, meta).value, 1)
                if meta.config.return_stats and meta.config.score != "softmax":
                    exp_total += tl.sum(compute_exponentials(logits, partial_stats, meta), 1)
    exp_total = total if meta.config.score == "softmax" else exp_total
    return ScoreStats(threshold, max_logit, total, exp_total, needs_mask, partial_stats.any_mask)
