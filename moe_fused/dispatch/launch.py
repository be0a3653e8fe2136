"""Launches the permutation and activation kernels. operators.py has each launch's schema.

Tokens and rows are matrices with any strides. `order`, `inverse` and `offsets` are the plan's, and `top_k` is its k.
"""

import functools
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from moe_fused.activation import Activation, ActivationSettings
from moe_fused.dispatch import buffers
from moe_fused.kernels.dispatch import activation, permute
from moe_fused.kernels.dispatch.bias import sum_segments
from moe_fused.kernels.numerics import ceil_power_of_2
from moe_fused.runtime import device
from moe_fused.runtime.autograd import OptionalTensors
from moe_fused.runtime.device import cdiv, get_register_options, make_contiguous, resolve_neg
from moe_fused.runtime.launch_cache import cache_launches
from moe_fused.runtime.launcher import Launcher

TILE_BYTES = 4096  # two 16-byte loads for each thread of four warps
MIN_TILE_COLUMNS = 128  # so that a tile of a wide matrix reads at least 256 contiguous bytes
PADDING_ROWS, PADDING_COLUMNS = 16, 256
SEGMENT_ROWS, SEGMENT_COLUMNS = 128, 64  # narrow, so that many programs share the segment of an overloaded expert

SCATTER_TOKENS, SUM_ROWS = Launcher(permute.scatter_tokens), Launcher(permute.sum_rows)
ACTIVATE, ACTIVATE_BACKWARD = Launcher(activation.activation_forward), Launcher(activation.activation_backward)
SUM_SEGMENTS = Launcher(sum_segments)


@functools.cache
def get_tile_shape(width: int, dtype: torch.dtype) -> tuple[int, int, int]:
    """Return a tile's rows and columns, and the number of tiles that cover `width`.

    The tile is as wide as possible while the last one exceeds `width` by at most an eighth of it.
    """
    elements = TILE_BYTES // dtype.itemsize
    columns = min(ceil_power_of_2(width), elements)
    while columns > MIN_TILE_COLUMNS and -width % columns > width // 8:
        columns //= 2
    return elements // columns, columns, cdiv(width, columns)


def get_strides(matrix: Tensor | None) -> tuple[int | None, ...]:
    """Return the strides as the kernels' `load_rows` takes them: None for a contiguous matrix."""
    return (None, None) if matrix is None or matrix.is_contiguous() else matrix.stride()


@functools.cache
def build_activation(settings: ActivationSettings) -> Activation:
    """Invert `Activation.settings`. Triton accepts only built-in floats."""
    values: list[Any] = [value if isinstance(value, str | bool | None) else float(value) for value in settings]
    return Activation(**{field.name: value for field, value in zip(fields(Activation), values, strict=True)})


def prepare_tensors(tensors: OptionalTensors, num_strided: int) -> list[Any]:
    """Return `tensors` as a kernel reads them: the first `num_strided` with their strides, the others contiguous."""
    return [*map(resolve_neg, tensors[:num_strided]), *map(make_contiguous, tensors[num_strided:])]


def _launch_scatter(tensors: buffers.CombineBackwardInputs, top_k: int) -> tuple[Tensor, Tensor | None]:
    """Return the gradient of `combine_tokens` for its rows and, if `rows` is passed, for its weights."""
    grad, rows, weights, bias, order, inverse, offsets = prepare_tensors(tensors, 2)
    outputs = buffers.allocate_combine_backward(tensors, top_k)
    (num_tokens, width), num_rows = grad.shape, order.shape[0]
    block_rows, block_columns, column_blocks = get_tile_shape(width, grad.dtype)
    steps = 1 if rows is None else column_blocks  # a weight's gradient reduces over the whole row in one program
    padding_programs = cdiv(num_rows, PADDING_ROWS) if num_rows > inverse.shape[0] else 0
    SCATTER_TOKENS(
        (cdiv(num_tokens, block_rows) * (column_blocks // steps) + padding_programs,),
        (grad, weights, rows, bias, order if padding_programs else None, inverse, offsets, *outputs),
        (*get_strides(grad), *get_strides(rows), num_tokens, num_rows),
        (offsets.shape[0], top_k, width, block_rows, block_columns, steps, PADDING_ROWS, PADDING_COLUMNS),
    )
    return outputs


launch_combine_backward = cache_launches(_launch_scatter)


@cache_launches
def launch_dispatch(tensors: buffers.DispatchInputs, top_k: int) -> tuple[Tensor]:
    """Copying each token to its rows is the backward pass of `combine_tokens` without weights."""
    tokens, order, inverse, offsets = tensors
    rows, _ = _launch_scatter((tokens, None, None, None, order, inverse, offsets), top_k)
    return (rows,)


@cache_launches
def launch_combine(tensors: buffers.CombineInputs, top_k: int) -> tuple[Tensor]:
    rows, weights, bias, _order, inverse, offsets = prepare_tensors(tensors, 1)
    (out,) = buffers.allocate_combine(tensors, top_k)
    num_tokens, width = out.shape
    block_rows, block_columns, column_blocks = get_tile_shape(width, rows.dtype)
    SUM_ROWS(
        (cdiv(num_tokens, block_rows) * column_blocks,),
        (rows, weights, bias, inverse, offsets, out),
        (*get_strides(rows), num_tokens),
        (offsets.shape[0], top_k, width, block_rows, block_columns),
        **get_register_options(128, device.get_gpu(rows.device).nvidia),
    )
    return (out,)


@cache_launches
def launch_activation(tensors: buffers.ActivationInputs, *settings: *ActivationSettings) -> tuple[Tensor]:
    rows, *_, offsets = inputs = prepare_tensors(tensors, 1)
    (out,) = buffers.allocate_activation(tensors, *settings)
    num_rows, width = out.shape
    block_rows, block_columns, column_blocks = get_tile_shape(width, rows.dtype)
    ACTIVATE(
        (cdiv(num_rows, block_rows) * column_blocks,),
        (*inputs, out),
        (*get_strides(rows), num_rows),
        (offsets.shape[0], width, block_rows, block_columns, build_activation(settings)),
    )
    return (out,)


@cache_launches
def launch_activation_backward(
    tensors: buffers.ActivationBackwardInputs, *settings: *ActivationSettings
) -> tuple[Tensor, Tensor | None]:
    grad, rows, weights, *_, offsets = inputs = prepare_tensors(tensors, 2)
    outputs = buffers.allocate_activation_backward(tensors)
    num_rows, width = grad.shape
    block_rows, block_columns, column_blocks = get_tile_shape(width, rows.dtype)
    steps = 1 if weights is None else column_blocks
    ACTIVATE_BACKWARD(
        (cdiv(num_rows, block_rows) * (column_blocks // steps),),
        (*inputs, *outputs),
        (*get_strides(grad), *get_strides(rows), num_rows),
        (offsets.shape[0], width, block_rows, block_columns, steps, build_activation(settings)),
        **get_register_options(128, device.get_gpu(rows.device).nvidia),
    )
    return outputs


@cache_launches
def launch_sum_segments(tensors: tuple[Tensor, Tensor], dtype: torch.dtype) -> tuple[Tensor]:
    """Sum the rows of each expert's segment. For the rows' gradient, that is the gradient of the experts' bias."""
    (out,) = buffers.allocate_sum_segments(tensors, dtype)
    num_experts, width = out.shape
    grid = (num_experts * cdiv(width, SEGMENT_COLUMNS),)
    SUM_SEGMENTS(grid, (*prepare_tensors(tensors, 0), out), (), (width, SEGMENT_ROWS, SEGMENT_COLUMNS), num_warps=8)
    return (out,)
