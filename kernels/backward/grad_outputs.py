"""Combines a tile's incoming gradients into dLoss/dq for every expert, and adds the z-loss gradient."""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_fused.kernels.buffers import GRAD_ENTROPY, GRAD_SEQUENCE, GRAD_TABLE, GRAD_Z
from moe_fused.kernels.memory.chunks import load_matrix, load_matrix_chunk
from moe_fused.kernels.memory.tile import Matrix, Tile, get_slot_indices
from moe_fused.kernels.numerics import LN2, approximate_log2, reciprocal_or_zero
from moe_fused.kernels.stages.projection import ScoredTile, compute_q, is_unmasked
from moe_fused.kernels.stages.scores import ScoreStats, compute_exponentials, compute_logsumexp


class GradFlags(NamedTuple):
    """Which outputs have a gradient, and whether the backward pass also computes the terms of the basis's gradient."""

    weights: bool
    loss: bool
    probs: bool
    prob_sums: bool
    learns_basis: bool
    through_q: bool  # whether `loss`, `probs` or `prob_sums` is set, so that every expert has a dLoss/dq
    mixed: bool  # whether more than one of those three is set


class GradOutputs(NamedTuple):
    """The sources of dLoss/dq. `GradFlags` determines which fields are valid."""

    loss: tl.tensor  # [rows]: the gradient of `aux_loss`; 0 for an inactive token
    loss_grads: tl.tensor  # written by `finalize_kernel`: see buffers.py
    leaf: tl.tensor  # [rows]: each token's row of its table
    sequence: tl.tensor  # d balance / dq [experts] of the tile's sequence
    probs: Matrix | None  # the gradient of the returned probabilities
    prob_sums: tl.tensor  # [experts]: the gradient of their returned sums
    active: tl.tensor  # [rows]: 1 for a token that is in those sums, else 0


@triton.jit
def load_grad(
    matrix: Matrix, rows: tl.tensor, tile: Tile, start: tl.tensor, experts: tl.tensor, meta: tl.constexpr
) -> tl.tensor:
    """Load the chunk at `start`, or the selected `experts` if `start` is None. `rows=None` selects the tile's rows."""
    if start is not None:
        return load_matrix_chunk(matrix, rows, tile, start, meta.tiling.chunk, 0.0, meta)
    else:
        is_selected = get_slot_indices(meta.slots, meta) < meta.top_k
        return load_matrix(matrix, tile.rows if rows is None else rows, experts, is_selected, 0.0).to(tl.float32)


@triton.jit
def compute_grad_q(
    raw: tl.tensor,
    scored: ScoredTile,
    grads: GradOutputs,
    start: tl.tensor,
    experts: tl.tensor,
    meta: tl.constexpr,
    flags: tl.constexpr,
) -> tl.tensor:
    """Return dLoss/dq / `get_grad_q_scale`, for the chunk at `start` or for the selected `experts`. One is None."""
    tile, grad = scored.tile, tl.zeros(raw.shape, tl.float32)
    if flags.loss:
        has_table: tl.constexpr = meta.config.depth > 0 or not meta.config.sequence_length
        if has_table:
            table = Matrix(grads.loss_grads + GRAD_TABLE, meta.experts if meta.config.depth else 0, 1)
            grad = load_grad(table, grads.leaf, tile, start, experts, meta)
        if meta.config.sequence_length:
            term = load_grad(Matrix(grads.sequence, 0, 1), None, tile, start, experts, meta)
            if has_table or meta.config.entropy_weight or flags.mixed:
                term = grad + term * tl.load(grads.loss_grads + GRAD_SEQUENCE)
            grad = term
        if meta.config.entropy_weight:  # -(ln q + 1); the constant does not affect the logits' gradient
            factor = tl.load(grads.loss_grads + GRAD_ENTROPY) * LN2
            grad -= approximate_log2(compute_q(raw, scored, 1.0, meta) + 1e-30, meta) * factor
        if flags.mixed:
            grad *= grads.loss[:, None]
    if flags.prob_sums:
        term = load_grad(Matrix(grads.prob_sums, 0, 1), None, tile, start, experts, meta)
        grad = grad + term * grads.active[:, None] if flags.mixed else term
    if flags.probs:
        grad_output = load_grad(grads.probs, None, tile, start, experts, meta)
        grad_output = tl.where(
            is_unmasked(raw, scored.stats, meta), grad_output, 0.0
        )  # a loss on ln q has an infinite gradient at a masked logit
        grad = grad + grad_output if flags.mixed else grad_output
    return grad


@triton.jit
def get_grad_q_scale(grads: GradOutputs, meta: tl.constexpr, flags: tl.constexpr) -> tl.tensor:
    """Return the per-token factor [rows] that `compute_grad_q` omits, which saves a multiplication per expert."""
    if flags.mixed or flags.probs or not flags.through_q:
        return tl.full((meta.rows,), 1.0, tl.float32)
    elif flags.prob_sums:
        return grads.active
    elif meta.config.sequence_length and not (meta.config.depth or meta.config.entropy_weight):  # the only term
        return grads.loss * tl.load(grads.loss_grads + GRAD_SEQUENCE)
    else:
        return grads.loss


@triton.jit
def add_z_loss(
    grad: tl.tensor, logits: tl.tensor, stats: ScoreStats, grads: GradOutputs, meta: tl.constexpr, flags: tl.constexpr
) -> tl.tensor:
    """Add the z-loss gradient. It is a function of the logits, so it is added after the score's backward pass."""
    if flags.loss and meta.config.z_weight:
        factor = grads.loss * tl.load(grads.loss_grads + GRAD_Z) * compute_logsumexp(stats, meta)
        grad += (
            compute_exponentials(logits, stats, meta) * (factor * reciprocal_or_zero(stats.exp_total, meta))[:, None]
        )
    return grad
