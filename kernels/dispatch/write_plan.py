"""Writes the dispatch plan for one block of slots, after they are counted and ranked."""

import triton
import triton.language as tl

from moe_fused.kernels.numerics import mask_if


@triton.jit
def mark_padding(
    order_ptr: tl.tensor,
    segment_ends: tl.tensor,
    padded_ends: tl.tensor,
    tail_end: tl.tensor,
    num_rows: tl.tensor,
    ALIGN: tl.constexpr,
) -> None:
    """Write -1 to `order` for rows without a slot, after each segment and after the tail. Every program calls it."""
    offset = tl.program_id(0)
    while offset < ALIGN - 1:
        tl.store(order_ptr + segment_ends + offset, -1, mask=offset < padded_ends - segment_ends)
        offset += tl.num_programs(0)
    STEP_SIZE: tl.constexpr = 256
    first = tail_end.to(tl.int64) + tl.program_id(0) * STEP_SIZE
    while first < num_rows:
        rows = first + tl.arange(0, STEP_SIZE)
        tl.store(order_ptr + rows, -1, mask=rows < num_rows)
        first += tl.num_programs(0) * STEP_SIZE


@triton.jit
def write_plan_block(
    order_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    experts: tl.tensor,  # for each of the block's slots: its expert, or E if it has none
    ranks: tl.tensor,  # and how many of the block's earlier slots have that expert
    totals: tl.tensor,  # for each expert: its slots in all blocks
    earlier: tl.tensor,  # and in the blocks before this one
    num_slots: tl.tensor,
    num_rows: tl.tensor,
    capacity: tl.tensor,
    E: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = experts.shape[0]
    slots, bins = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, totals.shape[0])
    if capacity is not None:
        totals, earlier = tl.minimum(totals, capacity), tl.minimum(earlier, capacity)
    padded_sizes = tl.cdiv(totals, ALIGN) * ALIGN
    ends = tl.cumsum(padded_sizes, 0)
    starts = ends - padded_sizes
    tl.store(offsets_ptr + bins, ends, mask=mask_if(tl.program_id(0) == 0, bins < E))

    kept, lookup = experts < E, tl.minimum(experts, E - 1)
    rows = tl.gather(starts + earlier, lookup, 0) + ranks
    if capacity is not None:  # a slot is kept if its rank fits in the capacity that the earlier blocks left
        kept &= ranks < tl.gather(totals - earlier, lookup, 0)
    num_kept = tl.sum(totals, 0)
    if num_kept < num_slots:
        # Dropped slots follow the last segment, in slot order. The dropped slots before slot s are s minus the kept
        # ones: `earlier` in the earlier blocks, and a running count in this block.
        rows = tl.where(kept, rows, slots + tl.sum(padded_sizes - earlier, 0) - tl.cumsum(kept.to(tl.int32), 0))

    valid = slots < num_slots
    tl.store(order_ptr + rows, slots, mask=valid)
    tl.store(inverse_ptr + slots, rows, mask=valid)
    tl.store(kept_ptr + slots, kept, mask=valid)
    if ALIGN > 1:
        mark_padding(order_ptr, starts + totals, ends, num_slots + tl.sum(padded_sizes - totals, 0), num_rows, ALIGN)
