"""Allocates each launch's outputs. These are also the operators' fake kernels, so they take the launch's arguments."""

import torch
from torch import Tensor

from moe_fused.activation import DEFAULT_ACTIVATIONS, ActivationKind
from moe_fused.reference.dispatch import count_rows
from moe_fused.runtime.launch_cache import allocate_tensor

# The tensors of each launch, in the order of its schema in operators.py.
PlanInputs = tuple[Tensor, Tensor | None, Tensor | None]
DispatchInputs = tuple[Tensor, Tensor, Tensor, Tensor]
CombineInputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor, Tensor, Tensor]
CombineBackwardInputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor, Tensor, Tensor]
ActivationInputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor, Tensor]
ActivationBackwardInputs = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor, Tensor]


def allocate_plan(tensors: PlanInputs, num_experts: int, capacity: int | None, align: int) -> tuple[Tensor, ...]:
    indices, _mask, _priority = tensors
    order = allocate_tensor(indices, count_rows(indices.numel(), num_experts, align), dtype=torch.int64)
    inverse = allocate_tensor(indices, indices.numel(), dtype=torch.int64)
    offsets = allocate_tensor(indices, num_experts, dtype=torch.int32)
    return order, inverse, offsets, allocate_tensor(indices, *indices.shape, dtype=torch.bool)


def allocate_dispatch(tensors: DispatchInputs, top_k: int) -> tuple[Tensor]:
    tokens, order, _inverse, _offsets = tensors
    return (allocate_tensor(tokens, order.shape[0], tokens.shape[1], dtype=tokens.dtype),)


def allocate_combine(tensors: CombineInputs, top_k: int) -> tuple[Tensor]:
    rows, _weights, _bias, _order, inverse, _offsets = tensors
    return (allocate_tensor(rows, inverse.shape[0] // top_k, rows.shape[1], dtype=rows.dtype),)


def allocate_combine_backward(tensors: CombineBackwardInputs, top_k: int) -> tuple[Tensor, Tensor | None]:
    grad, rows, weights, _bias, order, inverse, offsets = tensors
    (grad_rows,) = allocate_dispatch((grad, order, inverse, offsets), top_k)
    return grad_rows, None if rows is None or weights is None else _allocate_like(weights)


def allocate_activation(tensors: ActivationInputs, kind: ActivationKind, *settings: object) -> tuple[Tensor]:
    rows, *_ = tensors
    width = rows.shape[1] // (2 if DEFAULT_ACTIVATIONS[kind].gated else 1)
    return (allocate_tensor(rows, rows.shape[0], width, dtype=rows.dtype),)


def allocate_activation_backward(tensors: ActivationBackwardInputs, *settings: object) -> tuple[Tensor, Tensor | None]:
    _grad, rows, weights, *_ = tensors
    return _allocate_like(rows), None if weights is None else _allocate_like(weights)


def allocate_sum_segments(tensors: tuple[Tensor, Tensor], dtype: torch.dtype) -> tuple[Tensor]:
    rows, offsets = tensors
    return (allocate_tensor(rows, offsets.shape[0], rows.shape[1], dtype=dtype),)


def _allocate_like(tensor: Tensor) -> Tensor:
    return allocate_tensor(tensor, *tensor.shape, dtype=tensor.dtype)
