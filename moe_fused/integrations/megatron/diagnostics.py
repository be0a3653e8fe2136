"""Megatron's `router_diagnostics`, computed in a second routing pass only in the calls that an observer requests."""

import torch
from megatron.core.tensor_observation import is_observing_tensor, observe_tensor
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.router_diagnostics import build_router_diagnostics
from torch import Tensor

from moe_fused.routing.api import route_for_framework

OBSERVATION_NAME = "router_diagnostics"


def should_report_diagnostics(router: TopKRouter) -> bool:
    if not (router.training and is_observing_tensor(OBSERVATION_NAME)):
        return False
    if router.cp_group.size() > 1 or (router.config.sequence_parallel and router.tp_group.size() > 1):
        raise NotImplementedError(
            f"{OBSERVATION_NAME} needs whole sequences, but context or sequence parallelism splits them across ranks. "
            "Stop observing it, or turn off that parallelism"
        )
    return True


@torch.no_grad()
def report_diagnostics(
    router: TopKRouter, logits: Tensor, selection: Tensor, num_sequences: int, padding: Tensor | None
) -> None:
    """Compares `selection`, a routing map `[T, E]` or indices `[T, k]`, with the unbiased top-k of `logits`."""
    options = {"score": router.score_function, "fisher": router.fisher, "backend": router.backend}
    unbiased = route_for_framework(logits, router.topk, return_probs=True, return_map=True, **options)
    if selection.dtype != torch.bool:
        selection = torch.zeros_like(logits, dtype=torch.bool).scatter(1, selection.long(), True)
    bias = router.expert_bias if router.qb_beta is None else -router.qb_beta
    shape = len(logits) // num_sequences, num_sequences
    summary = build_router_diagnostics(
        unbiased.probs, unbiased.routing_map, selection, bias, *shape, padding_mask=padding
    )
    observe_tensor(router, OBSERVATION_NAME, OBSERVATION_NAME, summary, batch_dim=0)
