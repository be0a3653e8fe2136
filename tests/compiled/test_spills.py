"""Common configurations, compiled for sm_90: few launches, and no register spills.

Above 64 columns of the basis or its complement, or above depth 3, some bytes may spill, since tiles short enough to
avoid that would do about three times the work. `pytest -s` prints each launch's registers.
"""

import aot
import pytest
from compile_cases import (
    compile_balanced,
    compile_deepseek,
    compile_deepseek_v2,
    compile_deepseek_with_loss,
    compile_full,
    compile_kimi,
    compile_plain,
    compile_quantile_balancer,
)

SHAPES = [(8, 2, 4, 1), (27, 2, 9, 3), (64, 8, 16, 3), (128, 8, 32, 3), (256, 8, 32, 3), (512, 10, 32, 3)]
CASES = [(compile_full, shape) for shape in SHAPES] + [(compile_plain, shape[:2]) for shape in SHAPES]
CASES += [(compile_deepseek, (256, 8)), (compile_balanced, (128, 8))]
TRAINING_CASES = [(compile_full, (128, 8, 96, 3)), (compile_full, (256, 8, 192, 3)), (compile_balanced, (512, 10))]
TRAINING_CASES += [(compile_deepseek_with_loss, (256, 8)), (compile_deepseek_v2, (160, 6)), (compile_kimi, (896, 16))]
TRAINING_CASES += [(compile_deepseek_with_loss, (384, 8))]
TRAINING_CASES += [(compile_plain, (896, 16)), (compile_full, (896, 16, 32, 3))]
SMALL_BATCHES = [
    (compile_deepseek, (256, 8), 1),
    (compile_deepseek, (256, 8), 8),
    (compile_full, (128, 8, 32, 3), 4096),
]


def assert_no_spill(compile_case, *arguments):
    reports = aot.compile_in_subprocess("sm_90", compile_case, *arguments)
    print(compile_case.__name__, arguments, {report.kernel: report.registers for report in reports})
    assert [report.spilled for report in reports] == [0] * len(reports)
    aot.assert_valid_kernels("sm_90", reports)
    return reports


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("compile_case", "shape"), CASES, ids=[f"{compile_case.__name__} {shape[0]}" for compile_case, shape in CASES]
)
def test_three_launches_spill_nothing(compile_case, shape, dtype):
    prepares = compile_case is compile_full and shape[0] * shape[2] > 8192  # a large basis has a launch of its own
    assert len(assert_no_spill(compile_case, *shape, dtype)) == 3 + prepares


def test_the_quantile_histogram_spills_nothing():
    assert assert_no_spill(compile_quantile_balancer, 128, 8, "bfloat16")[-1].kernel == "margins_kernel"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compile_case", "shape"),
    TRAINING_CASES,
    ids=[f"{compile_case.__name__} {shape}" for compile_case, shape in TRAINING_CASES],
)
def test_training_configurations_spill_nothing(compile_case, shape):
    assert_no_spill(compile_case, *shape, "float32")


@pytest.mark.slow
@pytest.mark.parametrize(("compile_case", "shape", "tokens"), SMALL_BATCHES)
def test_the_tiles_of_small_batches_spill_nothing(compile_case, shape, tokens):
    assert_no_spill(compile_case, *shape, "float32", tokens)
