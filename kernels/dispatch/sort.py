"""A stable counting sort of slots by expert. Slot s is selection s % K of token s // K.

The slots are split into blocks, one per program. A slot's row is the sum of three numbers:

    the start of its expert's segment + that expert's slots in earlier blocks + its rank among them in its own block

With few slots, each program of `build_small_plan` counts all of them. With more, `rank_slots` computes each block's
ranks and counts, `scan_counts` takes the prefix sum over the blocks, and `build_large_plan` adds the three numbers. The
counts have one bin per expert, padded to BINS, a power of two. The mask has one value per SLOTS_PER_MASK slots.
"""

import triton
import triton.language as tl

from moe_fused.kernels.dispatch.bitonic import sort_block
from moe_fused.kernels.dispatch.write_plan import write_plan_block
from moe_fused.kernels.numerics import mask_if

# Triton chooses each access's layout from its pointer's alignment. Without alignment information all accesses get the
# same layout, one slot per thread, and no value moves between threads.
INPUTS = ["indices_ptr", "mask_ptr"]
PLAN = ["order_ptr", "inverse_ptr", "offsets_ptr", "kept_ptr"]
SIZES = ["num_slots", "num_rows", "capacity"]


@triton.jit
def load_experts(
    indices_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    slots: tl.tensor,
    num_slots: tl.tensor,
    E: tl.constexpr,
    SLOTS_PER_MASK: tl.constexpr,
) -> tl.tensor:
    """Return each slot's expert, or E if it has none."""
    ids = tl.load(indices_ptr + slots, mask=slots < num_slots, other=0).to(tl.int64)
    routed = (slots < num_slots) & (ids >= 0) & (ids < E)  # in 64 bits, so that neither E nor an id wraps round
    if mask_ptr is not None:
        routed &= tl.load(mask_ptr + slots // SLOTS_PER_MASK, mask=slots < num_slots, other=0) != 0
    return tl.where(routed, ids.to(tl.int32), E)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=INPUTS + PLAN)
def build_small_plan(
    indices_ptr: tl.tensor,
    mask_ptr: tl.tensor,  # or None
    order_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    num_slots: tl.int32,
    num_rows: tl.int32,
    capacity: tl.tensor,  # or None
    E: tl.constexpr,
    SLOTS_PER_MASK: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Write the whole plan in one launch. Each program reads all slots, CHUNK per step."""
    BINS: tl.constexpr = triton.next_power_of_2(E)
    start, positions = tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    experts = load_experts(indices_ptr, mask_ptr, start + positions, num_slots, E, SLOTS_PER_MASK)
    others = load_experts(indices_ptr, mask_ptr, tl.arange(0, CHUNK), num_slots, E, SLOTS_PER_MASK)
    ahead = (experts[:, None] == experts[None, :]) & (positions[:, None] < positions[None, :])
    ranks = tl.sum(ahead.to(tl.int32), 0)
    totals, earlier, first = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32), 0
    while first < num_slots:
        slots = first + tl.arange(0, CHUNK)
        totals += tl.histogram(others, BINS, mask=others < E)
        if first < start:
            earlier += tl.histogram(others, BINS, mask=(others < E) & (slots < start))
        first += CHUNK
        if first < num_slots:
            others = load_experts(indices_ptr, mask_ptr, slots + CHUNK, num_slots, E, SLOTS_PER_MASK)
    write_plan_block(
        order_ptr, inverse_ptr, offsets_ptr, kept_ptr, experts, ranks, totals, earlier,
        num_slots, num_rows, capacity, E, ALIGN,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_slots"], do_not_specialize_on_alignment=[*INPUTS, "counts_ptr"])
def rank_slots(
    indices_ptr: tl.tensor,
    mask_ptr: tl.tensor,  # or None
    counts_ptr: tl.tensor,  # [blocks, BINS]
    ranks_ptr: tl.tensor,  # [blocks, BLOCK]
    num_slots: tl.int32,
    E: tl.constexpr,
    SLOTS_PER_MASK: tl.constexpr,
    LOG_BLOCK: tl.constexpr,
    LOG_THREADS: tl.constexpr,
) -> None:
    """Write the block's counts, and for each slot expert · BLOCK + its rank in the block."""
    BLOCK: tl.constexpr = 1 << LOG_BLOCK
    BINS: tl.constexpr = triton.next_power_of_2(E)
    block, positions = tl.program_id(0), tl.arange(0, BLOCK)
    experts = load_experts(indices_ptr, mask_ptr, block * BLOCK + positions, num_slots, E, SLOTS_PER_MASK)
    counts = tl.histogram(experts, BINS, mask=experts < E)
    tl.store(counts_ptr + block.to(tl.int64) * BINS + tl.arange(0, BINS), counts)

    # The position in a key makes the sort stable, and identifies the key's slot afterwards.
    keys, indices = sort_block(experts * BLOCK + positions, LOG_BLOCK, LOG_THREADS)
    # A sorted key's rank is its distance from the first key of its expert.
    ranks = indices - tl.gather(tl.cumsum(counts, 0) - counts, tl.minimum(keys >> LOG_BLOCK, E - 1), 0)
    tl.store(ranks_ptr + block * BLOCK + (keys & (BLOCK - 1)), keys & -BLOCK | ranks)


@triton.jit(do_not_specialize=["num_blocks"])
def scan_counts(
    counts_ptr: tl.tensor, num_blocks: tl.int32, BINS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Replace each block's counts with their inclusive prefix sum over the blocks."""
    bins = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    carry, first = tl.zeros((1, COLUMNS), tl.int32), 0
    while first < num_blocks:
        blocks = first + tl.arange(0, ROWS)[:, None]
        pointers = counts_ptr + blocks.to(tl.int64) * BINS + bins
        counts = tl.load(pointers, mask=blocks < num_blocks, other=0)
        tl.store(pointers, carry + tl.cumsum(counts, 0), mask=blocks < num_blocks)
        first += ROWS
        if first < num_blocks:
            carry += tl.sum(counts, 0, keep_dims=True)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=[*PLAN, "counts_ptr", "ranks_ptr"])
def build_large_plan(
    counts_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    order_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    num_slots: tl.int32,
    num_rows: tl.int32,
    capacity: tl.tensor,  # or None
    E: tl.constexpr,
    ALIGN: tl.constexpr,
    LOG_BLOCK: tl.constexpr,
) -> None:
    """Write the plan from the results of `rank_slots` and `scan_counts`."""
    BLOCK: tl.constexpr = 1 << LOG_BLOCK
    BINS: tl.constexpr = triton.next_power_of_2(E)
    block, last, bins = tl.program_id(0), (num_slots - 1) >> LOG_BLOCK, tl.arange(0, BINS)
    slots = block * BLOCK + tl.arange(0, BLOCK)
    ranked = tl.load(ranks_ptr + slots, mask=slots < num_slots, other=0)
    totals = tl.load(counts_ptr + last.to(tl.int64) * BINS + bins)
    previous = tl.minimum(block - 1, last).to(tl.int64)  # programs past the last block only mark padding
    earlier = tl.load(counts_ptr + previous * BINS + bins, mask=mask_if(block > 0, bins < E), other=0)
    write_plan_block(
        order_ptr, inverse_ptr, offsets_ptr, kept_ptr, ranked >> LOG_BLOCK, ranked & (BLOCK - 1), totals, earlier,
        num_slots, num_rows, capacity, E, ALIGN,
    )  # fmt: skip
