"""Computes the slot's weight · activation(its row + its expert's bias). WIDTH is the output's width.

A row without a kept slot is not read. Its values, bias and weight count as 0, so all its results are 0.
"""

import triton
import triton.language as tl

from moe_fused.kernels.dispatch.activation_functions import apply_activation
from moe_fused.kernels.dispatch.bias import find_experts
from moe_fused.kernels.dispatch.rows import get_program_tile, load_rows, load_weights, make_tile_mask, store_rows


@triton.jit
def find_slots(order_ptr: tl.tensor, rows: tl.tensor, num_rows: tl.tensor, segments_end: tl.tensor) -> tuple:
    """Return each row's slot (-1 for padding), and whether that slot is kept."""
    slots = tl.load(order_ptr + rows, mask=rows < num_rows, other=-1).to(tl.int32)
    return slots, (slots >= 0) & (rows < segments_end)


@triton.jit
def load_gate_up(
    pointer: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    activation: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the gate and up values in fp32, for the output columns from `first` on."""
    if activation.interleaved:
        columns = 2 * first + tl.arange(0, 2 * BLOCK_COLUMNS)
        mask = make_tile_mask(row_mask, columns, 2 * WIDTH)
        pairs = load_rows(pointer, row_stride, column_stride, rows, columns, mask, 2 * WIDTH)
        gate, up = tl.split(tl.reshape(pairs, (rows.shape[0], BLOCK_COLUMNS, 2)))
    else:
        columns = first + tl.arange(0, BLOCK_COLUMNS)
        mask = make_tile_mask(row_mask, columns, WIDTH)
        if activation.gated:
            gate = load_rows(pointer, row_stride, column_stride, rows, columns, mask, 2 * WIDTH)
            up = load_rows(pointer, row_stride, column_stride, rows, columns + WIDTH, mask, 2 * WIDTH)
        else:
            gate = load_rows(pointer, row_stride, column_stride, rows, columns, mask, WIDTH)
            up = gate
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def store_gate_up(
    pointer: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    first: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    WIDTH: tl.constexpr,
    activation: tl.constexpr,
) -> None:
    BLOCK_COLUMNS: tl.constexpr = up.shape[1]
    if activation.interleaved:
        columns = 2 * first + tl.arange(0, 2 * BLOCK_COLUMNS)
        pairs = tl.reshape(tl.join(gate, up), (rows.shape[0], 2 * BLOCK_COLUMNS))
        store_rows(pointer, rows, columns, pairs, make_tile_mask(row_mask, columns, 2 * WIDTH), 2 * WIDTH)
    else:
        columns = first + tl.arange(0, BLOCK_COLUMNS)
        mask = make_tile_mask(row_mask, columns, WIDTH)
        if activation.gated:
            store_rows(pointer, rows, columns, gate, mask, 2 * WIDTH)
            store_rows(pointer, rows, columns + WIDTH, up, mask, 2 * WIDTH)
        else:
            store_rows(pointer, rows, columns, up, mask, WIDTH)


@triton.jit(do_not_specialize=["num_rows"])
def activation_forward(
    rows_ptr: tl.tensor,
    weights_ptr: tl.tensor,  # or None
    bias_ptr: tl.tensor,  # or None
    order_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    num_rows: tl.int32,
    E: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    activation: tl.constexpr,
) -> None:
    rows, first = get_program_tile(tl.program_id(0), WIDTH, BLOCK_ROWS, BLOCK_COLUMNS, 1)
    slots, kept = find_slots(order_ptr, rows, num_rows, tl.load(offsets_ptr + (E - 1)))
    weights = load_weights(weights_ptr, slots, kept)
    gate, up = load_gate_up(rows_ptr, row_stride, column_stride, rows, kept, first, WIDTH, BLOCK_COLUMNS, activation)
    if bias_ptr is not None:
        experts = find_experts(offsets_ptr, rows, E)
        gate_bias, up_bias = load_gate_up(bias_ptr, None, None, experts, kept, first, WIDTH, BLOCK_COLUMNS, activation)
        gate, up = gate + gate_bias, up + up_bias
    values, _, _ = apply_activation(gate, up, activation)
    columns = first + tl.arange(0, BLOCK_COLUMNS)
    store_rows(out_ptr, rows, columns, values * weights, make_tile_mask(rows < num_rows, columns, WIDTH), WIDTH)


@triton.jit(do_not_specialize=["num_rows"])
def activation_backward(
    grad_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    weights_ptr: tl.tensor,  # or None
    bias_ptr: tl.tensor,  # or None
    order_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    grad_rows_ptr: tl.tensor,
    grad_weights_ptr: tl.tensor,  # None if `weights_ptr` is
    grad_row_stride: tl.tensor,
    grad_column_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    num_rows: tl.int32,
    E: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    activation: tl.constexpr,
) -> None:
    """A weight's gradient is a sum along its row, so with `weights_ptr`, STEPS must cover the whole width."""
    rows, start = get_program_tile(tl.program_id(0), WIDTH, BLOCK_ROWS, BLOCK_COLUMNS, STEPS)
    slots, kept = find_slots(order_ptr, rows, num_rows, tl.load(offsets_ptr + (E - 1)))
    weights = load_weights(weights_ptr, slots, kept)
    if bias_ptr is not None:
        experts = find_experts(offsets_ptr, rows, E)
    grad_weights = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for step in range(STEPS):
        first = start + step * BLOCK_COLUMNS
        columns = first + tl.arange(0, BLOCK_COLUMNS)
        gate, up = load_gate_up(
            rows_ptr, row_stride, column_stride, rows, kept, first, WIDTH, BLOCK_COLUMNS, activation
        )
        mask = make_tile_mask(kept, columns, WIDTH)
        grad = load_rows(grad_ptr, grad_row_stride, grad_column_stride, rows, columns, mask, WIDTH).to(tl.float32)
        if bias_ptr is not None:
            biases = load_gate_up(bias_ptr, None, None, experts, kept, first, WIDTH, BLOCK_COLUMNS, activation)
            gate, up = gate + biases[0], up + biases[1]
        values, d_gate, d_up = apply_activation(gate, up, activation)
        grad_weights += grad * values
        grad *= weights
        store_gate_up(grad_rows_ptr, rows, rows < num_rows, first, grad * d_gate, grad * d_up, WIDTH, activation)
    if weights_ptr is not None:  # a slot that is not kept has a row too, so every weight's gradient is written
        tl.store(grad_weights_ptr + slots, tl.sum(grad_weights, 1), mask=slots >= 0)
