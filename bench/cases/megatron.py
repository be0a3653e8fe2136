"""Megatron-Core's `TopKRouter.routing` against `FusedTopKRouter`'s, on one rank. The gate is the same in both."""

import os
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from .case import Case, Setup
from .implementations import BYTES_PER_LOGIT, EAGER_GOALS, Workload, make_eager_builders, set_flags
from .shapes import BALANCE_WEIGHT, BF16, DECODING, FP32, MILLION, MODEL_SHAPES, TOKENS

OPTIONS: dict[str, dict[str, Any]] = {
    "Mixtral": {},
    "Qwen3": {"moe_z_loss_coeff": 1e-3},
    "DeepSeek V3": {
        "moe_router_score_function": "sigmoid",
        "moe_router_num_groups": 8,
        "moe_router_group_topk": 4,
        "moe_router_load_balancing_type": "seq_aux_loss",
    },
}


def _init_single_rank_groups() -> SimpleNamespace:
    if not dist.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return SimpleNamespace(**dict.fromkeys(("tp", "cp", "tp_cp", "tp_dp_cp", "expt_tp"), dist.group.WORLD))


def make_routing_case(model: str, tokens: int, dtype: torch.dtype) -> Case:
    shape, training = MODEL_SHAPES[model], tokens not in DECODING

    def build(fused: bool, setup: Setup) -> Workload:
        from megatron.core.transformer.moe.router import TopKRouter
        from megatron.core.transformer.transformer_config import TransformerConfig

        from moe_fused.integrations.megatron import FusedTopKRouter

        config = TransformerConfig(
            num_layers=1,
            hidden_size=16,
            num_attention_heads=1,
            num_moe_experts=shape.experts,
            moe_router_topk=shape.top_k,
            moe_aux_loss_coeff=BALANCE_WEIGHT,
            **OPTIONS[model],
        )
        router = (partial(FusedTopKRouter, backend=setup.backend) if fused else TopKRouter)(
            config, _init_single_rank_groups()
        )
        router.train(training).set_layer_number(1)
        return Workload(router.routing, [setup.randn(setup.tokens, 1, shape.experts, grad=training)])

    job, name = f"swapped Megatron routing, {'training' if training else 'decoding'}", f"{model} {shape.plain_name}"
    return Case(
        job,
        name,
        tokens,
        dtype,
        make_eager_builders(build),
        EAGER_GOALS,
        memory=BYTES_PER_LOGIT * tokens * shape.experts,
    )


CASES = [
    *set_flags(make_routing_case("Qwen3", TOKENS, FP32), short=True),
    *(
        make_routing_case(model, tokens, dtype)
        for model in OPTIONS
        for tokens in (TOKENS, *DECODING)
        for dtype in (BF16, FP32)
    ),
    make_routing_case("Qwen3", MILLION, FP32),
]
