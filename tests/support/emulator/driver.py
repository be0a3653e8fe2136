"""Triton's CUDA driver and launcher, on CPU tensors, on top of a stub of NVIDIA's driver library.

A launch takes the same path as on a GPU, through Triton's C code to `cuLaunchKernelEx`. The emulator receives only that
call's arguments: the grid, the block size, the shared memory size, and the bytes of each parameter.
"""

import ctypes
import hashlib
import os
import random
import subprocess
from pathlib import Path

import torch
import triton
from targets import TARGETS
from triton.backends.nvidia import driver as nvidia

from .launch import Launch, run
from .memory import GlobalMemory
from .parsing import parse
from .values import size_of

LIBRARY = "libcuda.so.1"
ON_LAUNCH = ctypes.CFUNCTYPE(
    None, ctypes.c_size_t, ctypes.POINTER(ctypes.c_uint), ctypes.c_uint, ctypes.c_uint, ctypes.POINTER(ctypes.c_void_p)
)


def build_library():
    """Build libcuda.c in Triton's cache. The path must be stable, or Triton recompiles its own C code."""
    source = Path(__file__).with_name("libcuda.c")
    library = Path(
        triton.knobs.cache.dir, "stub-driver-" + hashlib.sha256(source.read_bytes()).hexdigest()[:16], LIBRARY
    )
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        temporary = library.with_name(f"temporary-{os.getpid()}")  # other test processes may be building it too
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", *(f"-I{directory}" for directory in nvidia.include_dirs)]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", temporary], check=True)
        temporary.replace(library)
    return library


def find_tensors(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from find_tensors(argument)
        elif isinstance(argument, torch.Tensor):
            yield argument


class EmulatingLauncher(nvidia.CudaLauncher):
    def __call__(self, *arguments):
        """Emulate after the C code has returned, since an exception cannot propagate through it."""
        super().__call__(*arguments)
        driver = triton.runtime.driver.active
        while driver.launches:
            run(driver.launches.pop(), GlobalMemory(find_tensors(arguments)), driver.rng)


class StubDriver(nvidia.CudaDriver):
    def __init__(self, target):
        path = build_library()
        ctypes.CDLL(path)  # the loader now resolves LIBRARY to this file, unless the real one was loaded first
        library = ctypes.CDLL(LIBRARY)
        if not hasattr(library, "standInConfigure"):
            raise RuntimeError(f"NVIDIA's own {LIBRARY} is loaded already. Put {path.parent} in LD_LIBRARY_PATH")
        triton.knobs.nvidia.libcuda_path = str(path.parent)
        super().__init__()

        self.programs, self.launches, self.rng = {}, [], random.Random(0)
        self.callback = ON_LAUNCH(self.record_launch)
        library.standInConfigure(TARGETS[target].shared_memory, self.callback)
        triton.knobs.runtime.kernel_load_end_hook.add(self.register_kernel)
        self.launcher_cls = EmulatingLauncher
        # Triton asks PyTorch for these three.
        self.get_current_device, self.get_current_stream = lambda: 0, lambda device: 0
        self.get_device_capability = lambda device: divmod(TARGETS[target].arch, 10)

    def register_kernel(self, module, function, name, files, digest):
        self.programs[function] = parse(Path(files[f"{name}.ptx"]).read_text())

    def record_launch(self, function, grid, threads, shared, parameters):
        """As in a real driver, the kernel's declarations determine the number and the sizes of the parameters."""
        program = self.programs[function]
        values = {
            name: int.from_bytes(ctypes.string_at(parameters[index], size_of(kind)), "little")
            for index, (kind, name) in enumerate(program.parameters)
        }
        self.launches.append(Launch(program, tuple(grid[:3]), threads, shared, values))
