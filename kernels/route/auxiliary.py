"""Work that is needed once per call. The forward kernel's last `auxiliary_programs` do it, so it delays no tile."""

import triton
import triton.language as tl

from moe_fused.kernels.memory.basis import store_prepared

MASS_BLOCK = tl.constexpr(4096)  # elements of the moving average per step


@triton.jit
def count_tile_programs(meta: tl.constexpr) -> tl.tensor:
    """Return the number of programs that process tiles."""
    return tl.num_programs(0) - meta.tiling.auxiliary_programs


@triton.jit
def sum_ema_masses(ema: tl.tensor, scratch: tl.tensor, index: tl.tensor, meta: tl.constexpr) -> None:
    """Store each leaf's mass in the moving average. A program of `finalize_kernel` reads too few experts to sum it."""
    step: tl.constexpr = min(max(MASS_BLOCK // meta.expert_block, 1), meta.sums.leaf_block)
    experts, first = tl.arange(0, meta.expert_block)[None, :], index * step
    while first < meta.sums.leaves:
        leaves = first + tl.arange(0, step)
        mask = (leaves < meta.sums.leaves)[:, None] & (experts < meta.experts)
        masses = tl.sum(tl.load(ema + (leaves[:, None] * meta.experts + experts), mask, 0.0).to(tl.float32), 1)
        tl.store(scratch + meta.sums.ema_masses + leaves, masses)
        first += meta.tiling.auxiliary_programs * step


@triton.jit
def run_auxiliary_programs(
    basis: tl.tensor, prepared: tl.tensor, ema: tl.tensor, scratch: tl.tensor, meta: tl.constexpr
) -> None:
    index = tl.program_id(0) - count_tile_programs(meta)
    if meta.config.depth:
        sum_ema_masses(ema, scratch, index, meta)
    if meta.rank and not meta.inputs.prepared:  # for the backward pass
        store_prepared(prepared, basis, meta.rank, index, meta.tiling.auxiliary_programs, meta)
