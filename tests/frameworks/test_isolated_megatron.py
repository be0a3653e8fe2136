"""Runs the `test_megatron*.py` files in a subprocess. tests/conftest.py explains why they need one."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.needs("megatron")
@pytest.mark.usefixtures("device")
def test_megatron_tests_pass_in_a_subprocess(pytestconfig):
    assert "megatron.core" not in sys.modules, "import Megatron-Core only in a file named test_megatron*.py"
    paths = sorted(Path(__file__).parents[1].rglob("test_megatron*.py"))
    options = [f"{name}={pytestconfig.getoption(name)}" for name in ("--seed", "--sample")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *options, *paths]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr
