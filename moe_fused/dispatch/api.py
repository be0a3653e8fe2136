"""From a routing to a grouped GEMM and back: the plan, and the functions that permute tokens by it."""

from types import ModuleType

import torch
from torch import Tensor

from moe_fused import checks
from moe_fused.activation import Activation, ActivationKind
from moe_fused.dispatch import operators
from moe_fused.limits import MAX_EXPERTS
from moe_fused.reference import dispatch as reference
from moe_fused.types import Backend, DispatchPlan

MAX_ROWS = 2**31 - 2**12  # `offsets` is int32, and the kernels index past the last row to the end of a tile
PLAN_DTYPES = torch.int64, torch.int64, torch.int32, torch.bool
# `dispatch_tokens` copies quantized rows and their scales as integers of the same size.
TOKEN_DTYPES = (
    *checks.FLOAT_DTYPES, *checks.INTEGER_DTYPES, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2,
)  # fmt: skip
INTEGER_DTYPE_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dispatch_plan(
    indices: Tensor,
    num_experts: int,
    *,
    mask: Tensor | None = None,
    capacity: int | None = None,
    priority: Tensor | None = None,
    align: int = 1,
    backend: Backend = "auto",
) -> DispatchPlan:
    """Sort the slots of a routing by expert, with no host synchronization.

    Args:
        indices: `[..., k]` integers, with any strides. A slot whose id is outside `[0, num_experts)` is dropped.
        num_experts: E, at most 4,096.
        mask: `[...]` or `[..., k]`, bool or integers: True for a token or slot to dispatch.
        capacity: the maximum number of slots per expert. The earliest are kept.
        priority: `[..., k]` floats. Over capacity the highest are kept, and the earliest among equals; NaN is -inf.
        align: pads each expert's segment to a multiple of this. The row count still depends only on shapes.
        backend: "auto" is Triton on a GPU, and the reference elsewhere.

    Returns:
        A `DispatchPlan`: `order` `[rows]` and `inverse` `[T·k]` int64, `offsets` `[E]` int32, `kept` `[..., k]` bool.
    """
    checks.check_dtype("indices", indices, checks.INTEGER_DTYPES)
    shape, device = indices.shape, indices.device
    if not shape or shape[-1] == 0:
        raise ValueError(f"indices must have shape [..., k] with k at least 1, got {list(shape)}")
    checks.check_int("num_experts", num_experts, 1, MAX_EXPERTS)
    checks.check_int("align", align, 1, MAX_ROWS)
    if _is_known_true((num_rows := reference.count_rows(indices.numel(), num_experts, align)) > MAX_ROWS):
        raise ValueError(f"indices and align must give at most {MAX_ROWS} rows, as offsets are int32, got {num_rows}")
    if capacity is not None and not isinstance(capacity, torch.SymInt):  # `torch.export` passes a dynamic one
        checks.check_int("capacity", capacity, 0)
        capacity = MAX_ROWS if _is_known_true(capacity > MAX_ROWS) else capacity  # the operator takes at most 64 bits
    if mask is not None:
        checks.check_dtype("mask", mask, checks.MASK_DTYPES)
        is_per_slot = mask.ndim == len(shape)
        checks.check_tensor("mask", mask, checks.MASK_DTYPES, shape if is_per_slot else shape[:-1], device)
        mask = _flatten_tokens(mask if is_per_slot else mask.unsqueeze(-1))
    if priority is not None:
        if capacity is None:
            raise ValueError("priority ranks the slots of a full expert, so it needs `capacity`, got capacity=None")
        checks.check_tensor("priority", priority, checks.FLOAT_DTYPES, shape, device)
        priority = _flatten_tokens(priority.detach())

    sort_slots = _get_backend_module(backend, indices).dispatch_plan
    plan = sort_slots(_flatten_tokens(indices), num_experts, mask, capacity, priority, align)
    return plan if len(shape) == 2 else DispatchPlan(plan.order, plan.inverse, plan.offsets, plan.kept.view(shape))


def dispatch_tokens(hidden: Tensor, plan: DispatchPlan, *, backend: Backend = "auto") -> Tensor:
    """Copy each token to the rows of its kept slots.

    Args:
        hidden: `[..., width]`, with the leading dimensions of the plan's `indices`. FP8, FP4 and integers are copied
            bit for bit, and have no gradient.
        plan: from `dispatch_plan`.
        backend: "auto" is Triton on a GPU, and the reference elsewhere.

    Returns:
        `[rows, width]` in the dtype of `hidden`. A row without a kept slot is 0.
    """
    _check_plan(plan)
    _check_input("hidden", hidden, TOKEN_DTYPES, [*plan.kept.shape][:-1], plan.kept)
    permute, dtype = _get_backend_module(backend, hidden).dispatch_tokens, hidden.dtype
    if dtype in checks.FLOAT_DTYPES:
        return permute(_flatten_tokens(hidden), plan)
    if hidden.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"hidden in {dtype} is copied as bits, which have no gradient; pass hidden.detach()")
    return permute(_flatten_tokens(hidden.view(INTEGER_DTYPE_BY_SIZE[dtype.itemsize])), plan).view(dtype)


def weighted_activation(
    rows: Tensor,
    plan: DispatchPlan,
    weights: Tensor | None = None,
    *,
    activation: ActivationKind | Activation = "swiglu",
    bias: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Compute weight · activation(row + its expert's bias), the step between the experts' two GEMMs.

    Args:
        rows: `[rows, 2 · width]` floats, or `[rows, width]` for an activation without a gate.
        plan: from `dispatch_plan`.
        weights: `[..., k]` floats, in the shape of the plan's `indices`; 1 by default. In fp16 pass them to
            `combine_tokens` instead, since a weighted activation can exceed 65,504 where the layer's output does not.
        activation: "swiglu", "geglu", "relu2" or an `Activation`.
        bias: `[E, rows.shape[1]]` floats: the first GEMM's bias.
        backend: "auto" is Triton on a GPU, and the reference elsewhere.

    Returns:
        `[rows, width]` in the dtype of `rows`. A row without a kept slot is not read; its result and gradient are 0.
    """
    _check_row_inputs(rows, plan, weights, bias)
    activation = Activation.from_value(activation)
    if activation.gated and rows.shape[1] % 2:
        raise ValueError(f"rows must have an even width, for the gate and up halves, got {rows.shape[1]}")
    return _get_backend_module(backend, rows).weighted_activation(rows, plan, weights, bias, activation)


def weighted_swiglu(
    rows: Tensor, plan: DispatchPlan, weights: Tensor | None = None, *, backend: Backend = "auto"
) -> Tensor:
    """Compute weight · silu(a row's first half) · its second half, the common case of `weighted_activation`.

    Args:
        rows: `[rows, 2 · width]` floats.
        plan: from `dispatch_plan`.
        weights: `[..., k]` floats; 1 by default.
        backend: "auto" is Triton on a GPU, and the reference elsewhere.

    Returns:
        `[rows, width]` in the dtype of `rows`.
    """
    return weighted_activation(rows, plan, weights, backend=backend)


def combine_tokens(
    rows: Tensor,
    plan: DispatchPlan,
    weights: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Sum weight · (row + its expert's bias) over each token's kept slots.

    Args:
        rows: `[rows, width]` floats. A row without a kept slot is not read, and its gradient is 0.
        plan: from `dispatch_plan`.
        weights: `[..., k]` floats. Omit them if `weighted_activation` has applied them.
        bias: `[E, width]` floats: the second GEMM's bias. The weights multiply it too, so with a bias pass them here.
        backend: "auto" is Triton on a GPU, and the reference elsewhere.

    Returns:
        `[..., width]` in the dtype of `rows`.
    """
    _check_row_inputs(rows, plan, weights, bias)
    tokens = _get_backend_module(backend, rows).combine_tokens(rows, plan, weights, bias)
    return tokens if plan.kept.ndim == 2 else tokens.view(*plan.kept.shape[:-1], rows.shape[1])


def _get_backend_module(backend: Backend, tensor: Tensor) -> ModuleType:
    """Both modules define the same four functions."""
    return reference if checks.select_backend(backend, tensor) == "reference" else operators


def _flatten_tokens(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])


def _is_known_true(condition: bool) -> bool:
    """Evaluate a comparison of sizes without adding a guard: for symbolic sizes, True only if it holds for all."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)


def _check_plan(plan: object) -> None:
    """Check the dtypes, shapes and devices of the four tensors. Checking their values would synchronize the host."""
    if not isinstance(plan, DispatchPlan):
        raise TypeError(f"plan must be the DispatchPlan that dispatch_plan returned, got {type(plan).__name__}")
    order, inverse, offsets, kept = plan
    if (  # a fast path for the checks below, which would be a sixth of a small call's host time
        type(order) is type(inverse) is type(offsets) is type(kept) is Tensor
        and (order.dtype, inverse.dtype, offsets.dtype, kept.dtype) == PLAN_DTYPES
        and order.device == inverse.device == offsets.device == kept.device
        and order.ndim == inverse.ndim == offsets.ndim == 1
        and not torch.compiler.is_compiling()
        and order.numel() >= inverse.numel() == kept.numel()
        and offsets.numel()
    ):
        return
    checks.check_dtype("plan.kept", kept, (torch.bool,))
    checks.check_tensor("plan.inverse", inverse, (torch.int64,), (kept.numel(),), kept.device)
    num_rows = kept.numel() if _is_known_true(order.numel() < kept.numel()) else order.numel()
    checks.check_tensor("plan.order", order, (torch.int64,), (num_rows,), kept.device)
    checks.check_tensor("plan.offsets", offsets, (torch.int32,), (max(offsets.numel(), 1),), kept.device)


def _check_input(name: str, value: Tensor, dtypes: tuple[torch.dtype, ...], leading: list[int], kept: Tensor) -> None:
    """Require the shape `[*leading, width]`, on the device of the plan's tensor `kept`."""
    checks.check_dtype(name, value, dtypes)
    *actual, width = value.shape or (0,)
    if actual != leading or width == 0:
        expected = ", ".join([*map(str, leading), "width"])
        raise ValueError(f"{name} must have shape [{expected}] for this plan, with width > 0, got {list(value.shape)}")
    if value.device != kept.device:
        raise ValueError(f"{name} must be on the plan's device, {kept.device}, got {value.device}")


def _check_row_inputs(rows: Tensor, plan: DispatchPlan, weights: Tensor | None, bias: Tensor | None) -> None:
    _check_plan(plan)
    _check_input("rows", rows, checks.FLOAT_DTYPES, [plan.order.numel()], plan.kept)
    if weights is not None:
        checks.check_tensor("weights", weights, checks.FLOAT_DTYPES, plan.kept.shape, rows.device)
    if bias is not None:
        checks.check_tensor("bias", bias, checks.FLOAT_DTYPES, (plan.offsets.shape[0], rows.shape[1]), rows.device)
