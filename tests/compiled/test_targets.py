"""Each feature compiles for each GPU, which need not be present, and to code that the emulator can check."""

import aot
import pytest
from compile_cases import (
    compile_all_options,
    compile_deepseek,
    compile_full,
    compile_plain,
    compile_random_call,
    compile_readme,
    compile_replay,
    compile_standalone_modules,
)
from targets import TARGETS

CASES_BY_NAME = {
    "everything": (compile_all_options, 96, 4, 9, 3, "float16"),
    "full": (compile_full, 256, 8, 32, 3, "bfloat16"),
    "complement": (compile_full, 128, 8, 96, 3, "float32"),
    "limits": (compile_full, 4096, 32, 256, 5, "float32"),
    "plain": (compile_plain, 384, 6, "float32"),
    "decoding": (compile_plain, 60, 4, "bfloat16", 16),
    "deepseek": (compile_deepseek, 160, 6, "bfloat16"),
    "alone": (compile_standalone_modules, 27, "bfloat16"),
    "replay": (compile_replay, 8, 3, "float32"),
}
# Without --slow each case is compiled only for the target that is most likely to reject it.
DEFAULT_TARGETS = {
    "everything": "sm_100",
    "limits": "gfx942",
    "decoding": "sm_120",
    "deepseek": "gfx950",
    "replay": "sm_80",
}
SAME_TILES = {"sm_120", "gfx950"}  # as sm_80 and gfx942
CASES = [
    pytest.param(compile_case, target, marks=[] if DEFAULT_TARGETS.get(compile_case) == target else pytest.mark.slow)
    for compile_case in CASES_BY_NAME
    for target in TARGETS
    if target not in SAME_TILES or compile_case == "everything" or DEFAULT_TARGETS.get(compile_case) == target
]


def assert_compiles(target, compile_case, *arguments):
    reports = aot.compile_in_subprocess(target, compile_case, *arguments)
    assert {"forward_kernel", "backward_kernel"} <= {report.kernel for report in reports}
    aot.assert_valid_kernels(target, reports)


@pytest.mark.parametrize("target", TARGETS)
def test_the_readme_example_compiles(target):
    assert_compiles(target, compile_readme)


@pytest.mark.parametrize(("compile_case", "target"), CASES)
def test_each_feature_compiles(compile_case, target):
    assert_compiles(target, *CASES_BY_NAME[compile_case])


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "target"), list(enumerate(2 * list(TARGETS))))
def test_random_options_compile(seed, target):
    assert_compiles(target, compile_random_call, seed)
