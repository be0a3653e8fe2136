"""The base class of `Takagi` and the balancers: the backward pass adds to an accumulator, and a step commits it."""

import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moe_fused.runtime.autograd import require_grad
from moe_fused.state.buffers import Fp32Buffers
from moe_fused.state.process_groups import check_group, deserialize_group, has_other_ranks, serialize_group
from moe_fused.state.usage_checks import Trackers, UsageMonitor, zero_unless_counted
from moe_fused.state.weight_monitor import WeightMonitor


class Stateful(Fp32Buffers):
    """The accumulator `_pending` is not a buffer, because DDP overwrites buffers with rank 0's.

    Like a gradient, it is in neither a `state_dict` nor a copy of the module.
    """

    state_name: ClassVar[str]  # the buffer that a commit updates
    pending_dtype: ClassVar[torch.dtype] = torch.float64

    # Attributes of one training run. A copy or a pickle omits them, and starts from the defaults below.
    _TRANSIENT_ATTRIBUTES = (
        "_pending",
        "_compiled_pass_marker",
        "_has_committed",
        "_tracked_group",
        "_inferred_groups",
        "_trackers",
        "_usage_monitor",
        "_weight_monitor",
    )
    _pending: Tensor = torch.empty(0, device="meta")  # until `_restore_buffers` allocates it
    _compiled_pass_marker: Tensor  # empty, so a compiled training pass increments its version without a launch
    _has_committed = False
    _tracked_group: ProcessGroup | None = None  # passed to `track`; used if `state_group` is None
    _inferred_groups: list[ProcessGroup] | None = None  # from a wrapper or a mesh; used if both are None

    def __init__(self, pending_size: int, state_group: ProcessGroup | None) -> None:
        super().__init__()
        check_group("state_group", state_group)
        self.state_group = state_group
        self._pending_size = pending_size
        self._reset_tracking()

    def _reset_tracking(self) -> None:
        self._trackers, self._usage_monitor, self._weight_monitor = Trackers(), UsageMonitor(), WeightMonitor()

    def monitor_logits(self, logits: Tensor) -> Tensor:
        """`route` passes its logits through here, so that training either updates the state or raises."""
        if not (self.training and torch.is_grad_enabled()):
            return logits
        if is_tracked := self._trackers.exist:
            logits = require_grad(logits)
        if torch.compiler.is_compiling():
            self._check_buffers()
            if not is_tracked:
                return logits + zero_unless_counted(self._pending, type(self).__name__)
            self._compiled_pass_marker.data.zero_()  # via `data`: an enclosing eager checkpoint may have saved it
            return logits
        if is_tracked:
            self._weight_monitor.record_pass(self._trackers, type(self).__name__)
            if self._usage_monitor.is_backward_verified:
                return logits
        return self._usage_monitor.record_forward(logits, is_tracked, type(self).__name__)

    def _monitor_weights(self, ancestors: Sequence[nn.Module]) -> None:
        hook = functools.partial(_record_compiled_pass, weakref.ref(self))
        self._weight_monitor.attach_to(ancestors, self._trackers, hook)

    def _record_commit(self, totals: Tensor, row: int) -> None:
        self._weight_monitor.record_commit()
        if not self._has_committed:
            self._has_committed = True
        self._usage_monitor.record_commit(self._compiled_pass_marker, totals, row, type(self).__name__)

    def _copy_tracking_from(self, other: "Stateful") -> None:
        """Copies the trackers and process groups of `other`, which this module replaces."""
        self._trackers = other._trackers
        self._tracked_group, self._inferred_groups = other._tracked_group, other._inferred_groups
        if ancestors := [reference() for reference in other._weight_monitor.ancestors]:
            self._monitor_weights([ancestor for ancestor in ancestors if ancestor is not None])

    def _get_reduction_groups(self) -> list[ProcessGroup]:
        if not has_other_ranks():
            return []
        explicit_group = self._tracked_group if self.state_group is None else self.state_group
        groups = self._inferred_groups if explicit_group is None else [explicit_group]
        if groups is None:
            raise ValueError(
                f"cannot infer which ranks share this {type(self).__name__}'s state, and state_group=None. Pass the "
                "model's DDP, FSDP or DeepSpeed wrapper to moe_fused.track, or the ranks that have the same layers: "
                "`moe_fused.track(model, optimizer, state_group=group)`"
            )
        return [group for group in groups if group.size() > 1]

    def _get_commit_key(self) -> Hashable:
        """Modules of one class with equal keys are updated in one batch."""
        raise NotImplementedError

    @classmethod
    def _update_buffers(cls, modules: Sequence[Self], totals: Tensor) -> None:
        """Updates each module's buffers in place from its row of `totals`. A row of zeros changes nothing.

        The number of operations must not depend on the number of modules.
        """
        raise NotImplementedError

    def _get_state_buffer(self) -> Tensor:
        return self._buffers[self.state_name]  # type: ignore[return-value]

    def _was_modified_externally(self) -> bool:
        state = self._get_state_buffer()
        if not self._has_committed and self._was_rolled_back():
            return True
        return state.dtype is not torch.float32 or state.device != self._pending.device

    def _restore_buffers(self) -> None:
        """Also moves the accumulator to the state's device."""
        device = self._get_state_buffer().device
        if self._pending.device != device or not self._pending.numel():
            with torch.inference_mode(False):
                self._compiled_pass_marker = torch.empty(0, dtype=torch.float32, device=device)
                if self._pending.is_meta:
                    self._pending = torch.zeros(self._pending_size, dtype=self.pending_dtype, device=device)
                else:
                    self._pending = self._pending.to(device)
        was_rolled_back, tripwire = self._was_rolled_back(), self._buffers.get("_tripwire")
        if was_rolled_back and not self._has_committed:
            self._pending.zero_()
        if was_rolled_back or tripwire is None or tripwire.device != device:
            with torch.inference_mode(False):
                self.register_buffer("_tripwire", torch.empty(0, dtype=torch.float32, device=device), persistent=False)
        super()._restore_buffers()

    def _was_rolled_back(self) -> bool:
        """Before the first step, `PipelineStage` runs a shape-inference pass, and then writes back every buffer.

        Its statistics must be discarded too. The write increments the version of the empty buffer `_tripwire`.
        The state's version cannot be used: DDP rewrites the state before each pass, but skips empty buffers.
        """
        tripwire = self._buffers.get("_tripwire")
        return tripwire is not None and not tripwire.is_inference() and tripwire._version > 0

    def _get_accumulator(self) -> Tensor | None:
        """Returns the accumulator for the backward pass, or None in eval(). Call it before reading the buffers."""
        self._check_buffers()
        return self._pending if self.training else None

    def _discard_pending(self) -> None:
        self._restore_buffers()
        self._pending.zero_()  # in place: a captured CUDA graph has its address
        self._weight_monitor.reset_counts()

    def _replicate_for_data_parallel(self) -> Self:
        if self.training and torch.is_grad_enabled():
            raise RuntimeError(
                f"{type(self).__name__} cannot train under nn.DataParallel, whose replicas' statistics would be lost. "
                "Use DistributedDataParallel, or call eval() to freeze its buffers"
            )
        return super()._replicate_for_data_parallel()

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if prefix + self.state_name in state_dict:
            self._discard_pending()

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in super().__getstate__().items() if key not in self._TRANSIENT_ATTRIBUTES}
        return state | {"state_group": serialize_group(self.state_group)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        group = deserialize_group("state_group", state["state_group"])
        super().__setstate__(state | {"state_group": group})
        self._reset_tracking()


def _record_compiled_pass(reference: weakref.ref[Stateful], weight: Tensor) -> None:
    """A gradient hook, which counts the pass if its forward half was compiled and so could not count itself."""
    if torch.compiler.is_compiling() or (module := reference()) is None:
        return
    monitor, version = module._weight_monitor, module._compiled_pass_marker._version
    if version != monitor.marker_version:
        monitor.marker_version = version
        monitor.record_pass(module._trackers, type(module).__name__)
