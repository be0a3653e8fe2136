"""The routers of torchtitan's own model configs, with fewer experts, and a few steps of training with each."""

import importlib
import sys
from dataclasses import replace
from functools import cache
from unittest import mock

import torch
from torch import nn
from torchtitan.config import derive
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common import moe
from torchtitan.models.common.aux_loss import register_aux_loss_zero_hook
from torchtitan_layers import (
    EXPERTS,
    TOKENS,
    TOP_K,
    apply_fused_overrides,
    assert_results_close,
    build_layer,
    init_parameter,
    make_config,
    make_inputs,
    run_router,
)

VOCABULARY = 50
# Each row of the docs' table has one or more of: a model, its flavor, and the layer whose router is taken.
RECIPES = {
    "DeepSeek V3": [("deepseek_v3", "671B", -1)],
    "DeepSeek V4": [("deepseek_v4", "deepseek_v4_pro", 0), ("deepseek_v4", "deepseek_v4_pro", -1)],
    "Qwen3": [("qwen3", "235B-A22B", -1)],
    "Qwen3.5": [("qwen3_5", "397B-A17B", -1)],
    "GPT-OSS": [("gpt_oss", "120b", -1)],
    "Kimi K2.5": [("kimi_k2_7", "Kimi-K2.5", -1)],
    "Kimi K3": [("kimi_k3", "Kimi-K3", -1)],
    "Muse Spark": [("muse_spark", "816B-A42B", -1), ("muse_spark", "debugmodel", -1)],
    "forced balance": [("kimi_k3", "Kimi-K3", -1, True), ("muse_spark", "816B-A42B", -1, True)],
}
# The models import these for their data loaders and for a backend that needs a nightly PyTorch.
MOCKED_MODULES = ("grain", "grain.python", "requests", "torchtitan.models.common.dist_moe")


@cache
def load_model_config(model, flavor):
    missing = [name for name in MOCKED_MODULES if name not in sys.modules]
    sys.modules.update({name: mock.MagicMock(__path__=[], __spec__=mock.Mock()) for name in missing})
    try:
        package = importlib.import_module(f"torchtitan.models.{model}")
    finally:
        for name in missing:
            del sys.modules[name]
    return package.build_model_config(flavor, parallelism=ParallelismConfig())


def make_small_config(model, flavor, layer, is_forced=False, **layout):
    """A small layer around the model's router, of which only the sizes and the weight of the loss are changed."""
    source = [config for _, config, *_ in load_model_config(model, flavor).traverse(moe.MoE.Config)][layer]
    is_quantile = isinstance(source.router, moe.QuantileBalancedTopKRouter.Config)  # its layer always has a bias
    config = make_config(load_balance_coeff=1e-3 if is_quantile else source.load_balance_coeff, **layout)
    gate = replace(
        config.router.gate, bias=source.router.gate.bias, param_init={"weight": init_parameter, "bias": init_parameter}
    )
    sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "gate": gate, "vocab_size": VOCABULARY}
    if getattr(source.router, "num_expert_groups", None):
        sizes |= {"num_expert_groups": 4, "num_limited_groups": 2}
    if (loss := source.router.aux_loss) is not None:
        sizes["aux_loss"] = replace_existing_fields(loss, num_experts=EXPERTS, coeff=0.3)
    config.router = replace_existing_fields(source.router, **sizes)
    if is_forced:
        config.router = derive(config.router, moe.RoundRobinTokenChoiceTopKRouter.Config)
    return config


def replace_existing_fields(config, **sizes):
    return replace(config, **{name: value for name, value in sizes.items() if hasattr(config, name)})


def train_router(config, device, context, parallelize=None, seed=0):
    """Runs three steps of two micro-batches with torchtitan's hooks, and returns the results of each micro-batch."""
    torch.manual_seed(0)  # for the table of a hash layer
    layer = build_layer(config, device, parallelize)
    model = nn.ModuleDict({"layers": nn.ModuleList([nn.Sequential(layer)])})
    optimizer = torch.optim.SGD(layer.router.parameters(), lr=0.05)
    is_quantile = isinstance(layer.router, moe.QuantileBalancedTopKRouter)
    balancing = moe.register_moe_quantile_balancing_hook if is_quantile else moe.register_moe_load_balancing_hook
    for register in (balancing, register_aux_loss_zero_hook):
        register(optimizer, [model], context)
    results = []
    for batch in range(6):
        hidden, grad_output, keywords = make_inputs(device, seed=1 + seed + batch)
        if hasattr(layer.router, "tid2eid"):
            keywords["input_ids_T"] = torch.randint(VOCABULARY, (TOKENS * context.tp,)).to(device)
        results.append(
            {name: value.clone() for name, value in run_router(layer, hidden, grad_output, keywords).items()}
        )
        if batch % 2:
            optimizer.step()
            optimizer.zero_grad()
        if layer.expert_bias_E is not None:
            results[-1]["bias"] = layer.expert_bias_E.clone()
    return results, list(layer.state_dict())


def assert_trains_as_torchtitan(recipe, device, context, backend="auto", parallelize=None, seed=0):
    configs = [make_small_config(*recipe, expert_parallel=context.ep_enabled) for _ in range(2)]
    expected, keys = train_router(configs[0], device, context, parallelize, seed)
    actual, fused_keys = train_router(apply_fused_overrides(configs[1], backend), device, context, parallelize, seed)
    for pair in zip(actual, expected, strict=True):
        assert_results_close(*pair, tolerance=1e-4)
    assert fused_keys == keys
