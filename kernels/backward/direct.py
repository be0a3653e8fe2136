"""The logits' gradient without a basis, where each q depends only on its own p."""

import triton
import triton.language as tl

from moe_fused.kernels.backward.grad_outputs import GradOutputs, add_z_loss, compute_grad_q, get_grad_q_scale
from moe_fused.kernels.buffers import GRAD_TABLE
from moe_fused.kernels.memory.chunks import load_chunk, load_matrix_chunk, store_chunk
from moe_fused.kernels.memory.tile import Matrix, get_pointers, get_slot_indices
from moe_fused.kernels.numerics import make_nan_if, reciprocal_or_zero
from moe_fused.kernels.route.saved import RoutedTile
from moe_fused.kernels.stages.scores import compute_p, compute_relative_scores, compute_score
from moe_fused.kernels.stages.status import is_invalid


@triton.jit
def backward_direct(
    out: tl.tensor,
    routed: RoutedTile,
    grad_selected: tl.tensor,
    grads: GradOutputs,
    meta: tl.constexpr,
    flags: tl.constexpr,
) -> None:
    """Store the dense gradient of all experts, then overwrite the k selected experts with their full gradient.

    The dense part is dLoss / d ln s = p · (dLoss/dp - mean), with mean = Σ p · dLoss/dp. `grad_selected` is the
    weights' contribution to dLoss / d ln s.
    """
    scored, status, selected = routed
    tile, stats = scored.tile, scored.stats
    config: tl.constexpr = meta.config
    layout: tl.constexpr = meta.tiling.chunk
    # Whether unselected experts get a gradient. The weights give them one only if they depend on Σs.
    through_sum: tl.constexpr = config.fisher or (config.score == "softmax" and not config.normalize)
    dense: tl.constexpr = flags.through_q or through_sum
    per_total = reciprocal_or_zero(stats.total, meta)
    # relative score · `compute_grad_q` · factor = p · dLoss/dp. With `fisher`, q is (p + eps) times a constant.
    factor = get_grad_q_scale(grads, meta, flags) * per_total * (scored.inverse_norm if config.fisher else 1.0)

    mean = tl.zeros((meta.rows,), tl.float32)
    if flags.weights and dense:
        # An unnormalized weight is q · Σs. The first term below is the path through Σs, which softmax lacks, and the
        # last is the path through the sum that normalizes q. Without `fisher` the two cancel.
        if config.score != "softmax" and not config.normalize:
            mean -= tl.sum(grad_selected, 1)
        if config.fisher:
            p = compute_p(selected.raw, stats, tl.full((meta.rows,), 1.0, tl.float32), meta)
            grad_selected *= p / (p + config.eps)
        if config.fisher or not config.normalize:
            mean += tl.sum(grad_selected, 1)
    if flags.through_q:
        for start in range(0, meta.inputs.experts, layout.width):
            logits = load_chunk(tile, start, layout, meta).logits
            grad_probs = compute_grad_q(logits, scored, grads, start, None, meta, flags)
            mean += tl.sum(compute_relative_scores(logits, stats, meta).value * grad_probs, 1) * factor

    nan_if_invalid = make_nan_if(is_invalid(status))[:, None]
    offset = (mean * per_total)[:, None] + nan_if_invalid
    for start in range(0, meta.inputs.experts, layout.width):
        if dense:
            logits = load_chunk(tile, start, layout, meta).logits
            score = compute_relative_scores(logits, stats, meta)
            grad_probs = compute_grad_q(logits, scored, grads, start, None, meta, flags)
            grad = score.value * (grad_probs * factor[:, None] - offset) * score.grad_of_log
            grad = add_z_loss(grad, logits, stats, grads, meta, flags)
        else:
            grad = tl.broadcast_to(nan_if_invalid, (meta.rows, layout.width))
        store_chunk(out, tile, start, grad, layout, meta)

    if flags.weights:
        if meta.inputs.has_replay:  # every copy of a repeated expert writes the sum of them all
            same = selected.experts[:, :, None] == selected.experts[:, None, :]
            grad_selected = tl.sum(tl.where(same, grad_selected[:, None, :], 0.0), 2)
        if dense:
            grad_q_selected = compute_grad_q(selected.raw, scored, grads, None, selected.experts, meta, flags)
            grad_selected += compute_relative_scores(selected.raw, stats, meta).value * (
                grad_q_selected * factor[:, None] - offset
            )
        grad_total = grad_selected * compute_score(selected.raw, tl.zeros((meta.rows, 1), tl.float32), meta).grad_of_log
        grad_total = add_z_loss(grad_total, selected.raw, stats, grads, meta, flags)
        grad_total = tl.where(selected.raw > stats.threshold[:, None], grad_total, nan_if_invalid).to(
            out.dtype.element_ty
        )
        tl.debug_barrier()  # other threads wrote these elements above
        mask = (get_slot_indices(meta.slots, meta) < meta.top_k) & tile.in_bounds[:, None]
        tl.store(get_pointers(out, tile, meta.experts, selected.experts), grad_total, mask)


@triton.jit
def backward_given(out: tl.tensor, routed: RoutedTile, grads: GradOutputs, meta: tl.constexpr) -> None:
    """Store the gradient of `takagi(probs)`: the leaf's row of the table, plus the path through the leaf's mass."""
    tile = routed.scored.tile
    layout: tl.constexpr = meta.tiling.chunk
    table = Matrix(grads.loss_grads + GRAD_TABLE, meta.experts, 1)
    grad_mass = make_nan_if(is_invalid(routed.status))
    for start in range(0, meta.experts, layout.width):
        grad_mass += tl.sum(load_matrix_chunk(table, grads.leaf + meta.sums.leaves, tile, start, layout, 0.0, meta), 1)
    for start in range(0, meta.experts, layout.width):
        grad = load_matrix_chunk(table, grads.leaf, tile, start, layout, 0.0, meta) + grad_mass[:, None]
        store_chunk(out, tile, start, grad * grads.loss[:, None], layout, meta)
