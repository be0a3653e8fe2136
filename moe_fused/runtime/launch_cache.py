"""Caches the allocations and launches of a call, and replays them without planning them again.

A model makes the same call at every step, and for a small batch the planning takes longer than the kernels. So the
first call with given shapes is recorded: which buffers it allocates, and which compiled kernels it launches on which
of them. Later calls allocate new buffers of those shapes, and launch the same kernels on them.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime import driver

TRACER_MESSAGE = "{} does not see moe_fused's kernels; use torch.compile, torch.export or backend='reference'"
MAX_CACHE_ENTRIES = 4096  # per function. Each batch size has its own entry

Allocation = tuple[tuple[Any, ...], torch.dtype]  # the arguments of `new_empty`
TensorSelector = Callable[[list[Tensor | None]], tuple[Tensor | None, ...]]


class Launch(NamedTuple):
    """The arguments of one `CompiledKernel.run`, except for the stream."""

    run: Callable[..., None]
    grid: tuple[int, ...]  # three sizes
    handles: tuple[object, ...]  # the kernel, its metadata, and None for each of the three hook arguments
    select_tensors: TensorSelector  # returns the kernel's tensors, given all tensors of the call
    scalars: tuple[object, ...]  # the kernel's numbers and constants


class LaunchRecorder:
    """Records one call. It indexes the call's tensors: None, then the inputs, then the buffers in allocation order."""

    def __init__(self, inputs: Sequence[Tensor | None]) -> None:
        self.tensors = [None, *inputs]
        self.buffers: list[Allocation] = []
        self.launches: list[Launch] = []
        input_ids = [id(tensor) for tensor in inputs if tensor is not None]
        self.is_replayable = len(set(input_ids)) == len(input_ids)  # a tensor passed twice would have two indices

    def build_selector(self, tensors: Sequence[Tensor | None]) -> TensorSelector:
        """A tensor without an index is the result of a PyTorch operator, which is not recorded."""
        index_by_id = {id(tensor): index for index, tensor in enumerate(self.tensors)}
        self.is_replayable &= all(id(tensor) in index_by_id for tensor in tensors)
        indices = [index_by_id.get(id(tensor), 0) for tensor in tensors]
        return itemgetter(*indices) if len(indices) > 1 else lambda all_tensors: (all_tensors[indices[0]],)

    def add_launch(
        self,
        compiled: CompiledKernel | None,
        grid: tuple[int, ...],
        tensors: Sequence[Tensor | None],
        scalars: tuple[object, ...],
    ) -> None:
        if compiled is None:
            self.is_replayable = False
        else:
            handles = compiled.function, compiled.packed_metadata, None, None, None
            self.launches.append(Launch(compiled.run, grid, handles, self.build_selector(tensors), scalars))


ACTIVE_RECORDER: ContextVar[LaunchRecorder | None] = ContextVar("launch_recorder", default=None)


def allocate_tensor(like: Tensor, *shape: int, dtype: torch.dtype) -> Tensor:
    """Call `like.new_empty`, and record the allocation."""
    sizes: tuple[Any, ...] = shape or ((),)  # PyTorch parses separate sizes faster than a tuple
    tensor = like.new_empty(*sizes, dtype=dtype)
    if (recorder := ACTIVE_RECORDER.get()) is not None:
        recorder.tensors.append(tensor)
        recorder.buffers.append((sizes, dtype))
    return tensor


def disable_replay() -> None:
    """Exclude the current call from the cache, because it does more than allocate and launch."""
    if (recorder := ACTIVE_RECORDER.get()) is not None:
        recorder.is_replayable = False


def check_no_tracer() -> None:
    """`make_fx` and `jit.trace` record allocations but not launches, so their graph would return uninitialized data."""
    if torch._C._len_torch_dispatch_stack():
        from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

        if get_proxy_mode() is not None:
            raise RuntimeError(TRACER_MESSAGE.format("make_fx"))
    if torch._C._is_tracing():
        raise RuntimeError(TRACER_MESSAGE.format("torch.jit.trace"))


def needs_triton_launcher() -> object:
    """Return a true value if a setting that `JITFunction.run` reads at every launch is on, to bypass our caches.

    Profilers install launch hooks. Debug mode, instrumentation and a pipeline hook select a different binary.
    """
    runtime = knobs.runtime
    enter_hook, exit_hook = runtime.launch_enter_hook, runtime.launch_exit_hook  # a `HookChain`, a function or None
    return (
        getattr(enter_hook, "calls", enter_hook)
        or getattr(exit_hook, "calls", exit_hook)
        or runtime.debug
        or runtime.add_stages_inspection_hook
        or knobs.compilation.instrumentation_mode
    )


def cache_launches(function: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """Decorate a `function(tensors, *settings)` whose only effects are `allocate_tensor` and `Launcher` calls.

    These calls must depend only on the hashable `settings` and on the tensors' dtypes, shapes, strides and alignments.
    All tensors are on one device, and any but the first may be None. `function` returns a tuple of tensors, which a
    replay returns as a built-in tuple. A call that launches on, or returns, any other tensor is not cached.
    """
    if knobs.runtime.interpret:
        return function
    cache: dict[Hashable, tuple[list[Allocation], list[Launch], TensorSelector]] = {}

    def record_call(key: Hashable, inputs: Sequence[Tensor | None], settings: tuple[Hashable, ...]) -> Sequence[Any]:
        recorder = LaunchRecorder(inputs)
        token = ACTIVE_RECORDER.set(recorder)
        try:
            outputs = function(inputs, *settings)
        finally:
            ACTIVE_RECORDER.reset(token)
        select_outputs = recorder.build_selector(outputs)
        if recorder.is_replayable and recorder.launches:
            if len(cache) >= MAX_CACHE_ENTRIES:
                cache.clear()
            cache[key] = recorder.buffers, recorder.launches, select_outputs
        return outputs

    @functools.wraps(function)
    def call_cached(inputs: tuple[Tensor, *tuple[Tensor | None, ...]], *settings: Hashable) -> Sequence[Any]:
        gpu, first = driver.active, inputs[0]
        device, tensor_device = gpu.get_current_device(), first.get_device()
        if tensor_device != device and tensor_device >= 0:  # as in a model that is split over GPUs
            with torch.cuda.device(tensor_device):
                return call_cached(inputs, *settings)
        layouts = [t if t is None else (t.dtype, t.shape, t.stride(), t.data_ptr() & 15, t.is_neg()) for t in inputs]
        entry = cache.get(key := (device, *settings, *layouts))
        if entry is None or needs_triton_launcher():
            return record_call(key, inputs, settings)
        check_no_tracer()
        buffers, launches, select_outputs = entry
        tensors, new_empty, stream = [None, *inputs], first.new_empty, gpu.get_current_stream(device)
        for sizes, dtype in buffers:
            tensors.append(new_empty(*sizes, dtype=dtype))
        for run, grid, handles, select_tensors, scalars in launches:
            run(*grid, stream, *handles, *select_tensors(tensors), *scalars)
        return select_outputs(tensors)

    return call_cached
