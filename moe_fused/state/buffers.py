"""A base class for modules whose buffers stay in fp32 when the model is cast to 16 bits."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

# The buffers that keep their dtype. Any other, such as one that a user's subclass adds, is cast as usual.
BUFFER_DTYPES = dict.fromkeys(("basis", "start_basis", "gate_basis", "bias", "choice_bias", "ema"), torch.float32)
BUFFER_DTYPES["steps"] = torch.int64

_live_modules: "weakref.WeakValueDictionary[int, Fp32Buffers]" = weakref.WeakValueDictionary()


class Fp32Buffers(nn.Module):
    """Buffers follow the model's device but keep their precision. Parameters follow both.

    FSDP1, DeepSpeed and accelerate cast buffers without calling `Module.to`. So the module keeps a second reference
    to each buffer's fp32 storage, and restores it before it next reads, saves or loads the buffer.
    A subclass calls `_restore_buffers` once its buffers exist, and `_check_buffers` before it reads them.
    """

    def __init__(self) -> None:
        super().__init__()
        self._uncast_buffers: dict[str, Tensor] = {}
        _live_modules[id(self)] = self

    def _get_protected_buffers(self) -> dict[str, Tensor]:
        buffers = self._buffers.items()
        return {name: buffer for name, buffer in buffers if buffer is not None and name in BUFFER_DTYPES}

    def _check_buffers(self) -> None:
        if torch.compiler.is_compiling():
            from moe_fused.state.tracing import run_at_trace_time

            run_at_trace_time(_restore_all_modules)  # all of them, so that every layer can reuse this graph
        elif self._was_modified_externally():
            self._restore_buffers()

    def _was_modified_externally(self) -> bool:
        for name, buffer in self._buffers.items():  # faster than `any`, in every forward pass
            if buffer is not None and buffer.dtype is not torch.float32 and name in BUFFER_DTYPES:
                return True
        return False

    def _restore_buffers(self) -> None:
        """Undoes any cast, and stores a reference to each buffer's current storage."""
        for name, buffer in self._get_protected_buffers().items():
            if buffer.dtype != BUFFER_DTYPES[name]:
                if buffer.element_size() < 4 and not buffer.is_meta and not self._is_cast(name, buffer):
                    raise ValueError(
                        f"{type(self).__name__}.{name} was assigned new values in {buffer.dtype}, and that rounding "
                        "changes the routing. Load the checkpoint without a dtype, and then cast the model with `to`"
                    )
                buffer.data = self._upcast_buffer(name, buffer)  # in place: another module may share the buffer
            self._uncast_buffers[name] = buffer.detach()

    def _is_cast(self, name: str, tensor: Tensor) -> bool:
        """Whether `tensor` is the named buffer's values in another dtype, rather than new values."""
        uncast = self._uncast_buffers.get(name)
        if uncast is None or uncast.is_meta or tensor.is_meta or uncast.dtype == tensor.dtype:
            return False
        return torch.equal(uncast.to(tensor), tensor)

    def _upcast_buffer(self, name: str, tensor: Tensor) -> Tensor:
        """Returns `tensor` in the buffer's dtype: the original fp32 values, if `tensor` is only a cast of them."""
        with torch.inference_mode(False):
            return (self._uncast_buffers[name] if self._is_cast(name, tensor) else tensor).to(
                tensor.device, BUFFER_DTYPES[name]
            )

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        # FSDP1 and DeepSpeed list the buffers through this method before each move or cast, so every move is recorded.
        if not torch.compiler.is_compiling():
            self._restore_buffers()
        return super().named_modules(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._restore_buffers()
        before = self._get_protected_buffers()
        super()._apply(fn, recurse)
        for name, new in self._get_protected_buffers().items():
            if new.dtype != BUFFER_DTYPES[name]:
                self._buffers[name] = before[name].to(new.device)
        self._restore_buffers()
        if any(old.is_meta and not self._uncast_buffers[name].is_meta for name, old in before.items()):
            self._initialize_empty_buffers()
        return self

    def _initialize_empty_buffers(self) -> None:
        """Runs after `to_empty`, because other frameworks' initializers do not cover these buffers."""
        self.reset_parameters()  # type: ignore[operator]

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        self._restore_buffers()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, buffer in self._get_protected_buffers().items():
            if prefix + name in state_dict and buffer.dtype != BUFFER_DTYPES[name]:  # loading repairs a rounded buffer
                buffer.data = self._upcast_buffer(name, buffer)
        self._restore_buffers()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        with torch.inference_mode(False):  # `assign=True` keeps the checkpoint's dtype
            self._buffers.update(
                {name: buffer.to(BUFFER_DTYPES[name]) for name, buffer in self._get_protected_buffers().items()}
            )
        self._restore_buffers()

    def __getstate__(self) -> dict[str, Any]:
        self._restore_buffers()
        return {name: value for name, value in super().__getstate__().items() if name != "_uncast_buffers"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_uncast_buffers": {}})
        self._restore_buffers()
        _live_modules[id(self)] = self


def _restore_all_modules() -> None:
    for reference in _live_modules.valuerefs():  # a snapshot, since another thread may be creating modules
        if (module := reference()) is not None and module._uncast_buffers and module._was_modified_externally():
            with contextlib.suppress(
                ValueError
            ):  # the module may belong to another model, which raises when it is next used
                module._restore_buffers()


def get_local_tensor(tensor: Tensor) -> Tensor:
    """Returns the local tensor of a DTensor, and any other tensor unchanged."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def detach_version_counter(buffer: Tensor) -> Tensor:
    """Returns an alias of a constant buffer that has its own version counter, so autograd can save it.

    DDP broadcasts into every buffer before each forward pass, and PyTorch 2.11 reports that as an in-place
    modification of a tensor that an earlier pass saved.
    """
    return get_local_tensor(buffer) if torch.compiler.is_compiling() else get_local_tensor(buffer).data


def make_master_copy(tensor: Tensor) -> Tensor:
    """Returns an fp32 copy on the CPU, from which `reset_parameters` refills a buffer after `to_empty`."""
    return tensor.detach().to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
