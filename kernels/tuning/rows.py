"""The forward kernel's tile sizes for calls without a matmul.

The main parameter is the number of lanes per token. A large batch is throughput-bound, so it gets few: each lane
repeats the per-token work. A small batch is latency-bound, so each token gets a whole warp.
"""

from typing import NamedTuple

from moe_fused.kernels.config import InputSpec, Layout, Tiling
from moe_fused.kernels.numerics import ceil_power_of_2
from moe_fused.kernels.tuning.gpu import HAS_FAST_HISTOGRAM, Gpu, choose_chunk_width, get_vector_width

SINGLE_PROGRAM_TOKENS = 8  # up to this many, one program that also counts is faster than two launches
COUNT_BLOCK = 1024
COUNT_BINS = 1024 if HAS_FAST_HISTOGRAM else 256


class Workload(NamedTuple):
    """The options that the tile sizes depend on, besides `InputSpec`."""

    top_k: int
    slots: int  # for the k selected keys, and any further ranked keys
    group_size: int
    rank_by: str
    keys: str
    sums: bool  # whether it adds up q over the tokens
    expensive_score: bool  # whether the score function needs many registers


def choose_row_tiling(inputs: InputSpec, gpu: Gpu, work: Workload) -> Tiling:
    experts, load, block_size = inputs.experts, get_vector_width(inputs), choose_candidate_block(inputs, work)
    has_irregular_groups = work.group_size not in (0, ceil_power_of_2(work.group_size))
    if inputs.batch in ("single", "small") and experts > 16:
        width = max(min(ceil_power_of_2(experts), 1024), work.slots)
        lanes, block_size = min(width, gpu.warp_size), block_size if experts > 512 else 0
        warps = SINGLE_PROGRAM_TOKENS if inputs.batch == "single" or work.sums else 1
    else:
        if not block_size:
            width, per_lane = max(choose_chunk_width(experts, 512), work.slots), 16 if work.expensive_score else 32
        elif work.rank_by == "logit":  # only the block maxima stay in registers
            width, per_lane = min(ceil_power_of_2(experts), 1024), 128
        elif work.sums and (experts > 512 or (inputs.batch == "large" and not has_irregular_groups)):
            # A tall tile amortizes the sums, but `merge_group_blocks` needs the row in a single chunk.
            width, per_lane = choose_chunk_width(experts, 512), 64
        else:
            width, per_lane = min(ceil_power_of_2(experts), 1024), 32
        lanes = max(min(4, width // load), width // per_lane, 1)
        # Very short programs are limited by the block launch rate, so they get 4 warps. Other programs get 1, because
        # all warps of a program take a rare branch together, and only "lossless" keys have none.
        warps = 4 if work.sums or width <= (128 if work.keys == "lossless" else 32) else 1

    block_size = min(block_size, 4) if lanes >= 32 else block_size  # every lane loads a block, even for a small k
    # A group is scored fastest within one lane, until the lanes' loads are too far apart to share a cache line.
    group = work.group_size if block_size and not has_irregular_groups else 0
    vector = max(min(max(load, min(group, 16)), width // lanes), block_size)
    chunk = Layout(warps * gpu.warp_size // lanes, width, lanes, vector, False)
    stats_width = (
        max(choose_chunk_width(experts, min(width, 64 * lanes)), lanes * chunk.vector) if block_size else width
    )
    # A sum over tokens needs another layout: lanes along a row, each with several rows.
    sum_width = min(stats_width, gpu.warp_size * load, 32 * lanes)
    sum_chunk = Layout(chunk.rows, sum_width, sum_width // load, load, False) if work.sums else chunk
    return Tiling(warps, chunk, chunk._replace(width=stats_width), chunk, sum_chunk, block_size)


def choose_candidate_block(inputs: InputSpec, work: Workload) -> int:
    """Return the experts per candidate block, or 0 if the row is too short relative to k for blocks to be faster."""
    slots, unit = max(ceil_power_of_2(work.top_k), 4), work.group_size or inputs.experts
    block_size = min(8 if inputs.experts >= 32 * slots else 4, unit & -unit)
    min_experts = max(8 * slots, 64) if work.keys == "lossless" else max(16 * slots, 128)  # "lossless" keys rank only k
    is_faster = inputs.experts >= min_experts and block_size >= 4
    return block_size if is_faster and inputs.contiguous and work.rank_by != "none" else 0


def choose_group_tiling(inputs: InputSpec, chunk: Layout, group_size: int) -> tuple[int, Layout]:
    """Return how many experts of a group are scored per step, and the layout of that chunk of several groups."""
    members = min(ceil_power_of_2(group_size), chunk.width)
    if members != group_size > 0 and not inputs.rank:  # groups of 20 take 5 steps of 4, and so need no padding
        members = min(group_size & -group_size, chunk.width // chunk.lanes)
        groups = min(max(ceil_power_of_2(inputs.experts // group_size), chunk.lanes), chunk.width // members)
        return members, chunk._replace(width=groups * members, vector=members, fragments=False)
    return members, chunk._replace(vector=min(chunk.vector, members), fragments=False)
