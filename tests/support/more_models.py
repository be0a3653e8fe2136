"""Small models whose routers or experts are unlike those of `huggingface_models`."""

import torch
from huggingface_models import COMMON, DEEPSEEK, EXPERTS, LATENT, LOCAL, MODELS, QWEN, SHARED
from original_routers import skip_longcat_on_older_transformers, skip_on_older_transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

HEADS = {"head_dim": 8}
MORE_MODELS = {
    "afmoe": QWEN | HEADS | {"num_dense_layers": 0},
    "ergo": QWEN | HEADS,
    "ernie4_5_moe": {"moe_num_experts": EXPERTS, "moe_k": 3, "moe_intermediate_size": 8, "moe_layer_start_index": 0},
    "gemma4_text": QWEN
    | HEADS
    | {"enable_moe_block": True, "top_k_experts": 3, "global_head_dim": 8, "hidden_size_per_layer_input": 0},
    "hunyuan_v1_moe": HEADS | {"num_experts": EXPERTS, "moe_topk": 3},
    "hy_v3": QWEN | HEADS,
    "jetmoe": LOCAL | {"kv_channels": 8, "num_attention_heads": 6},
    "laguna": QWEN | HEADS | SHARED | {"mlp_layer_types": ["sparse"] * 2, "moe_router_logit_softcapping": 2.0},
    "lfm2_moe": QWEN | HEADS | {"num_dense_layers": 0, "layer_types": ["conv", "full_attention"]},
    "longcat_flash": LATENT
    | {"n_routed_experts": EXPERTS, "zero_expert_num": 4, "moe_topk": 3, "expert_ffn_hidden_size": 8}
    | {"ffn_hidden_size": 8, "num_layers": 2, "num_hidden_layers": 4, "head_dim": 4},
    "minimax_m2": LOCAL | HEADS,
    "nemotron_h": DEEPSEEK
    | HEADS
    | {"layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 8},
    "zaya": QWEN | HEADS | {"num_experts_per_tok": 1, "router_hidden_size": 8},
}
BIASES = ("e_score_correction_bias", "expert_bias", "balancing_biases")


def build_any_model(model_type, device="cpu", **changes):
    """The same weights at every call. None is all zeros, so biases matter, and no token's scores are tied."""
    if model_type not in CONFIG_MAPPING:
        skip_on_older_transformers(model_type)
    skip_longcat_on_older_transformers(model_type)
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **COMMON | (MODELS | MORE_MODELS)[model_type] | changes)
    model = AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (name.endswith(BIASES) or not tensor.any() or "embed_tokens" in name):
            tensor.normal_(std=0.1)
    return model.to(device)


class nan_in_unwritten_rows(TorchDispatchMode):
    """A grouped GEMM leaves the rows past its last offset unwritten. This makes sure that they are not 0 by luck."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if (
            func in (torch.ops.aten._grouped_mm.default, torch.ops.moe_fused.grouped_product.default)
            and result.dim() == 2
        ):
            result[args[2][-1] :] = torch.nan
        return result
