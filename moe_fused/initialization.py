"""Weight initialization that gives the same values for a seed, however the weight is sharded.

A DTensor's own random operators do not: on a CPU mesh every rank samples the same shard. So each rank samples the full
tensor and keeps its shard.
"""

from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from moe_fused.state.buffers import get_local_tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

INIT_CHUNK_COLUMNS = 64


@torch.no_grad()
def init_linear_weight(weight: Tensor) -> None:
    """Fill `weight` `[fan_out, fan_in]` as `nn.Linear` does."""
    shard = get_local_tensor(weight)
    sample = nn.init.kaiming_uniform_(shard.new_empty(weight.shape), a=5**0.5)
    shard.copy_(get_local_tensor(distribute_like(sample, weight)))


@torch.no_grad()
def init_expert_weight(weight: Tensor) -> None:
    """Fill `weight` `[E, fan_in, fan_out]` from a normal distribution of variance `1 / fan_in`.

    Sampling `INIT_CHUNK_COLUMNS` at a time bounds the memory, since all experts may not fit on one rank.
    """
    if weight.is_meta:
        return
    num_experts, fan_in, _ = weight.shape
    for columns in get_local_tensor(weight).split(INIT_CHUNK_COLUMNS, 2):
        sample = columns.new_empty(num_experts, fan_in, columns.shape[2]).normal_(std=fan_in**-0.5)
        columns.copy_(get_local_tensor(distribute_like(sample, weight)))


def distribute_like(full: Tensor, template: Tensor) -> Tensor:
    """Shard `full` as `template` is, without communication. If `template` is not a DTensor, return `full`."""
    if not hasattr(template, "device_mesh"):
        return full
    from torch.distributed.tensor import distribute_tensor  # slow to import

    sharded = cast("DTensor", template)
    return distribute_tensor(full, sharded.device_mesh, sharded.placements, src_data_rank=None)
