"""Permutes tokens to the experts' rows, and unpermutes them. Each kernel is the other's backward pass.

Both process a tile of tokens and loop over its K slots, so each token is read or written once, and its sum needs no
atomics. Slot s has row `inverse[s]`, and is kept if that row is before the end of the last expert's segment.
"""

import triton
import triton.language as tl

from moe_fused.kernels.dispatch.bias import load_bias
from moe_fused.kernels.dispatch.rows import get_program_tile, load_rows, load_weights, make_tile_mask, store_rows


@triton.jit
def find_rows(inverse_ptr: tl.tensor, slots: tl.tensor, valid: tl.tensor, segments_end: tl.tensor) -> tuple:
    """Return each slot's row, and whether the slot is kept."""
    rows = tl.load(inverse_ptr + slots, mask=valid, other=0).to(tl.int32)
    return rows, valid & (rows < segments_end)


@triton.jit
def clear_padding(
    out_ptr: tl.tensor,
    order_ptr: tl.tensor,
    program: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Zero the padding rows that `align` added, among BLOCK_ROWS rows. No slot maps to them; `order` is -1 there."""
    rows = program * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_padding = tl.load(order_ptr + rows, mask=rows < num_rows, other=0) < 0
    if tl.max(is_padding.to(tl.int32)) > 0:
        for first in range(0, WIDTH, BLOCK_COLUMNS):
            columns = first + tl.arange(0, BLOCK_COLUMNS)
            store_rows(out_ptr, rows, columns, 0, make_tile_mask(is_padding, columns, WIDTH), WIDTH)


@triton.jit(do_not_specialize=["num_tokens", "num_rows"])
def scatter_tokens(
    tokens_ptr: tl.tensor,
    weights_ptr: tl.tensor,  # or None
    dot_rows_ptr: tl.tensor,  # or None
    bias_ptr: tl.tensor,  # or None
    order_ptr: tl.tensor,  # None if there is no padding
    inverse_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    dots_ptr: tl.tensor,
    token_stride: tl.tensor,
    token_column_stride: tl.tensor,
    dot_row_stride: tl.tensor,
    dot_column_stride: tl.tensor,
    num_tokens: tl.int32,
    num_rows: tl.int32,
    E: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    PADDING_ROWS: tl.constexpr,
    PADDING_COLUMNS: tl.constexpr,
) -> None:
    """out[row of slot] = the slot's weight · its token, or 0 if it is not kept.

    With `dot_rows`, also dots[slot] = its token · (dot_rows[row of slot] + its expert's bias). In the backward pass of
    `sum_rows` that is the weight's gradient. STEPS must then cover the whole width.
    """
    program = tl.program_id(0)
    if order_ptr is not None:
        token_programs = tl.cdiv(num_tokens, BLOCK_ROWS) * triton.cdiv(WIDTH, BLOCK_COLUMNS * STEPS)
        if program >= token_programs:
            clear_padding(out_ptr, order_ptr, program - token_programs, num_rows, WIDTH, PADDING_ROWS, PADDING_COLUMNS)
            return
    tokens, first = get_program_tile(program, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS, STEPS)
    valid, segments_end = tokens < num_tokens, tl.load(offsets_ptr + (E - 1))
    BLOCK_K: tl.constexpr = triton.next_power_of_2(K)
    slot_indices, dots = tl.arange(0, BLOCK_K), tl.zeros((BLOCK_ROWS, BLOCK_K), tl.float32)
    for step in range(STEPS):
        columns = first + step * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        tile_mask = make_tile_mask(valid, columns, WIDTH)
        values = load_rows(tokens_ptr, token_stride, token_column_stride, tokens, columns, tile_mask, WIDTH)
        # A dot's sum across the warps ends in a barrier, so with dots unrolling would only cost registers.
        for slot_index in tl.range(K, loop_unroll_factor=min(K, 8) if dot_rows_ptr is None else 1):
            slots = tokens * K + slot_index
            rows, kept = find_rows(inverse_ptr, slots, valid, segments_end)
            if dot_rows_ptr is not None:
                mask = make_tile_mask(kept, columns, WIDTH)
                other = load_rows(dot_rows_ptr, dot_row_stride, dot_column_stride, rows, columns, mask, WIDTH)
                other = other.to(tl.float32)
                if bias_ptr is not None:
                    other += load_bias(bias_ptr, offsets_ptr, rows, columns, mask, E, WIDTH)
                dot = tl.where(kept, tl.sum(values.to(tl.float32) * other, 1), 0.0)
                dots += tl.where(slot_indices[None, :] == slot_index, dot[:, None], 0.0)
            scaled = values if weights_ptr is None else values.to(tl.float32) * load_weights(weights_ptr, slots, kept)
            store_rows(out_ptr, rows, columns, tl.where(kept[:, None], scaled, tl.zeros_like(scaled)), tile_mask, WIDTH)
    if dot_rows_ptr is not None:
        store_rows(dots_ptr, tokens, slot_indices, dots, make_tile_mask(valid, slot_indices, K), K)


@triton.jit(do_not_specialize=["num_tokens"])
def sum_rows(
    rows_ptr: tl.tensor,
    weights_ptr: tl.tensor,  # or None
    bias_ptr: tl.tensor,  # or None
    inverse_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    num_tokens: tl.int32,
    E: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """out[token] = the sum, over its kept slots in their order, of weight · (row + its expert's bias)."""
    tokens, first = get_program_tile(tl.program_id(0), WIDTH, BLOCK_ROWS, BLOCK_COLUMNS, 1)
    columns = first + tl.arange(0, BLOCK_COLUMNS)
    valid, segments_end = tokens < num_tokens, tl.load(offsets_ptr + (E - 1))
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for slot_index in tl.range(K, loop_unroll_factor=min(K, 8)):
        slots = tokens * K + slot_index
        rows, kept = find_rows(inverse_ptr, slots, valid, segments_end)
        mask = make_tile_mask(kept, columns, WIDTH)
        values = load_rows(rows_ptr, row_stride, column_stride, rows, columns, mask, WIDTH).to(tl.float32)
        if bias_ptr is not None:
            values += load_bias(bias_ptr, offsets_ptr, rows, columns, mask, E, WIDTH)
        total += values * load_weights(weights_ptr, slots, kept)
    store_rows(out_ptr, tokens, columns, total, make_tile_mask(valid, columns, WIDTH), WIDTH)
