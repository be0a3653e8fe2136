"""The experts on the Triton grouped GEMMs: their derivatives and their operators.

Importing this module registers the operators, so that an exported program loads, but does not import Triton.
"""

from typing import Any

import torch
from torch import Tensor

from moe_fused.dispatch import operators as dispatch
from moe_fused.runtime.autograd import (
    LaunchFunction,
    OptionalTensors,
    apply_launch,
    check_no_transform,
    finish_backward,
)
from moe_fused.runtime.custom_op import define_launch_op
from moe_fused.types import DispatchPlan


def apply_fused_experts(
    inputs: OptionalTensors, plan: DispatchPlan, scale_before_down: bool, activation_settings: tuple[object, ...]
) -> Tensor:
    """Return `[T, hidden]`. `inputs` are tokens, up, down, weights, up_bias and down_bias."""
    needs_backward = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)
    settings = plan.kept.shape[-1], scale_before_down, needs_backward, *activation_settings
    return apply_launch(FusedExperts, EXPERTS_OP, inputs, (plan.order, plan.inverse, plan.offsets), settings)


def multiply_rows(rows: Tensor, matrices: Tensor, plan: DispatchPlan) -> Tensor:
    """Multiply `[rows, in]` by `[E, in, out]`. Rows past the last segment are left uninitialized, in both passes."""
    return apply_launch(GroupedMatmul, MATMUL_OP, (rows, matrices), (plan.offsets,), (plan.kept.shape[-1],))


def compute_matrix_gradient(
    matrices: Tensor,
    inputs: Tensor,
    grad: Tensor,
    offsets: Tensor,
    order: Tensor | None = None,
    top_k: int = 1,
    gathered: str | None = None,
) -> Tensor:
    """Return `inputs.T @ grad` for each expert, in the layout of `matrices`, which saves autograd a copy.

    `gathered` is "inputs" or "grad" for an operand that has a row for each token, which `order // top_k` indexes.
    """
    if matrices.stride(2) == 1:
        side = {"inputs": "left", "grad": "right", None: None}[gathered]
        return MATRIX_GRADIENT_OP((inputs, grad, order, offsets), top_k, side)[0]
    side = {"grad": "left", "inputs": "right", None: None}[gathered]
    return MATRIX_GRADIENT_OP((grad, inputs, order, offsets), top_k, side)[0].mT


class GroupedMatmul(LaunchFunction):
    @staticmethod
    def save(ctx: Any, tensors: OptionalTensors, settings: tuple[object, ...]) -> None:
        """Only the gradient of the matrices needs the left operand."""
        left, *others = tensors
        LaunchFunction.save(ctx, (left if ctx.needs_input_grad[1] else None, *others), settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> OptionalTensors:
        check_no_transform(grad)
        (rows, matrices, offsets), (top_k,) = ctx.saved_tensors, ctx.settings
        grad_rows = MATMUL_OP((grad, matrices.mT, offsets), top_k)[0] if ctx.needs_input_grad[0] else None
        grad_matrices = None
        if rows is not None:
            grad_matrices = compute_matrix_gradient(matrices, rows, grad, offsets)
        return finish_backward(ctx, (grad_rows, grad_matrices), grad, rows, matrices)


class FusedExperts(LaunchFunction):
    """Saves the tokens and the pre-activation. The backward pass gathers the former and activates the latter again."""

    @staticmethod
    def save(ctx: Any, tensors: OptionalTensors, settings: tuple[object, ...]) -> None:
        tokens, *others, preactivation = tensors
        needs_tokens = ctx.needs_input_grad[1] or preactivation is None
        LaunchFunction.save(ctx, (tokens if needs_tokens else None, *others, preactivation), settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> OptionalTensors:
        check_no_transform(grad)
        tokens, up, down, weights, up_bias, down_bias, order, inverse, offsets, preactivation = ctx.saved_tensors
        needs_tokens, needs_up, needs_down, needs_weights, needs_up_bias, needs_down_bias, *_ = ctx.needs_input_grad
        top_k, scale_before_down, _, *activation_settings = ctx.settings
        plan, grad = (order, inverse, offsets), grad.contiguous()
        grad_tokens = grad_up = grad_down = grad_up_bias = grad_down_bias = None
        if preactivation is None:  # a program that was exported without gradients
            inputs = tokens, up, down, weights, up_bias, down_bias, *plan
            with torch.no_grad():
                _, preactivation = EXPERTS_OP(inputs, top_k, scale_before_down, True, *activation_settings)

        grad_preactivation, activated, grad_weights = DOWN_BACKWARD_OP(
            (grad, down, preactivation, weights, *plan),
            *(top_k, scale_before_down, needs_down, needs_weights, *activation_settings),
        )
        if scale_before_down and needs_down:
            grad_down = compute_matrix_gradient(down, activated, grad, offsets, order, top_k, "grad")
        needs_bias_term = needs_weights and down_bias is not None
        if not scale_before_down and (needs_down or needs_down_bias or needs_bias_term):
            # A weight multiplies row + bias. `grad_weights` already has the row's term, so these rows are zeros.
            zeros = grad.new_zeros(()).expand(order.shape[0], grad.shape[1]) if needs_bias_term else None
            grad_rows, bias_term = dispatch.COMBINE_BACKWARD_OP((grad, zeros, weights, down_bias, *plan), top_k)
            if needs_bias_term:
                grad_weights = grad_weights + bias_term
            if needs_down:
                grad_down = compute_matrix_gradient(down, activated, grad_rows, offsets)
            if needs_down_bias:
                (grad_down_bias,) = dispatch.SUM_SEGMENTS_OP((grad_rows, offsets), down_bias.dtype)
            del grad_rows
        del activated  # lowers the peak memory

        if needs_tokens:
            (grad_rows,) = MATMUL_OP((grad_preactivation, up.mT, offsets), top_k)
            (grad_tokens,) = dispatch.COMBINE_OP((grad_rows, None, None, *plan), top_k)
            del grad_rows
        if needs_up:
            grad_up = compute_matrix_gradient(up, tokens, grad_preactivation, offsets, order, top_k, "inputs")
        if needs_up_bias:
            (grad_up_bias,) = dispatch.SUM_SEGMENTS_OP((grad_preactivation, offsets), up_bias.dtype)
        gradients = grad_tokens, grad_up, grad_down, grad_weights, grad_up_bias, grad_down_bias
        return finish_backward(ctx, gradients, grad, tokens, up, down, weights, up_bias, down_bias)


MATMUL_OP = define_launch_op(
    "grouped_matmul",
    "(Tensor rows, Tensor matrices, Tensor offsets, int top_k) -> Tensor",
    "moe_fused.experts.launch:launch_matmul",
    "moe_fused.experts.buffers:allocate_matmul",
    GroupedMatmul,
)
EXPERTS_OP = define_launch_op(
    "fused_experts",
    "(Tensor tokens, Tensor up, Tensor down, Tensor? weights, Tensor? up_bias, Tensor? down_bias, "
    f"{dispatch.PLAN_SCHEMA}, bool scale_before_down, bool needs_backward, {dispatch.ACTIVATION_SETTINGS_SCHEMA})"
    " -> (Tensor, Tensor?)",
    "moe_fused.experts.launch:launch_experts",
    "moe_fused.experts.buffers:allocate_experts",
    FusedExperts,
)
DOWN_BACKWARD_OP = define_launch_op(
    "down_projection_backward",
    f"(Tensor grad, Tensor down, Tensor preactivation, Tensor? weights, {dispatch.PLAN_SCHEMA}, "
    f"bool scale_before_down, bool needs_down, bool needs_weights, {dispatch.ACTIVATION_SETTINGS_SCHEMA})"
    " -> (Tensor, Tensor?, Tensor?)",
    "moe_fused.experts.launch:launch_down_backward",
    "moe_fused.experts.buffers:allocate_down_backward",
)
MATRIX_GRADIENT_OP = define_launch_op(
    "grouped_matrix_gradient",
    "(Tensor left, Tensor right, Tensor? order, Tensor offsets, int top_k, str? gathered) -> Tensor",
    "moe_fused.experts.launch:launch_matrix_gradient",
    "moe_fused.experts.buffers:allocate_matrix_gradient",
)
