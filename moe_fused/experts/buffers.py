"""Checks each launch's shapes and allocates its outputs. These are also the operators' fake kernels."""

import torch
from torch import Tensor

from moe_fused import checks
from moe_fused.activation import ActivationSettings
from moe_fused.dispatch.launch import build_activation
from moe_fused.runtime.launch_cache import allocate_tensor

type MatmulInputs = tuple[Tensor, Tensor, Tensor]
type GatheredMatmulInputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
type ExpertsInputs = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor, Tensor, Tensor]
type DownBackwardInputs = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor, Tensor, Tensor]
type MatrixGradientInputs = tuple[Tensor, Tensor, Tensor | None, Tensor]


def allocate_matmul(tensors: MatmulInputs, top_k: int) -> tuple[Tensor]:
    rows, matrices, offsets = tensors
    shape = offsets.shape[0], rows.shape[1], matrices.shape[-1]
    checks.check_tensor("the experts' matrices", matrices, (rows.dtype,), shape, rows.device)
    return (allocate_tensor(rows, rows.shape[0], matrices.shape[2], dtype=rows.dtype),)


def allocate_gathered_matmul(tensors: GatheredMatmulInputs, top_k: int) -> tuple[Tensor]:
    tokens, matrices, order, _inverse, _offsets = tensors
    return (allocate_tensor(tokens, order.shape[0], matrices.shape[2], dtype=tokens.dtype),)


def check_experts(tensors: ExpertsInputs, top_k: int, is_gated: bool) -> None:
    """The kernels take every size from the matrices, and would read past a tensor of another shape."""
    tokens, up, down, weights, up_bias, down_bias, order, _inverse, offsets = tensors
    num_experts, (num_tokens, hidden_size), device = offsets.shape[0], tokens.shape, tokens.device
    inner_size, out_size = down.shape[-2:]
    up_size = inner_size * (1 + is_gated)
    checks.check_tensor("the up projection", up, (tokens.dtype,), (num_experts, hidden_size, up_size), device)
    checks.check_tensor("the down projection", down, (tokens.dtype,), (num_experts, inner_size, out_size), device)
    checks.check_tensor(
        f"the plan's order, for {num_tokens} tokens,", order, (torch.int64,), (num_tokens * top_k,), device
    )
    for name, tensor, shape in (
        ("weights", weights, (num_tokens, top_k)),
        ("the up projection's bias", up_bias, (num_experts, up_size)),
        ("the down projection's bias", down_bias, (num_experts, out_size)),
    ):
        if tensor is not None:
            checks.check_tensor(name, tensor, checks.FLOAT_DTYPES, shape, device)


def allocate_preactivation(tensors: ExpertsInputs, is_needed: bool) -> Tensor | None:
    tokens, up, *_, order, _inverse, _offsets = tensors
    return allocate_tensor(tokens, order.shape[0], up.shape[2], dtype=tokens.dtype) if is_needed else None


def allocate_experts(
    tensors: ExpertsInputs, top_k: int, scale_before_down: bool, needs_backward: bool, *settings: *ActivationSettings
) -> tuple[Tensor, Tensor | None]:
    tokens, _up, down, *_ = tensors
    check_experts(tensors, top_k, build_activation(settings).gated)
    out = allocate_tensor(tokens, tokens.shape[0], down.shape[2], dtype=tokens.dtype)
    return out, allocate_preactivation(tensors, needs_backward)


def allocate_down_backward(
    tensors: DownBackwardInputs, top_k: int, scale_before_down: bool, needs_down: bool, needs_weights: bool, *_: object
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the pre-activation's gradient, the activation if `needs_down`, and the weights' gradient."""
    grad, down, preactivation, weights, *_plan = tensors
    return (
        allocate_tensor(grad, *preactivation.shape, dtype=grad.dtype),
        allocate_tensor(grad, preactivation.shape[0], down.shape[1], dtype=grad.dtype) if needs_down else None,
        allocate_tensor(grad, *weights.shape, dtype=weights.dtype) if needs_weights and weights is not None else None,
    )


def allocate_matrix_gradient(tensors: MatrixGradientInputs, top_k: int, gathered: str | None) -> tuple[Tensor]:
    left, right, _order, offsets = tensors
    return (allocate_tensor(left, offsets.shape[0], left.shape[1], right.shape[1], dtype=left.dtype),)
