"""Helpers for the tile tables in this directory. Nothing is autotuned at run time.

Register pressure determines the sizes. A thread has up to 128 values of a chunk, and tests/compiled checks that the
benchmark's shapes do not spill. Above rank 64 or depth 3, a few spills cost less than shorter tiles would.
"""

from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from moe_fused.kernels.config import InputSpec
from moe_fused.kernels.numerics import ceil_power_of_2, round_up

TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
# Before Triton 3.8, the time of `tl.histogram` is proportional to its number of bins.
HAS_FAST_HISTOGRAM = TRITON_VERSION >= (3, 8)


class Gpu(NamedTuple):
    """The GPU properties that the tile sizes and the generated code depend on."""

    nvidia: bool
    hopper: bool
    tensor_memory: bool  # Blackwell's tensor memory: sm_10x and sm_11x, but not sm_120
    warp_size: int

    @classmethod
    def from_target(cls, target: GPUTarget) -> "Gpu":
        major = int(target.arch) // 10 if target.backend == "cuda" else None
        return cls(major is not None, major == 9, major in (10, 11), target.warp_size)


def get_vector_width(inputs: InputSpec) -> int:
    """Return the number of logits in one aligned load."""
    return min(16 // inputs.item_size, inputs.experts & -inputs.experts)


def choose_chunk_width(experts: int, largest: int) -> int:
    """Return the widest chunk, up to `largest`, whose padding is less than a quarter of the work."""
    width = min(ceil_power_of_2(experts), largest)
    while width > 64 and 4 * experts <= 3 * round_up(experts, width):
        width //= 2
    return width
