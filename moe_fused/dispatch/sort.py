"""Launches the counting sort of `dispatch_plan`. `indices` and `priority` are [T, k]; `mask` is [T, k] or [T, 1]."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from moe_fused.dispatch.buffers import PlanInputs, allocate_plan
from moe_fused.kernels.dispatch import sort
from moe_fused.kernels.dispatch.priority import drop_by_priority
from moe_fused.kernels.numerics import ceil_power_of_2
from moe_fused.runtime import device
from moe_fused.runtime.device import cdiv, get_register_options, make_contiguous
from moe_fused.runtime.launch_cache import allocate_tensor, cache_launches
from moe_fused.runtime.launcher import Launcher
from moe_fused.types import DispatchPlan

MAX_PADDING_PROGRAMS = 128  # that write the padding rows, if the slots alone need fewer programs
PRIORITY_CHUNK = 1024  # slots that a program of `drop_by_priority` reads per step
MAX_PARTITIONS = 256  # of one segment: enough to fill a GPU, and few enough for each to read all their histograms
SINGLE_LAUNCH_CHUNKS = 8  # up to this, one program per segment is faster than one launch per key byte
# The leading bytes in which two priorities of a dtype can differ, after 16-bit ones are upcast to fp32.
KEY_BYTES = {torch.bfloat16: 2, torch.float16: 3, torch.float32: 4, torch.float64: 8}
PRIORITY_WARPS = 8

SMALL_PLAN, LARGE_PLAN = Launcher(sort.build_small_plan), Launcher(sort.build_large_plan)
RANK_SLOTS, SCAN_COUNTS = Launcher(sort.rank_slots), Launcher(sort.scan_counts)
DROP_BY_PRIORITY = Launcher(drop_by_priority)


class SingleLaunchTiling(NamedTuple):
    """The tile sizes of `build_small_plan`."""

    max_slots: int
    block: int  # slots that a program writes
    chunk: int  # slots that it counts per step
    warps: int


class SortTiling(NamedTuple):
    """A call uses the first of `single_launch` that fits its slots, or else three launches: three variants in all."""

    single_launch: tuple[SingleLaunchTiling, ...]
    bins: int
    log_block: int
    rank_warps: int
    write_warps: int
    scan_rows: int
    scan_columns: int


@functools.cache
def get_sort_tiling(num_experts: int) -> SortTiling:
    """Small blocks sort fastest, but each stores a count for every expert. So blocks and warps grow with E."""
    bins = ceil_power_of_2(num_experts)
    block = min(max(2 * bins, 256), 1024)
    single_launch = (
        SingleLaunchTiling(256, 8, 128, min(max(bins // 128, 4), 16)),
        SingleLaunchTiling(8192, 32, 2048, 16),
    )
    columns = min(max(bins // 64, 1), 8)  # 8 counts are one memory sector
    warps = max(block, bins // 2) // 256
    return SortTiling(single_launch, bins, block.bit_length() - 1, warps, 2 * warps, 2**17 // block, columns)


@cache_launches
def launch_plan(tensors: PlanInputs, num_experts: int, capacity: int | None, align: int) -> DispatchPlan:
    indices, mask, priority = tensors
    indices, mask, priority = make_contiguous(indices), make_contiguous(mask), make_contiguous(priority)
    plan = DispatchPlan(*allocate_plan(tensors, num_experts, capacity, align))
    if priority is not None and capacity is not None:
        if capacity < indices.numel():
            # A sort without a capacity groups each expert's slots. `drop_by_priority` clears `kept` for those over
            # capacity, and the final sort takes that as its mask.
            unlimited = plan._replace(kept=allocate_tensor(indices, *indices.shape, dtype=torch.bool))
            _launch_sort(indices, mask, None, 1, unlimited)
            _launch_drop_by_priority(priority, capacity, unlimited)
            mask = unlimited.kept
        capacity = None
    _launch_sort(indices, mask, capacity, align, plan)
    return plan


def _launch_drop_by_priority(priority: Tensor, capacity: int, plan: DispatchPlan) -> None:
    num_slots, num_experts, key_bytes = len(plan.inverse), len(plan.offsets), KEY_BYTES[priority.dtype]
    if num_slots <= SINGLE_LAUNCH_CHUNKS * PRIORITY_CHUNK:
        partition_size, step_ranges = ceil_power_of_2(num_slots), [(0, key_bytes + 1)]
    else:
        partition_size = max(ceil_power_of_2(cdiv(num_slots, MAX_PARTITIONS)), PRIORITY_CHUNK)
        step_ranges = [(step, step + 1) for step in range(key_bytes + 1)]
    num_programs = num_experts + num_slots // partition_size
    histograms = allocate_tensor(priority, 2, num_programs, 256, dtype=torch.int32)
    progress = allocate_tensor(priority, 2, num_programs, 2, dtype=torch.int64)
    for step_range in step_ranges:
        DROP_BY_PRIORITY(
            (num_programs,),
            (plan.order, plan.offsets, priority, plan.kept, histograms, progress),
            (capacity, partition_size.bit_length() - 1, *step_range),
            (num_experts, key_bytes, PRIORITY_CHUNK, MAX_PARTITIONS),
            num_warps=PRIORITY_WARPS,
            **get_register_options(128, device.get_gpu(priority.device).nvidia),
        )


def _launch_sort(indices: Tensor, mask: Tensor | None, capacity: int | None, align: int, plan: DispatchPlan) -> None:
    num_slots, num_experts = indices.numel(), plan.offsets.numel()
    sizes = num_slots, plan.order.numel(), capacity and min(capacity, num_slots)
    slots_per_mask = 1 if mask is None else indices.shape[1] // mask.shape[1]
    tiling, min_programs = get_sort_tiling(num_experts), min(align, MAX_PADDING_PROGRAMS)
    for small in tiling.single_launch:
        if num_slots <= small.max_slots:
            grid = (max(cdiv(num_slots, small.block), min_programs),)
            constants = num_experts, slots_per_mask, align, small.block, small.chunk
            SMALL_PLAN(grid, (indices, mask, *plan), sizes, constants, num_warps=small.warps)
            return

    num_blocks = cdiv(num_slots, 1 << tiling.log_block)
    counts = allocate_tensor(indices, num_blocks, tiling.bins, dtype=torch.int32)
    ranks = allocate_tensor(indices, num_blocks, 1 << tiling.log_block, dtype=torch.int32)
    rank_constants = num_experts, slots_per_mask, tiling.log_block, (32 * tiling.rank_warps).bit_length() - 1
    RANK_SLOTS((num_blocks,), (indices, mask, counts, ranks), (num_slots,), rank_constants, num_warps=tiling.rank_warps)
    scan_constants = tiling.bins, tiling.scan_rows, tiling.scan_columns
    SCAN_COUNTS((cdiv(num_experts, tiling.scan_columns),), (counts,), (num_blocks,), scan_constants, num_warps=8)
    grid = (max(num_blocks, min_programs),)
    LARGE_PLAN(
        grid, (counts, ranks, *plan), sizes, (num_experts, align, tiling.log_block), num_warps=tiling.write_warps
    )
