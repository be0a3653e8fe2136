"""The two operations of a GEMM's main loop that Triton's interpreter gets wrong."""

from collections.abc import Iterator

import triton
import triton.language as tl

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def accumulate_dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """total + left @ right. The interpreter would multiply the bit patterns of bf16 values, so there they are fp32."""
    if IS_INTERPRETED:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=tile.precision)


def iterate_by_comparison(start: tl.tensor, end: tl.tensor, step: int) -> Iterator[tl.tensor]:
    while start < end:
        yield start
        start += step


# A loop whose bounds are loaded from memory. The compiler pipelines only `for` loops, and the interpreter of Triton 3.6
# cannot convert a loaded bound to an integer with NumPy 2.4 or later.
dynamic_range = iterate_by_comparison if IS_INTERPRETED else tl.range
