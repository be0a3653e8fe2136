"""The backward pass: computes the logits' gradient, and adds the batch's statistics to the modules' accumulators."""

import triton
import triton.language as tl

from moe_fused.kernels.backward.direct import backward_direct, backward_given
from moe_fused.kernels.backward.grad_logits import BasisTerms
from moe_fused.kernels.backward.grad_outputs import GradOutputs
from moe_fused.kernels.backward.projected import backward_projected
from moe_fused.kernels.memory.chunks import load_matrix
from moe_fused.kernels.memory.tile import (
    get_slot_indices,
    get_tile_bounds,
    get_token_step,
    make_strided_matrix,
    make_tile,
)
from moe_fused.kernels.route.saved import load_saved
from moe_fused.kernels.stages.weights import backpropagate_weights, compute_weights

STATE_PROGRAMS = tl.constexpr(4)  # they follow the tiles' programs, so that the accumulators delay no tile
ACCUMULATOR_BLOCK = tl.constexpr(2048)


@triton.jit
def add_to_accumulator(accumulator: tl.tensor, addend: tl.tensor, index: tl.tensor, size: tl.constexpr) -> None:
    """Add this program's blocks of `addend` to `accumulator`. Each element has one writer, so no atomic is needed."""
    block: tl.constexpr = min(triton.next_power_of_2(size), ACCUMULATOR_BLOCK)
    first = index * block
    while first < size:
        offsets = first + tl.arange(0, block)
        mask = offsets < size
        total = tl.load(accumulator + offsets, mask) + tl.load(addend + offsets, mask).to(tl.float64)
        tl.store(accumulator + offsets, total, mask)
        first += STATE_PROGRAMS.value * block


@triton.jit(
    do_not_specialize=["num_tokens", "num_tiles", "sequence_length", "weights_token_stride", "weights_slot_stride"]
)
def backward_kernel(
    logits: tl.tensor,
    basis: tl.tensor,
    saved: tl.tensor,
    loss_grads: tl.tensor,
    sequence_grads: tl.tensor,
    leaf_totals: tl.tensor,
    counts: tl.tensor,
    sums_accumulator: tl.tensor,
    counts_accumulator: tl.tensor,
    grad_weights: tl.tensor,
    grad_loss: tl.tensor,
    grad_probs: tl.tensor,
    grad_prob_sums: tl.tensor,
    out: tl.tensor,
    basis_x: tl.tensor,
    basis_grad_v: tl.tensor,
    basis_grad_coords: tl.tensor,
    token_stride: tl.tensor,
    expert_stride: tl.tensor,
    width: tl.tensor,
    probs_token_stride: tl.tensor,
    probs_expert_stride: tl.tensor,
    weights_token_stride: tl.int64,
    weights_slot_stride: tl.int64,
    num_tokens: tl.int64,
    num_tiles: tl.int32,
    sequence_length: tl.int64,
    scale: tl.float32,
    meta: tl.constexpr,
    flags: tl.constexpr,
) -> None:
    """Write one tile of `out` [tokens, experts] per program. A pointer that the call does not use is None.

    The arguments up to `counts` come from the forward pass. `leaf_totals` and `counts` are added to the two
    accumulators. The four `grad_` arguments come from autograd, and the three `basis_` arguments are outputs: see
    `BasisTerms` in grad_logits.py.
    """
    index = tl.program_id(0) - num_tiles
    if (sums_accumulator is not None or counts_accumulator is not None) and index >= 0:
        if sums_accumulator is not None:
            add_to_accumulator(sums_accumulator, leaf_totals, index, meta.sums.leaves * meta.experts + 1)
        if (
            counts_accumulator is not None and tl.load(counts + meta.experts) == 0
        ):  # that element flags an invalid batch
            add_to_accumulator(counts_accumulator, counts, STATE_PROGRAMS.value - 1 - index, meta.experts)
        return

    first, end, sequence = get_tile_bounds(tl.program_id(0).to(tl.int64), num_tokens, sequence_length, meta)
    step = get_token_step(num_tokens, sequence_length, meta)
    tile = make_tile(first, end, logits, token_stride, expert_stride, width, basis, None, meta, step)
    routed = load_saved(saved, tile, meta)

    grad_selected = tl.zeros((meta.rows, meta.slots), tl.float32)
    if flags.weights:
        matrix = make_strided_matrix(grad_weights, first, step, weights_token_stride, weights_slot_stride)
        slots = get_slot_indices(meta.slots, meta)
        columns = routed.selected.experts if meta.config.dense_weights else slots
        grad = load_matrix(matrix, tile.rows, columns, slots < meta.top_k, 0.0).to(tl.float32) * scale
        grad_selected = backpropagate_weights(grad, compute_weights(routed.selected, routed.scored, meta), meta)

    loss, sequence_row, probs = None, None, None
    if flags.loss:
        loss = tl.where(routed.status.active, tl.load(grad_loss), 0.0)
    if flags.loss and meta.config.sequence_length:
        sequence_row = sequence_grads + sequence.to(tl.int64) * meta.experts
    if flags.probs:
        probs = make_strided_matrix(grad_probs, first, step, probs_token_stride, probs_expert_stride)
    active = routed.status.active.to(tl.float32)
    grads = GradOutputs(loss, loss_grads, routed.status.leaf, sequence_row, probs, grad_prob_sums, active)

    if meta.config.score == "given":
        backward_given(out, routed, grads, meta)
    elif meta.rank:
        terms = BasisTerms(basis_x, out if basis_grad_v is None else basis_grad_v, basis_grad_coords)
        backward_projected(out, routed, grad_selected, grads, terms, meta, flags)
    else:
        backward_direct(out, routed, grad_selected, grads, meta, flags)
