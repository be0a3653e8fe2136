"""Validates Megatron's `TransformerConfig`, and translates it to the options of `route`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.transformer_config import TransformerConfig

from moe_fused import checks
from moe_fused.integrations.batch_invariance import check_batch_invariant
from moe_fused.limits import MAX_BINS, MAX_EXPERTS, MAX_GROUPS, MAX_TOP_K
from moe_fused.routing.config import check_settings
from moe_fused.types import Backend, Groups

BALANCE_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss")
# "noaux_tc" appears in Megatron-Bridge's DeepSeek V4 recipe, and Megatron treats it as "none".
BALANCING_TYPES = (*BALANCE_LOSSES, "quantile_balancing", "none", "noaux_tc")


def check_config(config: TransformerConfig, backend: Backend, *, has_fisher: bool, has_takagi: bool) -> None:
    """Raises ValueError for each option that `FusedTopKRouter` does not support."""
    balancing_type = config.moe_router_load_balancing_type
    for name in [balancing_type] if isinstance(balancing_type, str) else balancing_type:
        checks.check_choice("moe_router_load_balancing_type", name, BALANCING_TYPES)
    if config.moe_router_dtype == "fp64":
        raise ValueError("moe_router_dtype must be 'fp32' or None, got 'fp64': FusedTopKRouter computes in fp32")
    if config.moe_training_matches_inference:
        raise ValueError("moe_training_matches_inference must be False, got True: it needs InferenceTopKRouter")
    checks.check_int("num_moe_experts", config.num_moe_experts, 2, MAX_EXPERTS)
    checks.check_int("moe_router_topk", config.moe_router_topk, 1, min(config.num_moe_experts, MAX_TOP_K))
    options = get_route_options(config, config.moe_router_topk, config.moe_router_score_function, has_fisher)
    check_settings(config.num_moe_experts, config.moe_router_topk, backend=backend, **options)

    scope = config.moe_router_quantile_balancing_estimation_scope
    if balancing_type == "quantile_balancing" and scope == "global_batch":
        checks.check_int("moe_router_qb_num_bins", config.moe_router_qb_num_bins, 2, MAX_BINS)
    elif balancing_type == "quantile_balancing" and has_fisher:
        raise ValueError(
            "fisher needs moe_router_quantile_balancing_estimation_scope='global_batch', got 'micro_batch', "
            "with which Megatron selects the experts from the unprojected logits"
        )
    if has_takagi and config.dynamic_context_parallel:
        raise ValueError("dynamic_context_parallel must be False with takagi, whose process group is fixed, got True")


@contextmanager
def disable_transformer_engine(router: TopKRouter) -> Iterator[None]:
    """Turns `moe_router_fusion` off for the router's inherited methods, without modifying the shared config."""
    config = router.config
    router.config = _UnfusedConfig(config)
    try:
        yield
    finally:
        router.config = config


class _UnfusedConfig:
    moe_router_fusion = moe_router_aux_loss_fusion = False

    def __init__(self, config: TransformerConfig) -> None:
        self._config = config

    def __getattr__(self, name: str) -> object:
        return getattr(self._config, name)


def get_route_options(config: TransformerConfig, top_k: int, score: str, has_fisher: bool) -> dict[str, Any]:
    """Returns `route`'s options for one call. Megatron's router copies `top_k` and `score`, and rereads the rest."""
    options = {
        "score": score,
        "normalize": not config.moe_router_pre_softmax if score == "softmax" else top_k > 1,
        "scale": config.moe_router_topk_scaling_factor or 1.0,
        "groups": _get_groups(config, top_k, score),
    }
    if config.batch_invariant_mode:
        check_batch_invariant("batch_invariant_mode", options, has_fisher=has_fisher)
    return options


def _get_groups(config: TransformerConfig, top_k: int, score: str) -> Groups | None:
    count, kept = config.moe_router_num_groups, config.moe_router_group_topk
    if not kept or kept == count:
        return None
    if score == "softmax" and not config.moe_router_pre_softmax:
        raise ValueError(
            f"moe_router_group_topk={kept} with softmax scores needs moe_router_pre_softmax=True, got False: "
            "Megatron would score a group by its logits, which FusedTopKRouter does not support"
        )
    checks.check_int("moe_router_num_groups", count, 1, MAX_GROUPS)
    checks.check_int("moe_router_group_topk", kept, 1, top_k)
    return Groups(count, kept, top=top_k // kept)
