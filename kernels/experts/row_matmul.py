"""Grouped GEMMs over the plan's rows: out[row] = left[row] @ matrices[the row's expert].

The three kernels share one main loop and differ in their epilogues. Rows past the last segment are neither read nor
written. `matrix` is a `MatrixLayout` and `tile` a `GemmTile`, both from tuning/experts.py.
"""

import triton
import triton.language as tl

from moe_fused.kernels.dispatch.activation import load_gate_up, store_gate_up
from moe_fused.kernels.dispatch.activation_functions import apply_activation
from moe_fused.kernels.dispatch.rows import load_weights, make_tile_mask, store_rows
from moe_fused.kernels.experts.primitives import accumulate_dot
from moe_fused.kernels.experts.tiles import find_row_tile, split_tile_index


@triton.jit
def locate_program(offsets_ptr: tl.tensor, matrix: tl.constexpr, tile: tl.constexpr) -> tuple:
    """This program's expert, its first row, the end row of that expert's segment, and its column tile."""
    COLUMN_TILES: tl.constexpr = (matrix.columns + tile.columns - 1) // tile.columns
    row_tile, column_tile = split_tile_index(tl.program_id(0), COLUMN_TILES, tile.group)
    expert, first_row, end_row = find_row_tile(offsets_ptr, row_tile, matrix.experts, tile.rows)
    return expert, first_row, end_row, column_tile


@triton.jit
def get_tile_rows(first_row: tl.tensor, end_row: tl.tensor, tile: tl.constexpr) -> tuple:
    """The tile's rows, and which are in the segment. The others repeat its last row, so loads need no row mask."""
    rows = first_row.to(tl.int32) + tl.arange(0, tile.rows)
    return tl.minimum(rows, end_row - 1), rows < end_row


@triton.jit
def multiply_tile(
    left_ptr: tl.tensor,
    left_rows: tl.tensor,
    matrices_ptr: tl.tensor,
    expert: tl.tensor,
    columns: tl.tensor,
    column_mask: tl.tensor,
    matrix: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """left[left_rows] @ matrices[expert][:, columns], in fp32. `left` is contiguous."""
    depths = tl.arange(0, tile.depth)
    left_ptrs = left_ptr + left_rows.to(tl.int64)[:, None] * matrix.depth + depths[None, :]
    right_ptrs = matrices_ptr + expert.to(tl.int64) * matrix.expert_stride
    right_ptrs += depths.to(tl.int64)[:, None] * matrix.depth_stride
    right_ptrs += columns.to(tl.int64)[None, :] * matrix.column_stride
    total = tl.full((tile.rows, tile.columns), 0.0, tl.float32)
    for first in range(0, matrix.depth, tile.depth):
        if matrix.depth % tile.depth != 0:
            depth_mask = first + depths < matrix.depth
            left = tl.load(left_ptrs, mask=depth_mask[None, :], other=0.0)
            right = tl.load(right_ptrs, mask=depth_mask[:, None] & column_mask[None, :], other=0.0)
        elif matrix.columns % tile.columns != 0:
            left, right = tl.load(left_ptrs), tl.load(right_ptrs, mask=column_mask[None, :], other=0.0)
        else:
            left, right = tl.load(left_ptrs), tl.load(right_ptrs)
        total = accumulate_dot(left, right, total, tile)
        left_ptrs += tile.depth
        right_ptrs += tile.depth * matrix.depth_stride
    return total


@triton.jit
def split_columns(values: tl.tensor) -> tuple:
    """The left and the right half of a tile. In an accumulator's layout no value changes its thread."""
    return tl.split(tl.reshape(values, (values.shape[0], 2, values.shape[1] // 2)).permute(0, 2, 1))


@triton.jit
def grouped_matmul_kernel(
    rows_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    matrix: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """out = rows @ matrices[expert]."""
    expert, first_row, end_row, column_tile = locate_program(offsets_ptr, matrix, tile)
    if first_row >= end_row:
        return
    rows, row_mask = get_tile_rows(first_row, end_row, tile)
    columns = column_tile * tile.columns + tl.arange(0, tile.columns)
    total = multiply_tile(rows_ptr, rows, matrices_ptr, expert, columns, columns < matrix.columns, matrix, tile)
    store_rows(out_ptr, rows, columns, total, make_tile_mask(row_mask, columns, matrix.columns), matrix.columns)


@triton.jit
def up_projection_kernel(
    tokens_ptr: tl.tensor,
    up_ptr: tl.tensor,
    weights_ptr: tl.tensor,  # or None
    bias_ptr: tl.tensor,  # or None
    order_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    preactivation_ptr: tl.tensor,  # None if there will be no backward pass
    matrix: tl.constexpr,
    tile: tl.constexpr,
    TOP_K: tl.constexpr,
    activation: tl.constexpr,
) -> None:
    """preactivation = the row's token @ up[expert] + bias[expert], and out = weight · activation(preactivation)."""
    expert, first_row, end_row, column_tile = locate_program(offsets_ptr, matrix, tile)
    if first_row >= end_row:
        return
    rows, row_mask = get_tile_rows(first_row, end_row, tile)
    slots = tl.load(order_ptr + rows).to(tl.int32)

    WIDTH: tl.constexpr = matrix.columns // (1 + activation.gated)
    OUT_COLUMNS: tl.constexpr = tile.columns // (1 + activation.gated)
    first, lanes = column_tile * OUT_COLUMNS, tl.arange(0, tile.columns)
    if activation.gated and not activation.interleaved:
        # The tile's left half takes gate columns and its right half the matching up columns, so one dot gives both.
        columns = first + lanes % OUT_COLUMNS
        columns, column_mask = columns + lanes // OUT_COLUMNS * WIDTH, columns < WIDTH
    else:
        columns = column_tile * tile.columns + lanes
        column_mask = columns < matrix.columns
    total = multiply_tile(tokens_ptr, slots // TOP_K, up_ptr, expert, columns, column_mask, matrix, tile)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + expert.to(tl.int64) * matrix.columns + columns, mask=column_mask, other=0.0)
        total += bias.to(tl.float32)[None, :]

    total = total.to(out_ptr.dtype.element_ty)  # both passes apply the activation to the same rounded values
    if activation.interleaved:
        gate, up = tl.split(tl.reshape(total, (tile.rows, OUT_COLUMNS, 2)))
    elif activation.gated:
        gate, up = split_columns(total)
    else:
        gate, up = total, total
    if preactivation_ptr is not None:
        store_gate_up(preactivation_ptr, rows, row_mask, first, gate, up, WIDTH, activation)
    values, _, _ = apply_activation(gate.to(tl.float32), up.to(tl.float32), activation)
    values *= load_weights(weights_ptr, slots, row_mask)
    out_columns = first + tl.arange(0, OUT_COLUMNS)
    store_rows(out_ptr, rows, out_columns, values, make_tile_mask(row_mask, out_columns, WIDTH), WIDTH)


@triton.jit
def store_activation_gradient(
    grad: tl.tensor,
    weights: tl.tensor,
    preactivation_ptr: tl.tensor,
    grad_preactivation_ptr: tl.tensor,
    activated_ptr: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    EPILOGUE_COLUMNS: tl.constexpr,
    SCALE_BEFORE_DOWN: tl.constexpr,
    activation: tl.constexpr,
) -> tl.tensor:
    """Returns each row's sum of grad · activation. A wide tile is halved recursively, as all at once it would spill."""
    COLUMNS: tl.constexpr = grad.shape[1]
    if COLUMNS > EPILOGUE_COLUMNS:
        halves = split_columns(grad)
        partial_sums = tl.zeros(rows.shape, tl.float32)
        for half in tl.static_range(2):
            partial_sums += store_activation_gradient(
                halves[half], weights, preactivation_ptr, grad_preactivation_ptr, activated_ptr, rows, row_mask,
                first + half * (COLUMNS // 2), WIDTH, EPILOGUE_COLUMNS, SCALE_BEFORE_DOWN, activation,
            )  # fmt: skip
    else:
        gate, up = load_gate_up(preactivation_ptr, None, None, rows, row_mask, first, WIDTH, COLUMNS, activation)
        values, gate_derivative, up_derivative = apply_activation(gate, up, activation)
        grad = grad.to(tl.float32)
        partial_sums = tl.sum(grad * values, 1)
        if activated_ptr is not None:
            columns = first + tl.arange(0, COLUMNS)
            values = values * weights if SCALE_BEFORE_DOWN else values
            store_rows(activated_ptr, rows, columns, values, make_tile_mask(row_mask, columns, WIDTH), WIDTH)
        grad *= weights
        gate, up = grad * gate_derivative, grad * up_derivative
        store_gate_up(grad_preactivation_ptr, rows, row_mask, first, gate, up, WIDTH, activation)
    return partial_sums


@triton.jit
def down_projection_backward_kernel(
    grad_ptr: tl.tensor,
    down_ptr: tl.tensor,
    preactivation_ptr: tl.tensor,
    weights_ptr: tl.tensor,  # or None
    order_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    grad_preactivation_ptr: tl.tensor,
    activated_ptr: tl.tensor,  # None if `down` needs no gradient
    partial_sums_ptr: tl.tensor,  # None if the weights need no gradient
    matrix: tl.constexpr,
    tile: tl.constexpr,
    TOP_K: tl.constexpr,
    SCALE_BEFORE_DOWN: tl.constexpr,
    activation: tl.constexpr,
) -> None:
    """Takes the gradient of the row's token through downᵀ and the activation. `matrix` describes downᵀ.

    It also recomputes the activation, which the gradient of `down` needs. `partial_sums[row, column tile]` gets this
    tile's term of the routing weight's gradient.
    """
    expert, first_row, end_row, column_tile = locate_program(offsets_ptr, matrix, tile)
    if first_row >= end_row:
        return
    rows, row_mask = get_tile_rows(first_row, end_row, tile)
    slots = tl.load(order_ptr + rows).to(tl.int32)
    first = column_tile * tile.columns
    columns = first + tl.arange(0, tile.columns)
    grad = multiply_tile(grad_ptr, slots // TOP_K, down_ptr, expert, columns, columns < matrix.columns, matrix, tile)
    if down_ptr.dtype.element_ty == tl.bfloat16:  # halves the registers. In fp16 it could overflow before the weighting
        grad = grad.to(tl.bfloat16)
    partial_sums = store_activation_gradient(
        grad, load_weights(weights_ptr, slots, row_mask), preactivation_ptr, grad_preactivation_ptr, activated_ptr,
        rows, row_mask, first, matrix.columns, tile.epilogue_columns, SCALE_BEFORE_DOWN, activation,
    )  # fmt: skip
    if partial_sums_ptr is not None:
        COLUMN_TILES: tl.constexpr = (matrix.columns + tile.columns - 1) // tile.columns
        tl.store(partial_sums_ptr + rows.to(tl.int64) * COLUMN_TILES + column_tile, partial_sums, mask=row_mask)
