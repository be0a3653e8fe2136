"""PyTorch's `grouped_mm`: which operands it accepts, where it has a native kernel, and an up projection on it.

It needs rows that are a multiple of 16 bytes long, and at most 1,023 experts. PyPI's builds have a kernel only for bf16
on sm_90 and sm_100. Elsewhere it copies the offsets to the host and launches one `mm` for each expert.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_fused.dispatch.operators import COMBINE_OP, DISPATCH_OP, PLAN_SCHEMA
from moe_fused.experts.operators import GroupedMatmul
from moe_fused.runtime.autograd import OptionalTensors, apply_launch, check_no_transform, finish_backward
from moe_fused.runtime.custom_op import define_launch_op
from moe_fused.types import DispatchPlan

MAX_GROUPS = 1023


def accepts_matrices(matrices: Tensor) -> bool:
    """Return whether `grouped_mm` takes `[E, in, out]` with contiguous rows, in both passes."""
    alignment = 16 // matrices.element_size()
    (num_experts, depth, columns), (expert_stride, depth_stride, column_stride) = matrices.shape, matrices.stride()
    if column_stride == 1 and depth_stride >= columns:
        leading_stride = depth_stride
    elif depth_stride == 1 and column_stride >= depth:
        leading_stride = column_stride
    else:
        return False
    offset = 0 if torch.compiler.is_compiling() else matrices.storage_offset()
    sizes = depth, columns, expert_stride, leading_stride, offset
    return num_experts <= MAX_GROUPS and all(size % alignment == 0 for size in sizes)


def has_native_kernel(matrices: Tensor) -> bool:
    if not matrices.is_cuda or matrices.dtype != torch.bfloat16 or torch.version.hip is not None:
        return False
    return torch.cuda.get_device_capability(matrices.device)[0] in (9, 10) and accepts_matrices(matrices)


def multiply_tokens(tokens: Tensor, matrices: Tensor, plan: DispatchPlan) -> Tensor:
    """Return `grouped_mm(dispatch_tokens(tokens), matrices)`, without saving the k copies of each token."""
    indices = plan.order, plan.inverse, plan.offsets
    return apply_launch(GatheredMatmul, GATHERED_MATMUL_OP, (tokens, matrices), indices, (plan.kept.shape[-1],))


def launch_gathered_matmul(tensors: tuple[Tensor, ...], top_k: int) -> tuple[Tensor]:
    tokens, matrices, order, inverse, offsets = tensors
    (rows,) = DISPATCH_OP((tokens, order, inverse, offsets), top_k)
    return (F.grouped_mm(rows, matrices, offs=offsets),)


class GatheredMatmul(GroupedMatmul):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> OptionalTensors:
        check_no_transform(grad)
        tokens, matrices, order, inverse, offsets = ctx.saved_tensors
        plan, grad, grad_tokens, grad_matrices = (order, inverse, offsets), grad.contiguous(), None, None
        if ctx.needs_input_grad[0]:
            grad_rows = F.grouped_mm(grad, matrices.mT, offs=offsets)
            (grad_tokens,) = COMBINE_OP((grad_rows, None, None, *plan), *ctx.settings)
            del grad_rows
        if tokens is not None:
            (rows,) = DISPATCH_OP((tokens, *plan), *ctx.settings)
            if matrices.stride(2) == 1:  # in the layout of `matrices`, which saves autograd a copy
                grad_matrices = F.grouped_mm(rows.T, grad, offs=offsets)
            else:
                grad_matrices = F.grouped_mm(grad.T, rows, offs=offsets).mT
        return finish_backward(ctx, (grad_tokens, grad_matrices), grad, tokens, matrices)


GATHERED_MATMUL_OP = define_launch_op(
    "gathered_grouped_mm",
    f"(Tensor tokens, Tensor matrices, {PLAN_SCHEMA}) -> Tensor",
    "moe_fused.experts.grouped_mm:launch_gathered_matmul",
    "moe_fused.experts.buffers:allocate_gathered_matmul",
    GatheredMatmul,
)
