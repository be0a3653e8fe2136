"""Runs the command in this process, in an empty directory."""

import os

import pytest
import torch

from moe_fused.benchmark import timing
from moe_fused.cli import accuracy, benchmark
from moe_fused.cli.main import main


@pytest.fixture
def run_command(tmp_path, capsys, monkeypatch):
    """Returns the exit status, and what was printed to each stream. Nothing is timed."""
    monkeypatch.setattr(benchmark, "can_measure", lambda device: False)
    monkeypatch.setattr(timing, "leave_default_stream", lambda: None)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the command sets variables
    monkeypatch.chdir(tmp_path)

    def run_command(*options):
        capsys.readouterr()
        return main([str(option) for option in options]), *capsys.readouterr()

    return run_command


@pytest.fixture
def run_on_logits(run_command):
    """The command on a file of these logits."""

    def run_on_logits(logits, *options):
        torch.save(logits, "logits.pt")
        return run_command("logits.pt", *options)

    return run_on_logits


@pytest.fixture
def skip_check(monkeypatch):
    """Skips the check of the kernels, which takes most of a run's time."""
    monkeypatch.setattr(accuracy, "check_layers", lambda *_: True)


@pytest.fixture(scope="session")
def parse_table():
    """Reads the printed table into {layer: {column: number}}."""

    def parse_table(printed):
        lines = printed[printed.index("Load:") : printed.index("  variation:")].splitlines()
        (_, *columns), *rows = (line.split() for line in lines[1:])
        numbers = {name: [float(cell.rstrip("x")) for cell in cells if cell != "-"] for name, *cells in rows}
        return {name: dict(zip(columns, cells, strict=False)) for name, cells in numbers.items()}

    return parse_table


@pytest.fixture(scope="session")
def assert_row():
    """Compares a layer's row with values computed from its experts' counts, to the digits that are printed."""

    def assert_row(row, indices, num_experts):
        counts = indices.flatten().bincount(minlength=num_experts).cpu().numpy()
        assert row["variation"] == pytest.approx(counts.std() / counts.mean(), abs=5.1e-4)
        assert row["busiest"] == pytest.approx(counts.max() / counts.mean(), abs=5.1e-3)
        assert (row["expert"], row["idle"]) == (counts.argmax(), (counts == 0).sum())

    return assert_row
