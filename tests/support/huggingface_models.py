"""Small transformers models, built from their configs."""

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, TrainingArguments

from moe_fused import Takagi, route

VOCAB, HIDDEN, EXPERTS = 32, 16, 12

# transformers 5.17 has only the second name, and later releases deprecate it.
CHECKPOINTING = next(
    name for name in ("activation_checkpointing", "gradient_checkpointing") if hasattr(TrainingArguments, name)
)

COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.2,  # spreads the logits, so that there are no near ties
}
LOCAL = {"num_local_experts": EXPERTS}
QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": 8}
SHARED = {"shared_expert_intermediate_size": 8}
HYBRID = {
    "head_dim": 8,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
DEEPSEEK = {
    "n_routed_experts": EXPERTS,
    "moe_intermediate_size": 8,
    "first_k_dense_replace": 0,
    "routed_scaling_factor": 2.5,
}
GROUPED = {"n_group": 4, "topk_group": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}

MODELS = {
    "mixtral": LOCAL,
    "qwen2_moe": QWEN | SHARED | {"norm_topk_prob": False},
    "qwen3_moe": QWEN | {"norm_topk_prob": True},
    "qwen3_next": QWEN | SHARED | HYBRID,
    "qwen3_5_moe_text": QWEN | SHARED | HYBRID,
    "olmoe": {"num_experts": EXPERTS},
    "deepseek_v2": DEEPSEEK | LATENT | GROUPED | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": DEEPSEEK | LATENT | GROUPED,
    "glm4_moe": DEEPSEEK | {"head_dim": 8},
    "deepseek_v4": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": 8,
        "num_hidden_layers": 3,
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "layer_types": ["sliding_attention"] * 3,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "qk_rope_head_dim": 4,
        "q_lora_rank": 8,
        "o_lora_rank": 8,
        "o_groups": 2,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
    },
    "gpt_oss": LOCAL | {"head_dim": 8},
    "granitemoe": LOCAL,
    "llama4_text": LOCAL | {"head_dim": 8, "intermediate_size_mlp": 8, "num_experts_per_tok": 1},
}


def build_small_model(model_type="qwen3_moe", device="cpu", auto=AutoModelForCausalLM, **changes):
    """The weights are the same at every call. An expert bias, where the routers have one, is nonzero."""
    torch.manual_seed(0)
    model = auto.from_config(AutoConfig.for_model(model_type, **COMMON | MODELS[model_type] | changes))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.1)
    return model.to(device)


def build_vision_language_model(auto=AutoModel, **changes):
    torch.manual_seed(0)
    text = COMMON | QWEN | {"head_dim": 8} | changes
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": HIDDEN}
    return auto.from_config(AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision))


def make_batch(device="cpu", lengths=(7, 4), width=7, seed=0):
    """Sequences padded on the right. Their tokens do not depend on `width`."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.zeros(len(lengths), width, dtype=torch.int64)
    for row, length in zip(ids, lengths, strict=True):
        row[:length] = torch.randint(2, VOCAB, (length,), generator=generator)
    ids = ids.to(device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


@torch.no_grad()
def compute_logits(model):
    return model.eval()(**make_batch()).logits


def collect_gradients(model):
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_gradients(actual, expected):
    """Within 1e-4 of each gradient's norm, which is the accuracy that `route` promises."""
    assert actual.keys() == expected.keys()
    for name in expected:
        assert (actual[name] - expected[name]).norm() <= 1e-4 * expected[name].norm() + 1e-7, name


def make_takagi():
    """A large weight, so that a wrong scale shows in every gradient."""
    return Takagi(EXPERTS, weight=5.0, warmup_steps=0)


def compute_expected_loss(original, inputs, task_weight=1.0):
    """What a Qwen3 model swapped with `make_takagi()` should give, from an original one and plain autograd."""
    output = original(inputs["input_ids"], inputs["attention_mask"], output_router_logits=True)
    loss = task_weight * original.loss_function(output.logits, inputs["labels"], VOCAB)
    for logits in output.router_logits:
        active = logits[inputs["attention_mask"].flatten().bool()]
        tree = make_takagi().to(active.device)
        loss = loss + route(active, 3, takagi=tree, balance_weight=tree.weight, backend="reference").aux_loss
    return loss
