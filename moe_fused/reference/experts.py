"""The grouped GEMM as one `mm` for each expert. It reads the offsets on the host, so tracers see it as an operator."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from moe_fused.runtime.custom_op import define_op


def _iterate_segments(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    """Yield each expert that has rows, with its rows."""
    for expert, (start, end) in enumerate(pairwise([0, *offsets.tolist()])):
        if start < end:
            yield expert, slice(start, end)


def _multiply_segments(rows: Tensor, matrices: Tensor, offsets: Tensor) -> Tensor:
    """Multiply `[rows, in]` by `[E, in, out]`. Rows past the last segment are left uninitialized."""
    out = rows.new_empty(len(rows), matrices.shape[2])
    for expert, segment in _iterate_segments(offsets):
        torch.mm(rows[segment], matrices[expert], out=out[segment])
    return out


def _reduce_segments(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """Return `left[segment].T @ right[segment]` for each expert: the gradient of its matrix."""
    out = left.new_zeros(len(offsets), left.shape[1], right.shape[1])
    for expert, segment in _iterate_segments(offsets):
        torch.mm(left[segment].T, right[segment], out=out[expert])
    return out


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backpropagate_matmul(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, matrices, offsets = ctx.saved_tensors
    grad_rows = grouped_matmul(grad, matrices.mT, offsets) if ctx.needs_input_grad[0] else None
    if not ctx.needs_input_grad[1]:
        return grad_rows, None, None
    if matrices.stride(2) == 1:  # in the layout of `matrices`, which saves autograd a copy
        return grad_rows, _matrix_gradient(rows, grad, offsets), None
    return grad_rows, _matrix_gradient(grad, rows, offsets).mT, None


def _backpropagate_matrix_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, offsets = ctx.saved_tensors
    return grouped_matmul(right, grad.mT, offsets), grouped_matmul(left, grad, offsets), None


_SCHEMA = "(Tensor left, Tensor right, Tensor offsets) -> Tensor"
_TAGS = (torch.Tag.cudagraph_unsafe,)  # Inductor ends its CUDA graph before the call

grouped_matmul = define_op(
    "grouped_product",
    _SCHEMA,
    _multiply_segments,
    lambda rows, matrices, _: rows.new_empty(rows.shape[0], matrices.shape[2]),
    backward=_backpropagate_matmul,
    setup_context=_save_inputs,
    tags=_TAGS,
)
_matrix_gradient = define_op(
    "grouped_outer_product",
    _SCHEMA,
    _reduce_segments,
    lambda left, right, offsets: left.new_empty(offsets.shape[0], left.shape[1], right.shape[1]),
    backward=_backpropagate_matrix_gradient,
    setup_context=_save_inputs,
    tags=_TAGS,
)
