"""Drops the lowest-priority slots of each expert that exceeds its capacity, by a radix selection.

A priority is converted to a *key*, an unsigned integer with the same order. An expert's *threshold* is the key of the
best slot that it must drop, and is found one byte per step, most significant first. A step builds a histogram of the
next byte over the keys that start with the bytes found so far. In descending order of that byte, slots fill the
*remaining* capacity until one bin no longer fits: that bin is the threshold's next byte. For example, with 5 remaining
and counts of 1, 3 and 4 for the bytes 9, 8 and 7, the next byte is 7, and its 4 slots compete for 1 row.

A long segment is split into *partitions*, one per program, so the work stays balanced even if one expert gets every
slot. Each step stores its partition's histogram for the next step to sum. Even and odd steps write to different halves
of the scratch memory, so no step overwrites what another program still reads.
"""

import triton
import triton.language as tl

from moe_fused.kernels.numerics import to_sortable_bits


@triton.jit
def load_keys(
    order_ptr: tl.tensor,
    priority_ptr: tl.tensor,
    rows: tl.tensor,
    end: tl.tensor,
    BYTES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the slots of `rows`, and the leading BYTES of their keys. NaN counts as -inf, and -0.0 as 0.0."""
    KEY: tl.constexpr = tl.uint64 if BYTES > 4 else tl.uint32
    slots = tl.load(order_ptr + rows, mask=rows < end, other=0).to(tl.int32)
    priority = tl.load(priority_ptr + slots, mask=rows < end, other=0)
    priority = priority.to(tl.float64 if BYTES > 4 else tl.float32)
    priority = tl.where(priority != priority, float("-inf"), tl.where(priority == 0, 0.0, priority))
    return slots, to_sortable_bits(priority).to(KEY, bitcast=True) >> (KEY.primitive_bitwidth - 8 * BYTES)


@triton.jit
def find_partition(offsets_ptr: tl.tensor, log_partition: tl.tensor, E: tl.constexpr) -> tuple:
    """Return the start and end of this program's segment, and the index of its partition in that segment.

    Expert e's first program is e + (its segment's start // the partition size). The host does not know the segments'
    lengths, but this gives each segment at least one program per partition. A surplus program gets a partition past the
    segment's end.
    """
    experts = tl.arange(0, triton.next_power_of_2(E))
    ends = tl.load(offsets_ptr + experts, mask=experts < E, other=0)
    expert = tl.sum(((experts < E - 1) & (experts + 1 + (ends >> log_partition) <= tl.program_id(0))).to(tl.int32), 0)
    start = tl.load(offsets_ptr + expert - 1, mask=expert > 0, other=0)
    return start, tl.load(offsets_ptr + expert), tl.program_id(0) - expert - (start >> log_partition)


@triton.jit
def find_next_byte(histograms_ptr: tl.tensor, partitions: tl.tensor, remaining: tl.tensor) -> tuple:
    """Sum the partitions' histograms. Return the threshold's next byte, and the capacity left by all larger bytes."""
    STEP_SIZE: tl.constexpr = 16
    values, sums, first = tl.arange(0, 256), tl.zeros((STEP_SIZE, 256), tl.int32), 0
    while first < partitions:
        indices = first + tl.arange(0, STEP_SIZE)[:, None]
        sums += tl.load(histograms_ptr + indices * 256 + values[None, :], mask=indices < partitions, other=0)
        first += STEP_SIZE
    histogram = tl.sum(sums, 0)
    larger = tl.sum(histogram, 0) - tl.cumsum(histogram, 0)  # for each byte, the keys that have a larger one
    byte = tl.sum((larger > remaining).to(tl.int32), 0)
    return byte, remaining - tl.sum(tl.where(values == byte, larger, 0), 0)


@triton.jit(do_not_specialize=["capacity", "log_partition", "first_step", "end_step"])
def drop_by_priority(
    order_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    priority_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    histograms_ptr: tl.tensor,  # [2, programs, 256]
    progress_ptr: tl.tensor,  # [2, programs, 2]: the threshold's bytes so far, and the remaining capacity
    capacity: tl.int32,
    log_partition: tl.int32,
    first_step: tl.int32,
    end_step: tl.int32,
    E: tl.constexpr,
    BYTES: tl.constexpr,
    CHUNK: tl.constexpr,
    MAX_PARTITIONS: tl.constexpr,
) -> None:
    """Read a plan that was built without a capacity. The last step, BYTES, clears `kept` for the dropped slots.

    Programs cannot wait for each other, so a launch can run several steps only if each segment is one partition.
    """
    KEY: tl.constexpr = tl.uint64 if BYTES > 4 else tl.uint32
    segment_start, segment_end, partition = find_partition(offsets_ptr, log_partition, E)
    partitions, lanes = ((segment_end - segment_start - 1) >> log_partition) + 1, tl.arange(0, CHUNK)
    if (segment_end - segment_start > capacity) & (partition < partitions):
        start = segment_start + (partition << log_partition)
        end = start + tl.minimum(segment_end - start, 1 << log_partition)
        step = first_step
        while step < end_step:
            # This program's entries in the scratch memory: the one to write, and the one that the last step wrote.
            entry = tl.program_id(0) + step % 2 * tl.num_programs(0)
            old_entry = tl.program_id(0) + (step + 1) % 2 * tl.num_programs(0)
            segment_ptr = histograms_ptr + (old_entry - partition) * 256
            threshold, remaining, byte, first = tl.zeros((), KEY), capacity, 0, start
            if step > 0:
                remaining = tl.load(progress_ptr + 2 * old_entry + 1).to(tl.int32)
                byte, remaining = find_next_byte(segment_ptr, partitions, remaining)
                threshold = tl.load(progress_ptr + 2 * old_entry).to(KEY) << 8 | byte.to(KEY)
            if step < BYTES:
                histogram = tl.zeros((256,), tl.int32)
                while first < end:
                    _, keys = load_keys(order_ptr, priority_ptr, first + lanes, end, BYTES)
                    keys >>= (8 * (BYTES - 1 - step)).to(KEY)
                    matches = (first + lanes < end) & (keys >> 8 == threshold)
                    histogram += tl.histogram((keys & 255).to(tl.int32), 256, mask=matches)
                    first += CHUNK
                tl.store(histograms_ptr + entry * 256 + tl.arange(0, 256), histogram)
                tl.store(progress_ptr + 2 * entry, threshold)
                tl.store(progress_ptr + 2 * entry + 1, remaining)
            else:
                # Slots that tie with the threshold fill the remaining capacity in order, earlier partitions first.
                earlier = tl.arange(0, MAX_PARTITIONS)
                remaining -= tl.sum(tl.load(segment_ptr + earlier * 256 + byte, mask=earlier < partition, other=0), 0)
                while first < end:
                    slots, keys = load_keys(order_ptr, priority_ptr, first + lanes, end, BYTES)
                    tied = (keys == threshold).to(tl.int32)
                    dropped = (keys < threshold) | ((keys == threshold) & (tl.cumsum(tied, 0) > remaining))
                    tl.store(kept_ptr + slots, False, mask=dropped & (first + lanes < end))
                    remaining -= tl.sum(tied, 0)
                    first += CHUNK
            tl.debug_barrier()  # the next step reads what other threads stored in this one
            step += 1
