"""Arithmetic that the stages share."""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
NAN_BITS = tl.constexpr(0x7FC00000)
FP16_SCALE = tl.constexpr(1024.0)  # scales each operand of a dot above fp16's subnormals
LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)


def ceil_power_of_2(n: int) -> int:
    """Return the smallest power of two that is at least `n`. Unlike `triton.next_power_of_2`, return 1 for 0."""
    return triton.next_power_of_2(max(n, 1))


def round_up(n: int, step: int) -> int:
    return triton.cdiv(n, step) * step


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2E)


@triton.jit
def compute_shifted_exp(x: tl.tensor, shift: tl.tensor, meta: tl.constexpr) -> tl.tensor:
    """Return exp(x - shift), times a constant near 1 that depends only on `shift`.

    Computing x · log₂e - shift · log₂e takes one FMA instead of two instructions. The constant comes from rounding
    shift · log₂e, so it grows with `shift`: callers keep that within MAX_FUSED_SHIFT (stages/scores.py).
    """
    return tl.exp2(tl.fma(x, LOG2E, -shift * LOG2E)) if meta.nvidia else exp(x - shift)


@triton.jit
def approximate_log2(x: tl.tensor, meta: tl.constexpr) -> tl.tensor:
    """Return log₂ x within 2e-7. On NVIDIA GPUs this is one instruction, where `tl.log2` takes about twenty."""
    if meta.nvidia:
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        return tl.log2(x)


@triton.jit
def reciprocal(x: tl.tensor, meta: tl.constexpr) -> tl.tensor:
    """Return 1 / x within 1 ulp, without the rescaling that a division performs for very large divisors."""
    if meta.nvidia:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        return 1.0 / x


@triton.jit
def reciprocal_or_zero(x: tl.tensor, meta: tl.constexpr) -> tl.tensor:
    """Return 1 / x, or 0 where the sum `x` is empty (at most 1e-37)."""
    return tl.where(x > 1e-37, reciprocal(x, meta), 0.0)


@triton.jit
def hide_from_compiler(x: tl.tensor, meta: tl.constexpr) -> tl.tensor:
    """Return the 32-bit `x` through inline assembly, which the compiler does not speculate.

    LLVM converts a branch that contains only selects into unconditional code. Passing one operand through this function
    keeps a rarely taken branch a branch.
    """
    if meta.nvidia:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, True, 1)
    return x


@triton.jit
def reduce_max_or_inf(values: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Return the maximum along `axis`, treating NaN as +inf."""
    return tl.max(tl.where(values < INF, values, INF), axis)


@triton.jit
def make_nan_if(condition: tl.tensor) -> tl.tensor:
    """Return NaN where `condition` is true, else 0. A global NaN would fail Triton's check for changed globals."""
    return tl.where(condition, NAN_BITS, 0).to(tl.float32, bitcast=True)


@triton.jit
def reduce_any(flags: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.max(flags.to(tl.int32), axis) != 0


@triton.jit
def sum_pairwise(values: tl.tensor) -> tl.tensor:
    """Sum up to 64 columns to [rows]. The bits depend neither on the layout nor on trailing zero columns.

    `tl.sum` first adds the values within each thread, so its order depends on the layout. This function always computes
    ((a + b) + (c + d)) + ….
    """
    for _ in tl.static_range(6):
        if values.shape[1] > 1:
            values = tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)), 2)
    return tl.reshape(values, (values.shape[0],))


@triton.jit
def slice_columns(values: tl.tensor, first: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Return values[:, first : first + size]. `size` must divide `first`."""
    slices = tl.reshape(values, (values.shape[0], values.shape[1] // size, size))
    return tl.sum(tl.where(tl.arange(0, slices.shape[1])[None, :, None] == first // size, slices, 0), 1)


@triton.jit
def mask_if(flag: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return `mask & flag` for a scalar `flag`.

    Triton 3.9's interpreter broadcasts a scalar comparison in the dtype of its operands, so `mask & (index == 0)` is an
    integer tensor there, which loads and stores reject.
    """
    return tl.where(flag, mask, False)


@triton.jit
def to_sortable_bits(values: tl.tensor) -> tl.tensor:
    """Map fp32 or fp64 `values` to integers whose unsigned order is the order of the floats.

    A positive float gets its sign bit set. A negative float gets all its bits flipped.
    """
    size: tl.constexpr = values.dtype.primitive_bitwidth
    bits = values.to(tl.int64 if size == 64 else tl.int32, bitcast=True)
    return bits ^ ((bits >> (size - 1)) | -(1 << (size - 1)))


@triton.jit
def from_sortable_bits(bits: tl.tensor) -> tl.tensor:
    return (bits ^ ((~bits >> 31) | -(1 << 31))).to(tl.float32, bitcast=True)


@triton.jit
def split_fp16(x: tl.tensor) -> tuple:
    """Return fp16 `high` and `low` with high + low = x to 22 bits, provided that `x` is far above fp16's subnormals."""
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def as_int32(pointer: tl.tensor) -> tl.tensor:
    """Reinterpret an fp32 `pointer`. Keeping integers in the fp32 buffers saves an allocation and an argument each."""
    return pointer.to(tl.pointer_type(tl.int32))


@triton.jit
def fill_zeros(pointer: tl.tensor, size: tl.constexpr) -> None:
    offsets = tl.arange(0, triton.next_power_of_2(size))
    tl.store(pointer + offsets, 0, offsets < size)
