"""Runs cases in worker processes: many compile at once, and then each is timed while the others are idle.

Compiling is nearly all of a run's time, so this is what fits it into minutes. A CUDA error also affects
only its own case.
"""

import contextlib
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
from cases import registry
from cases.case import OURS, Case

from .case_runner import CaseRunner
from .results import Result, make_result

TIMING_SECONDS_PER_CASE = 3  # reserved from the budget, so that what has compiled is also timed
COMPILE_TIMEOUT, TIMING_TIMEOUT, EXIT_TIMEOUT = 300, 60, 10  # seconds
MAX_WORKERS = 16
BYTES_PER_WORKER = 2**30  # on the GPU: its context, its libraries' kernels and their workspaces


def _get_gpu_bytes() -> int:
    return torch.cuda.get_device_properties().total_memory


def get_default_worker_count(smoke: bool) -> int:
    if smoke:
        return 1
    return max(1, min(MAX_WORKERS, len(os.sched_getaffinity(0)) - 1, _get_gpu_bytes() // (4 * BYTES_PER_WORKER)))


def _serve_requests(pipe: Connection, cache: str, smoke: bool) -> None:
    # Inductor's own pool of compile processes would still be busy during the timing.
    os.environ.update(TRITON_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache, TORCHINDUCTOR_COMPILE_THREADS="1")
    torch.set_num_threads(1)
    while True:
        runner = CaseRunner(registry.BY_NAME[pipe.recv()], smoke)
        pipe.send("ready")
        pipe.recv()
        pipe.send(runner.measure_all())


class Worker:
    def __init__(self, cache: str, smoke: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, child_pipe = context.Pipe()
        self.process = context.Process(target=_serve_requests, args=(child_pipe, cache, smoke), daemon=True)
        self.process.start()
        child_pipe.close()  # otherwise a crash would not close the pipe

    def send_request(self, message: str, timeout: float) -> None:
        self.sent_at, self.timeout = time.monotonic(), timeout
        with contextlib.suppress(ConnectionError):  # `receive_reply` detects a dead worker
            self.pipe.send(message)

    def receive_reply(self, deadline: float) -> Any:
        """Return the worker's next message, or None if it has exited, timed out, or `deadline` has passed."""
        try:
            if self.pipe.poll(max(min(deadline, self.sent_at + self.timeout) - time.monotonic(), 0)):
                return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(EXIT_TIMEOUT)
        return None

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def split_into_batches(cases: list[Case], size: int, memory: float) -> Iterator[list[Case]]:
    """Each batch takes the first case that remains, and then the earliest that fit on the GPU beside it."""
    while cases:
        batch, remaining = cases[:1], []
        for case in cases[1:]:
            fits = len(batch) < size and case.memory + sum(other.memory for other in batch) <= memory
            (batch if fits else remaining).append(case)
        yield batch
        cases = remaining


def run_cases(cases: list[Case], count: int, seconds: float, smoke: bool) -> Iterator[Result]:
    """Yields each case's result as it is measured, and leaves out those that the time does not reach."""
    deadline, idle, busy = time.monotonic() + seconds, [], []
    memory = math.inf if smoke else _get_gpu_bytes() - count * BYTES_PER_WORKER
    caches = tempfile.TemporaryDirectory(prefix="moe_fused_bench_", ignore_cleanup_errors=True)

    def acquire_worker(case: Case) -> Worker:
        """A cold case gets a new process and empty compiler caches. Other new workers share their caches."""
        if case.cold and not smoke:
            return Worker(tempfile.mkdtemp(dir=caches.name), smoke)
        return idle.pop() if idle else Worker(caches.name, smoke)

    try:
        for batch in split_into_batches(cases, count, memory):
            compile_by = deadline - TIMING_SECONDS_PER_CASE * len(batch)
            if time.monotonic() >= compile_by:
                break
            busy = [acquire_worker(case) for case in batch]
            while len(idle) + len(busy) > count:
                idle.pop().stop()
            yield from _run_batch(batch, busy, compile_by, deadline, smoke)
            idle += [worker for worker in busy if worker.process.is_alive()]
    finally:
        for worker in {*idle, *busy}:
            worker.stop()
        caches.cleanup()


def _run_batch(
    batch: list[Case], workers: list[Worker], compile_by: float, deadline: float, smoke: bool
) -> Iterator[Result]:
    for case, worker in zip(batch, workers, strict=True):
        worker.send_request(case.name, COMPILE_TIMEOUT)
    ready = [worker.receive_reply(compile_by) for worker in workers]
    for case, worker, reply in zip(batch, workers, ready, strict=True):
        if reply is None:
            yield from _stop_and_report(case, worker, compile_by, smoke)
    for case, worker, reply in zip(batch, workers, ready, strict=True):
        if reply is None:
            continue
        worker.send_request("time", TIMING_TIMEOUT)
        if (measurements := worker.receive_reply(deadline)) is None:
            yield from _stop_and_report(case, worker, deadline, smoke)
            continue
        if any("error" in entry for entry in measurements.values()):
            worker.stop()  # its CUDA context may be unusable
        yield make_result(case, measurements, smoke)


def _stop_and_report(case: Case, worker: Worker, deadline: float, smoke: bool) -> Iterator[Result]:
    """A worker that died or hung is a failure to report. One that only ran out of budget is not."""
    status = worker.process.exitcode
    worker.stop()
    if status is not None or time.monotonic() < deadline:
        cause = f"did not reply in {worker.timeout} s" if status is None else f"ended with status {status}"
        yield make_result(case, {OURS: {"error": f"the case's process {cause}"}}, smoke)
