"""The second launch of a call without losses and with several tiles: counts the selections in `saved`.

The forward kernel zeroes `counts`, but its programs cannot wait for that store. Zeroing in an earlier launch would
still cost one atomic per selection. Here each program builds a local histogram and issues one atomic per expert.
"""

import triton
import triton.language as tl

from moe_fused.kernels.numerics import as_int32, reduce_any
from moe_fused.kernels.route.saved import ACTIVE, COUNTED, EXPERT_BITS, UNROUTABLE


@triton.jit(do_not_specialize=["num_tokens"])
def count_kernel(
    saved: tl.tensor,
    counts: tl.tensor,
    num_tokens: tl.int64,
    meta: tl.constexpr,
    block: tl.constexpr,
    bins: tl.constexpr,
) -> None:
    """Add `block` selections per program to `counts`. Grid axis 1 selects a range of `bins` experts."""
    first = tl.program_id(0).to(tl.int64) * block
    offsets = (first % meta.top_k).to(tl.int32) + tl.arange(0, block)
    tokens = first // meta.top_k + offsets // meta.top_k
    pointers = as_int32(saved) + tokens * meta.saved.width + meta.saved.ids + offsets % meta.top_k
    words = tl.load(pointers, tokens < num_tokens, 0)

    lowest = tl.program_id(1) * bins
    in_range = (words & (COUNTED | (EXPERT_BITS & -bins))) == (lowest | COUNTED)
    local_counts = tl.histogram(words & (bins - 1), bins, mask=in_range)
    tl.atomic_add(counts + lowest + tl.arange(0, bins), local_counts.to(tl.int64), local_counts > 0, sem="relaxed")
    if meta.inputs.has_invalid_flag:
        tl.store(counts + meta.experts, 1, reduce_any((words & (ACTIVE | UNROUTABLE)) == (ACTIVE | UNROUTABLE), 0))
