"""The logits' gradient with a basis: from q to v, and into the subspace. grad_logits.py continues from there."""

import triton
import triton.language as tl

from moe_fused.kernels.backward.grad_logits import MAX_SCALED_GRAD, TINY, BasisTerms, store_grad_logits
from moe_fused.kernels.backward.grad_outputs import GradOutputs, compute_grad_q, get_grad_q_scale
from moe_fused.kernels.memory.basis import load_basis_rows
from moe_fused.kernels.memory.chunks import load_chunk, store_chunk
from moe_fused.kernels.memory.tile import get_pointers, get_slot_indices
from moe_fused.kernels.numerics import FP16_SCALE, make_nan_if, reciprocal, slice_columns
from moe_fused.kernels.route.saved import RoutedTile
from moe_fused.kernels.stages.matmul import matmul_split
from moe_fused.kernels.stages.projection import RAW_SCALE, compute_raw_scores, get_reversed_start
from moe_fused.kernels.stages.status import is_invalid


@triton.jit
def compute_dense_grad_coords(
    routed: RoutedTile, mean: tl.tensor, grads: GradOutputs, terms: BasisTerms, meta: tl.constexpr, flags: tl.constexpr
) -> tl.tensor:
    """Return dLoss/dv @ U. Above the floor, dLoss/dv = 2v / Σv² · (dLoss/dq - mean), with mean = Σ q · dLoss/dq.

    The argument `mean` is the weights' part of that sum.
    """
    scored, status, tile = routed.scored, routed.status, routed.scored.tile
    layout: tl.constexpr = meta.tiling.chunk
    grad_scale, largest = get_grad_q_scale(grads, meta, flags), tl.zeros((meta.rows,), tl.float32)
    if flags.through_q:
        weighted = tl.zeros((meta.rows,), tl.float32)
        for start in range(0, meta.experts, layout.width):
            raw = compute_raw_scores(load_chunk(tile, start, layout, meta), start, layout, scored, meta)
            grad_probs = compute_grad_q(raw, scored, grads, start, None, meta, flags)
            weighted += tl.sum(raw * raw * grad_probs, 1)
            largest = tl.maximum(largest, tl.max(tl.abs(grad_probs), 1))
        mean += weighted * scored.inverse_norm * grad_scale

    # Even if dLoss/dq is all 0, `bound` must grow with `grad_scale`, or their ratio below would overflow.
    bound = tl.maximum(tl.maximum(largest, 1e-25) * tl.abs(grad_scale) + tl.abs(mean), TINY)
    inverse_length = tl.sqrt(scored.inverse_norm)
    unscale = bound * (inverse_length * (2 * RAW_SCALE / MAX_SCALED_GRAD))
    to_scaled = inverse_length * MAX_SCALED_GRAD
    factor, offset = (grad_scale / bound * to_scaled)[:, None], (mean / bound * to_scaled)[:, None]
    total = tl.zeros((meta.rows, meta.rank_block), tl.float32)
    for step in range(0, meta.experts, layout.width):
        start = get_reversed_start(step, layout, meta)
        chunk = load_chunk(tile, start, layout, meta)
        raw = compute_raw_scores(chunk, start, layout, scored, meta, floor=False)
        grad_probs = compute_grad_q(raw, scored, grads, start, None, meta, flags)
        grad_v = tl.where(raw > RAW_SCALE * meta.config.floor, raw * (grad_probs * factor - offset), 0.0)
        total = matmul_split(grad_v, chunk.basis.high, chunk.basis.low, total, meta)
        if flags.learns_basis or meta.inputs.complement:
            unscaled = tl.where(status.unroutable[:, None], 0.0, grad_v * unscale[:, None])
            store_chunk(terms.grad_v, tile, start, unscaled, layout, meta)
    return total * (unscale * (1 / FP16_SCALE))[:, None]


@triton.jit
def compute_sparse_grad_coords(
    routed: RoutedTile, grad_v: tl.tensor, terms: BasisTerms, meta: tl.constexpr, flags: tl.constexpr
) -> tl.tensor:
    """Return `grad_v` @ U for the weights' dLoss/dv [rows, slots], which reads only k basis rows per token."""
    tile, selected = routed.scored.tile, routed.selected
    total = tl.zeros((meta.rows, meta.rank_block), tl.float32)
    step: tl.constexpr = meta.tiling.slots_per_step
    for first in range(0, meta.top_k, step):  # as [step · rows, rank], so that one thread sums a token's slots
        factors = tl.reshape(tl.trans(slice_columns(grad_v, first, step)), (step * meta.rows,))
        experts = tl.reshape(tl.trans(slice_columns(selected.experts, first, step)), (step * meta.rows,))
        basis_rows = load_basis_rows(tile.basis.start, experts, tl.full(experts.shape, 1, tl.int1), meta)
        products = factors[:, None] * basis_rows
        total += tl.sum(tl.reshape(products, (step, meta.rows, meta.rank_block)), 0)
    if flags.learns_basis or meta.inputs.complement:
        rounds: tl.constexpr = meta.top_k if meta.inputs.has_replay else 1  # a replay can repeat an expert
        slots = get_slot_indices(meta.slots, meta)
        for round_index in range(rounds):
            tl.debug_barrier()
            pointers = get_pointers(terms.grad_v, tile, meta.experts, selected.experts)
            mask = (slots % rounds == round_index) & (slots < meta.top_k) & tile.in_bounds[:, None]
            tl.store(pointers, tl.load(pointers, mask) + grad_v, mask)
    return total


@triton.jit
def backward_projected(
    out: tl.tensor,
    routed: RoutedTile,
    grad_selected: tl.tensor,
    grads: GradOutputs,
    terms: BasisTerms,
    meta: tl.constexpr,
    flags: tl.constexpr,
) -> None:
    """`grad_selected` is dLoss / d ln s through the weights."""
    tile, status, selected = routed.scored.tile, routed.status, routed.selected
    # Unnormalized weights depend on Σv² and on Σs, through the sum of their gradients.
    through_sums = tl.zeros((meta.rows,), tl.float32) if meta.config.normalize else tl.sum(grad_selected, 1)
    above_floor = selected.raw > RAW_SCALE * meta.config.floor
    grad_v = tl.where(above_floor, grad_selected * (2 * RAW_SCALE.value * reciprocal(selected.raw, meta)), 0.0)
    grad_coords = tl.zeros((meta.rows, meta.rank_block), tl.float32)
    keeps_grad_v: tl.constexpr = flags.learns_basis or meta.inputs.complement
    if flags.through_q or keeps_grad_v or not meta.config.normalize:
        grad_coords += compute_dense_grad_coords(routed, through_sums, grads, terms, meta, flags)
    if flags.weights:
        grad_coords += compute_sparse_grad_coords(routed, grad_v, terms, meta, flags)
    grad_coords = tl.where(status.unroutable[:, None], 0.0, grad_coords)
    if flags.learns_basis:
        columns = tl.arange(0, meta.rank_block)[None, :]
        mask = (columns < meta.rank) & tile.in_bounds[:, None]
        tl.store(get_pointers(terms.grad_coords, tile, meta.rank, columns), grad_coords, mask)

    if meta.inputs.complement:
        tl.debug_barrier()  # other threads wrote dLoss/dv
    offset = make_nan_if(is_invalid(status))
    if meta.config.score != "softmax":
        offset -= through_sums
    store_grad_logits(out, routed.scored, grad_coords, offset, grads, terms, meta, flags)
