"""Argument checks. Each error names the parameter, its value and the allowed values."""

import math
import os
from collections.abc import Collection
from numbers import Real
from typing import cast, get_args

import torch
from torch import Tensor

from moe_fused.limits import MAX_RANK
from moe_fused.types import Backend

HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (torch.float32, *HALF_DTYPES, torch.float64)
INDEX_DTYPES = (torch.int64, torch.int32, torch.int16)
INTEGER_DTYPES = (*INDEX_DTYPES, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
MASK_DTYPES = (torch.bool, *INTEGER_DTYPES)
BACKENDS = get_args(Backend)
FLOAT_MAX = torch.finfo(torch.float32).max


def check_int(name: str, value: object, low: int, high: float = math.inf) -> None:
    """Require an int in [low, high]."""
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if not low <= value <= high:
        allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {allowed}, got {value}")


def check_float(name: str, value: object, low: float = 0.0, high: float = FLOAT_MAX, above: bool = False) -> None:
    """Require a finite number in [low, high], or in (low, high] with `above`."""
    if not isinstance(value, (float, int, Real)) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = cast(float, value)
    if not (low < number if above else low <= number) or not number <= min(high, FLOAT_MAX):
        upper = "finite" if high >= FLOAT_MAX else f"at most {high}"
        raise ValueError(f"{name} must be {'above' if above else 'at least'} {low} and {upper}, got {value}")


def check_choice(name: str, value: object, allowed: Collection[object]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def check_dtype(name: str, value: object, dtypes: Collection[torch.dtype]) -> None:
    """Require a tensor, other than a DTensor, with one of `dtypes`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if type(value) is not Tensor and hasattr(value, "to_local"):
        raise TypeError(f"{name} must be a plain tensor, got a DTensor; pass its to_local()")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have one of the dtypes {', '.join(map(str, dtypes))}, got {value.dtype}")


def check_tensor(
    name: str, value: Tensor, dtypes: Collection[torch.dtype], shape: tuple[int, ...], device: torch.device
) -> None:
    check_dtype(name, value, dtypes)
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(value.shape)}")
    if value.device != device:
        raise ValueError(f"{name} must be on the input's device, {device}, got {value.device}")


def check_rows(name: str, value: Tensor) -> None:
    """Require a floating-point tensor of shape `[..., experts]`."""
    check_dtype(name, value, FLOAT_DTYPES)
    if value.ndim == 0:
        raise ValueError(f"{name} must have shape [..., experts], got a scalar")


def format_module_example(name: str, num_experts: int) -> str:
    """Return an expression that builds a valid `fisher`, `takagi`, `bias` or `balancer` for `num_experts`."""
    if name == "fisher":
        rank = min(max(3 * num_experts // 4, 3), num_experts, MAX_RANK)
        return f"FisherRao(neutral_basis({num_experts}, rank={rank}))"
    return f"Takagi({num_experts}, weight=0.1)" if name == "takagi" else f"BiasBalancer({num_experts})"


def format_module_error(name: str, value: object, allowed: str, num_experts: int) -> str:
    """Return the message for an argument `name` that is none of the `allowed` modules. It ends with a valid one."""
    if isinstance(value, type):
        actual = f"the class {value.__name__} itself"
    else:
        actual = repr(value) if isinstance(value, int | float | str) else type(value).__name__
    example = format_module_example(name, num_experts)
    return f"{name} must be {allowed} or None, got {actual}. For {num_experts} experts, pass {name}={example}"


def is_interpreter_enabled() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def select_backend(backend: str, tensor: Tensor) -> str:
    """Resolve "auto" to "triton" or "reference", and reject "triton" if the kernels cannot run on `tensor`."""
    if backend == "auto":
        return "triton" if tensor.is_cuda and tensor.dtype != torch.float64 else "reference"
    if backend != "triton":
        check_choice("backend", backend, BACKENDS)
    elif tensor.dtype == torch.float64:
        raise TypeError("backend='triton' takes float16, bfloat16 or float32, got torch.float64; use backend='auto'")
    elif not tensor.is_cuda and not is_interpreter_enabled():
        raise ValueError(
            f"backend='triton' needs a tensor on a GPU, got one on {tensor.device}; "
            "to run the kernels on the CPU, start Python with TRITON_INTERPRET=1 in the environment"
        )
    return backend
