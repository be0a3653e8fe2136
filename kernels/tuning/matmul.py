"""Tile sizes for calls with matmuls: those with a basis or a tree."""

from moe_fused.kernels.config import InputSpec, Layout, Tiling
from moe_fused.kernels.numerics import ceil_power_of_2
from moe_fused.kernels.tuning.gpu import Gpu, choose_chunk_width, get_vector_width

MAX_INLINE_BASIS = 8192  # above this many elements, splitting the basis in its own launch is faster
AUXILIARY_PROGRAMS = 4


def get_rank_block(rank: int) -> int:
    return max(ceil_power_of_2(rank), 16)  # the minimum size of `tl.dot`


def choose_basis_columns(experts: int, rank: int, has_complement: bool) -> tuple[int, bool, bool]:
    """Return the number of columns to multiply by, whether they are the complement, and whether to split them first."""
    if has_complement and 32 < rank < experts and 1 << (experts - rank - 1).bit_length() < rank:  # a narrower block
        return experts - rank, True, True
    return rank, False, experts * rank > MAX_INLINE_BASIS


def uses_short_tile(inputs: InputSpec, gpu: Gpu, backward: bool) -> bool:
    """Return whether a warp processes 8 tokens instead of 16, which nearly halves its time and doubles the programs.

    That is faster while the batch leaves SMs idle. It is also faster in the backward pass with few experts, whose
    programs keep no sums and load little of the basis.
    """
    is_faster = inputs.batch != "large" or (backward and inputs.experts <= 64)
    return is_faster and gpu.hopper and inputs.contiguous and inputs.rank <= 128


def choose_tile_shape(inputs: InputSpec, gpu: Gpu, leaf_columns: int, backward: bool) -> tuple[int, int, int]:
    """Return the rows, warps and maximum chunk width.

    A wide chunk hides more matmul latency, and a whole row is projected only once. Hopper reads one operand from shared
    memory, and multiplies 64 rows on 4 warps in one instruction. Other GPUs keep both operands in registers, so their
    tiles are smaller.
    """
    experts, rank_block = inputs.experts, get_rank_block(inputs.rank)
    small_operands = max(rank_block, leaf_columns) <= 32
    if uses_short_tile(inputs, gpu, backward):
        return (
            32,
            4,
            256 if small_operands and experts <= 256 else 128 if small_operands else 64 if rank_block <= 64 else 32,
        )
    if gpu.hopper:
        fits = experts <= 128 or (backward and inputs.item_size == 2)  # other long rows spill in wide chunks
        return 16 if rank_block > 128 else 64, 4, 128 if small_operands and fits else 64 if rank_block <= 64 else 32
    rows, widest = 16 if rank_block > 64 else 32 if leaf_columns > 64 else 64, 64 if small_operands else 32
    # With 4 warps Triton would move the matmuls to tensor memory, where chained matmuls have given wrong results
    # (Triton issue 10821) and which the tests' emulator does not support. With 2 they stay on `mma.sync`.
    return (min(rows, 32), 2, widest) if gpu.tensor_memory else (rows, 4, widest)


def choose_matmul_tiling(
    inputs: InputSpec, gpu: Gpu, top_k: int, slots: int, leaf_block: int, backward: bool
) -> Tiling:
    rank_block, leaf_columns = get_rank_block(inputs.rank), 0 if backward else max(leaf_block, 16)
    experts, small_operands, short = (
        inputs.experts,
        max(rank_block, leaf_columns) <= 32,
        uses_short_tile(inputs, gpu, backward),
    )
    rows, warps, widest = choose_tile_shape(inputs, gpu, leaf_columns, backward)
    width = max(choose_chunk_width(experts, widest), 16, slots)
    chunk = Layout(rows, width, 4, min(get_vector_width(inputs), width // 4), inputs.contiguous, 1 if short else 2)
    wide = max(choose_chunk_width(experts, 512 // inputs.item_size if small_operands and experts <= 512 else 64), width)
    live_columns = rank_block + leaf_columns  # live next to a chunk. A complement also keeps x next to v
    narrow = chunk._replace(width=min(width, 32 if live_columns > (64 if inputs.complement else 160) else 64))
    summed = 128 if short and small_operands else 32 if live_columns > (96 if inputs.complement else 160) else 64
    summed_chunk = chunk._replace(width=min(width, summed))
    leaf_sums = Layout(summed_chunk.width, leaf_columns, 4, min(leaf_block, 4), True)
    slots_per_step = min(
        ceil_power_of_2(top_k), 8 if top_k % 8 == 0 and rank_block <= 32 else 4, 16384 // (rows * rank_block)
    )
    prepared_rows = (
        8 if inputs.complement else min(4096 // rank_block, ceil_power_of_2(experts))
    )  # a complement is also compared
    chunks = (chunk, chunk._replace(width=wide), narrow, summed_chunk)
    return Tiling(warps, *chunks, 0, leaf_sums, slots_per_step, prepared_rows, AUXILIARY_PROGRAMS)
