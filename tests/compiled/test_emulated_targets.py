"""Runs the tests marked `compiled(every_gpu=True)` on the compiler's output for NVIDIA's other GPUs."""

import emulator
import pytest


@pytest.mark.parametrize("target", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_100", "sm_120"])
def test_the_marked_tests_pass(target, pytestconfig):
    emulator.assert_marked_tests_pass(target, "compiled(every_gpu=True)", pytestconfig.getoption("--seed"))
