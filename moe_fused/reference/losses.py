"""Sums over the active tokens, and the losses computed from them."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_fused.inputs import RouteConfig, RouteInputs
from moe_fused.reference import tree
from moe_fused.reference.tokens import matmul_float64
from moe_fused.types import Stats


class Sums(NamedTuple):
    tokens: Tensor  # []
    counts: Tensor  # [E]
    leaves: Tensor  # [3^depth, E]: Σ q over each leaf's tokens
    z: Tensor  # []
    entropy: Tensor  # []
    sequences: Tensor  # []: the number that contain an active token
    sequence_balance: Tensor  # []
    interleaved: Tensor  # [2, B, E]: the counts and Σ q of each interleaved sequence, which can span ranks
    nan_if_invalid: Tensor  # []: NaN if an active token is invalid, else 0


def compute_balance_loss(counts: Tensor, prob_sums: Tensor, tokens: Tensor) -> Tensor:
    """Return E · Σ (c / Σc) · x along the last dimension, with c = `counts` and x = `prob_sums / tokens`."""
    load = counts / counts.sum(-1, keepdim=True).clamp_min(1)
    return counts.shape[-1] * (load * prob_sums).sum(-1) / tokens.clamp_min(1)


def sum_over_tokens(
    q: Tensor,
    token_counts: Tensor,
    logsumexp: Tensor,
    leaves: Tensor,
    active: Tensor,
    nan_if_invalid: Tensor,
    config: RouteConfig,
) -> Sums:
    """`q` and `token_counts`, how often each token counts for each expert, are [T, E]. The other tensors are [T]."""
    active = active.to(q.dtype)
    q = q * active[:, None]
    in_leaf = leaves == torch.arange(3**config.depth, device=q.device)[:, None]
    sequences = sequence_balance = q.new_zeros(())
    interleaved = q.new_zeros(0)
    if config.balance_scope == "interleaved":
        shape = (config.sequence_length, q.shape[0] // config.sequence_length)
        interleaved = torch.stack([x.unflatten(0, shape).sum(0).to(q.dtype) for x in (token_counts, q)])
    elif config.sequence_length:
        shape = (q.shape[0] // config.sequence_length, config.sequence_length)
        counts, prob_sums, tokens = (x.unflatten(0, shape).sum(1) for x in (token_counts, q, active))
        sequences = (tokens > 0).sum().to(q.dtype)
        sequence_balance = compute_balance_loss(counts, prob_sums, tokens).sum()
    return Sums(
        tokens=active.sum(),
        counts=token_counts.sum(0),
        leaves=matmul_float64(in_leaf.to(q.dtype), q),
        z=torch.where(active > 0, logsumexp, 0).square().sum(),
        entropy=-(q * torch.where(q > 0, q, 1).log()).sum(),
        sequences=sequences,
        sequence_balance=sequence_balance,
        interleaved=interleaved,
        nan_if_invalid=nan_if_invalid.sum(),
    )


def all_reduce(local: Tensor, group_name: str) -> Tensor:
    """Sum over a process group, which is passed by name so that the call can be traced or run inside an operator."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(local, "sum", group_name))


def sum_over_ranks(sums: Sums, config: RouteConfig) -> Sums:
    """The gradient is `config.ranks` times the local one, because data parallelism averages it."""
    local = torch.cat([field.flatten() for field in sums])
    total = all_reduce(local.detach(), config.loss_group) + config.ranks * (local - local.detach())
    totals = total.split([field.numel() for field in sums])
    return Sums(*(flat.view(field.shape) for flat, field in zip(totals, sums, strict=True)))


def compute_losses(sums: Sums, inputs: RouteInputs, config: RouteConfig) -> tuple[Tensor, Stats]:
    """Return `aux_loss` and the statistics."""
    if config.loss_group:
        sums = sum_over_ranks(sums, config)
    tokens = sums.tokens.clamp_min(1)
    if config.balance_scope == "interleaved":
        counts, prob_sums = sums.interleaved
        num_sequences, num_experts = max(len(counts), 1), counts.shape[1]
        length = (sums.tokens.detach() // num_sequences).clamp_min(1)
        balance = num_experts * (counts * prob_sums).sum() / (num_sequences * config.top_k * length**2)
    elif config.sequence_length:
        balance = sums.sequence_balance / sums.sequences.clamp_min(1)
    else:
        balance = compute_balance_loss(sums.counts, sums.leaves.sum(0), tokens)
    z, entropy = sums.z / tokens, sums.entropy / tokens
    stats = [balance, z, entropy, sums.leaves.sum(0) / tokens]
    loss = config.balance_weight * balance
    if config.z_weight:  # z overflows for huge logits, and 0 · inf is NaN
        loss = loss + config.z_weight * z
    if config.entropy_weight:
        loss = loss + config.entropy_weight * entropy
    if config.depth:
        assert inputs.ema is not None and inputs.steps is not None
        terms = tree.compute_penalty(sums.leaves / tokens, inputs.ema, inputs.steps, inputs.leaves is not None, config)
        penalty, variation, profile = (term * (sums.tokens > 0) for term in terms)
        stats += [penalty, variation, profile]
        loss = loss + config.takagi_weight * penalty
    if config.has_loss:
        loss = loss + sums.nan_if_invalid
    return loss, Stats(*((stat + sums.nan_if_invalid).detach() for stat in stats))
