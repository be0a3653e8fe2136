"""The Triton backend: the four functions of reference/dispatch.py, their derivatives and their operators.

Importing this module registers the operators, so that an exported program loads, but does not import Triton.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from moe_fused.activation import Activation
from moe_fused.runtime.autograd import (
    LaunchFunction,
    OptionalTensors,
    apply_launch,
    check_no_transform,
    finish_backward,
)
from moe_fused.runtime.custom_op import define_launch_op
from moe_fused.types import DispatchPlan


def dispatch_plan(
    indices: Tensor, num_experts: int, mask: Tensor | None, capacity: int | None, priority: Tensor | None, align: int
) -> DispatchPlan:
    # `torch.func.grad` wraps every new tensor, so the plan's too. `detach` reveals that even if no input is wrapped.
    check_no_transform(indices.detach(), mask, priority)
    return DispatchPlan(*PLAN_OP((indices, mask, priority), num_experts, capacity, align))


def dispatch_tokens(tokens: Tensor, plan: DispatchPlan) -> Tensor:
    indices = plan.order, plan.inverse, plan.offsets
    return apply_launch(DispatchTokens, DISPATCH_OP, (tokens,), indices, (plan.kept.shape[-1],))


def weighted_activation(
    rows: Tensor, plan: DispatchPlan, weights: Tensor | None, bias: Tensor | None, activation: Activation
) -> Tensor:
    indices = plan.order, plan.offsets
    return apply_launch(WeightedActivation, ACTIVATION_OP, (rows, weights, bias), indices, activation.settings)


def combine_tokens(rows: Tensor, plan: DispatchPlan, weights: Tensor | None, bias: Tensor | None) -> Tensor:
    indices = plan.order, plan.inverse, plan.offsets
    return apply_launch(CombineTokens, COMBINE_OP, (rows, weights, bias), indices, (plan.kept.shape[-1],))


class DispatchTokens(LaunchFunction):
    @staticmethod
    def save(ctx: Any, tensors: OptionalTensors, settings: tuple[object, ...]) -> None:
        _tokens, order, inverse, offsets = tensors
        LaunchFunction.save(ctx, (order, inverse, offsets), settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> OptionalTensors:
        check_no_transform(grad)
        (grad_tokens,) = COMBINE_OP((grad, None, None, *ctx.saved_tensors), *ctx.settings)
        return finish_backward(ctx, (grad_tokens,), grad)


class WeightedActivation(LaunchFunction):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> OptionalTensors:
        return _compute_gradients(ctx, grad, ACTIVATION_BACKWARD_OP)


class CombineTokens(LaunchFunction):
    @staticmethod
    def save(ctx: Any, tensors: OptionalTensors, settings: tuple[object, ...]) -> None:
        """Only the gradient of `weights` needs `rows`, which is the largest tensor of the layer."""
        rows, *others = tensors
        LaunchFunction.save(ctx, (rows if ctx.needs_input_grad[1] else None, *others), settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> OptionalTensors:
        return _compute_gradients(ctx, grad, COMBINE_BACKWARD_OP)


def _compute_gradients(ctx: Any, grad: Tensor, backward_op: Callable[..., Sequence[Any]]) -> OptionalTensors:
    """Return the gradients of `rows`, `weights` and `bias`. `backward_op` computes the first two."""
    check_no_transform(grad)
    rows, weights, bias, *_, offsets = saved = ctx.saved_tensors
    grad_rows, grad_weights = backward_op((grad, *saved), *ctx.settings)
    grad_bias = SUM_SEGMENTS_OP((grad_rows, offsets), bias.dtype)[0] if ctx.needs_input_grad[2] else None
    return finish_backward(ctx, (grad_rows, grad_weights, grad_bias), grad, rows, weights, bias)


PLAN_SCHEMA = "Tensor order, Tensor inverse, Tensor offsets, int top_k"
ACTIVATION_SETTINGS_SCHEMA = (  # `Activation.settings`
    "str kind, float alpha, float? limit, bool limit_after, float up_offset, float? gate_softcap, float? up_softcap, "
    "bool interleaved"
)
ACTIVATION_SCHEMA = (
    f"Tensor rows, Tensor? weights, Tensor? bias, Tensor order, Tensor offsets, {ACTIVATION_SETTINGS_SCHEMA}"
)

PLAN_OP = define_launch_op(
    "dispatch_plan",
    "(Tensor indices, Tensor? mask, Tensor? priority, int num_experts, SymInt? capacity, int align)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    "moe_fused.dispatch.sort:launch_plan",
    "moe_fused.dispatch.buffers:allocate_plan",
)
DISPATCH_OP = define_launch_op(
    "dispatch_tokens",
    f"(Tensor tokens, {PLAN_SCHEMA}) -> Tensor",
    "moe_fused.dispatch.launch:launch_dispatch",
    "moe_fused.dispatch.buffers:allocate_dispatch",
    DispatchTokens,
)
COMBINE_OP = define_launch_op(
    "combine_tokens",
    f"(Tensor rows, Tensor? weights, Tensor? bias, {PLAN_SCHEMA}) -> Tensor",
    "moe_fused.dispatch.launch:launch_combine",
    "moe_fused.dispatch.buffers:allocate_combine",
    CombineTokens,
)
COMBINE_BACKWARD_OP = define_launch_op(
    "combine_tokens_backward",
    f"(Tensor grad, Tensor? rows, Tensor? weights, Tensor? bias, {PLAN_SCHEMA}) -> (Tensor, Tensor?)",
    "moe_fused.dispatch.launch:launch_combine_backward",
    "moe_fused.dispatch.buffers:allocate_combine_backward",
)
ACTIVATION_OP = define_launch_op(
    "weighted_activation",
    f"({ACTIVATION_SCHEMA}) -> Tensor",
    "moe_fused.dispatch.launch:launch_activation",
    "moe_fused.dispatch.buffers:allocate_activation",
    WeightedActivation,
)
ACTIVATION_BACKWARD_OP = define_launch_op(
    "weighted_activation_backward",
    f"(Tensor grad, {ACTIVATION_SCHEMA}) -> (Tensor, Tensor?)",
    "moe_fused.dispatch.launch:launch_activation_backward",
    "moe_fused.dispatch.buffers:allocate_activation_backward",
)
SUM_SEGMENTS_OP = define_launch_op(
    "sum_runs",
    "(Tensor rows, Tensor offsets, ScalarType dtype) -> Tensor",
    "moe_fused.dispatch.launch:launch_sum_segments",
    "moe_fused.dispatch.buffers:allocate_sum_segments",
)
