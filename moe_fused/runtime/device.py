"""Device properties, and helpers that prepare a launch's grid, options and tensors."""

from functools import cache

import torch
import triton
from torch import Tensor

from moe_fused.kernels.tuning.gpu import Gpu


@cache
def get_gpu(device: torch.device) -> Gpu:
    """Return the architecture of `device`. The interpreter gets Hopper's tiles, without NVIDIA's instructions."""
    if triton.knobs.runtime.interpret:
        return Gpu(nvidia=False, hopper=True, tensor_memory=False, warp_size=32)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return Gpu.from_target(triton.runtime.driver.active.get_current_target())


@cache
def get_num_sms(device: torch.device) -> int:
    """Return the SM count. The interpreter gets 2, so that a program processes several tiles in small tests."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def get_register_options(count: int, nvidia: bool) -> dict[str, int]:
    """Return the `maxnreg=count` launch option on NVIDIA GPUs. Without it, ptxas spills to increase SM occupancy."""
    return {"maxnreg": count} if nvidia else {}


def cdiv(size: int, block: int) -> int:
    """Divide, rounding up. `triton.cdiv` unwraps its arguments first, which takes a microsecond or more."""
    return -(-size // block)


def resolve_neg[T: Tensor | None](tensor: T) -> T:
    """Apply the lazy negation of a view such as `z.conj().imag`, which a kernel would not see."""
    return None if tensor is None else tensor.resolve_neg()  # type: ignore[return-value]


def make_contiguous[T: Tensor | None](tensor: T) -> T:
    """Return a tensor whose storage has its values in order. A saved-tensor hook need not preserve the layout."""
    return None if tensor is None else tensor.resolve_neg().contiguous()  # type: ignore[return-value]
