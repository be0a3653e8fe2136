"""The tensors that the forward pass returns and saves, and their allocation. kernels/buffers.py has their layouts.

The field names of `Saved` and `Gradients` are also parameter names of the operator `moe_fused::route_backward`.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_fused.inputs import Accumulators, RouteConfig
from moe_fused.kernels import buffers
from moe_fused.kernels.route import margins
from moe_fused.kernels.tuning.matmul import get_rank_block
from moe_fused.runtime.launch_cache import allocate_tensor
from moe_fused.types import Groups, Stats

STAT_SCALARS = buffers.STAT_SCALARS.value


class Outputs(NamedTuple):
    """The outputs of the forward pass. `FrameworkRouting` has the shapes of the first two groups."""

    # Differentiable.
    weights: Tensor
    loss: Tensor | None
    probs: Tensor | None
    prob_sums: Tensor | None

    indices: Tensor
    counts: Tensor | None
    stats: Tensor | None  # the fields of `Stats`, concatenated
    routing_map: Tensor | None
    loss_counts: Tensor | None
    loss_map: Tensor | None

    # Read only by the backward pass.
    saved: Tensor  # [T, SavedLayout.width]
    loss_grads: Tensor | None
    sequence_grads: Tensor | None  # [sequences, E]: d balance / dq
    leaf_totals: Tensor | None  # what this batch adds to `Tree.accumulator`
    prepared: Tensor | None  # this call's copy of the basis: see kernels/memory/basis.py
    cutoffs: Tensor | None  # for the histogram of margins: see kernels/route/margins.py


class Gradients(NamedTuple):
    """The gradients of the differentiable `Outputs`. None means zeros."""

    weights: Tensor | None
    loss: Tensor | None
    probs: Tensor | None
    prob_sums: Tensor | None


class Saved(NamedTuple):
    """The inputs and `Outputs` that the forward pass saves for the backward pass."""

    logits: Tensor
    basis: Tensor | None
    prepared: Tensor | None
    saved: Tensor
    loss_grads: Tensor | None
    sequence_grads: Tensor | None
    leaf_totals: Tensor | None
    counts: Tensor | None
    cutoffs: Tensor | None


def needs_invalid_flag(config: RouteConfig, accumulators: Accumulators) -> bool:
    """Return whether `counts` gets one more element, which tells a balancer that the batch has an invalid token."""
    return accumulators.counts is not None or config.has_balancer


def allocate_outputs(
    logits: Tensor, config: RouteConfig, saved_width: int, rank: int, has_invalid_flag: bool
) -> Outputs:
    tokens, experts = logits.shape
    empty, fp32, table_size = partial(allocate_tensor, logits), torch.float32, 3**config.depth * experts
    loss = counts = stats = loss_grads = sequence_grads = None
    if config.return_counts:
        loss = empty(dtype=fp32)
        counts = empty(experts + int(has_invalid_flag), dtype=torch.int64)
    if config.return_stats:
        stats = empty(STAT_SCALARS + (3 if config.depth else 1) * experts, dtype=fp32)
        loss_grads = empty(buffers.GRAD_TABLE.value + (2 if config.score == "given" else 1) * table_size, dtype=fp32)
    if config.sequence_length:
        sequence_grads = empty(tokens // config.sequence_length, experts, dtype=fp32)
    return Outputs(
        weights=empty(tokens, experts if config.dense_weights else config.top_k, dtype=config.output_dtype),
        loss=loss,
        probs=empty(tokens, experts, dtype=config.output_dtype) if config.return_probs else None,
        prob_sums=empty(experts, dtype=fp32) if config.return_sums else None,
        indices=empty(tokens, config.top_k, dtype=config.index_dtype),
        counts=counts,
        stats=stats,
        routing_map=empty(tokens, experts, dtype=torch.bool) if config.return_map else None,
        loss_counts=empty(experts, dtype=torch.int64) if config.return_sums else None,
        loss_map=empty(tokens, experts, dtype=torch.bool) if config.return_loss_map else None,
        saved=empty(tokens, saved_width, dtype=fp32),
        loss_grads=loss_grads,
        sequence_grads=sequence_grads,
        leaf_totals=empty(table_size + 1, dtype=fp32) if config.depth else None,
        prepared=empty(2, experts, get_rank_block(rank), dtype=fp32) if rank else None,
        cutoffs=empty(margins.get_header_size(experts) + tokens, dtype=fp32) if config.bins else None,
    )


def unpack_stats(stats: Tensor, num_experts: int, has_tree: bool) -> Stats:
    """`unsafe_` only skips view tracking, which costs host time. Nothing saves `stats` for a backward pass."""
    scalars, occupancy, *tree = stats.unsafe_split_with_sizes([STAT_SCALARS] + [num_experts] * (3 if has_tree else 1))
    balance, z, entropy, takagi = scalars.unbind()  # in the order of the STAT_ constants
    return Stats(balance, z, entropy, occupancy, takagi if has_tree else None, *tree)


def unflatten_records(values: tuple[object, ...], *record_types: Any) -> list[Any]:
    """Build one named tuple of each type from consecutive `values`, and return them with the remaining values.

    An operator passes `Groups` as a list.
    """
    records = []
    for record_type in record_types:
        size = len(record_type._fields)
        records.append(record_type(*[Groups(*value) if isinstance(value, list) else value for value in values[:size]]))
        values = values[size:]
    return [*records, *values]
