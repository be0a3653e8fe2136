"""Runs examples/train_language_model.py under torchrun."""

import contextlib
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from integration_helpers import LOOPBACK
from torch.distributed.checkpoint import CheckpointException, FileSystemWriter

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_language_model.py"


def run_example(ranks, directory, *runs):
    """Return the step, loss and gradient norm that each run prints. A run is "CHECKPOINT:STEPS[:interrupt]".

    The ranks rendezvous through files, since PyTorch's TCP store would listen on every network interface.
    """
    rendezvous = [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={directory}/rendezvous{ranks}",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    settings = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": LOOPBACK, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    command += [*rendezvous, __file__, directory, *runs]
    process = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr[-4000:]
    return [[*map(float, line)] for line in re.findall(r"step (\d+): loss (.+), gradient norm (.+)", process.stdout)]


def test_two_ranks_train_and_one_resumes_with_the_losses_of_a_run_that_never_stopped(tmp_path):
    (tmp_path / "text").write_text(" ".join(f"{a} times {b} is {a * b}." for a in range(10) for b in range(10)))
    on_two = run_example(2, tmp_path, "stopped:8")
    on_one = run_example(1, tmp_path, "stopped:2:interrupt", "stopped:4", "uninterrupted:12")
    unsaved, resumed, uninterrupted = on_one[:2], on_one[2:6], on_one[6:]
    assert unsaved == resumed[:2]  # the interrupted save left the previous checkpoint intact
    assert [step for step, _, _ in uninterrupted] == list(range(12))
    assert on_two + resumed == [pytest.approx(line, rel=1e-4) for line in uninterrupted]
    assert uninterrupted[-1][1] < uninterrupted[0][1] / 2
    assert min(norm for _, _, norm in on_two) > 0.5  # so every step was clipped


def test_the_example_is_short():
    assert len(EXAMPLE.read_text().splitlines()) <= 60


@contextlib.contextmanager
def interrupt_saving():
    """Fail after the tensors are written, and before the metadata is."""
    with mock.patch.object(FileSystemWriter, "finish", side_effect=OSError), pytest.raises(CheckpointException):
        yield
    dist.destroy_process_group()


if __name__ == "__main__":
    _, directory, *runs = sys.argv
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    for index, run in enumerate(runs):
        checkpoint, steps, *interrupt = run.split(":")
        dist.init_process_group(None, f"file://{directory}/{index}-{ranks}.store", rank=rank, world_size=ranks)
        sys.argv = [str(EXAMPLE), f"{directory}/text", f"{directory}/{checkpoint}", steps]
        with interrupt_saving() if interrupt else contextlib.nullcontext():
            runpy.run_path(str(EXAMPLE), run_name="__main__")
