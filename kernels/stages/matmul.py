"""The matmul of a tile with the basis, at fp32 accuracy. TF32 would change which experts are selected."""

import triton
import triton.language as tl

from moe_fused.kernels.numerics import split_fp16


@triton.jit
def matmul_split(
    left: tl.tensor, right_high: tl.tensor, right_low: tl.tensor, total: tl.tensor, meta: tl.constexpr
) -> tl.tensor:
    """Return total + left @ right, with each operand split into high and low fp16 parts.

    (Lh + Ll)(Rh + Rl) needs three dots, because Ll Rl is below fp32's rounding error. A short tile has only 8 tokens
    per 16 tensor-core rows. Their low parts fill the other 8 rows, so two dots are enough.
    """
    high, low = split_fp16(left)
    if meta.tiling.chunk.lane_rows == 2:
        return tl.dot(high, right_high, tl.dot(low, right_high, tl.dot(high, right_low, total)))
    else:
        warps: tl.constexpr = meta.rows // 8
        both = tl.permute(tl.reshape(tl.join(high, low), (warps, 8, left.shape[1], 2)), (0, 3, 1, 2))
        both = tl.reshape(both, (2 * meta.rows, left.shape[1]))
        product = tl.reshape(tl.dot(both, right_high, tl.dot(both, right_low)), (warps, 2, 8, total.shape[1]))
        return total + tl.reshape(tl.sum(product, 1), total.shape)
