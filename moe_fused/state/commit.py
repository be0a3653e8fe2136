"""All-reduces the accumulators of many layers and updates their buffers, in a fixed number of operations."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moe_fused.state.stateful import Stateful


class _BucketKey(NamedTuple):
    """Accumulators with equal keys are concatenated and all-reduced together."""

    device: torch.device
    dtype: torch.dtype
    groups: tuple[dist.ProcessGroup, ...]


@torch.no_grad()
def commit_modules(modules: Iterable[Stateful]) -> None:
    """All ranks must list `modules` in the same order. If any module's process group is unknown, none is updated."""
    buckets: dict[_BucketKey, dict[tuple[type, Hashable], list[Stateful]]] = defaultdict(lambda: defaultdict(list))
    for module in modules:
        module._check_buffers()
        key = _BucketKey(module._pending.device, module._pending.dtype, tuple(module._get_reduction_groups()))
        batch_key = (type(module), module._get_commit_key())
        buckets[key][batch_key].append(module)
    committed = []
    for key, batches in buckets.items():
        if key.device.type != "meta":
            committed += _commit_bucket(list(batches.values()), key.groups)
    for batch, totals in committed:  # last, since it may raise
        for row, module in enumerate(batch):
            module._record_commit(totals, row)


def _commit_bucket(
    batches: list[list[Stateful]], groups: Iterable[dist.ProcessGroup]
) -> list[tuple[list[Stateful], Tensor]]:
    """Returns each batch of modules with its all-reduced totals, one row per module."""
    accumulators = [module._pending for batch in batches for module in batch]
    totals = torch.cat(accumulators)
    for group in groups:
        dist.all_reduce(totals, group=group)
    torch._foreach_zero_(accumulators)
    sizes = [len(batch) * batch[0]._pending_size for batch in batches]
    committed = [(batch, rows.view(len(batch), -1)) for batch, rows in zip(batches, totals.split(sizes), strict=True)]
    for batch, rows in committed:
        batch[0]._update_buffers(batch, rows)
    return committed
