"""The backward kernel's tile sizes for calls without a basis."""

from moe_fused.kernels.config import InputSpec, Layout, Tiling
from moe_fused.kernels.tuning.gpu import Gpu, choose_chunk_width, get_vector_width

WARPS = 4  # one-warp programs are so short that the block launch rate would limit them


def choose_backward_tiling(inputs: InputSpec, gpu: Gpu, slots: int, expensive_score: bool) -> Tiling:
    """Use whole rows where they fit. Each lane repeats the per-token work, so a large batch gets few lanes per row."""
    width, vector = max(choose_chunk_width(inputs.experts, 512), slots), get_vector_width(inputs)
    values_per_lane = 16 if expensive_score or inputs.batch != "large" else 32
    lanes = max(min(4, width // vector), width // values_per_lane, 1)
    chunk = Layout(WARPS * gpu.warp_size // lanes, width, lanes, vector, False)
    return Tiling(WARPS, chunk, chunk, chunk, chunk)
