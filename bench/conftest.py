"""Options of `pytest bench`, and its closing table."""

import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))  # as `python bench/report.py` has it


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="every case of bench/report.py --all")
    parser.addoption("--smoke", action="store_true", help="run the cases tiny, on the CPU: not a speed result")


def pytest_configure(config):
    if config.getoption("--smoke", False):
        os.environ["TRITON_INTERPRET"] = "1"


MEASUREMENTS = pytest.StashKey[dict]()


@pytest.fixture
def measurements(request):
    """Case name: implementation: what was measured."""
    return request.config.stash.setdefault(MEASUREMENTS, {})


def pytest_terminal_summary(terminalreporter, config):
    if measured := config.stash.get(MEASUREMENTS, None):
        from cases import registry
        from measure.results import make_result
        from report import tables

        smoke = config.getoption("--smoke")
        results = [make_result(registry.BY_NAME[name], entries, smoke) for name, entries in measured.items()]
        terminalreporter.write_line(tables.format_report(results))
