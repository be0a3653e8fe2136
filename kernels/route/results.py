"""Stores the selection: k weights and ids per token, and dense [tokens, experts] forms for training frameworks."""

import triton
import triton.language as tl

from moe_fused.kernels.memory.tile import Tile, get_pointers, get_slot_indices
from moe_fused.kernels.numerics import make_nan_if
from moe_fused.kernels.route.saved import RoutedTile, is_counted
from moe_fused.kernels.stages.status import is_invalid
from moe_fused.kernels.stages.weights import compute_weights


@triton.jit
def clear_rows(matrix: tl.tensor, tile: Tile, meta: tl.constexpr) -> None:
    """Zero the tile's rows of a contiguous [tokens, experts] tensor, unless `matrix` is None."""
    if matrix is not None:
        size: tl.constexpr = meta.rows * meta.experts
        step: tl.constexpr = min(512 * meta.tiling.warps, triton.next_power_of_2(size))
        for start in range(0, size, step):
            offsets = start + tl.arange(0, step)
            gaps = offsets // meta.experts * (tile.step - 1) * meta.experts  # the other sequences' rows
            tl.store(matrix + tile.first * meta.experts + offsets + gaps, 0, offsets < (tile.last + 1) * meta.experts)


@triton.jit
def store_selection(
    weights: tl.tensor,
    indices: tl.tensor,
    routing_map: tl.tensor,
    loss_map: tl.tensor,
    routed: RoutedTile,
    loss_selection: RoutedTile,
    scale: tl.tensor,
    meta: tl.constexpr,
) -> None:
    """`routing_map` marks the selection of `routed`, and `loss_map` marks `loss_selection`, for the balance loss."""
    scored, status, selected = routed
    tile = scored.tile
    if meta.config.dense_weights or routing_map is not None or loss_map is not None:
        clear_rows(weights if meta.config.dense_weights else None, tile, meta)
        clear_rows(routing_map, tile, meta)
        clear_rows(loss_map, tile, meta)
        tl.debug_barrier()  # other threads overwrite these zeros with the selected experts' values
    if meta.top_k:
        slots = get_slot_indices(meta.slots, meta)
        mask = (slots < meta.top_k) & tile.in_bounds[:, None]
        values = compute_weights(selected, scored, meta) * scale + make_nan_if(is_invalid(status))[:, None]
        width: tl.constexpr = meta.experts if meta.config.dense_weights else meta.top_k
        columns = selected.experts if meta.config.dense_weights else slots
        tl.store(get_pointers(weights, tile, width, columns), values.to(weights.dtype.element_ty), mask)
        tl.store(get_pointers(indices, tile, meta.top_k, slots), selected.experts.to(indices.dtype.element_ty), mask)
        if routing_map is not None:
            tl.store(get_pointers(routing_map, tile, meta.experts, selected.experts), 1, mask)
        if loss_map is not None:
            counted = is_counted(loss_selection, meta)
            tl.store(get_pointers(loss_map, tile, meta.experts, loss_selection.selected.experts), 1, counted)
