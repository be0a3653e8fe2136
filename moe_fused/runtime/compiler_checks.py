"""Detects a compiler bug of Triton before 3.8, which would give wrong results.

Those versions assume that the lanes, and the warps, along a reduction's axis differ in adjacent bits of their ids.
A permuted tensor can violate that, and the reduction then mixes rows. No known call has such a tensor, but layouts
depend on alignments, strides and dtypes, so each compiled kernel is checked once, before its first launch.
"""

import json
import re

import triton

from moe_fused.kernels.tuning.gpu import TRITON_VERSION

HAS_REDUCTION_BUG = TRITON_VERSION < (3, 8)
LAYOUT = re.compile(r"^(#linear\d*) = .*lane = (\[.*\]), warp = (\[.*\]), block", re.MULTILINE)
REDUCTION = re.compile(r'"tt\.reduce"[^\n]*axis = (\d+).*?\}\) : \(tensor<([\dx]+)x\w+, ([^)]*)\)', re.DOTALL)


def has_miscompiled_reduction(ttgir: str) -> bool:
    """Parse Triton's GPU IR. A linear layout lists, for each bit of a lane or warp id, its step along each axis."""
    layouts = {name: (json.loads(lanes), json.loads(warps)) for name, lanes, warps in LAYOUT.findall(ttgir)}
    for index, shape, encoding in REDUCTION.findall(ttgir):
        axis, size = int(index), int(shape.split("x")[int(index)])
        for dropped in re.findall(r"dim = (\d+)", encoding):  # a slice lacks one of its parent's axes
            axis += axis >= int(dropped)
        for name in re.findall(r"#linear\d*", encoding):
            for steps in layouts[name]:
                bits = [bit for bit, step in enumerate(steps) if 0 < step[axis] < size]
                if bits and bits[-1] - bits[0] >= len(bits):
                    return True
    return False


def install_reduction_check(kernel: triton.JITFunction) -> None:
    """Wrap `kernel._do_compile`. Triton has no per-kernel compile hook, and the affected releases no longer change."""
    if not HAS_REDUCTION_BUG:
        return
    compile_kernel = kernel._do_compile

    def compile_and_check(*arguments: object) -> object:
        compiled = compile_kernel(*arguments)
        if not hasattr(compiled, "asm"):  # a compile hook skipped the compilation
            return compiled
        if "ttgir" not in compiled.asm:
            problem = (
                f"kept no IR of {kernel.__name__}, so it cannot be checked for a compiler bug of that version. "
                "Install Triton 3.8 or later, or unset TRITON_STORE_BINARY_ONLY and clear Triton's cache"
            )
        elif has_miscompiled_reduction(compiled.asm["ttgir"]):
            problem = (
                f"would compile {kernel.__name__} wrongly for these shapes, strides and dtypes. "
                "Install Triton 3.8 or later, or pass contiguous copies of the inputs"
            )
        else:
            return compiled
        kernel.device_caches.clear()
        raise RuntimeError(f"Triton {triton.__version__} {problem}")

    kernel._do_compile = compile_and_check
