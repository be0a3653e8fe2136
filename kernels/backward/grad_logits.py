"""The last backward pass with a basis: from the subspace to x, and through p to the logits.

Since p = s / Σs, the gradient is dLoss / d ln s = p · (dLoss/dp - mean), with mean = Σ p · dLoss/dp. That sum covers
all experts, so it would need a separate pass before the first store. But it is nearly always negligible: it is the
derivative along p, and q is invariant to scaling p, except through eps and the floor.

The gradient is therefore first stored as if the mean were 0, while the mean is accumulated. Only if the mean is
significant for some token is the tile stored again, with that token's mean subtracted. The other tokens keep their
bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_fused.kernels.backward.grad_outputs import GradOutputs, add_z_loss
from moe_fused.kernels.memory.chunks import load_chunk, load_matrix_chunk, store_chunk
from moe_fused.kernels.memory.tile import Matrix, Tile
from moe_fused.kernels.numerics import FP16_SCALE, reciprocal_or_zero, reduce_any
from moe_fused.kernels.stages.projection import ScoredTile, expand_coords
from moe_fused.kernels.stages.scores import compute_relative_scores

# Before a matmul each token's gradient is scaled to at most this, which fits in fp16 for any loss scale.
MAX_SCALED_GRAD = tl.constexpr(16384.0)
TINY = tl.constexpr(1e-32)


class BasisTerms(NamedTuple):
    """Outputs for a learned basis. The host computes dLoss/dU = xᵀ @ grad_coords + grad_vᵀ @ coords.

    A projection with the complement also stores `grad_v`, for the last pass. If the logits' gradient is fp32, its
    buffer stores `grad_v` until the last pass overwrites it.
    """

    x: tl.tensor  # [tokens, experts]
    grad_v: tl.tensor  # [tokens, experts]: dLoss/dv
    grad_coords: tl.tensor  # [tokens, rank]


@triton.jit
def reload_chunk(pointer: tl.tensor, tile: Tile, start: tl.tensor, meta: tl.constexpr) -> tl.tensor:
    """Load a chunk that this program has stored."""
    matrix = Matrix(pointer + tile.first * meta.experts, tile.step * meta.experts, 1)
    return load_matrix_chunk(matrix, None, tile, start, meta.tiling.chunk, 0.0, meta)


@triton.jit
def write_gradient(
    out: tl.tensor,
    scored: ScoredTile,
    grad_coords: tl.tensor,
    offset: tl.tensor,
    grads: GradOutputs,
    terms: BasisTerms,
    meta: tl.constexpr,
    flags: tl.constexpr,
) -> tuple:
    """Store the gradient for dLoss / d ln s = p · (dLoss/dp - offset). Return the mean, and Σ |gradient|."""
    tile, stats = scored.tile, scored.stats
    layout: tl.constexpr = meta.tiling.chunk
    bound = tl.maximum(tl.max(tl.abs(grad_coords), 1), TINY)
    grad_coords *= (MAX_SCALED_GRAD.value / bound)[:, None]
    per_total = reciprocal_or_zero(stats.total, meta)
    unscale = bound * (per_total * (1 / (MAX_SCALED_GRAD * FP16_SCALE)))
    total, l1_norm = tl.zeros((meta.rows,), tl.float32), tl.zeros((meta.rows,), tl.float32)
    for start in range(0, meta.experts, layout.width):
        chunk = load_chunk(tile, start, layout, meta)
        grad_v = reload_chunk(terms.grad_v, tile, start, meta) if meta.inputs.complement else None
        score = compute_relative_scores(chunk.logits, stats, meta)
        squares = score.value * per_total[:, None] + meta.config.eps
        grad_x = (
            expand_coords(chunk, grad_coords, meta) * unscale[:, None]
        )  # divided by the total, which converts a score to p
        if meta.inputs.complement:
            grad_x = grad_v * per_total[:, None] - grad_x
        grad_log_s = score.value * (tl.rsqrt(squares) * grad_x - (offset * per_total)[:, None])
        grad = add_z_loss(grad_log_s * score.grad_of_log, chunk.logits, stats, grads, meta, flags)
        total += tl.sum(grad_log_s, 1)
        l1_norm += tl.sum(tl.abs(grad), 1)
        if meta.inputs.complement:
            tl.debug_barrier()  # all threads have read the chunk of `grad_v` that this may overwrite
        store_chunk(out, tile, start, grad, layout, meta)
        if flags.learns_basis:
            store_chunk(terms.x, tile, start, 2 * tl.sqrt(squares), layout, meta)
    return total + offset, l1_norm


@triton.jit
def subtract_mean(out: tl.tensor, scored: ScoredTile, mean: tl.tensor, meta: tl.constexpr) -> None:
    """Correct a gradient that was stored in fp32, in place and without a matmul."""
    tile = scored.tile
    layout: tl.constexpr = meta.tiling.chunk
    factor = (mean * reciprocal_or_zero(scored.stats.total, meta))[:, None]
    for start in range(0, meta.experts, layout.width):
        score = compute_relative_scores(load_chunk(tile, start, layout, meta).logits, scored.stats, meta)
        grad = reload_chunk(out, tile, start, meta)
        grad = tl.where(factor == 0, grad, grad - score.value * score.grad_of_log * factor)
        tl.debug_barrier()  # as in `write_gradient`
        store_chunk(out, tile, start, grad, layout, meta)


@triton.jit
def store_grad_logits(
    out: tl.tensor,
    scored: ScoredTile,
    grad_coords: tl.tensor,
    offset: tl.tensor,
    grads: GradOutputs,
    terms: BasisTerms,
    meta: tl.constexpr,
    flags: tl.constexpr,
) -> None:
    """`offset` [rows] is minus the gradient through Σs if the weights depend on Σs, and NaN for an invalid token."""
    mean, l1_norm = write_gradient(out, scored, grad_coords, offset, grads, terms, meta, flags)

    # Omitting the mean changes the gradient by at most |mean| · ‖p‖, and ‖p‖² is at most the largest p. The gradient's
    # norm is at least l1_norm / √E. The tolerance, relative to that norm, is the larger of 2e-5 and 1/16 of the dtype's
    # epsilon.
    stats = scored.stats
    tolerance: tl.constexpr = max(2e-5, 2.0 ** (-4 - out.dtype.element_ty.fp_mantissa_width))
    largest_s = tl.sum(compute_relative_scores(stats.max_logit[:, None], stats, meta).value, 1)
    significant = (
        tl.abs(mean) * tl.sqrt(largest_s * reciprocal_or_zero(stats.total, meta) * meta.experts) > tolerance * l1_norm
    )
    if reduce_any(significant, 0):
        mean = tl.where(significant, mean, 0.0)
        tl.debug_barrier()  # other threads wrote the gradient
        if out.dtype.element_ty == tl.float32:
            subtract_mean(out, scored, mean, meta)
        else:  # rounding to 16 bits may have lost the remainder after subtracting the mean
            write_gradient(out, scored, grad_coords, offset + mean, grads, terms, meta, flags)
