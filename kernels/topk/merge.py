"""Two algorithms that merge a chunk into each row's running top-k, and the key encoding for the faster one.

Both resolve ties to the lowest index. `carry` is whether `best` contains results from earlier chunks.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_fused.kernels.numerics import INF
from moe_fused.limits import MAX_EXPERTS

NO_INDEX = tl.constexpr(1 << 20)
MAX_LEVELS = tl.constexpr(MAX_EXPERTS.bit_length())  # of the tournament in `reduce_top_two`
FIXED_SPAN = tl.constexpr(512)  # the number of ids that fit next to a 23-bit mantissa
FIXED_ONE = tl.constexpr(8388608.0)  # 2^23: adding it rounds a smaller number to an integer in the mantissa


class Ranked(NamedTuple):
    """A row's best keys. The *gap* of two keys is their XOR, which is below `span` if only their id bits differ."""

    keys: tl.tensor  # [rows, slots], best first
    gap_at_cut: tl.tensor  # [rows]: between the k-th key and the next
    least_gap: tl.tensor  # [rows]: the minimum over adjacent pairs among the first k + 1 keys


@triton.jit
def merge_values(
    best: tl.tensor, best_ids: tl.tensor, values: tl.tensor, ids: tl.tensor, count: tl.constexpr, carry: tl.constexpr
) -> tuple:
    """Select by rounds of max and argmin: exact, but three times the work of `merge_keys`. Values must exceed -inf."""
    slots = tl.arange(0, best.shape[1])[None, :]
    new, new_ids = tl.full(best.shape, -INF, tl.float32), tl.zeros(best.shape, tl.int32)
    for slot in tl.range(count, loop_unroll_factor=count if count <= 4 else 1):
        value = tl.max(values, 1)
        if carry:
            value = tl.maximum(value, tl.max(best, 1))
        index = tl.min(tl.where(values == value[:, None], ids, NO_INDEX), 1)
        if carry:
            index = tl.minimum(index, tl.min(tl.where(best == value[:, None], best_ids, NO_INDEX), 1))
            best = tl.where(best_ids == index[:, None], -INF, best)
        values = tl.where(ids == index[:, None], -INF, values)
        new = tl.where(slots == slot, value[:, None], new)
        new_ids = tl.where(slots == slot, index[:, None], new_ids)
    return new, new_ids


@triton.jit
def fold_columns(keys: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Return [rows, width]: the maximum over columns whose indices are equal modulo `width`."""
    return tl.max(tl.reshape(keys, (keys.shape[0], keys.shape[1] // width, width)), 1)


@triton.jit
def merge_keys(
    best: tl.tensor, keys: tl.tensor, count: tl.constexpr, carry: tl.constexpr, top_k: tl.constexpr
) -> Ranked:
    """Return the `count` largest of distinct uint32 keys.

    Subtracting the last selected key wraps the smaller keys to the top of the range, in order, and moves the others to
    the bottom. A round is therefore one subtraction and one maximum, and no key has to be removed. With 8-bit keys 9, 7
    and 4: after 9 is selected they are 0, 254 and 251. The maximum is 254, and 9 + 254 wraps to 7.
    """
    slots = tl.arange(0, best.shape[1])[None, :]
    width: tl.constexpr = min(keys.shape[1], best.shape[1])
    last_key = tl.zeros((best.shape[0],), tl.uint32)
    new, gap = tl.zeros(best.shape, tl.uint32), tl.full(last_key.shape, 0xFFFFFFFF, tl.uint32)
    least_gap = gap
    for slot in tl.static_range(count):
        steps = keys - last_key[:, None]
        if carry:  # merge the earlier keys before the cross-lane maximum, so that one set of shuffles is enough
            steps = tl.maximum(fold_columns(steps, width), fold_columns(best - last_key[:, None], width))
        step = tl.max(steps, 1)
        if slot > 0 and slot <= top_k:
            gap = last_key ^ (last_key + step)
            least_gap = tl.minimum(least_gap, gap)
        last_key += step
        new = tl.where(slots == slot, last_key[:, None], new)
    return Ranked(new, gap, least_gap)


@triton.jit
def reduce_top_two(values: tl.tensor, block_size: tl.constexpr) -> tuple:
    """Return the two largest values, each [rows, n / block_size], of each block, by a tournament of adjacent pairs."""
    second = tl.full(values.shape, -INF, tl.float32)
    for level in tl.static_range(MAX_LEVELS):
        if 2**level < block_size:
            pairs = tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2))
            losers = tl.min(pairs, 2)
            second = tl.maximum(losers, tl.max(tl.reshape(second, pairs.shape), 2)) if level else losers
            values = tl.max(pairs, 2)
    return values, second


@triton.jit
def interleave_lanes(keys: tl.tensor, vector: tl.constexpr) -> tl.tensor:
    """Permute the columns so that adjacent ones are in different lanes. No value moves between threads.

    A key contains its index, so the order of the keys is irrelevant. The selected keys inherit this layout and are
    distributed over a row's lanes. Otherwise every lane would have all of them and repeat the work on them.
    """
    rows: tl.constexpr = keys.shape[0]
    width: tl.constexpr = keys.shape[1]
    return tl.reshape(tl.permute(tl.reshape(keys, (rows, width // vector, vector)), (0, 2, 1)), (rows, width))


@triton.jit
def to_fixed_bits(values: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """Convert `values` in [0, bound] to fixed point in the top 23 bits. `bound` is [rows]."""
    return (values * (FIXED_ONE.value / bound)[:, None] + FIXED_ONE).to(tl.int32, bitcast=True) << 9


@triton.jit
def from_fixed_bits(bits: tl.tensor, bound: tl.tensor) -> tuple:
    """Invert `to_fixed_bits`. Also return the quantization step [rows]."""
    step = bound * (1 / FIXED_ONE)
    return (bits.to(tl.uint32, bitcast=True) >> 9).to(tl.float32) * step[:, None], step


@triton.jit
def pack_keys(bits: tl.tensor, ids: tl.tensor, span: tl.constexpr) -> tl.tensor:
    """Replace the low bits with `span - 1 - ids`, so that the lowest id has the largest key in a tie."""
    return ((bits & -span) + (span - 1 - ids)).to(tl.uint32, bitcast=True)


@triton.jit
def unpack_keys(keys: tl.tensor, span: tl.constexpr) -> tuple:
    bits = keys.to(tl.int32, bitcast=True)
    return bits & -span, span - 1 - (bits & (span - 1))
