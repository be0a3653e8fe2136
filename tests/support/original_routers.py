"""The routers of transformers alone, with random weights, and what they return as `[T, E]` weights."""

import importlib
from types import SimpleNamespace

import pytest
import torch
import transformers
from huggingface_models import EXPERTS, HIDDEN
from packaging.version import Version

from moe_fused.integrations.huggingface.models.registry import ROUTERS

IS_OLDER_RELEASE = Version(transformers.__version__) < Version("5.27")
SETTINGS = {
    "hidden_size": HIDDEN,
    **dict.fromkeys(["num_experts", "num_local_experts", "moe_num_experts", "n_routed_experts"], EXPERTS),
    **dict.fromkeys(["routed_scaling_factor", "moe_routed_scaling_factor", "router_scaling_factor"], 2.5),
    "route_scale": 2.5,
    "num_experts_per_tok": 3,
    "norm_topk_prob": True,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "group_limited_greedy",
    "scoring_func": "sqrtsoftplus",
    "expert_selection_fn": "softmax",
    "use_expert_bias": True,
    "moe_norm_min": 1e-12,
    "zero_expert_num": 4,
    "rms_norm_eps": 1e-6,
    "moe_router_logit_softcapping": 2.0,
    "output_multiplier": 0.7,
    "router_hidden_size": 8,
}
# The opposite value of each router option.
OTHER_SETTINGS = {
    "norm_topk_prob": False,
    "topk_method": "greedy",
    "scoring_func": "sigmoid",
    "expert_selection_fn": "sigmoid",
    "use_expert_bias": False,
    "zero_expert_num": None,
    "moe_router_logit_softcapping": 0.0,
}
ROUTERS_WITH_BIAS_ARGUMENT = ("AfmoeTokenChoiceRouter", "HYV3TopKRouter", "Lfm2MoeTopKRouter", "MiniMaxM2TopKRouter")


def skip_on_older_transformers(what):
    assert IS_OLDER_RELEASE, f"{what} is listed, but is not in transformers"
    pytest.skip("newer than this transformers")


def skip_longcat_on_older_transformers(name):
    if IS_OLDER_RELEASE and name.lower().startswith("longcat"):
        pytest.skip("its router returns no logits in this transformers, and is rejected")


def build_original_router(class_name, device="cpu", **changes):
    """The real class, from just the settings that routers read."""
    module = next(module for module, name in ROUTERS if name == class_name)
    skip_longcat_on_older_transformers(class_name)
    try:
        cls = getattr(importlib.import_module(module), class_name)
    except (ModuleNotFoundError, AttributeError):
        skip_on_older_transformers(class_name)
    config = SimpleNamespace(**SETTINGS | changes)
    config.moe_topk = config.top_k_experts = config.num_experts_per_tok
    if class_name == "JetMoeTopKGating":
        router = cls(HIDDEN, EXPERTS, config.num_experts_per_tok)
    else:
        router = cls(config, layer_idx=1) if class_name == "ZayaRouter" else cls(config)
    for tensor in router.state_dict().values():
        tensor.normal_(std=0.3)
    if class_name == "AXK2TopkRouter":  # among scores below 0 its selection is a tie: see docs/models.md
        router.e_score_correction_bias.abs_()
    return router.to(device)


def make_router_arguments(router, hidden):
    """What the router's block passes to it, for `[T, HIDDEN]` hidden states."""
    name = type(router).__name__.removeprefix("Fused")
    if name == "ZayaRouter":
        return hidden[None], hidden[None, :, :8].flip(1)
    bias = [torch.linspace(-0.3, 0.3, EXPERTS, device=hidden.device)] if name in ROUTERS_WITH_BIAS_ARGUMENT else []
    return hidden[None] if name.startswith("Afmoe") else hidden, *bias


def compute_dense_outputs(router, hidden):
    """The outputs' formats, the logits and `[T, E]` weights: the original routers do not all sort their selection."""
    outputs = router(*make_router_arguments(router, hidden))
    formats = [(output.dtype, output.shape) if torch.is_tensor(output) else output for output in outputs]
    if len(outputs) == 2:  # Llama 4
        return formats, outputs[1], outputs[0]
    if len(outputs) == 5:  # JetMoE
        slots, tokens, weights, counts, logits = outputs
        assert torch.equal(slots // router.top_k, tokens)
        experts = torch.repeat_interleave(slots.new_tensor(counts))
        return formats, logits, weights.new_zeros(logits.shape).index_put((tokens, experts), weights)
    logits, weights, indices, *states = outputs if outputs[0].is_floating_point() else outputs[::-1]
    return formats, (logits, *states), weights.new_zeros(logits.shape).scatter_add(1, indices, weights)
