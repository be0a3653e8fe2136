"""`route` in PyTorch: the formulas in order, and the edge cases."""

import math
from typing import Any

import torch
from torch import Tensor

from moe_fused.inputs import Accumulators, RouteConfig, RouteInputs
from moe_fused.limits import MASKED_LOGIT_THRESHOLD, MAX_PROB
from moe_fused.reference import losses, tokens, tree
from moe_fused.runtime.custom_op import define_op
from moe_fused.types import FrameworkRouting


def route(inputs: RouteInputs, config: RouteConfig, accumulators: Accumulators) -> FrameworkRouting:
    raw = inputs.logits.to(torch.promote_types(inputs.logits.dtype, torch.float32))
    num_experts, is_probs = raw.shape[1], config.score == "given"

    # Invalid and fully masked tokens go through the formulas as rows of zeros, and get their results afterwards.
    max_logit = raw.detach().amax(-1)
    invalid = find_invalid_tokens(raw, max_logit, inputs, config)
    fully_masked = (max_logit <= (0 if is_probs else MASKED_LOGIT_THRESHOLD)) & ~invalid
    unroutable = (invalid | fully_masked)[:, None]
    active = ~fully_masked if inputs.mask is None else ~fully_masked & ((inputs.mask != 0) != config.mask_is_padding)
    nan_if_invalid = propagate_nan(active & invalid, raw)
    logits = torch.where(unroutable, 0, raw)
    masked = logits <= MASKED_LOGIT_THRESHOLD

    log_s = logits.detach().log() if is_probs else compute_projected_log_scores(logits, masked, inputs.basis, config)
    if inputs.replay is None:
        indices = tokens.select_top_k(logits.detach(), log_s.detach(), masked, inputs.bias, config.groups, config)
        has_no_selection = unroutable
    else:
        indices = inputs.replay.long()
        has_no_selection = is_out_of_range(indices, num_experts).any(-1, keepdim=True)
    first_experts = torch.arange(config.top_k, device=raw.device)
    indices = torch.where(has_no_selection, first_experts, indices)
    weights = tokens.compute_weights(log_s.gather(1, indices), config)
    weights = weights.masked_fill(unroutable, 0) + nan_if_invalid[:, None]
    counted = (active[:, None] & ~masked.gather(1, indices)).long()
    counts = indices.new_zeros(num_experts).scatter_add(0, indices.flatten(), counted.flatten())

    if config.return_stats or config.return_probs:
        q = logits if is_probs else log_s.softmax(-1)
    aux_loss, stats, leaf_totals, prob_sums, token_counts = raw[:0].sum(), None, None, None, None
    if config.return_stats:
        leaves = inputs.leaves
        if leaves is None:
            leaves = tree.get_expert_leaves(indices[:, 0], num_experts, config.depth)
        loss_indices = indices
        if config.count_plain:
            unbiased = tokens.select_top_k(logits.detach(), log_s.detach(), masked, None, None, config)
            loss_indices = torch.where(unroutable, first_experts, unbiased)
        is_counted = active[:, None] & ~masked.gather(1, loss_indices)
        token_counts = torch.zeros_like(raw).scatter_add(1, loss_indices, is_counted.to(raw))
        logsumexp = logits.masked_fill(masked, -math.inf).logsumexp(-1)
        sums = losses.sum_over_tokens(q, token_counts, logsumexp, leaves.long(), active, nan_if_invalid, config)
        aux_loss, stats = losses.compute_losses(sums, inputs, config)
        leaf_totals = torch.cat([sums.leaves.detach().flatten(), sums.tokens[None]])
        prob_sums = sums.leaves.sum(0) + sums.nan_if_invalid

    histogram = None
    if config.bins:
        assert inputs.bias is not None and accumulators.histogram is not None
        bins = tokens.compute_margin_bins(log_s.detach(), masked, indices, inputs.bias, inputs.bounds, config)
        increments = (active & ~invalid).long().expand(num_experts, -1)
        histogram = indices.new_zeros(num_experts, config.bins).scatter_add(1, bins.T, increments)
        if config.has_balancer:
            histogram = torch.cat([histogram.flatten(), config.top_k * histogram[:1].sum(1)])
        histogram = histogram.view(accumulators.histogram.shape).to(accumulators.histogram.dtype)

    zero: Tensor | int = 0  # added to each differentiable output, so that any backward pass updates the accumulators
    for accumulator, addend in zip(accumulators, (leaf_totals, counts, histogram), strict=True):
        if accumulator is not None and addend is not None:
            if addend is not histogram or config.has_balancer:
                addend = addend.masked_fill((active & invalid).any(), 0)
            zero = zero + AddInBackward.apply(raw[:0].sum() + aux_loss, addend, accumulator)

    probs = None
    if config.return_probs:
        probs = (q.masked_fill(unroutable, 0) + nan_if_invalid[:, None] + zero).to(config.output_dtype).contiguous()
    weights = weights + zero
    if config.dense_weights:
        weights = raw.new_zeros(raw.shape).scatter(1, indices, weights)
    return FrameworkRouting(
        weights.to(config.output_dtype),
        indices.to(config.index_dtype),
        counts,
        aux_loss + zero,
        stats,
        probs,
        routing_map=masked.new_zeros(raw.shape).scatter(1, indices, True) if config.return_map else None,
        prob_sums=prob_sums + zero if prob_sums is not None and config.return_sums else None,
        loss_counts=token_counts.long().sum(0) if token_counts is not None and config.return_sums else None,
        loss_map=(token_counts > 0).contiguous() if token_counts is not None and config.return_loss_map else None,
    )


def compute_projected_log_scores(logits: Tensor, masked: Tensor, basis: Tensor | None, config: RouteConfig) -> Tensor:
    """Return ln s. After a projection, s is q · Σs."""
    log_s = tokens.compute_log_scores(logits, masked, config.score)
    if not config.fisher:
        return log_s
    log_q = tokens.project_fisher_rao(log_s.softmax(-1), masked, basis, config.eps, config.floor)
    return log_q if config.score == "softmax" else log_q + log_s.logsumexp(-1, keepdim=True)


def is_out_of_range(ids: Tensor, count: int) -> Tensor:
    return (ids.long() < 0) | (ids.long() >= count)


def find_invalid_tokens(raw: Tensor, max_logit: Tensor, inputs: RouteInputs, config: RouteConfig) -> Tensor:
    """Return [T] bool: a NaN or +inf logit, a probability outside [0, MAX_PROB], or an index or leaf out of range."""
    invalid = ~((raw.amin(-1) >= 0) & (max_logit <= MAX_PROB) if config.score == "given" else max_logit < math.inf)
    if inputs.replay is not None:
        invalid = invalid | is_out_of_range(inputs.replay, raw.shape[1]).any(-1)
    if inputs.leaves is not None:
        invalid = invalid | is_out_of_range(inputs.leaves, 3**config.depth)
    return invalid


def propagate_nan(invalid: Tensor, raw: Tensor) -> Tensor:
    """Return [T]: 0, or NaN for an invalid token, whose logits get a NaN gradient that a loss scaler detects."""
    return torch.where(invalid, raw.sum(-1), 0) * torch.where(invalid, math.nan, 0.0)


def _add_to_accumulator(total: Tensor, addend: Tensor, gradient: Tensor) -> None:
    """Without the dependency on `gradient`, `torch.compile` would add in the forward pass and lose micro-batches."""
    total.add_(addend)


ADD_AFTER_OP = define_op(
    "add_after", "(Tensor(a0!) total, Tensor addend, Tensor gradient) -> ()", _add_to_accumulator, lambda *_: None
)


class AddInBackward(torch.autograd.Function):
    """Returns a zero to add to the outputs. Its backward pass adds `addend` to `accumulator`."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, addend: Tensor, accumulator: Tensor) -> Tensor:
        ctx.save_for_backward(addend)
        ctx.accumulator = accumulator  # not a saved tensor: other micro-batches modify it before the backward pass
        return torch.zeros_like(anchor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.accumulator is not None:
            ADD_AFTER_OP(ctx.accumulator, ctx.saved_tensors[0], grad.detach())
        if not torch.compiler.is_compiling():
            ctx.accumulator = None  # a pipeline schedule can run this node twice
        return torch.zeros_like(grad), None, None
