"""The second launch of a call with losses: reduces the partial sums, and computes the losses and dLoss/dq.

buffers.py has the layouts of `scratch`, `stats` and `loss_grads`. Each program processes a few experts. Since q sums to
1, a leaf's mass is its fraction of the tokens, so no program needs the sums of other experts. The gradient through that
mass is equal for all experts of a leaf, so the normalization's backward pass cancels it. Only `takagi(probs)`, which
does not normalize, needs it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_fused.kernels import buffers
from moe_fused.kernels.numerics import as_int32, make_nan_if, mask_if, reciprocal_or_zero
from moe_fused.kernels.route.sequences import average_sequences, compute_sequence_balance
from moe_fused.kernels.route.totals import Totals, get_scalar_total, reduce_rows
from moe_fused.kernels.stages.tree import compute_penalty


class Results(NamedTuple):
    """The kernel's outputs. The first four fields are None if the call does not compute them."""

    counts: tl.tensor | None
    leaf_totals: tl.tensor | None
    prob_sums: tl.tensor | None
    loss_counts: tl.tensor | None
    loss: tl.tensor
    stats: tl.tensor
    loss_grads: tl.tensor


class TableIndex(NamedTuple):
    """The positions of a program's values [experts, leaves] in a [leaves, experts] tensor."""

    offsets: tl.tensor
    mask: tl.tensor
    first: tl.tensor  # the mask of the first leaf


class LossWeights(NamedTuple):
    balance: tl.tensor
    z: tl.tensor
    entropy: tl.tensor
    takagi: tl.tensor
    ranks: tl.tensor  # multiplies every gradient, since data parallelism averages the gradients


class MovingAverage(NamedTuple):
    """A `Takagi`'s moving average."""

    ema: tl.tensor | None
    steps: tl.tensor | None
    decay: tl.tensor
    warmup_steps: tl.tensor


@triton.jit
def store_by_expert(pointer: tl.tensor, values: tl.tensor, entries: TableIndex) -> None:
    """Store `values` [experts, 1] from the threads of the first leaf, which avoids a layout conversion."""
    tl.store(pointer + entries.offsets, values, entries.first)


@triton.jit
def store_local_results(
    out: Results, totals: Totals, entries: TableIndex, invalid: tl.tensor, meta: tl.constexpr
) -> None:
    """Store the results that are not reduced across ranks."""
    store_by_expert(out.counts, totals.counts, entries)
    if meta.inputs.has_invalid_flag:
        tl.store(out.counts + meta.experts, invalid.to(tl.int64), tl.program_id(0) == 0)
    if meta.config.return_sums:
        store_by_expert(out.prob_sums, tl.sum(totals.probs, 1)[:, None] + make_nan_if(invalid), entries)
        store_by_expert(out.loss_counts, totals.loss_counts, entries)
    if meta.config.depth:
        tl.store(out.leaf_totals + entries.offsets, tl.where(invalid, 0.0, totals.probs), entries.mask)
        tokens = tl.where(invalid, 0.0, get_scalar_total(totals, buffers.SUM_TOKENS))
        tl.store(out.leaf_totals + meta.sums.leaves * meta.experts, tokens, tl.program_id(0) == 0)


@triton.jit
def finalize_experts(
    scratch: tl.tensor,
    partials: tl.tensor,
    average: MovingAverage,
    weights: LossWeights,
    out: Results,
    meta: tl.constexpr,
    block: tl.constexpr,
    is_local: tl.constexpr,
) -> None:
    """Store the statistics, the loss terms and dLoss/dq of this program's experts."""
    first = tl.program_id(0) * block.experts
    # Hide that the experts are consecutive, or Triton converts the layout of each stored value to vectorize the store.
    experts = tl.max_contiguous(first + tl.arange(0, block.experts), 1)[:, None]
    leaves = tl.arange(0, meta.sums.leaf_block)[None, :]
    valid, is_leaf = experts < meta.experts, leaves < meta.sums.leaves
    entries = TableIndex(leaves * meta.experts + experts, valid & is_leaf, valid & (leaves == 0))

    if meta.config.depth:  # issued first, so that they overlap the loads of the partial sums
        step = tl.load(average.steps)
        old_sums = tl.load(average.ema + entries.offsets, entries.mask, 0.0).to(tl.float32)
        old_masses = tl.load(scratch + meta.sums.ema_masses + leaves, is_leaf, 0.0)
    totals = reduce_rows(scratch + meta.sums.header, partials, first, meta.sums, block, meta)
    tokens, selections = get_scalar_total(totals, buffers.SUM_TOKENS), get_scalar_total(totals, buffers.SUM_SELECTIONS)
    invalid = get_scalar_total(totals, buffers.SUM_INVALID) > 0
    if is_local:
        store_local_results(out, totals, entries, invalid, meta)

    per_token, per_selection = reciprocal_or_zero(tokens, meta), reciprocal_or_zero(selections, meta)
    occupancy, load = tl.sum(totals.probs, 1)[:, None] * per_token, totals.loss_counts.to(tl.float32) * meta.experts
    stats, terms = out.stats + buffers.STAT_SCALARS, scratch + meta.sums.loss_terms
    nan_if_invalid = make_nan_if(invalid)
    store_by_expert(stats, occupancy + nan_if_invalid, entries)
    store_by_expert(terms, load * per_selection * occupancy, entries)

    grad, table = tl.zeros(totals.probs.shape, tl.float32), out.loss_grads + buffers.GRAD_TABLE + entries.offsets
    if not meta.config.sequence_length:  # the mean load is subtracted: a constant does not affect the logits' gradient
        grad += weights.balance * (load - selections) * per_selection
    if meta.config.depth:
        blend = (step > 0) & (tokens > 0) & (average.decay > 0)
        batch_weight = per_token * tl.where(blend, 1 - average.decay, 1.0)
        masses = tl.gather(totals.scalars[None, :], tl.where(is_leaf, leaves + buffers.SUM_SCALARS, 0), 1)
        mixed_masses = tl.where(blend, average.decay * old_masses, 0.0) + batch_weight * tl.where(is_leaf, masses, 0.0)
        mixed_sums = tl.where(blend, average.decay * old_sums, 0.0) + batch_weight * totals.probs
        tree = compute_penalty(mixed_sums, mixed_masses, step >= average.warmup_steps, meta)
        grad += weights.takagi * tree.grad_sums
        store_by_expert(stats + meta.experts, tree.variation[:, None] + nan_if_invalid, entries)
        store_by_expert(stats + 2 * meta.experts, tree.profile[:, None] + nan_if_invalid, entries)
        store_by_expert(terms + meta.experts, tree.value[:, None], entries)
        if meta.config.score == "given":
            grad_mass = weights.takagi * tree.grad_mass * (per_token * weights.ranks)
            tl.store(table + meta.sums.leaves * meta.experts, grad_mass, entries.mask)
    tl.store(table, grad * (per_token * weights.ranks), entries.mask)
    lanes = tl.arange(0, meta.sums.scalar_block)
    tl.store(scratch + meta.sums.totals + lanes, totals.scalars, mask_if(first == 0, lanes < buffers.SUM_SCALARS))


@triton.jit
def is_last_program(scratch: tl.tensor) -> tl.tensor:
    """Return True in the program that finishes last. The stores of all other programs are then visible to it."""
    tl.debug_barrier()
    is_last = tl.num_programs(0) == 1
    if not is_last:
        is_last = tl.atomic_add(as_int32(scratch), 1, sem="acq_rel") == tl.num_programs(0) - 1
        tl.store(as_int32(scratch), 0, is_last)  # `loss_group` launches this kernel a second time
    return is_last


@triton.jit
def store_losses(
    scratch: tl.tensor,
    sequence_loss_sums: tl.tensor,
    balance_rows: tl.tensor,
    weights: LossWeights,
    out: Results,
    meta: tl.constexpr,
) -> None:
    """Reduce the terms that all programs stored, and store the scalar losses and their gradient factors."""
    totals = scratch + meta.sums.totals
    tokens = tl.load(totals + buffers.SUM_TOKENS, volatile=True)
    invalid_count = tl.load(totals + buffers.SUM_INVALID, volatile=True)
    z = tl.load(totals + buffers.SUM_Z, volatile=True)
    entropy = tl.load(totals + buffers.SUM_ENTROPY, volatile=True)
    experts, terms = tl.arange(0, meta.expert_block), scratch + meta.sums.loss_terms
    balance_terms = tl.load(terms + experts, experts < meta.experts, 0.0, volatile=True)
    takagi = 0.0
    if meta.config.depth:
        takagi = tl.sum(tl.load(terms + meta.experts + experts, experts < meta.experts, 0.0, volatile=True), 0)
    if meta.config.sequence_length:
        balance, per_sequence = average_sequences(sequence_loss_sums, balance_rows, tokens, meta)
    else:
        balance, per_sequence = tl.sum(balance_terms, 0), 0.0

    per_token, nan_if_invalid = reciprocal_or_zero(tokens, meta), make_nan_if(invalid_count > 0)
    z, entropy = z * per_token, entropy * per_token
    total = weights.balance * balance + tl.where(weights.z > 0, weights.z * z, 0.0) + weights.entropy * entropy
    tl.store(out.loss, total + weights.takagi * takagi + nan_if_invalid if meta.has_loss else 0.0)
    tl.store(out.stats + buffers.STAT_BALANCE, balance + nan_if_invalid)
    tl.store(out.stats + buffers.STAT_Z, z + nan_if_invalid)
    tl.store(out.stats + buffers.STAT_ENTROPY, entropy + nan_if_invalid)
    tl.store(out.stats + buffers.STAT_TAKAGI, takagi + nan_if_invalid)
    lanes = tl.arange(0, buffers.GRAD_TABLE)
    factors = tl.where(lanes == buffers.GRAD_SEQUENCE, weights.balance * per_sequence, 0.0)
    factors = tl.where(lanes == buffers.GRAD_ENTROPY, weights.entropy * per_token, factors)
    factors = tl.where(lanes == buffers.GRAD_Z, 2 * weights.z * per_token, factors)
    tl.store(out.loss_grads + lanes, factors * weights.ranks)


@triton.jit(do_not_specialize=["partials", "tiles_per_sequence", "balance_rows", "warmup_steps"])
def finalize_kernel(
    scratch: tl.tensor,
    tile_sums: tl.tensor,
    ema: tl.tensor,
    steps: tl.tensor,
    sequence_loss_sums: tl.tensor,
    counts: tl.tensor,
    leaf_totals: tl.tensor,
    prob_sums: tl.tensor,
    loss_counts: tl.tensor,
    loss: tl.tensor,
    stats: tl.tensor,
    loss_grads: tl.tensor,
    sequence_grads: tl.tensor,
    partials: tl.int32,
    tiles_per_sequence: tl.int64,
    balance_rows: tl.int64,
    warmup_steps: tl.int64,
    balance_weight: tl.float32,
    z_weight: tl.float32,
    entropy_weight: tl.float32,
    takagi_weight: tl.float32,
    decay: tl.float32,
    ranks: tl.float32,
    meta: tl.constexpr,
    block: tl.constexpr,
    sequence_block: tl.constexpr,
) -> None:
    """The first programs reduce the batch's sums. With `tile_sums`, the remaining programs reduce each sequence's."""
    out = Results(counts, leaf_totals, prob_sums, loss_counts, loss, stats, loss_grads)
    weights = LossWeights(balance_weight, z_weight, entropy_weight, takagi_weight, ranks)
    sequence_program = tl.program_id(0) - triton.cdiv(meta.experts, block.experts)
    if sequence_program < 0:
        average = MovingAverage(ema, steps, decay, warmup_steps)
        finalize_experts(scratch, partials, average, weights, out, meta, block, counts is not None)
    elif tile_sums is not None:
        compute_sequence_balance(
            tile_sums, tiles_per_sequence, sequence_program, sequence_loss_sums, sequence_grads, meta, sequence_block
        )
    if is_last_program(scratch):
        store_losses(scratch, sequence_loss_sums, balance_rows, weights, out, meta)
