"""The Fisher–Rao projection, and q with or without it: x = 2√(p + eps), v = max(U Uᵀ x, floor), q = v² / Σv².

An expert's *raw score* is the one value that determines its q, score and weight: v · RAW_SCALE with a basis, and its
logit otherwise. The same functions therefore apply to a chunk of experts and to a token's selected experts.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_fused.kernels.memory.basis import load_basis_rows
from moe_fused.kernels.memory.chunks import Chunk, gather_blocks, load_chunk
from moe_fused.kernels.memory.tile import Tile
from moe_fused.kernels.numerics import FP16_SCALE, INF, reciprocal_or_zero
from moe_fused.kernels.stages.matmul import matmul_split
from moe_fused.kernels.stages.scores import (
    MASKED_LOGIT_THRESHOLD,
    ScoreStats,
    compute_p,
    compute_relative_scores,
    compute_score,
    compute_score_scale,
)

RAW_SCALE = tl.constexpr(FP16_SCALE.value**2)  # the scale of a matmul of two scaled operands


class ScoredTile(NamedTuple):
    """A tile with the per-token values that are needed to compute any expert's score."""

    tile: Tile
    stats: ScoreStats
    coords: tl.tensor  # [rows, rank]: Uᵀx · FP16_SCALE
    inverse_norm: tl.tensor  # [rows]: 1 / Σ raw² with a basis, else 1 / Σ(p + eps); 0 for an unroutable token


@triton.jit
def invalidate_on_nan_basis(max_logit: tl.tensor, tile: Tile, meta: tl.constexpr) -> tl.tensor:
    """Return `max_logit`, or +inf (an invalid token) if the complement is NaN: see route/prepare_basis.py."""
    if meta.inputs.complement:
        max_logit = tl.where(tl.abs(tl.load(tile.basis.start)) < INF, max_logit, INF)
    return max_logit


@triton.jit
def get_reversed_start(step: tl.tensor, layout: tl.constexpr, meta: tl.constexpr) -> tl.tensor:
    """Return the first expert of a chunk, for a pass that iterates over the chunks in reverse.

    A tile's logits and a large basis together exceed the L1 cache. If consecutive passes alternate their direction,
    each starts with the chunks that the previous pass left in the cache.
    """
    return (meta.inputs.experts - 1) // layout.width * layout.width - step


@triton.jit
def expand_coords(chunk: Chunk, coords: tl.tensor, meta: tl.constexpr) -> tl.tensor:
    """Return coords @ Uᵀ · FP16_SCALE for one chunk."""
    zeros = tl.zeros(chunk.logits.shape, tl.float32)
    return matmul_split(coords, tl.trans(chunk.basis.high), tl.trans(chunk.basis.low), zeros, meta)


@triton.jit
def compute_scaled_x(logits: tl.tensor, stats: ScoreStats, meta: tl.constexpr) -> tl.tensor:
    """Return x · FP16_SCALE."""
    to_squares = (reciprocal_or_zero(stats.total, meta) * (4 * RAW_SCALE))[:, None]
    return tl.sqrt(compute_relative_scores(logits, stats, meta).value * to_squares + 4 * RAW_SCALE * meta.config.eps)


@triton.jit
def compute_raw_v(
    expanded: tl.tensor, logits: tl.tensor, stats: ScoreStats, meta: tl.constexpr, floor: tl.constexpr = True
) -> tl.tensor:
    """Return v · RAW_SCALE from `expanded` = U Uᵀ x · RAW_SCALE. With the complement V, U Uᵀ x is x - V Vᵀ x."""
    if meta.inputs.complement:
        expanded = compute_scaled_x(logits, stats, meta) * FP16_SCALE - expanded
    return tl.maximum(expanded, RAW_SCALE * meta.config.floor) if floor else expanded


@triton.jit
def compute_raw_scores(
    chunk: Chunk,
    start: tl.tensor,
    layout: tl.constexpr,
    scored: ScoredTile,
    meta: tl.constexpr,
    floor: tl.constexpr = True,
) -> tl.tensor:
    """Return the raw scores of `chunk`. `floor=False` suits a caller that discards scores at or below the floor.

    A projection usually needs the logits only to find masked ones. If `start` and `layout` are not None, the logits are
    loaded inside that rare branch, and the compiler removes the load of `chunk.logits`.
    """
    if meta.rank:
        v = compute_raw_v(expand_coords(chunk, scored.coords, meta), chunk.logits, scored.stats, meta, floor)
        if scored.stats.any_mask:
            logits = chunk.logits if start is None else load_chunk(scored.tile, start, layout, meta).logits
            v = tl.where(logits > scored.stats.threshold[:, None], v, 0.0)
        return tl.where(chunk.valid[None, :], v, 0.0)
    else:
        return chunk.logits


@triton.jit
def gather_raw_scores(experts: tl.tensor, count: tl.constexpr, scored: ScoredTile, meta: tl.constexpr) -> tl.tensor:
    """Return the raw scores of the first `count` of each token's `experts` [rows, slots]."""
    slots = tl.arange(0, experts.shape[1])[None, :]
    logits = gather_blocks(scored.tile.logits, scored.tile, tl.where(slots < count, experts, 0), 1, meta)
    if meta.rank:
        v = tl.zeros(experts.shape, tl.float32)
        for slot in range(count):
            expert = tl.sum(tl.where(slots == slot, experts, 0), 1)
            slot_v = tl.sum(
                load_basis_rows(scored.tile.basis.start, expert, scored.tile.in_bounds, meta) * scored.coords, 1
            )
            v = tl.where(slots == slot, slot_v[:, None], v)
        return tl.where(logits > MASKED_LOGIT_THRESHOLD, compute_raw_v(v * FP16_SCALE, logits, scored.stats, meta), 0.0)
    else:
        return logits


@triton.jit
def compute_v_bound(scored: ScoredTile, meta: tl.constexpr) -> tl.tensor:
    """Return an upper bound [rows] on the raw scores. U is orthonormal, so v ≤ |Uᵀx|, which is known before Σv²."""
    squares = tl.sum(scored.coords * scored.coords, 1)
    if meta.inputs.complement:  # |x|² - |Vᵀx|², with a margin for the rounding of that difference
        squares = 4.001 * RAW_SCALE * (1 + meta.experts * meta.config.eps) - squares
    return tl.sqrt(squares) * (1.01 * FP16_SCALE) + 2 * RAW_SCALE * meta.config.floor


@triton.jit
def is_unmasked(raw: tl.tensor, stats: ScoreStats, meta: tl.constexpr) -> tl.tensor:
    """Return whether each expert's logit is not masked. With a basis, a masked expert has the raw score 0."""
    return raw > (tl.maximum(stats.threshold, 0.0) if meta.rank else stats.threshold)[:, None]


@triton.jit
def compute_q(raw: tl.tensor, scored: ScoredTile, factor: tl.tensor, meta: tl.constexpr) -> tl.tensor:
    """Return q · `factor`. `factor` is a scalar or [rows], and is folded into the per-token normalization."""
    factor = (scored.inverse_norm if meta.config.fisher else tl.full((meta.rows,), 1.0, tl.float32)) * factor
    if meta.rank:
        return raw * (raw * factor[:, None])
    elif meta.config.fisher:
        shifted = compute_p(raw, scored.stats, factor, meta) + (factor * meta.config.eps)[:, None]
        return tl.where(is_unmasked(raw, scored.stats, meta), shifted, 0.0)
    else:
        return compute_p(raw, scored.stats, factor, meta)


@triton.jit
def compute_final_scores(raw: tl.tensor, scored: ScoredTile, meta: tl.constexpr) -> tl.tensor:
    """Return q · Σs. The result is valid only for unmasked experts."""
    stats = scored.stats
    if meta.config.fisher:
        score_sum = 1.0 if meta.config.score == "softmax" else stats.total * compute_score_scale(stats, meta)
        return compute_q(raw, scored, score_sum, meta)
    elif meta.config.score == "softmax":  # the compiler reuses the relative scores from the total
        return compute_relative_scores(raw, stats, meta).value * compute_score_scale(stats, meta)[:, None]
    else:
        return compute_score(raw, tl.zeros((meta.rows, 1), tl.float32), meta).value


@triton.jit
def attach_norm(scored: ScoredTile, norm: tl.tensor, meta: tl.constexpr) -> ScoredTile:
    inverse_norm = tl.where(scored.stats.threshold == MASKED_LOGIT_THRESHOLD, reciprocal_or_zero(norm, meta), 0.0)
    return ScoredTile(scored.tile, scored.stats, scored.coords, inverse_norm)


@triton.jit
def project_to_subsphere(tile: Tile, stats: ScoreStats, meta: tl.constexpr) -> ScoredTile:
    """Compute the coordinates Uᵀx and the norm Σv². If the top-k ranks v, the top-k computes the norm instead."""
    layout: tl.constexpr = meta.tiling.chunk
    coords, norm = tl.zeros((meta.rows, meta.rank_block), tl.float32), tl.zeros((meta.rows,), tl.float32)
    if meta.rank:
        for step in range(0, meta.experts, layout.width):
            chunk = load_chunk(tile, get_reversed_start(step, layout, meta), layout, meta)
            x = compute_scaled_x(chunk.logits, stats, meta)
            # Tensor cores round their accumulator towards zero, so the chunks are accumulated outside them.
            part = matmul_split(x, chunk.basis.high, chunk.basis.low, tl.zeros(coords.shape, tl.float32), meta)
            coords += part * (1 / FP16_SCALE)
    scored = ScoredTile(tile, stats, coords, norm)
    if meta.config.fisher and meta.topk.rank_by != "v":
        for start in range(0, meta.inputs.experts, layout.width):
            raw = compute_raw_scores(load_chunk(tile, start, layout, meta), start, layout, scored, meta)
            norm += tl.sum(raw * raw if meta.rank else tl.where(is_unmasked(raw, stats, meta), meta.config.eps, 0.0), 1)
    return attach_norm(scored, norm if meta.rank else 1.0 + norm, meta)
