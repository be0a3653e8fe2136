"""Launches the grouped GEMMs. operators.py has each launch's schema.

The experts' matrices are read with their own strides, and all other tensors as contiguous ones. The plan has no padding
rows. No grid depends on the experts' loads, so nothing synchronizes with the host.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_fused.activation import ActivationSettings
from moe_fused.dispatch.launch import build_activation, launch_combine
from moe_fused.experts import buffers
from moe_fused.kernels.experts import gradients, row_matmul
from moe_fused.kernels.experts.tiles import count_row_tiles
from moe_fused.kernels.numerics import ceil_power_of_2
from moe_fused.kernels.tuning import experts as tuning
from moe_fused.kernels.tuning.experts import GemmTile, GemmTiles, MatrixLayout
from moe_fused.runtime import device
from moe_fused.runtime.device import cdiv, get_register_options, make_contiguous, resolve_neg
from moe_fused.runtime.launch_cache import allocate_tensor, cache_launches
from moe_fused.runtime.launcher import Launcher

PARTIAL_SUMS_PER_PROGRAM = 2048

MATMUL, UP_PROJECTION = Launcher(row_matmul.grouped_matmul_kernel), Launcher(row_matmul.up_projection_kernel)
DOWN_PROJECTION_BACKWARD = Launcher(row_matmul.down_projection_backward_kernel)
MATRIX_GRADIENT = Launcher(gradients.matrix_gradient_kernel)
ROUTING_WEIGHT_GRADIENT = Launcher(gradients.routing_weight_gradient_kernel)


def cache_by_precision(function: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """`cache_launches` for a `function(tensors, precision, *settings)`. The caller omits `precision`.

    `torch.set_float32_matmul_precision` and `allow_tf32` both set `fp32_precision`, which is read at each call.
    """
    cached = cache_launches(function)

    @functools.wraps(function)
    def launch(tensors: Sequence[Any], *settings: object) -> Sequence[Any]:
        is_tf32 = tensors[0].dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return cached(tensors, "tf32" if is_tf32 and device.get_gpu(tensors[0].device).nvidia else "ieee", *settings)

    return launch


def get_tiles(num_rows: int, offsets: Tensor) -> GemmTiles:
    return tuning.choose_gemm_tiles(device.get_gpu(offsets.device), num_rows, offsets.shape[0])


def get_launch_options(tile: GemmTile, tensor: Tensor) -> dict[str, int]:
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    if tile.registers is not None:
        options |= get_register_options(tile.registers, device.get_gpu(tensor.device).nvidia)
    return options


def configure_row_gemm(
    tile: GemmTile, matrices: Tensor, num_rows: int, top_k: int, precision: str
) -> tuple[tuple[int], MatrixLayout, GemmTile]:
    """Return the grid and the constants of a kernel that multiplies `num_rows` rows by `matrices`."""
    matrix = MatrixLayout(*matrices.shape, *matrices.stride())
    tile = tuning.fit_row_tile(tile, matrix, matrices.itemsize, precision, top_k, device.get_num_sms(matrices.device))
    row_tiles = cdiv(count_row_tiles(num_rows, matrix.experts, tile.rows), tile.group) * tile.group
    return (row_tiles * cdiv(matrix.columns, tile.columns),), matrix, tile


def _launch_matmul(tensors: buffers.MatmulInputs, precision: str, top_k: int) -> tuple[Tensor]:
    """Multiply each row by its expert's matrix."""
    rows, matrices, offsets = tensors
    (out,), num_rows = buffers.allocate_matmul(tensors, top_k), rows.shape[0]
    grid, matrix, tile = configure_row_gemm(get_tiles(num_rows, offsets).matmul, matrices, num_rows, top_k, precision)
    arguments = make_contiguous(rows), resolve_neg(matrices), make_contiguous(offsets), out
    MATMUL(grid, arguments, (), (matrix, tile), **get_launch_options(tile, rows))
    return (out,)


launch_matmul = cache_by_precision(_launch_matmul)


@cache_by_precision
def _launch_projections(
    tensors: buffers.ExpertsInputs,
    precision: str,
    top_k: int,
    scale_before_down: bool,
    needs_backward: bool,
    *settings: *ActivationSettings,
) -> tuple[Tensor, Tensor | None]:
    """Return the experts' output for each row, and the pre-activation if `needs_backward`."""
    tokens, up, down, weights, up_bias, _down_bias, order, _inverse, offsets = tensors
    activation, num_rows = build_activation(settings), order.shape[0]
    buffers.check_experts(tensors, top_k, activation.gated)
    preactivation = buffers.allocate_preactivation(tensors, needs_backward)
    activated = allocate_tensor(tokens, num_rows, down.shape[1], dtype=tokens.dtype)
    grid, matrix, tile = configure_row_gemm(get_tiles(num_rows, offsets).up_projection, up, num_rows, top_k, precision)
    others = map(make_contiguous, (weights if scale_before_down else None, up_bias, order, offsets))
    UP_PROJECTION(
        grid,
        (make_contiguous(tokens), resolve_neg(up), *others, activated, preactivation),
        (),
        (matrix, tile, top_k, activation),
        **get_launch_options(tile, tokens),
    )
    return *_launch_matmul((activated, down, offsets), precision, top_k), preactivation


def launch_experts(
    tensors: buffers.ExpertsInputs, top_k: int, scale_before_down: bool, needs_backward: bool, *settings: object
) -> tuple[Tensor, Tensor | None]:
    """Return each token's weighted sum of its experts, and the pre-activation if `needs_backward`.

    With `scale_before_down` the routing weights are applied with the activation, and otherwise in the sum.
    """
    _tokens, _up, _down, weights, _up_bias, down_bias, *plan = tensors
    rows, preactivation = _launch_projections(tensors, top_k, scale_before_down, needs_backward, *settings)
    return *launch_combine((rows, None if scale_before_down else weights, down_bias, *plan), top_k), preactivation


@cache_by_precision
def launch_down_backward(
    tensors: buffers.DownBackwardInputs,
    precision: str,
    top_k: int,
    scale_before_down: bool,
    needs_down: bool,
    needs_weights: bool,
    *settings: *ActivationSettings,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Backpropagate the tokens' gradient through the down projection and the activation."""
    grad, down, *others = tensors
    preactivation, weights, order, inverse, offsets = map(make_contiguous, others)
    assert order is not None and offsets is not None
    outputs = buffers.allocate_down_backward(tensors, top_k, scale_before_down, needs_down, needs_weights)
    (grad_preactivation, activated, grad_weights), num_rows = outputs, order.shape[0]
    tile = get_tiles(num_rows, offsets).down_projection_backward
    grid, matrix, tile = configure_row_gemm(tile, down.mT, num_rows, top_k, precision)
    column_tiles = cdiv(matrix.columns, tile.columns)
    partial_sums = None if grad_weights is None else allocate_tensor(grad, num_rows, column_tiles, dtype=torch.float32)
    inputs = make_contiguous(grad), resolve_neg(down), preactivation, weights, order, offsets
    DOWN_PROJECTION_BACKWARD(
        grid,
        (*inputs, grad_preactivation, activated, partial_sums),
        (),
        (matrix, tile, top_k, scale_before_down, build_activation(settings)),
        **get_launch_options(tile, grad),
    )
    if partial_sums is not None:
        block = max(PARTIAL_SUMS_PER_PROGRAM // ceil_power_of_2(column_tiles), 1)
        constants = matrix.experts, column_tiles, block
        ROUTING_WEIGHT_GRADIENT(
            (cdiv(num_rows, block),), (partial_sums, inverse, offsets, grad_weights), (num_rows,), constants
        )
    return outputs


@cache_by_precision
def launch_matrix_gradient(
    tensors: buffers.MatrixGradientInputs, precision: str, top_k: int, gathered: str | None
) -> tuple[Tensor]:
    """Return `left.T @ right` over each expert's rows. The `gathered` operand has a row for each token."""
    left, _right, order, offsets = tensors
    (out,) = buffers.allocate_matrix_gradient(tensors, top_k, gathered)
    num_experts, left_width, right_width = out.shape
    tile = get_tiles((left if order is None else order).shape[0], offsets).matrix_gradient
    tile = tuning.fit_tile(tile, right_width, left.itemsize, precision)
    tile = tuning.fit_gradient_tile(tile, left_width, gathered is not None, device.get_gpu(left.device))
    MATRIX_GRADIENT(
        (num_experts * cdiv(left_width, tile.rows) * cdiv(right_width, tile.columns),),
        (*map(make_contiguous, tensors), out),
        (),
        (left_width, right_width, tile, gathered, top_k),
        **get_launch_options(tile, left),
    )
    return (out,)
