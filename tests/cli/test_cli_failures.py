"""The command's exit status, its one-line error messages, and its terminal output."""

import io
import math
import os
import subprocess
import sys

import pytest
import torch

from moe_fused.cli import errors, logits_command

COMMAND = [sys.executable, "-m", "moe_fused"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
ZEROS = torch.zeros(4, 8)


def test_with_no_argument_it_checks_the_real_kernels_with_both_methods(tmp_path):
    process = subprocess.run(COMMAND, capture_output=True, text=True, env=ENVIRONMENT, cwd=tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    assert (
        process.stdout.isascii() and process.stdout.count(" ok\n") == 9 and "rank 9, Takagi depth 3" in process.stdout
    )
    assert ("torch.compile" if torch.cuda.is_available() else "interpreter") in process.stdout


@pytest.mark.parametrize(
    ("logits", "options", "cause"),
    [
        (ZEROS, "--top-k 9", "--top-k for 8 experts must be from 1 to 8, got 9"),
        (ZEROS, "--top-k two", "argument --top-k: invalid int value: 'two'"),
        (ZEROS, "--rank 2", "--rank for 8 experts, if not 0, must be from 3 to 8, got 2"),
        (torch.zeros(4, 9), "--depth 3", "--depth for 9 experts must be from 0 to 2, got 3"),
        (ZEROS, "--groups 3,1", "groups.count must divide the 8 experts"),
        (ZEROS, "--groups 4", "must be two or three integers"),
        (ZEROS, "--scale nan", "scale must be above 0"),
        (ZEROS, "--bias logits.pt", "needs one bias [8], but contains torch.float32 [4, 8]"),
        (torch.full((1, 8), -math.inf), "--bias logits.pt", "contains NaN or an infinity"),
        (ZEROS, "--bias none.pt", "none.pt: no such file"),
        (ZEROS, "--bias-key bias", "names an entry of the --bias file"),
        (ZEROS, "--layer-dim -1", "must be a dimension of [4, 8] before the experts"),
        ([ZEROS, ZEROS], "--layer-dim 0", "is for one stacked tensor"),
        (ZEROS, "--window 8", "--window needs --model"),
        (ZEROS, "--out logits.pt", "is an input file"),
        pytest.param(ZEROS, "--plot load.txt", "must end in one of .png", marks=pytest.mark.needs("matplotlib")),
        (ZEROS, "--ranks 3", "--ranks must divide the 8 experts, got 3"),
        (ZEROS, "--ranks 0", "must be a positive integer"),
        (ZEROS, "--tokens 4", "--tokens is a size of a generated batch"),
        (torch.zeros(4, 1), "", "number of experts (the last dimension) must be from 2 to 4096, got 1"),
        (torch.zeros(1, 50257), "", "got 50257"),
        (torch.zeros(0, 8), "", "no token to route"),
        (torch.full((4, 8), math.nan), "", "no token to route"),
    ],
)
def test_invalid_input_gets_one_line_and_status_2(logits, options, cause, run_on_logits):
    status, printed, error = run_on_logits(logits, *options.split())
    assert (status, printed) == (2, "") and cause in error and error.count("\n") == 1
    torch.testing.assert_close(torch.load("logits.pt"), logits, equal_nan=True)


@pytest.mark.parametrize(
    ("package", "options", "extra"),
    [("matplotlib", "--plot load.png", "plot"), ("transformers", "--model name --text file", "huggingface")],
)
def test_a_missing_extra_is_named(package, options, extra, run_command, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    assert not errors.is_installed(package)
    status, printed, error = run_command(*options.split())
    assert (status, printed, error.count("\n")) == (2, "", 1) and f'pip install ".[{extra}]"' in error


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("fail", "expected", "message"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), 2, "moe_fused: out of memory: "),
        (lambda: bytearray(2**60), 2, "moe_fused: out of memory: "),
        (lambda: {}["bug"], 2, "moe_fused: KeyError: 'bug' (--traceback"),
        (raise_interrupt, 130, ""),
    ],
)
def test_no_failure_but_the_checks_has_status_1_or_a_traceback(fail, expected, message, run_on_logits, monkeypatch):
    monkeypatch.setattr(logits_command, "_route_layer", lambda *_, **__: fail())
    status, _, error = run_on_logits(ZEROS)
    assert status == expected and error.startswith(message) and error.count("\n") == bool(message)
    assert ("in <lambda>" in run_on_logits(ZEROS, "--traceback")[2]) == bool(message)


@pytest.mark.parametrize(("options", "expected"), [(["--key", "*"], 0), ([], 2), (["--out", "\x1b[2J\n.txt"], 2)])
def test_names_stay_text_on_any_terminal(options, expected, run_on_logits, skip_check, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(sys, "stderr", terminal)
    assert run_on_logits({"\x1b[2J\n.\x9b": ZEROS, "\x1b[2J\n.層\u202e": ZEROS}, *options)[0] == expected
    shown = terminal.buffer.getvalue().decode()
    assert r"\x1b[2J\n." in shown and shown.replace("\n", "").isprintable()


def test_the_routing_is_saved_after_the_reader_of_the_output_has_exited(run_on_logits, skip_check, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:  # closing flushes, as Python does at its exit
        patch.setattr(sys, "stdout", pipe)
        assert run_on_logits(ZEROS, "--out", "o.pt") == (0, "", "")
    assert torch.load("o.pt")["counts"].sum() == 8
