"""Raises if a router's weights keep changing while its accumulated statistics are never committed.

That happens when the tracked optimizer was replaced but is still referenced, or when its `step` is bypassed, as by
SAM's two half steps. Fused optimizers do not increment a tensor's `_version`, so values are compared. A comparison
synchronizes with the host, so it runs only after more passes than any earlier step had: never in a steady run.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.hooks import RemovableHandle

from moe_fused.state.buffers import get_local_tensor
from moe_fused.state.usage_checks import Trackers

MAX_SAMPLED_WEIGHTS, SAMPLE_SIZE = 8, 1024
# The number of changes between two commits that raises. A tracked optimizer's own weights may change twice, as under
# SAM's perturbation or a swap with their average. Other weights change whenever another optimizer steps alone, as
# while `GradScaler` skips the tracked one.
CHANGE_LIMIT, CHANGE_LIMIT_OF_OTHER_OPTIMIZERS = 3, 32


class _Sample(NamedTuple):
    local_shape: torch.Size  # differs between a weight's sharded and unsharded forms, which are not comparable
    values: Tensor


class WeightMonitor:
    """Counts one module's training passes, and the changes of the weights nearest to it, since its last commit."""

    def __init__(self) -> None:
        self.ancestors: list[weakref.ref[nn.Module]] = []  # the module and the modules that contain it, innermost first
        self.max_pass_count = self.pass_count = self.marker_version = 0
        self._hook: RemovableHandle | None = None
        self.reset_counts()

    def attach_to(self, ancestors: Sequence[nn.Module], trackers: Trackers, hook: Callable[[Tensor], None]) -> None:
        """`hook` runs after each backward pass. Unlike the forward pass, it runs as Python in a compiled model too."""
        self.ancestors = [weakref.ref(ancestor) for ancestor in ancestors]
        self.reset_counts()
        if self._hook is not None:
            self._hook.remove()
        leaves = [weight for weight in self._find_weights(trackers) if weight.is_leaf]
        self._hook = leaves[0].register_post_accumulate_grad_hook(hook) if leaves else None

    def reset_counts(self) -> None:
        self.pass_count = self.change_count = 0
        self._next_check, self._check_interval = self.max_pass_count + 1, 1
        self._samples: list[_Sample] = []

    def record_commit(self) -> None:
        self.max_pass_count = max(self.max_pass_count, self.pass_count)
        self.reset_counts()

    def record_pass(self, trackers: Trackers, class_name: str) -> None:
        self.pass_count += 1
        if self.pass_count >= self._next_check and not trackers.is_stepping():  # L-BFGS runs passes inside its step
            with _disable_current_modes():  # selective checkpointing must see the same operations when it recomputes
                self._check_weights(trackers, class_name)

    def _check_weights(self, trackers: Trackers, class_name: str) -> None:
        weights = [weight for weight in self._find_weights(trackers) if _has_values(weight)]
        if any(weight.is_cuda for weight in weights) and torch.cuda.is_current_stream_capturing():
            return
        previous_samples, self._samples = self._samples, [_sample_weight(weight) for weight in weights]
        changed_ids = {
            id(weight)
            for weight, old, new in zip(weights, previous_samples, self._samples, strict=False)
            if _has_changed(old, new)
        }
        if previous_samples and not changed_ids:
            self._check_interval *= 2  # n passes over constant weights synchronize log n times
        self._next_check = self.pass_count + self._check_interval
        if not changed_ids:
            return
        self.change_count += 1
        is_tracked_weight = any(id(weight) in changed_ids for weight in trackers.list_weights())
        if self.change_count >= (CHANGE_LIMIT if is_tracked_weight else CHANGE_LIMIT_OF_OTHER_OPTIMIZERS):
            raise RuntimeError(
                f"{class_name}'s buffers were not updated in {self.pass_count} training passes, although the weights "
                f"changed {self.change_count} times. Add `moe_fused.track(model, optimizer)` for each optimizer whose "
                "`step` updates the weights (with SAM, its base optimizer), or call `moe_fused.step(model)` after each "
                "update. To freeze the buffers, call eval()"
            )

    def _find_weights(self, trackers: Trackers) -> list[Tensor]:
        """Returns the first trainable weights of the innermost ancestor that has any: the gate, unless it is frozen."""
        ancestors = (reference() for reference in self.ancestors)
        sources = (ancestor.parameters() for ancestor in ancestors if ancestor is not None)
        for source in itertools.chain(sources, [trackers.list_weights()]):
            if weights := list(itertools.islice((each for each in source if each.requires_grad), MAX_SAMPLED_WEIGHTS)):
                return weights  # type: ignore[return-value]
        return []


def _has_values(weight: Tensor) -> bool:
    """False on the meta device, and for tensor subclasses such as fake and quantized tensors."""
    return not weight.is_meta and type(get_local_tensor(weight.detach())) is Tensor


def _sample_weight(weight: Tensor) -> _Sample:
    local = get_local_tensor(weight.detach())
    stride = local.numel() // SAMPLE_SIZE | 1  # odd, so that the sample is not confined to one column
    return _Sample(local.shape, local.flatten()[::stride].nan_to_num())  # a copy; NaN would never equal itself


def _has_changed(old: _Sample, new: _Sample) -> bool:
    is_comparable = old.local_shape == new.local_shape and old.values.dtype == new.values.dtype
    return is_comparable and not torch.equal(old.values.to(new.values.device), new.values)
