"""Sorts a block of keys, with fewer exchanges between threads than `tl.sort`."""

import triton
import triton.language as tl


@triton.jit
def compare_exchange(keys: tl.tensor, takes_larger: tl.tensor, BIT: tl.constexpr, IN_THREAD: tl.constexpr) -> tl.tensor:
    """Order each pair of positions that differ only in BIT. A key's partner is the pair's sum minus the key."""
    BLOCK: tl.constexpr = keys.shape[0]
    pairs = tl.reshape(keys, (BLOCK >> (BIT + 1), 2, 1 << BIT))
    partners = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, (BLOCK,))
    if IN_THREAD:  # `takes_larger` is then known at compile time, and this is one instruction
        return tl.where(takes_larger, tl.maximum(keys, partners), tl.minimum(keys, partners))
    else:
        return tl.where((partners > keys) == takes_larger, partners, keys)


@triton.jit
def sort_block(keys: tl.tensor, LOG_BLOCK: tl.constexpr, LOG_THREADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Run a bitonic sort. Return the permuted keys, and each key's index in sorted order.

    The network most often compares indices that differ in a low bit. But the low bits of a tensor position select the
    thread, and only its high bits stay within a thread. Each position therefore represents the index with its bits
    rotated: with 4 threads and 8 keys, thread 0 has positions 0 and 4, which represent indices 0 and 1.
    """
    # A transpose would do the same, but Triton 3.6 can then compile a sum across warps wrongly.
    ROTATION: tl.constexpr = LOG_THREADS % LOG_BLOCK
    positions = tl.arange(0, 1 << LOG_BLOCK)
    indices = (positions >> ROTATION | positions << (LOG_BLOCK - ROTATION)) & ((1 << LOG_BLOCK) - 1)
    for stage in tl.static_range(1, LOG_BLOCK + 1):
        # A subsequence ascends where bit `stage` of its indices is 0, else descends, which is ascending for inverted
        # keys.
        inverted = -(indices >> stage & 1)
        keys ^= inverted
        for bit in tl.static_range(stage - 1, -1, -1):
            keys = compare_exchange(
                keys, indices >> bit & 1 != 0, (bit + ROTATION) % LOG_BLOCK, bit < LOG_BLOCK - ROTATION
            )
        keys ^= inverted
    return keys, indices
