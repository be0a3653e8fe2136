"""The gate: fp32 logits from hidden states of any precision, independent of autocast and TF32 settings."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from moe_fused.checks import FLOAT_DTYPES, HALF_DTYPES, check_dtype
from moe_fused.runtime.custom_op import define_op

MAX_UPCAST_ROWS = 512  # up to this many rows, as in decoding, upcasting them costs less than splitting the weight
_precision_lock = threading.Lock()


def compute_gate_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None = None, *, padded: bool = False) -> Tensor:
    """Compute `hidden @ weight.T + bias` in fp32, without rounding either operand.

    On a GPU, 16-bit hidden states are upcast only if they have few rows and `weight` has another dtype. Their gradient
    is computed in 16 bits, as in any linear layer. An fp32 weight's gradient is as accurate as the logits.

    Args:
        hidden: `[..., hidden_size]`, of any float dtype.
        weight: `[E, hidden_size]`, of any float dtype.
        bias: `[E]`.
        padded: a row that contains NaN or infinity and gets a gradient of 0 adds 0 to the weight's gradient.

    Returns:
        `[..., E]` fp32, or float64 for a float64 `weight`.
    """
    _check_hidden(hidden, weight)
    is_flat = hidden.ndim == 2  # a view that changes nothing still costs host time, in both passes
    rows = hidden if is_flat else hidden.reshape(-1, hidden.shape[-1])
    if torch.float64 in (rows.dtype, weight.dtype):
        rows = rows.to(torch.promote_types(weight.dtype, torch.float32))
    if torch.is_grad_enabled() and (rows.requires_grad or weight.requires_grad):
        logits = _Gate.apply(rows, weight, padded)
    else:
        logits = _run_matmul(rows, weight)
    if bias is not None:
        logits = logits + bias.to(logits.dtype)
    return logits if is_flat else logits.view(*hidden.shape[:-1], weight.shape[0])


def _check_hidden(hidden: Tensor, weight: Tensor) -> None:
    check_dtype("hidden", hidden, FLOAT_DTYPES)
    if hidden.ndim == 0 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(f"hidden must have shape [..., {weight.shape[1]}], got {list(hidden.shape)}")
    if hidden.device != weight.device:
        raise ValueError(f"hidden must be on the gate's device, {weight.device}, got {hidden.device}")


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, padded: bool) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.padded = padded
        return _run_matmul(hidden, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        hidden, weight = ctx.saved_tensors
        rounded_grad = grad.to(hidden.dtype)
        grad_hidden = grad_weight = None
        with _disable_autocast(hidden):
            if ctx.needs_input_grad[0]:
                grad_hidden = rounded_grad @ weight.to(hidden.dtype)
            if ctx.needs_input_grad[1]:
                rows = hidden.nan_to_num(0.0, 0.0, 0.0) if ctx.padded else hidden
                if rows.dtype in HALF_DTYPES and rows.dtype != weight.dtype:
                    # This too is a 16-bit matrix times an fp32 one, so the forward matmul applies and rounds neither.
                    grad_weight = _run_matmul(rows.T, grad.T).T.contiguous().to(weight.dtype)
                else:
                    grad_weight = (rounded_grad.T @ rows).to(weight.dtype)
        return grad_hidden, grad_weight, None


def _run_matmul(hidden: Tensor, weight: Tensor) -> Tensor:
    # The operator is opaque to the compiler, which would fold the 16-bit round trips and apply its own TF32 setting.
    return GATE_OP(hidden, weight) if torch.compiler.is_compiling() else _compute_matmul(hidden, weight)


def _compute_matmul(hidden: Tensor, weight: Tensor) -> Tensor:
    with _disable_autocast(hidden):
        if hidden.dtype not in HALF_DTYPES:
            return _matmul_without_tf32(hidden, weight.to(hidden.dtype).T)
        if weight.dtype == hidden.dtype:
            return _matmul_to_fp32(hidden, weight.T)
        if len(hidden) <= MAX_UPCAST_ROWS or hidden.numel() == 0:
            return _matmul_without_tf32(hidden.float(), weight.float().T)
        if hidden.dtype == torch.bfloat16:
            return _matmul_split_weight(hidden, weight.float())
        # The low-order terms would underflow in fp16. A power of two, which is exact, scales each row up to 2¹⁴.
        weight = weight.float()
        largest = weight.abs().amax(1).clamp(min=2.0**-100)
        scale = torch.frexp(largest).mantissa * 2.0**14 / largest
        return _matmul_split_weight(hidden, weight * scale[:, None]) / scale


def _matmul_split_weight(hidden: Tensor, weight: Tensor) -> Tensor:
    """Split the fp32 `weight` into a sum of three 16-bit terms, each the rounded remainder of those before it."""
    terms = hidden.new_empty(3, *weight.shape)
    remainder = weight - terms[0].copy_(weight)
    torch.sub(remainder, terms[1].copy_(remainder), out=terms[2])
    return _matmul_to_fp32(hidden, terms.flatten(0, 1).T).unflatten(1, (3, -1)).sum(1)


def _matmul_to_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two 16-bit matrices, and return the fp32 accumulator."""
    if left.is_cuda:
        return torch.mm(left, right, out_dtype=torch.float32)
    return _matmul_without_tf32(left.float(), right.float())  # CPUs have no `out_dtype`


def _matmul_without_tf32(left: Tensor, right: Tensor) -> Tensor:
    with _disable_tf32(torch.backends.cuda.matmul if left.is_cuda else torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
        return torch.mm(left, right)


@contextlib.contextmanager
def _disable_tf32(matmul_settings: Any) -> Iterator[None]:
    """PyTorch has only a process-wide TF32 setting, so change it under a lock and restore it."""
    with _precision_lock:
        previous = matmul_settings.fp32_precision
        if previous in ("none", "ieee"):
            yield
            return
        matmul_settings.fp32_precision = "ieee"
        try:
            yield
        finally:
            matmul_settings.fp32_precision = "none"  # inherit, if `previous` was inherited
            if matmul_settings.fp32_precision != previous:
                matmul_settings.fp32_precision = previous


def _disable_autocast(tensor: Tensor) -> contextlib.AbstractContextManager:
    device_type = tensor.device.type
    if device_type != "meta" and (torch.compiler.is_compiling() or torch.is_autocast_enabled(device_type)):
        return torch.autocast(device_type, enabled=False)
    return contextlib.nullcontext()


def _allocate_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    return hidden.new_empty(hidden.shape[0], weight.shape[0], dtype=torch.promote_types(hidden.dtype, torch.float32))


GATE_OP = define_op("gate", "(Tensor hidden, Tensor weight) -> Tensor", _compute_matmul, _allocate_logits)
