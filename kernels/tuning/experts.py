"""Tiles of the experts' grouped GEMMs, by architecture and by the mean number of rows per expert.

The records are dataclasses, which Triton treats as opaque constants. It would unpack a named tuple.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from moe_fused.kernels.numerics import ceil_power_of_2
from moe_fused.kernels.tuning.gpu import Gpu

MIN_DOT_SIZE = 16
MAX_SMALL_ROWS, MAX_MEDIUM_ROWS = 8, 96  # per expert


@dataclass(frozen=True)
class MatrixLayout:
    """The shape `[experts, depth, columns]` of the experts' matrices, and their strides."""

    experts: int
    depth: int
    columns: int
    expert_stride: int
    depth_stride: int
    column_stride: int


@dataclass(frozen=True)
class GemmTile:
    """A program computes `[rows, columns]` of the output, and reduces over `depth` elements per iteration."""

    rows: int  # BLOCK_M
    columns: int  # BLOCK_N
    depth: int  # BLOCK_K
    warps: int
    stages: int
    group: int = 1  # row tiles that traverse the columns together
    epilogue_columns: int = 64  # of the activation's gradient, at a time
    precision: str = "ieee"  # of fp32 operands
    registers: int | None = None  # per thread: fewer fit a second program on an SM, and more keep ptxas from spilling


class GemmTiles(NamedTuple):
    """A tile for each kernel."""

    matmul: GemmTile
    up_projection: GemmTile
    down_projection_backward: GemmTile
    matrix_gradient: GemmTile


def build_uniform_tiles(rows: GemmTile, matrix_gradient: GemmTile | None = None) -> GemmTiles:
    return GemmTiles(rows, rows, rows, matrix_gradient or rows)


class TileTable(NamedTuple):
    """Three classes of batch size, so that a kernel has at most three variants for one layer."""

    small: GemmTiles
    medium: GemmTiles
    large: GemmTiles


HOPPER = TileTable(
    build_uniform_tiles(GemmTile(16, 64, 128, 4, 4), GemmTile(128, 128, 16, 4, 2)),
    build_uniform_tiles(GemmTile(64, 128, 64, 4, 4), GemmTile(128, 128, 32, 4, 3)),
    GemmTiles(
        GemmTile(128, 256, 64, 8, 4, group=8),
        GemmTile(128, 256, 64, 8, 4, group=8),
        GemmTile(128, 128, 64, 8, 3, group=8, epilogue_columns=16, registers=128),
        GemmTile(128, 256, 64, 8, 4, group=8),
    ),
)
# sm_80 to sm_89 and sm_120, within the 99 KB of shared memory that all of them have.
MMA_SYNC = TileTable(
    build_uniform_tiles(GemmTile(16, 64, 128, 4, 4), GemmTile(64, 128, 16, 4, 2)),
    build_uniform_tiles(GemmTile(64, 128, 64, 4, 3, epilogue_columns=32), GemmTile(64, 128, 32, 4, 3)),
    build_uniform_tiles(GemmTile(128, 128, 64, 8, 3, group=8), GemmTile(128, 128, 32, 8, 4, group=8)),
)
# With 4 or 8 warps and 64 rows, Triton would accumulate in Blackwell's tensor memory. Triton 3.7.1 has miscompiled
# such a kernel (Liger issue 1294), and the tests cannot emulate that unit. These tiles stay on `mma.sync`.
TENSOR_MEMORY = TileTable(
    build_uniform_tiles(GemmTile(16, 64, 128, 4, 4), GemmTile(32, 128, 16, 4, 2)),
    build_uniform_tiles(GemmTile(32, 128, 64, 4, 4), GemmTile(128, 128, 32, 16, 3)),
    GemmTiles(
        GemmTile(128, 256, 32, 16, 5, group=8),
        GemmTile(128, 256, 32, 16, 5, group=8),
        GemmTile(128, 128, 64, 16, 4, group=8),
        GemmTile(128, 128, 64, 16, 4, group=8),
    ),
)
AMD = TileTable(  # 64 KB of shared memory
    build_uniform_tiles(GemmTile(16, 64, 128, 4, 2), GemmTile(64, 128, 16, 4, 1)),
    build_uniform_tiles(GemmTile(64, 128, 64, 4, 2), GemmTile(64, 128, 32, 4, 2)),
    build_uniform_tiles(GemmTile(128, 128, 64, 8, 2, group=8)),
)


def choose_gemm_tiles(gpu: Gpu, num_rows: int, num_experts: int) -> GemmTiles:
    """Return the tiles for 16-bit operands of unlimited size. `fit_tile` adapts one to a GEMM."""
    table = HOPPER if gpu.hopper else TENSOR_MEMORY if gpu.tensor_memory else MMA_SYNC if gpu.nvidia else AMD
    if num_rows <= MAX_SMALL_ROWS * num_experts:
        return table.small
    return table.medium if num_rows <= MAX_MEDIUM_ROWS * num_experts else table.large


def fit_tile(tile: GemmTile, columns: int, item_size: int, precision: str) -> GemmTile:
    """Narrow `tile` to an output of `columns`. An fp32 tile takes the same shared memory, with half the depth."""
    tile = replace(tile, columns=shrink_to(tile.columns, columns))
    if item_size == 2:
        return tile
    if precision == "ieee":  # without tensor cores, each thread also keeps its operands in registers
        rows, columns, registers = min(tile.rows, 8 * tile.warps), min(tile.columns, 128), min(2048 // tile.warps, 255)
        return replace(tile, rows=rows, columns=columns, depth=MIN_DOT_SIZE, registers=registers)
    return replace(tile, depth=max(tile.depth // 2, MIN_DOT_SIZE), precision=precision, registers=None)


def fit_row_tile(
    tile: GemmTile, matrix: MatrixLayout, item_size: int, precision: str, top_k: int, num_sms: int
) -> GemmTile:
    """`fit_tile` for a GEMM over the plan's rows. A decoding tile is narrowed until one token occupies every SM."""
    tile = fit_tile(tile, matrix.columns, item_size, precision)
    columns = tile.columns
    while tile.rows == MIN_DOT_SIZE and columns > MIN_DOT_SIZE and top_k * matrix.columns < num_sms * columns:
        columns //= 2
    return replace(tile, columns=columns, depth=shrink_to(tile.depth, matrix.depth))


def fit_gradient_tile(tile: GemmTile, left_width: int, is_gathered: bool, gpu: Gpu) -> GemmTile:
    """Adapt a result of `fit_tile` to `matrix_gradient_kernel`, whose output has `left_width` rows.

    A gather along the reduced dimension is two dependent loads, and NVIDIA's pipeliner divides the stages between them.
    So it takes 7 stages to get the 4 buffers in shared memory that 4 stages give without a gather.
    """
    rows = shrink_to(tile.rows, left_width)
    group = math.gcd(tile.group, -(-left_width // rows))  # a group stays within one expert
    stages = 2 * tile.stages - 1 if is_gathered and gpu.nvidia else tile.stages
    return replace(tile, rows=rows, group=group, stages=stages)


def shrink_to(block: int, size: int) -> int:
    return min(block, max(ceil_power_of_2(size), MIN_DOT_SIZE))
