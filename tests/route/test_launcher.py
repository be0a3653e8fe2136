"""The kernel cache and the launch cache, on mock drivers for GPUs that the emulator lacks."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch
import triton
from aot import CompileOnlyDriver
from targets import TARGETS
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from moe_fused.runtime import launch_cache, launcher


@pytest.fixture(autouse=True)
def clear_device_cache():
    launcher.get_tensor_specializer.cache_clear()
    yield
    launcher.get_tensor_specializer.cache_clear()


def empty_kernel(first, second, number):
    pass


@pytest.mark.parametrize("name", ["sm_90", "gfx942"])
def test_a_launch_gets_the_kernel_that_triton_would_pick(name, monkeypatch):
    target, kernel, launched = GPUTarget(*TARGETS[name][:3]), triton.JITFunction(empty_kernel), []
    bind = create_function_from_signature(kernel.signature, kernel.params, make_backend(target))

    def compile_and_run(*arguments, grid, warmup, enable_fp_fusion):
        launched.append(variant := bind(*arguments)[1])
        return SimpleNamespace(function=1, packed_metadata=(), run=lambda *_: launched.append(variant))

    monkeypatch.setattr(kernel, "run", compile_and_run)
    monkeypatch.setattr(launcher, "driver", SimpleNamespace(active=CompileOnlyDriver(target)))
    launch = launcher.Launcher(kernel)
    # AMD's kernels use 32-bit offsets below 2 GiB. The large tensor is never touched, so it takes no memory.
    small, large = torch.empty(32, dtype=torch.uint8), torch.empty(2**31, dtype=torch.uint8)
    tensors = small, small[1:], small[16:], small.view(torch.int8), large, large[1:]
    numbers = 0, 1, 2, 16, -16, 2**31 - 1, 2**31, 2**31 + 1, -(2**31), -(2**31) - 16, 1.0, 16.0, None
    for first, second, number in 2 * list(itertools.product(tensors, (*tensors, None), numbers)):
        launch((1,), (first, second), (number,), ())
        assert launched.pop() == bind(first, second, number)[1]


def test_a_call_is_repeated_on_its_tensors_device_with_that_devices_kernel_and_stream(monkeypatch):
    current, planned, launched = [0], [], []
    gpus = SimpleNamespace(
        get_current_device=lambda: current[-1],
        get_current_stream=lambda device: f"stream {device}",
        get_current_target=lambda: GPUTarget(*TARGETS["sm_90"][:3]),
    )

    @contextlib.contextmanager
    def switch_device(device):
        current.append(device)
        yield
        current.pop()

    def run(x, y, z, stream, function, *arguments):
        launched.append((current[-1], stream, function))

    def compile_and_run(*arguments, grid, warmup, enable_fp_fusion):
        run(1, 1, 1, f"stream {current[-1]}", function := f"kernel {current[-1]}")
        return SimpleNamespace(function=function, packed_metadata=(), run=run)

    kernel = triton.JITFunction(empty_kernel)
    monkeypatch.setattr(kernel, "run", compile_and_run)
    monkeypatch.setattr(torch.cuda, "device", switch_device)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    for module in launcher, launch_cache:
        monkeypatch.setattr(module, "driver", SimpleNamespace(active=gpus))
    launch = launcher.Launcher(kernel)

    @launch_cache.cache_launches
    def call(given):
        planned.append(given[0].get_device())
        launch((1,), (given[0], out := launch_cache.allocate_tensor(given[0], 4, dtype=torch.float32)), (1,), ())
        return (out,)

    for device in 0, 1, 0, 1:
        tensor = torch.empty(4)
        tensor.get_device = lambda device=device: device
        call((tensor,))
        assert launched.pop() == (device, f"stream {device}", f"kernel {device}")
    assert planned == [0, 1]


@pytest.mark.parametrize(
    ("group", "name", "value"),
    [
        ("runtime", "debug", True),
        ("runtime", "launch_enter_hook", print),
        ("runtime", "launch_exit_hook", print),
        ("runtime", "add_stages_inspection_hook", print),
        ("compilation", "instrumentation_mode", "consan"),
    ],
)
def test_a_triton_setting_enabled_after_a_launch_bypasses_both_caches(group, name, value, monkeypatch):
    kernel, launches = triton.JITFunction(empty_kernel), []

    def compile_and_run(*arguments, grid, warmup, enable_fp_fusion):
        assert enable_fp_fusion is True
        launches.append("triton")
        binary = "cached" if len(launches) == 1 else "instrumented"
        return SimpleNamespace(function=1, packed_metadata=(), run=lambda *_: launches.append(binary))

    monkeypatch.setattr(kernel, "run", compile_and_run)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    for module in launcher, launch_cache:
        monkeypatch.setattr(
            module, "driver", SimpleNamespace(active=CompileOnlyDriver(GPUTarget(*TARGETS["sm_90"][:3])))
        )
    launch = launcher.Launcher(kernel)

    @launch_cache.cache_launches
    def call(tensors):
        launch((1,), (tensors[0], None), (1,), ())
        return tensors

    call((torch.empty(4),))
    with monkeypatch.context() as patch:
        patch.setattr(getattr(triton.knobs, group), name, value)
        call((torch.empty(4),)), call((torch.empty(8),))
    call((torch.empty(4),)), call((torch.empty(8),))
    assert launches == ["triton", "triton", "triton", "cached", "cached"]
