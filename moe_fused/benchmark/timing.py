"""Device time, wall time and memory of a call that takes no arguments."""

import contextlib
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Call = Callable[[], Any]

ROUNDS = 7
ROUND_SECONDS = 0.02  # a round repeats the call until it lasts about this long
MAX_WALL_CALLS = 50
MAX_GRAPH_CALLS = 10  # enough to hide the graph's own launch
BUSY_BYTES, BUSY_PASSES = 2**27, 16  # 4 GiB of memory traffic, which is long beside the host's launch of a graph
WAVE_PERIOD = 1_000_003  # a prime, so that no two nearby rows are alike


class Times(NamedTuple):
    """The median times of one call, in microseconds."""

    device: float | None  # None if the call synchronizes with the host, and so cannot be captured in a CUDA graph
    wall: float


def measure_times(calls: Mapping[str, Call]) -> tuple[dict[str, Times], dict[str, str]]:
    """Return each call's times, and the error message of each baseline that cannot run. The fused call comes first."""
    times: dict[str, Times] = {}
    errors: dict[str, str] = {}
    for name, call in calls.items():
        try:
            times[name] = Times(measure_device_us(call), measure_wall_us(call))
        except RuntimeError as error:  # out of memory, no C compiler, or a shape that `grouped_mm` rejects
            if not times:
                raise
            errors[name] = str(error).strip().partition("\n")[0]
    return times, errors


def format_times(times: Mapping[str, Times], errors: Mapping[str, str]) -> Iterator[str]:
    """Yield a table of the results of `measure_times`, with each time's ratio to that of the first call."""

    def format_row(name: str, *cells: str) -> str:
        return f"  {name:<26}{''.join(f'{cell:>11}' for cell in cells)}"

    yield format_row("", "device us", "ratio", "wall us", "ratio")
    for name, row in times.items():
        cells = []
        for value, base in zip(row, next(iter(times.values())), strict=True):
            cells += [f"{value:.1f}" if value else "-", f"{value / base:.2f}x" if value and base else "-"]
        yield format_row(name, *cells)
    for name, message in errors.items():
        yield f"{format_row(name)}cannot run: {message}"


def build_training_call(
    function: Callable[..., Sequence[object]], *inputs: Tensor, parameters: Sequence[Tensor] = ()
) -> Call:
    """Return a call that runs a forward and a backward pass with fixed dense `grad_outputs`, and returns gradients."""
    grad_outputs: list[Tensor] = []

    def run_training_step() -> tuple[Tensor, ...]:
        outputs = [output for output in function(*inputs) if isinstance(output, Tensor) and output.requires_grad]
        if not grad_outputs:
            grad_outputs.extend(generate_cosine_like(output) for output in outputs)
        # Unlike `.backward()`, this accumulates nothing, so every call does the same work.
        return torch.autograd.grad(outputs, (*inputs, *parameters), grad_outputs)

    return run_training_step


def generate_cosine_like(tensor: Tensor) -> Tensor:
    """Return deterministic varied values like `tensor`, without using a random generator. A scalar is 1."""
    size = tensor.numel()  # repeating one period keeps a large tensor from needing an int64 copy of its own size
    period = torch.arange(min(size, WAVE_PERIOD), device=tensor.device).cos().to(tensor.dtype)
    return period.repeat(math.ceil(size / WAVE_PERIOD))[:size].view(tensor.shape)


def measure_seconds(call: Call, repeats: int = 1) -> float:
    """Return the mean wall time of `repeats` consecutive calls, including a final device synchronization."""
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def measure_wall_us(call: Call) -> float:
    """Return the median time of a call from Python: the host's time or the device's, whichever is longer."""
    repeats = _choose_repeat_count(call, MAX_WALL_CALLS)
    return 1e6 * statistics.median(measure_seconds(call, repeats) for _ in range(ROUNDS))


def measure_device_us(call: Call) -> float | None:
    """Return the median time of a call under CUDA-graph replay, or None if it cannot be captured.

    Triton's `do_bench_cudagraph` is unsuitable: it starts its clock on an idle device, and it captures on a
    stream of its own (see `leave_default_stream`).
    """
    leave_default_stream()
    if has_host_sync(call):
        return None
    graph, repeats = torch.cuda.CUDAGraph(), _choose_repeat_count(call, MAX_GRAPH_CALLS)
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(repeats):
            call()
    busy_work = torch.zeros(BUSY_BYTES // 4, dtype=torch.int32, device="cuda")
    return statistics.median(_measure_replay_us(graph, busy_work) for _ in range(ROUNDS)) / repeats


def _measure_replay_us(graph: torch.cuda.CUDAGraph, busy_work: Tensor) -> float:
    """Return the device time of one replay of `graph`.

    An idle device would record the start event at once, so the time would include the host's launch of the graph.
    `busy_work` occupies the device until the host has queued both events and the replay.
    """
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(BUSY_PASSES):
        busy_work.add_(1)
    graph.replay()  # the busy work has evicted the L2 cache
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end)


def leave_default_stream() -> None:
    """Switch this thread permanently to a stream that can be captured.

    Call it before the first forward pass: autograd binds a parameter to the stream on which it was first used, and
    a capture fails if the backward pass has to wait for another stream.
    """
    if torch.cuda.current_stream() == torch.cuda.default_stream():
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())


@contextlib.contextmanager
def use_side_stream(device: torch.device) -> Iterator[None]:
    """Run the block on a new stream of `device`, and then restore the caller's device and stream."""
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
        try:
            yield
        finally:
            torch.cuda.synchronize()


def has_host_sync(call: Call) -> bool:
    """Return whether `call` synchronizes. Capturing such a call fails, and can leave the GPU unusable.

    It is probed twice: a tracked module that is never stepped compares its weights on the host in passes 2, 4, 8 and
    so on, but never during a capture.
    """
    return _probe_host_sync(call) and _probe_host_sync(call)


def _probe_host_sync(call: Call) -> bool:
    call()  # the first call may compile, which may synchronize
    previous_mode = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        call()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
    return False


def measure_peak_bytes(call: Call) -> int:
    """Return the peak GPU memory that one call allocates, excluding its inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _choose_repeat_count(call: Call, limit: int) -> int:
    once = min(measure_seconds(call) for _ in range(3))
    return max(1, min(limit, int(ROUND_SECONDS / once)))
