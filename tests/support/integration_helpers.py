"""Runs the examples of a docs page, and a test file on two ranks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch


def run_snippets(page, **names):
    """Runs the page's Python blocks in order, in one namespace, and returns it."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    for block in blocks:
        exec(compile(block, page, "exec"), names)
    return names


LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def run_on_two_ranks(script, directory):
    """The exit codes of `script RANK DIRECTORY`, on the CPU."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([sys.executable, "-Wignore", script, rank, directory], env=env) for rank in "01"]
    try:
        return [rank.wait(timeout=600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def materialize_with_nan(model, device):
    """Like `to_empty`, but fill floats with NaN and integers with -1, so that uninitialized tensors are detected."""
    return model._apply(lambda x: torch.full_like(x, torch.nan if x.is_floating_point() else -1, device=device))
