"""The forward pass that `MoE` and transformers' experts share, and the rule that selects its grouped GEMM."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_fused import checks
from moe_fused.activation import Activation
from moe_fused.dispatch.api import combine_tokens, dispatch_tokens, weighted_activation
from moe_fused.experts import grouped_mm, operators
from moe_fused.reference import experts as reference
from moe_fused.types import Backend, DispatchPlan

RowFunction = Callable[[Tensor], Tensor]
Gemm = Literal["triton", "grouped_mm", "reference"]

MIN_GROUPED_MM_ROWS = 64  # per expert, on average


class Experts(NamedTuple):
    up: Tensor  # the gate and up projections, [E, hidden, 2 · inner]; [E, hidden, inner] with no gate
    down: Tensor  # [E, inner, hidden]
    activation: Activation | RowFunction  # a function adds `up_bias` itself
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    norm: RowFunction | None = None  # of the experts' outputs; it adds `down_bias` itself


def select_gemm(up: Tensor, down: Tensor, num_rows: int, backend: Backend) -> Gemm:
    """Return "grouped_mm" where its native kernel applies and the experts have many rows, and otherwise the backend."""
    if checks.select_backend(backend, up) == "reference":
        return "reference"
    has_many_rows = num_rows > MIN_GROUPED_MM_ROWS * up.shape[0]
    if torch.compiler.is_compiling():  # under expert parallelism `num_rows` depends on the data
        from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true  # slow to import

        evaluate = statically_known_true if torch.compiler.is_exporting() else guard_or_false  # export allows no guard
        has_many_rows = grouped_mm.has_native_kernel(up) and evaluate(has_many_rows)
    is_native = has_many_rows and grouped_mm.has_native_kernel(up) and grouped_mm.has_native_kernel(down)
    return "grouped_mm" if is_native else "triton"


def apply_experts(
    experts: Experts,
    hidden: Tensor,
    plan: DispatchPlan,
    weights: Tensor | None,
    dtype: torch.dtype,
    backend: Backend,
    gemm: Gemm | None = None,
) -> Tensor:
    """Compute the weighted sum of each token's experts.

    Args:
        experts: the matrices, with any strides, and the functions between them.
        hidden: `[..., hidden]`.
        plan: of `[..., k]` indices, with `align=1`.
        weights: `[..., k]`, or None for weights of 1.
        dtype: of the GEMMs' operands.
        backend: as in `dispatch_tokens`.
        gemm: overrides `select_gemm`, for benchmarks and tests.

    Returns:
        `[..., hidden]` in `dtype`.
    """
    hidden, up, down = hidden.to(dtype), experts.up.to(dtype), experts.down.to(dtype)
    activation, norm = experts.activation, experts.norm
    gemm = gemm or select_gemm(up, down, plan.order.shape[0], backend)
    if hidden.shape[:-1] != plan.kept.shape[:-1]:
        expected = ", ".join([*map(str, plan.kept.shape[:-1]), "width"])
        raise ValueError(f"hidden must have shape [{expected}] for these indices, got {list(hidden.shape)}")
    if not hidden.device == up.device == down.device:
        raise ValueError(f"the experts must be on hidden's device, {hidden.device}, got {up.device} and {down.device}")
    tokens = hidden if hidden.dim() == 2 else hidden.reshape(-1, hidden.shape[-1])

    # If nothing follows the down projection, the weights can be applied before it, and the experts' outputs need not be
    # saved. In fp16 a weighted activation could overflow where the layer's output does not.
    is_linear_tail = isinstance(activation, Activation) and norm is None and experts.down_bias is None
    scale_before_down = is_linear_tail and (weights is None or dtype != torch.float16)
    if gemm == "triton" and isinstance(activation, Activation) and norm is None:
        weights = weights if weights is None or weights.dim() == 2 else weights.reshape(-1, weights.shape[-1])
        inputs = tokens, up, down, weights, experts.up_bias, experts.down_bias
        output = operators.apply_fused_experts(inputs, plan, scale_before_down, activation.settings)
        return output if hidden.dim() == 2 else output.view(*hidden.shape[:-1], output.shape[1])

    if gemm == "grouped_mm":
        rows = grouped_mm.multiply_tokens(tokens, up, plan)
    else:
        rows = _multiply_rows(dispatch_tokens(hidden, plan, backend=backend), up, plan, gemm)
    if isinstance(activation, Activation):
        early_weights = weights if scale_before_down else None
        rows = weighted_activation(
            rows, plan, early_weights, activation=activation, bias=experts.up_bias, backend=backend
        )
    else:
        rows = activation(rows).to(dtype)
    rows = _multiply_rows(rows, down, plan, gemm)
    if norm is not None:
        return combine_tokens(norm(rows), plan, weights, backend=backend)
    return combine_tokens(rows, plan, None if scale_before_down else weights, bias=experts.down_bias, backend=backend)


def _multiply_rows(rows: Tensor, matrices: Tensor, plan: DispatchPlan, gemm: Gemm) -> Tensor:
    if gemm == "triton":
        return operators.multiply_rows(rows, matrices, plan)
    if gemm == "grouped_mm":
        return F.grouped_mm(rows.contiguous(), matrices, offs=plan.offsets)
    return reference.grouped_matmul(rows, matrices, plan.offsets)


def get_row_expert_ids(num_rows: int, offsets: Tensor) -> Tensor:
    """Return `[num_rows]`: each row's expert. A row past the last segment counts as the last expert's."""
    rows = torch.arange(num_rows, dtype=offsets.dtype, device=offsets.device)
    return torch.bucketize(rows, offsets, right=True).clamp(max=len(offsets) - 1)


def get_compute_dtype(weight: Tensor) -> torch.dtype:
    """Return the dtype in which a linear layer with `weight` would compute."""
    device_type = weight.device.type
    if device_type != "meta" and weight.dtype != torch.float64 and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return weight.dtype
