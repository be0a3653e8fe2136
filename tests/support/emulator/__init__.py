"""Runs the compiler's PTX on the CPU, for `pytest --emulate sm_90` (or sm_80, sm_100, sm_120).

Triton's interpreter runs the Python source. This runs the code that a GPU would receive, through Triton's real
launcher, so it also covers miscompilation, inline assembly, argument packing, rounding to bf16, out-of-bounds or
misaligned addresses, and missing barriers. It supports only the instructions that our kernels use, and has no timing
model. Like Triton on a GPU, it needs a C compiler and Python's headers.

Mark a test (or one of its parameters) that only compiled code can fail, and a plain `pytest` also emulates it:

    @pytest.mark.compiled                   for sm_90
    @pytest.mark.compiled(every_gpu=True)   for each NVIDIA target

Such a test creates its tensors on the `device` fixture, and passes `backend="triton"`. Each kernel takes a second or
more to compile, so use few options and shapes.
"""

import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[2]


def install(target):
    """Make `backend="triton"` accept CPU tensors, compile for `target`, and emulate each launch."""
    import triton

    from moe_fused import checks

    from .driver import StubDriver

    triton.runtime.driver.set_active(StubDriver(target))
    checks.is_interpreter_enabled = lambda: True


def assert_marked_tests_pass(target, marks, seed):
    """Emulate the tests that match `marks`, in a process without the interpreter."""
    # Collecting the other files would import transformers and Megatron needlessly.
    files = [path for path in sorted(TESTS.rglob("test_*.py")) if "mark.compiled" in path.read_text(encoding="utf-8")]
    options = ["-q", "-p", "no:cacheprovider", "--emulate", target, "--seed", str(seed), "-m", marks]
    done = subprocess.run([sys.executable, "-m", "pytest", *options, *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr  # pytest also fails if it finds no test
