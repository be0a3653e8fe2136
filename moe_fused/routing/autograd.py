"""The Triton backend of `route`.

An eager call goes through a bare `autograd.Function`, which takes less host time than a registered operator.
A compiled call goes through operators.py. Both save the same context.
"""

from typing import Any

import torch
from torch import Tensor

from moe_fused.inputs import Accumulators, RouteConfig, RouteInputs
from moe_fused.routing import operators
from moe_fused.routing.buffers import Outputs, Saved, needs_invalid_flag, unpack_stats
from moe_fused.routing.launch import launch_backward, launch_forward
from moe_fused.runtime.autograd import OptionalTensors, check_no_transform, forbid_double_backward
from moe_fused.runtime.custom_op import BASE_TENSOR_TYPES
from moe_fused.types import FrameworkRouting


def route_fused(inputs: RouteInputs, config: RouteConfig, accumulators: Accumulators) -> FrameworkRouting:
    logits, basis = inputs.logits, inputs.basis
    check_no_transform(logits, basis, inputs.bias)  # the other inputs are integers, or the modules' own buffers
    has_invalid_flag = needs_invalid_flag(config, accumulators)
    is_compiling = torch.compiler.is_compiling()
    may_need_grad = not is_compiling and torch.is_grad_enabled()
    if may_need_grad and (logits.requires_grad or (basis is not None and basis.requires_grad)):
        all_outputs: list[Outputs] = []
        weights, loss, probs, prob_sums = FusedRoute.apply(logits, basis, (inputs, config, accumulators, all_outputs))
        (out,) = all_outputs
    else:
        if is_compiling:
            out = operators.trace_route(inputs, config, accumulators)
        else:  # the same kernel as with gradients, so that reentrant checkpointing recomputes the same bits
            out = run_forward(inputs, config, has_invalid_flag)
        weights, loss, probs, prob_sums = out.weights, out.loss, out.probs, out.prob_sums
    counts: Any = out.counts  # None without `config.return_counts`, like `loss`
    if has_invalid_flag:  # the backward pass reads `counts`, so the caller gets a copy that it may modify
        counts = counts[:-1].clone()
    stats = None if out.stats is None else unpack_stats(out.stats, logits.shape[1], config.depth > 0)
    return FrameworkRouting(
        weights, out.indices, counts, loss, stats, probs, out.routing_map, prob_sums, out.loss_counts, out.loss_map
    )


def run_forward(inputs: RouteInputs, config: RouteConfig, has_invalid_flag: bool) -> Outputs:
    if BASE_TENSOR_TYPES.issuperset(map(type, inputs)):
        return Outputs._make(launch_forward(inputs, config, has_invalid_flag))
    return Outputs._make(operators.restore_none(operators.call_forward_op(inputs, config, has_invalid_flag)))


class FusedRoute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, basis: Tensor | None, call: tuple[RouteInputs, RouteConfig, Accumulators, list]
    ) -> OptionalTensors:
        """Return only the differentiable outputs, since each costs host time. The list in `call` receives them all."""
        inputs, config, accumulators, all_outputs = call
        out = run_forward(inputs, config, needs_invalid_flag(config, accumulators))
        operators.save_context(ctx, inputs, config, accumulators, out)
        ctx.set_materialize_grads(False)
        all_outputs.append(out)
        return out.weights, out.loss, out.probs, out.prob_sums

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> OptionalTensors:
        saved, needs_basis_grad = Saved._make(ctx.saved_tensors), ctx.needs_input_grad[1]
        tensors = (*saved, *grads, ctx.leaf_accumulator, ctx.count_accumulator, ctx.margin_accumulator)
        if BASE_TENSOR_TYPES.issuperset(map(type, tensors)):
            grad_logits, grad_basis = launch_backward(tensors, ctx.config, ctx.input_flags, needs_basis_grad)
        else:
            grad_logits, grad_basis = operators.call_backward_op(tensors, ctx.config, ctx.input_flags, needs_basis_grad)
        # A pipeline schedule can run this node twice, and the batch must count once.
        ctx.leaf_accumulator = ctx.count_accumulator = ctx.margin_accumulator = None
        return *forbid_double_backward((grad_logits, grad_basis), saved.logits, saved.basis, *grads), None
