"""Raises where training would silently never update a module's state."""

import weakref
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from moe_fused.runtime.custom_op import define_op

UNTRACKED_MESSAGE = (
    "{} is in training mode but is not tracked, so its buffers are never updated. After creating the optimizer, add "
    "`moe_fused.track(model, optimizer)`, where `model` is or contains it. If you call moe_fused.step(model) yourself, "
    "or only benchmark, add `moe_fused.track(model)`. With a Trainer of transformers, add "
    "`prepare_trainer(trainer)`. To freeze the buffers, call eval()"
)
NO_GRADIENT_MESSAGE = (
    "{} accumulates its statistics in the backward pass, which has never reached it, so its buffers are never updated. "
    "Add the routing's `aux_loss` to your loss, even where it is 0. To freeze the buffers, call eval()"
)


class Trackers:
    """The optimizers and trainers that commit a module, each until it is freed. None means manual calls of `step`."""

    stepping_ids: ClassVar[set[int]] = set()  # of the tracked optimizers that are inside their `step`

    def __init__(self) -> None:
        self._references: dict[int, weakref.ref[object] | None] = {}
        self.exist = False  # compiled code reads only this, so a new optimizer causes no recompilation

    def add_tracker(self, tracker: object) -> None:
        if id(tracker) not in self._references:
            self._references[id(tracker)] = None if tracker is None else weakref.ref(tracker)
            if tracker is not None:
                weakref.finalize(tracker, self.remove_tracker, id(tracker))
        self.exist = True

    def remove_tracker(self, tracker_id: int) -> None:
        self._references.pop(tracker_id, None)
        self.exist = bool(self._references)

    def is_stepping(self) -> bool:
        return not self.stepping_ids.isdisjoint(self._references)

    def list_weights(self) -> Iterator[Tensor]:
        """Yields the parameters of the tracked optimizers."""
        for reference in list(self._references.values()):
            if reference is not None and isinstance(optimizer := reference(), Optimizer):
                for group in optimizer.param_groups:
                    yield from group["params"]


class UsageMonitor:
    """Counts a module's training passes while it is untracked, or until a commit finds that backward reached it."""

    def __init__(self) -> None:
        self.forward_count = self.recompute_count = 0  # eager passes since the last commit
        self.marker_version = 0  # at the last commit
        self.steps_without_gradient = 0
        self.was_differentiated = False
        self.is_backward_verified = False

    def record_forward(self, logits: Tensor, is_tracked: bool, class_name: str) -> Tensor:
        if torch._C._current_graph_task_id() == -1:  # outside any backward pass
            self.forward_count += 1
        else:
            self.recompute_count += 1
        if not is_tracked and max(self.forward_count, self.recompute_count) > 1:
            raise RuntimeError(UNTRACKED_MESSAGE.format(class_name))
        if logits.requires_grad:
            logits = logits.view_as(logits)  # only a gradient that comes through `route` reaches this view
            if not self.was_differentiated:
                logits.register_hook(lambda _: setattr(self, "was_differentiated", True))
        return logits

    def record_commit(self, marker: Tensor, totals: Tensor, row: int, class_name: str) -> None:
        """One step without a gradient can follow a dry run. A second means that the loss is detached from the routing.

        Compiled passes run no hook. They write to `marker`, and `totals[row]` shows whether backward reached them.
        """
        ran_eagerly, ran_compiled = self.forward_count or self.recompute_count, marker._version > self.marker_version
        self.forward_count, self.recompute_count, self.marker_version = 0, 0, marker._version
        if self.is_backward_verified or self.was_differentiated or (ran_compiled and totals[row].any()):
            self.is_backward_verified = True
        elif ran_eagerly or ran_compiled:
            self.steps_without_gradient += 1
            if self.steps_without_gradient > 1:
                raise RuntimeError(NO_GRADIENT_MESSAGE.format(class_name))


def _check_nothing_accumulated(pending: Tensor, kind: str) -> Tensor:
    """For an untracked module in compiled code, which runs no Python that could count its passes."""
    if pending.any():
        raise RuntimeError(UNTRACKED_MESSAGE.format(kind))
    return pending.new_zeros(())


zero_unless_counted = define_op(
    "zero_unless_counted",
    "(Tensor pending, str kind) -> Tensor",
    _check_nothing_accumulated,
    lambda pending, kind: pending.new_zeros(()),
)
