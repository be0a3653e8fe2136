"""Runs examples/compare_methods.py for a few steps."""

import math
import re
import runpy
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.needs("matplotlib", "tqdm")

EXAMPLE = Path(__file__).parents[2] / "examples" / "compare_methods.py"
TEXT = "the café's router selects one expert\n" * 40


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_example(contents, *options):
        Path("text.txt").write_bytes(contents)
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "text.txt", *options])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return capsys.readouterr()

    return run_example


def test_each_method_is_trained_and_plotted(run_example):
    import matplotlib.image

    printed, progress = run_example(TEXT.encode(), "--steps", "4")
    rows = {name: [*map(float, row)] for name, *row in re.findall(r"(\S+) +loss (\S+) +\S+ (\S+) +\S+ (\S+)", printed)}
    assert list(rows) == ["softmax", "Fisher-Rao", "Takagi", "both"] and len(set(map(tuple, rows.values()))) == 4
    assert all(loss < math.log(256) and 1 <= peak <= 9 and 0 < churn < 1 for loss, peak, churn in rows.values())
    assert "4/4" in progress and matplotlib.image.imread("methods.png").std() > 0.05


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(run_example):
    windows_text = TEXT.replace("\n", "\r\n").encode("utf-8-sig")
    assert run_example(windows_text, "--steps", "1").out == run_example(TEXT.encode(), "--steps", "1").out


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        (b"short", [], "at least 1,000 bytes, got 5"),
        (TEXT.encode("utf-16"), [], "as UTF-8 text"),
        (TEXT.encode(), ["--steps", "0"], "--steps must be at least 1"),
        (TEXT.encode(), ["--plot", "missing/plot.png"], "in an existing directory"),
    ],
    ids=["short", "utf-16", "steps", "plot"],
)
def test_invalid_input_is_rejected_before_training(contents, options, message, run_example, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_example(contents, *options)
    assert message in capsys.readouterr().err
