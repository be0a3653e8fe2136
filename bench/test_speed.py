"""`pytest bench`. pytest-benchmark's own table is the latency of one call, with a wait for the device after it.

Device time, wall time and peak memory are in each row's `extra_info`, and in the table at the end.
"""

import pytest
import torch
from cases import registry
from cases.case import UnavailableError
from cases.shapes import STANDARD_SHAPES, TOKENS
from measure import case_runner
from measure.results import make_result

from moe_fused.benchmark.timing import synchronize

ROUNDS = 20


def _is_standard(case):
    shapes = {name for shape in STANDARD_SHAPES for name in (shape.plain_name, shape.full_name)}
    return case.job in ("full", "plain", "sigmoid, bias and groups") and case.shape in shapes and case.tokens == TOKENS


def pytest_generate_tests(metafunc):
    everything, smoke = metafunc.config.getoption("--all"), metafunc.config.getoption("--smoke")
    cases = [case for case in registry.select_cases("all", [], smoke) if everything or case.short or _is_standard(case)]
    pairs = [pytest.param(case, name, id=f"{case.name}/{name}") for case in cases for name in case.builders]
    metafunc.parametrize(("case", "implementation"), pairs)


def test_speed(case, implementation, benchmark, measurements, pytestconfig):
    smoke = pytestconfig.getoption("--smoke")
    if not smoke and not torch.cuda.is_available():
        pytest.skip("there is no GPU to time; --smoke checks on the CPU that the cases run")
    torch.compiler.reset()
    setup = case.make_setup(smoke)
    try:
        call, _ = case_runner.prepare_call(case, implementation, setup)
    except UnavailableError as reason:
        pytest.skip(f"{implementation}: {reason}")

    measured = case_runner.measure_calls(call, setup) | case_runner.measure_replays(call, setup)
    measurements.setdefault(case.name, {})[implementation] = measured
    benchmark.group = f"SMOKE RUN, not a speed result: {case.name}" if smoke else case.name
    benchmark.extra_info.update(make_result(case, {implementation: measured}, smoke))
    benchmark.pedantic(lambda: (call(), synchronize()), rounds=1 if smoke else ROUNDS)
