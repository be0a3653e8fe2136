"""The partitioning of the sums over tokens among programs."""

from functools import cache
from typing import NamedTuple

from moe_fused.kernels.config import KernelConfig
from moe_fused.kernels.numerics import ceil_power_of_2

SCRATCH_WORDS = 1 << 25  # bounds the programs' partial sums, whatever the number of tokens
FINALIZE_WARPS = 4
FINALIZE_VALUES = 8192  # elements of Σq that a program loads per step


class ReductionTile(NamedTuple):
    """The tile of partial sums that a program of `finalize_kernel` loads per step."""

    experts: int
    rows: int  # of partial sums


@cache
def count_summing_programs(num_sms: int, meta: KernelConfig) -> int:
    """Return the grid size of a forward pass with partial sums: the number of programs that can be resident at once."""
    # Registers limit the occupancy: up to 255 per thread with matmuls or many values per lane, otherwise 128.
    tiling, has_dots = meta.tiling, meta.rank + meta.config.depth > 0
    warps = 8 if has_dots or tiling.chunk.width > 32 * tiling.chunk.lanes else 16
    resident = num_sms * max(warps // max(tiling.warps, 4), 1) - tiling.auxiliary_programs
    return max(min(resident, SCRATCH_WORDS // meta.sums.width), 1)


@cache
def choose_batch_tile(experts: int, leaf_block: int) -> ReductionTile:
    """Every program also reads all rows' scalars, so about 64 programs are fastest."""
    tile_experts = max(ceil_power_of_2(experts) // 64, 8 // leaf_block, 1)
    tile_experts = (
        FINALIZE_WARPS if tile_experts == 2 and leaf_block >= 32 else tile_experts
    )  # else the tree's values would move between warps
    tile_experts = min(tile_experts, max(256 // leaf_block, 1))
    return ReductionTile(
        tile_experts, min(FINALIZE_VALUES // (tile_experts * leaf_block), 512 if leaf_block == 1 else 128)
    )


@cache
def choose_sequence_tile(experts: int, tiles: int) -> ReductionTile:
    """Split a long sequence into many programs of few experts, and a short one into few programs."""
    tile_experts, rows = (8, 256) if tiles > 32 else (64, 32) if tiles > 4 else (512, 4)
    return ReductionTile(min(tile_experts, ceil_power_of_2(experts)), rows)
