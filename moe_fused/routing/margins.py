"""Launches the kernel that adds a batch to the histogram of margins, for quantile balancing."""

import dataclasses
from functools import cache

from torch import Tensor

from moe_fused.kernels.config import KernelConfig, Layout, to_constexpr
from moe_fused.kernels.numerics import ceil_power_of_2
from moe_fused.kernels.route.margins import margins_kernel
from moe_fused.kernels.tuning.gpu import HAS_FAST_HISTOGRAM, get_vector_width
from moe_fused.routing.buffers import Saved
from moe_fused.routing.kernel_config import get_row_geometry
from moe_fused.runtime import device
from moe_fused.runtime.device import cdiv, make_contiguous
from moe_fused.runtime.launcher import Launcher

MARGINS = Launcher(margins_kernel)
SHARED_BINS = 8192  # 32 KB of shared memory
TILE_ROWS, MAX_TILE_WIDTH = 1024, 8  # eight fp32 logits are one memory sector
WARPS, PROGRAMS_PER_SM = 16, 4
MAX_GRID_ROWS = 65535  # CUDA's limit for a grid's second dimension


@cache
def build_margins_config(backward: KernelConfig) -> tuple[KernelConfig, int]:
    """Return the kernel config and `bin_block`. A projection keeps the backward tiles, which suit its matmuls."""
    inputs, config = (
        backward.inputs._replace(has_bias=False),
        backward.config._replace(sequence_length=0, balance_scope="batch"),
    )
    kernel_config = dataclasses.replace(backward, inputs=inputs, config=config)
    if kernel_config.rank or not HAS_FAST_HISTOGRAM:
        return kernel_config, 0
    bin_block = max(ceil_power_of_2(config.bins + 1), 32)
    width = min(SHARED_BINS // bin_block, MAX_TILE_WIDTH)
    vector = min(get_vector_width(inputs), width)
    tiling = kernel_config.tiling._replace(warps=WARPS, chunk=Layout(TILE_ROWS, width, width // vector, vector, False))
    return dataclasses.replace(kernel_config, tiling=tiling, rows=TILE_ROWS), bin_block


def launch_margins(
    logits: Tensor, basis: Tensor | None, saved: Saved, histogram: Tensor, backward: KernelConfig
) -> None:
    """`logits`, `basis` and `backward` are the arguments of `backward_kernel`."""
    if not (num_tokens := logits.shape[0]):
        return
    kernel_config, bin_block = build_margins_config(backward)
    num_chunks, num_tiles = (
        cdiv(kernel_config.experts, kernel_config.tiling.chunk.width),
        cdiv(num_tokens, kernel_config.rows),
    )
    max_rows = max(device.get_num_sms(logits.device) * PROGRAMS_PER_SM // num_chunks, 1) if bin_block else MAX_GRID_ROWS
    MARGINS(
        (num_chunks, min(num_tiles, max_rows)),
        (logits, basis, *map(make_contiguous, (saved.saved, saved.cutoffs, saved.counts)), histogram),
        (*get_row_geometry(logits, kernel_config), num_tokens),
        (to_constexpr(kernel_config), bin_block),
        num_warps=kernel_config.tiling.warps,
        num_stages=1,
    )
