"""Launches a Triton kernel in less host time than `kernel[grid](...)`."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
from triton.compiler import CompiledKernel, make_backend
from triton.runtime import driver

from moe_fused.runtime.compiler_checks import install_reduction_check
from moe_fused.runtime.launch_cache import ACTIVE_RECORDER, check_no_tracer, needs_triton_launcher


@cache
def get_tensor_specializer(device: int) -> Callable[..., str]:
    """Return Triton's specialization function for the current device: a tensor's alignment, and on AMD its size."""
    return make_backend(driver.active.get_current_target()).get_tensor_specialization


class Launcher:
    """Wraps a kernel whose parameters are tensors, then numbers, then constants. Any tensor but the first may be None.

    At each launch Triton derives the compiled variant from all the arguments. This class lets it do so once, and
    caches the variant under what it depends on: the device, each tensor's dtype and specialization, the constants,
    the options, and whether each integer is 1, a multiple of 16, or wider than 32 bits.
    """

    def __init__(self, kernel: triton.JITFunction) -> None:
        self.kernel = kernel
        self.compiled: dict[Hashable, CompiledKernel] = {}
        self.is_interpreted = not isinstance(kernel, triton.JITFunction)
        if not self.is_interpreted:
            install_reduction_check(kernel)

    def __call__(
        self,
        grid: tuple[int, ...],
        tensors: tuple[Any, ...],
        numbers: tuple[float | None, ...],
        constants: tuple[Hashable, ...],
        **options: int,
    ) -> None:
        """Launch on the first tensor's device. `options` are Triton's, such as `num_warps`."""
        check_no_tracer()
        if self.is_interpreted:
            with np.errstate(all="ignore"):  # NumPy would warn of infinities and NaNs that the kernels discard
                self.kernel[grid](*tensors, *numbers, *constants, **options)
            return
        gpu = driver.active
        device, tensor_device = gpu.get_current_device(), tensors[0].get_device()
        if tensor_device != device and tensor_device >= 0:
            with torch.cuda.device(tensor_device):
                return self(grid, tensors, numbers, constants, **options)

        specialize = get_tensor_specializer(device)
        key = (
            device,
            constants,
            *options.items(),
            *[None if tensor is None else (tensor.dtype, specialize(tensor, align=True)) for tensor in tensors],
            *[(n == 1, n & 15 == 0, -(2**31) <= n < 2**31) if isinstance(n, int) else n is None for n in numbers],
        )
        compiled, (x, y, z) = self.compiled.get(key), (*grid, 1, 1)[:3]
        if compiled is None or needs_triton_launcher():
            # Triton 3.10 turns FMA contraction off by default, which would change the rounding.
            compiled = self.kernel[grid](*tensors, *numbers, *constants, enable_fp_fusion=True, **options)
            if needs_triton_launcher() or not getattr(compiled, "function", None):  # or a hook skipped the compilation
                compiled = None
            else:  # never evicted: the launch cache has its handle, and Triton unloads an unreferenced kernel
                compiled = self.compiled.setdefault(key, compiled)
        else:
            handles = gpu.get_current_stream(device), compiled.function, compiled.packed_metadata
            compiled.run(x, y, z, *handles, None, None, None, *tensors, *numbers, *constants)  # None: no hooks
        if (recorder := ACTIVE_RECORDER.get()) is not None:
            recorder.add_launch(compiled, (x, y, z), tensors, (*numbers, *constants))
