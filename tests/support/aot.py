"""Compiles the kernels that a call would launch, for a GPU that need not be present.

The interpreter cannot be disabled in a running process, so tests call `compile_in_subprocess`.
"""

import contextlib
import functools
import importlib.util
import inspect
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

from emulator.known import find_unknown_instructions
from emulator.parsing import parse
from targets import ALL_TARGETS


class Report(NamedTuple):
    kernel: str
    binary: str  # a hash
    shared: int  # bytes
    seconds: float
    uses_tensor_cores: bool
    uses_tensor_memory: bool
    has_16_byte_async_loads: bool
    has_16_byte_blocking_loads: bool
    registers: int | None = None  # this field and the following ones: NVIDIA only
    spilled: int | None = None  # bytes of stack
    float_atomics: bool | None = None
    not_emulated: list[str] | None = None  # instructions


class CompileOnlyDriver:
    """The part of a Triton driver that compilation needs."""

    def __init__(self, target):
        self.target = target

    def get_current_device(self):
        return self.target.arch  # Triton keeps one cache of kernels for each device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


@contextlib.contextmanager
def compile_only(target, record=True):
    """Make `backend="triton"` accept CPU tensors and only compile each launch. Yield a list of (kernel, seconds)."""
    import triton
    from triton.backends.compiler import GPUTarget

    from moe_fused.runtime import device

    compiled, run = [], triton.JITFunction.run

    def run_warmup(self, *args, warmup, **kwargs):
        return run(self, *args, warmup=True, **kwargs)

    def compile_and_record(self, *args, **kwargs):
        start = time.process_time() + sum(os.times()[2:4])
        kernel = run_warmup(self, *args, **kwargs)
        compiled.append((kernel, time.process_time() + sum(os.times()[2:4]) - start))

    backend, arch, warp_size, _ = ALL_TARGETS[target]
    triton.runtime.driver.set_active(CompileOnlyDriver(GPUTarget(backend, arch, warp_size)))
    device.get_gpu.cache_clear()
    with (
        mock.patch.object(triton.JITFunction, "run", compile_and_record if record else run_warmup),
        mock.patch("moe_fused.checks.is_interpreter_enabled", lambda: True),
        mock.patch.object(device, "get_num_sms", lambda _: 132),
    ):
        yield compiled


@functools.cache
def read_nvidia_code(kernel):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    float_atomics = bool(re.search(r"\b(atom|red)\.[\w.]*\.b?f(16|32|64)", kernel.asm["ptx"]))
    return registers, spilled, float_atomics, find_unknown_instructions(parse(kernel.asm["ptx"]))


def build_report(kernel, seconds):
    details = read_nvidia_code(kernel) if "ptx" in kernel.asm else ()
    assembly = kernel.asm.get("ptx") or kernel.asm.get("amdgcn", "")  # neither under TRITON_STORE_BINARY_ONLY
    patterns = r"\b(mma\.sync|wgmma\.mma_async|v_mfma)", r"\btcgen05\.", r"cp\.async\.cg\.shared\.global .*0x10"
    patterns += (r"ld\.global\S*\.v4",)
    features = [bool(re.search(pattern, assembly)) for pattern in patterns]
    return Report(kernel.name, kernel.hash, kernel.metadata.shared, seconds, *features, *details)


def assert_valid_kernels(target, reports):
    """Assert that each kernel fits in shared memory, has no float atomics, and uses only emulated instructions."""
    for each in reports:
        assert each.shared <= ALL_TARGETS[target].shared_memory, each
        assert not each.float_atomics and not each.not_emulated, each


def compile_in_subprocess(target, function, *arguments):
    """Run `function(*arguments)` under `compile_only(target)`, and return one `Report` per launch, in order.

    `function` must be defined at module level. All tests share the subprocess, so it must undo any global change.
    """
    call = (target, function.__module__, inspect.getfile(function), function.__name__, arguments)
    try:
        return get_worker().submit(compile_in_worker, *call).result()
    except BrokenProcessPool:  # the compiler crashed: the next test gets a new process
        get_worker.cache_clear()
        raise


@functools.cache
def get_worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=disable_interpreter)


def stop_worker():
    if get_worker.cache_info().currsize:
        get_worker().shutdown()


def disable_interpreter():
    os.environ.pop("TRITON_INTERPRET", None)


def compile_in_worker(target, module, path, function, arguments):
    if module not in sys.modules:  # pytest imports test files by path, so their names are not importable
        spec = importlib.util.spec_from_file_location(module, path)
        sys.modules[module] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[module])
    with compile_only(target) as compiled:
        getattr(sys.modules[module], function)(*arguments)
    return [build_report(*pair) for pair in compiled]
