"""Launches the kernels of `route`, with no host synchronization.

Forward: `prepare_basis_kernel` for a large basis, then `forward_kernel`, then `finalize_kernel` for the losses or
`count_kernel` for the counts alone. Backward: `backward_kernel`, then `margins_kernel` for quantile balancing.
"""

from functools import cache

import torch
from torch import Tensor

from moe_fused.gate import compute_gate_logits
from moe_fused.inputs import Accumulators, RouteConfig, RouteInputs
from moe_fused.kernels.backward.grad_outputs import GradFlags
from moe_fused.kernels.backward.kernel import STATE_PROGRAMS, backward_kernel
from moe_fused.kernels.buffers import SumsLayout
from moe_fused.kernels.config import ConstexprRecord, KernelConfig, to_constexpr
from moe_fused.kernels.numerics import FP16_SCALE
from moe_fused.kernels.route.count import count_kernel
from moe_fused.kernels.route.finalize import finalize_kernel
from moe_fused.kernels.route.forward import forward_kernel
from moe_fused.kernels.route.prepare_basis import prepare_basis_kernel
from moe_fused.kernels.tuning.rows import COUNT_BINS, COUNT_BLOCK
from moe_fused.kernels.tuning.sums import (
    FINALIZE_WARPS,
    choose_batch_tile,
    choose_sequence_tile,
    count_summing_programs,
)
from moe_fused.reference.losses import all_reduce
from moe_fused.routing.buffers import Gradients, Outputs, Saved, allocate_outputs, needs_invalid_flag, unflatten_records
from moe_fused.routing.kernel_config import build_input_spec, build_kernel_config, count_tiles, get_row_geometry
from moe_fused.routing.margins import launch_margins
from moe_fused.runtime import device
from moe_fused.runtime.autograd import OptionalTensors
from moe_fused.runtime.device import cdiv, get_register_options, make_contiguous, resolve_neg
from moe_fused.runtime.launch_cache import allocate_tensor, cache_launches, disable_replay
from moe_fused.runtime.launcher import Launcher

InputFlags = tuple[bool, bool, bool]  # whether the forward pass had `bias`, `replay` and `frame`

PREPARE_BASIS, FORWARD = Launcher(prepare_basis_kernel), Launcher(forward_kernel)
COUNT, FINALIZE, BACKWARD = Launcher(count_kernel), Launcher(finalize_kernel), Launcher(backward_kernel)


@cache_launches
def launch_forward(inputs: RouteInputs, config: RouteConfig, has_invalid_flag: bool) -> Outputs:
    inputs = RouteInputs._make(map(resolve_neg, inputs))
    logits, spec = inputs.logits, build_input_spec(inputs, config, has_invalid_flag)
    kernel_config = build_kernel_config(config, spec, device.get_gpu(logits.device))
    if inputs.bias is not None and inputs.bias.data_ptr() % 16:
        inputs = inputs._replace(bias=inputs.bias.clone())  # aligned, it loads in the layout of the logits
    num_tokens, num_experts = logits.shape
    out = allocate_outputs(logits, config, kernel_config.saved.width, kernel_config.rank, has_invalid_flag)
    num_tiles = count_tiles(num_tokens, config, kernel_config)
    num_programs, scratch, tile_sums = max(num_tiles, 1), None, None
    if config.return_stats:
        num_programs = min(num_programs, count_summing_programs(device.get_num_sms(logits.device), kernel_config))
        scratch = allocate_tensor(
            logits, kernel_config.sums.header + num_programs * kernel_config.sums.width, dtype=torch.float32
        )
    if config.sequence_length:
        assert kernel_config.sums.tile is not None
        tile_sums = allocate_tensor(logits, num_tiles, kernel_config.sums.tile.width, dtype=torch.float32)

    basis = (
        _launch_prepare_basis(inputs, out.prepared, kernel_config) if kernel_config.inputs.prepared else inputs.basis
    )
    reads = (logits, basis, inputs.bias, inputs.mask, inputs.leaves, inputs.replay, inputs.ema, inputs.bounds)
    results = (out.weights, out.indices, out.counts, out.loss, out.probs, out.routing_map, out.loss_map)
    FORWARD(
        (num_programs + kernel_config.tiling.auxiliary_programs,),
        (*reads, *results, out.saved, out.cutoffs, out.prepared, scratch, tile_sums),
        (*get_row_geometry(logits, kernel_config), num_tokens, num_tiles, config.sequence_length, config.scale),
        (to_constexpr(kernel_config),),
        num_warps=kernel_config.tiling.warps,
        num_stages=1,
    )
    if scratch is not None:
        num_partials = min(num_programs, num_tiles)
        sequence_loss_sums = _launch_finalize(
            scratch, num_partials, tile_sums, None, inputs, out, config, kernel_config
        )
        if config.loss_group:
            disable_replay()
            # Finalize again from the sums of all ranks. The counts, `prob_sums` and `leaf_totals` stay local.
            pooled = out._replace(counts=None, leaf_totals=None, prob_sums=None, loss_counts=None)
            tile_sums, sequence_loss_sums = _all_reduce_partial_sums(
                scratch, num_partials, tile_sums, sequence_loss_sums, config, kernel_config
            )
            one_tile_each = config._replace(sequence_length=1)
            _launch_finalize(scratch, 1, tile_sums, sequence_loss_sums, inputs, pooled, one_tile_each, kernel_config)
    elif config.return_counts and num_tiles > 1:  # a single tile counts in `forward_kernel`
        bins = min(max(kernel_config.expert_block, 64), COUNT_BINS)
        grid = (cdiv(num_tokens * kernel_config.top_k, COUNT_BLOCK), cdiv(num_experts, bins))
        COUNT(grid, (out.saved, out.counts), (num_tokens,), (to_constexpr(kernel_config), COUNT_BLOCK, bins))
    return out


def _launch_prepare_basis(inputs: RouteInputs, prepared: Tensor | None, kernel_config: KernelConfig) -> Tensor | None:
    """Split a large basis, or its complement, into high and low fp16 parts in `prepared`, and return that."""
    grid = (kernel_config.expert_block // kernel_config.tiling.prepared_rows,)
    tensors = (inputs.basis, inputs.frame if kernel_config.inputs.complement else None, prepared)
    registers = get_register_options(255, kernel_config.nvidia)
    PREPARE_BASIS(grid, tensors, (), (to_constexpr(kernel_config),), num_warps=8, num_stages=1, **registers)
    return prepared


def _launch_finalize(
    scratch: Tensor,
    num_partials: int,
    tile_sums: Tensor | None,
    sequence_loss_sums: Tensor | None,
    inputs: RouteInputs,
    out: Outputs,
    config: RouteConfig,
    kernel_config: KernelConfig,
) -> Tensor | None:
    """Reduce the first `num_partials` rows of partial sums in `scratch` to the losses.

    The per-sequence balance loss comes from `tile_sums`, or else from an earlier call's `sequence_loss_sums`.
    """
    batch_tile = choose_batch_tile(kernel_config.experts, kernel_config.sums.leaf_block)
    num_programs, tiles_per_sequence, sequence_tile = cdiv(kernel_config.experts, batch_tile.experts), 0, None
    if tile_sums is not None:
        tiles_per_sequence = cdiv(config.sequence_length, kernel_config.rows)
        sequence_tile = choose_sequence_tile(kernel_config.experts, tiles_per_sequence)
        sequence_programs = (
            tile_sums.shape[0] // tiles_per_sequence * cdiv(kernel_config.experts, sequence_tile.experts)
        )
        sequence_loss_sums = allocate_tensor(scratch, sequence_programs, 2, dtype=torch.float32)
        num_programs += sequence_programs
    tensors = (
        scratch,
        tile_sums,
        inputs.ema,
        inputs.steps,
        sequence_loss_sums,
        out.counts,
        out.leaf_totals,
        out.prob_sums,
    )
    results = (out.loss_counts, out.loss, out.stats, out.loss_grads, out.sequence_grads)
    sizes = (
        num_partials,
        tiles_per_sequence,
        0 if sequence_loss_sums is None else sequence_loss_sums.shape[0],
        config.warmup_steps,
    )
    loss_weights = (config.balance_weight, config.z_weight, config.entropy_weight, config.takagi_weight)
    FINALIZE(
        (num_programs,),
        tensors + results,
        (*sizes, *loss_weights, config.ema_decay, float(config.ranks)),
        (to_constexpr(kernel_config), to_constexpr(batch_tile), sequence_tile and to_constexpr(sequence_tile)),
        num_warps=FINALIZE_WARPS,
        num_stages=1,
        **get_register_options(255, kernel_config.nvidia),
    )
    return sequence_loss_sums


def _all_reduce_partial_sums(
    scratch: Tensor,
    num_partials: int,
    tile_sums: Tensor | None,
    sequence_loss_sums: Tensor | None,
    config: RouteConfig,
    kernel_config: KernelConfig,
) -> tuple[Tensor | None, Tensor | None]:
    """Write the sums over all ranks to the first row of `scratch`. Return the pooled per-sequence arguments.

    Interleaved sequences span the ranks, so `tile_sums` gets one row per sequence. Other sequences are local to a
    rank, so only their `sequence_loss_sums` are summed.
    """
    rows = scratch[kernel_config.sums.header :].view(-1, kernel_config.sums.width)
    sections = _get_sections(rows, kernel_config.sums, kernel_config)
    local_sums = [section[:num_partials].sum(0, keepdim=True, dtype=torch.float64) for section in sections]
    pooled: tuple[Tensor | None, Tensor | None] = None, None
    if tile_sums is not None and config.balance_scope == "interleaved":
        tiles = cdiv(config.sequence_length, kernel_config.rows)
        assert kernel_config.sums.tile is not None
        tile_sections = _get_sections(tile_sums, kernel_config.sums.tile, kernel_config)
        sections += tile_sections
        local_sums += [section.unflatten(0, (-1, tiles)).sum(1, dtype=torch.float64) for section in tile_sections]
        pooled = tile_sums[: len(tile_sums) // tiles], None
    elif sequence_loss_sums is not None:
        local_sums.append(sequence_loss_sums.sum(0, keepdim=True, dtype=torch.float64))
        sections.append(sequence_loss_sums.new_empty(1, 2))
        pooled = None, sections[-1]
    totals = all_reduce(torch.cat([local.flatten() for local in local_sums]), config.loss_group)
    for section, local, total in zip(sections, local_sums, totals.split([x.numel() for x in local_sums]), strict=True):
        section[: len(local)] = total.view_as(local)
    return pooled


def _get_sections(rows: Tensor, layout: SumsLayout, kernel_config: KernelConfig) -> list[Tensor]:
    """Return views of the fp32 sums and of the balance loss's int32 counts in `rows` of partial sums."""
    start = layout.plain_counts if kernel_config.config.count_plain else layout.counts
    return [rows[:, : layout.counts], rows[:, start : start + kernel_config.experts].view(torch.int32)]


@cache
def _get_grad_flags(weights: bool, loss: bool, probs: bool, prob_sums: bool, basis: bool) -> ConstexprRecord:
    paths_through_q = loss + probs + prob_sums
    return to_constexpr(GradFlags(weights, loss, probs, prob_sums, basis, paths_through_q > 0, paths_through_q > 1))


@cache_launches
def launch_backward(
    tensors: OptionalTensors, config: RouteConfig, input_flags: InputFlags, needs_basis_grad: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of the logits and the basis. `tensors` is `(*Saved, *Gradients, *Accumulators)`."""
    saved, grads, accumulators = unflatten_records(tensors, Saved, Gradients, Accumulators)
    logits, (has_bias, has_replay, has_frame) = saved.logits.resolve_neg(), input_flags
    inputs = RouteInputs(logits, saved.basis, frame=saved.basis if has_frame else None)  # only None-ness matters
    spec = build_input_spec(inputs, config, needs_invalid_flag(config, accumulators))
    spec = spec._replace(has_bias=has_bias, has_replay=has_replay)
    kernel_config = build_kernel_config(config, spec, device.get_gpu(logits.device), True)
    grads = Gradients(
        weights=resolve_neg(grads.weights) if config.top_k and config.score != "given" else None,
        loss=resolve_neg(grads.loss) if kernel_config.has_loss else None,
        probs=resolve_neg(grads.probs),
        prob_sums=make_contiguous(grads.prob_sums),
    )
    grad_flags = _get_grad_flags(*(grad is not None for grad in grads), needs_basis_grad)

    num_tokens, grad_logits = logits.shape[0], allocate_tensor(logits, *logits.shape, dtype=logits.dtype)
    x = grad_v = grad_coords = None  # the kernel's `BasisTerms`
    if needs_basis_grad:
        x = allocate_tensor(logits, *logits.shape, dtype=torch.float32)
        grad_coords = allocate_tensor(logits, num_tokens, kernel_config.rank, dtype=torch.float32)
    if needs_basis_grad or (spec.complement and logits.dtype != torch.float32):
        grad_v = allocate_tensor(logits, *logits.shape, dtype=torch.float32)
    token_state = saved.saved  # [T, SavedLayout.width]
    for_losses = (saved.loss_grads, saved.sequence_grads, saved.leaf_totals, saved.counts)
    basis, *forward_results = map(make_contiguous, (saved.prepared, token_state, *for_losses))
    state = (accumulators.leaf_sums, accumulators.counts)
    probs_strides = (None, None) if grads.probs is None else grads.probs.stride()
    weights_strides = (0, 0) if grads.weights is None else grads.weights.stride()
    num_tiles = count_tiles(num_tokens, config, kernel_config)
    sizes = (num_tokens, num_tiles, config.sequence_length)
    if num_programs := num_tiles + STATE_PROGRAMS.value * any(accumulator is not None for accumulator in state):
        BACKWARD(
            (num_programs,),
            (logits, basis, *forward_results, *state, *grads, grad_logits, x, grad_v, grad_coords),
            (*get_row_geometry(logits, kernel_config), *probs_strides, *weights_strides, *sizes, config.scale),
            (to_constexpr(kernel_config), grad_flags),
            num_warps=kernel_config.tiling.warps,
            num_stages=1,
        )
    if accumulators.histogram is not None:
        launch_margins(logits, basis, saved, accumulators.histogram, kernel_config)
    if x is None or grad_v is None or grad_coords is None:
        return grad_logits, None
    coords = token_state[:, : kernel_config.rank] / FP16_SCALE.value
    # `compute_gate_logits(a, b)` is a @ b.T in fp32, independent of autocast and TF32.
    return grad_logits, compute_gate_logits(x.T, grad_coords.T) + compute_gate_logits(grad_v.T, coords.T)
