"""`copy_moe_weights` between `MoE` and the blocks of transformers."""

import copy
import subprocess
import sys

import pytest
import torch
from huggingface_models import EXPERTS, HIDDEN, make_batch
from more_models import build_any_model
from property_testing import given, settings, st
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from moe_fused import Activation, BiasBalancer, FisherRao, Groups, MoE, QuantileBalancer, Takagi, neutral_basis, track
from moe_fused.integrations.huggingface import copy_moe_weights, swap_routers
from moe_fused.metrics import compute_load_metrics

BIASED = {"score": "sigmoid", "bias": BiasBalancer(EXPERTS)}
DEEPSEEK = BIASED | {"shared_size": 8, "scale": 2.5}
DBRX = {
    "d_model": HIDDEN,
    "n_heads": 2,
    "n_layers": 1,
    "attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0},
    "ffn_config": {"ffn_hidden_size": 8, "moe_num_experts": EXPERTS, "moe_top_k": 3},
}
# For each model: changes to its config, and the options of the `MoE` that computes the same.
EQUIVALENTS = {
    "mixtral": ({}, {}),
    "granitemoe": ({}, {}),
    "qwen3_moe": ({}, {}),
    "olmoe": ({}, {"normalize": False}),
    "deepseek_v2": ({}, {"normalize": False, "scale": 2.5, "groups": Groups(4, 2, 1), "shared_size": 16}),
    "deepseek_v3": ({}, DEEPSEEK | {"groups": Groups(4, 2)}),
    "glm4_moe": ({}, DEEPSEEK),
    "deepseek_v4": ({}, DEEPSEEK | {"score": "sqrtsoftplus", "scale": 1.5, "activation": Activation(limit=10.0)}),
    "afmoe": ({}, BIASED | {"shared_size": 16}),
    "ernie4_5_moe": ({}, {"bias": torch.zeros(EXPERTS), "shared_size": 16}),
    "hunyuan_v1_moe": ({}, {"shared_size": 8}),
    "hy_v3": ({"router_scaling_factor": 2.5}, DEEPSEEK),
    "laguna": ({"moe_router_logit_softcapping": 0.0, "moe_routed_scaling_factor": 2.5}, DEEPSEEK),
    "lfm2_moe": ({}, BIASED),
    "minimax_m2": ({}, BIASED),
    "nemotron_h": ({}, DEEPSEEK | {"activation": "relu2"}),
    "longcat_flash": (
        {"zero_expert_num": 0},
        {"bias": BiasBalancer(EXPERTS), "normalize": False, "scale": 6.0},
    ),
    "dbrx": (DBRX, {}),
    "jetmoe": ({}, {}),
    "gpt_oss": ({}, {"gate_bias": True, "activation": Activation(alpha=1.702, limit=7, up_offset=1, interleaved=True)}),
}


def find_block(model):
    """Return the last layer's block. Gemma 4 has none: its router and experts belong to the layer."""
    modules = {name: module for name, module in model.named_modules() if "attention" not in name}
    return [
        module
        for name, module in modules.items()
        if {f"{name}.gate", f"{name}.router"} & modules.keys() and not name.endswith("router")
    ][-1]


def build_block(model_type, device="cpu", **changes):
    if model_type == "dbrx":
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("dbrx", vocab_size=8, **changes))
    else:
        model = build_any_model(model_type, experts_implementation="eager", **changes)
    return find_block(model).to(device).eval()


def build_layer(top_k=3, **options):
    layer = MoE(HIDDEN, 8, EXPERTS, top_k, **options).eval()
    for name, tensor in layer.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(std=0.1)
    return layer


def assert_same_output(layer, block):
    hidden = 3 * torch.randn(2, 9, HIDDEN, device=layer.down.device)
    output = block(hidden)
    torch.testing.assert_close(
        output[0] if isinstance(output, tuple) else output, layer(hidden)[0], atol=1e-4, rtol=1e-4
    )


def assert_same_bits(module, state):
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)


def assert_rejected(source, destination, message):
    state = copy.deepcopy(destination.state_dict())
    with pytest.raises(ValueError, match=message):
        copy_moe_weights(source, destination)
    assert_same_bits(destination, state)


@pytest.mark.parametrize("model_type", EQUIVALENTS)
def test_a_layer_copied_into_a_block_has_the_same_output_and_comes_back_with_the_same_bits(model_type, device):
    changes, options = EQUIVALENTS[model_type]
    block = build_block(model_type, device, **changes)
    layer, restored = (build_layer(device=device, **options) for _ in range(2))
    copy_moe_weights(layer, block)
    assert_same_output(layer, block)
    copy_moe_weights(block, restored)
    assert_same_bits(restored, layer.state_dict())


def test_a_block_of_granites_shape_survives_a_round_trip_bit_for_bit():
    from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeMoE

    sizes = {"hidden_size": 1024, "intermediate_size": 512, "num_local_experts": 32, "num_experts_per_tok": 8}
    with torch.device("meta"):
        modules = [GraniteMoeMoE(AutoConfig.for_model("granitemoe", **sizes)) for _ in range(2)]
        modules.append(MoE(1024, 512, 32, 8))
    block, restored, layer = (module.bfloat16().to_empty(device="cpu") for module in modules)
    for weight in block.parameters():
        weight.detach().uniform_(-0.05, 0.05)
    copy_moe_weights(block, layer)
    assert torch.equal(layer.down[31], block.experts.down_proj[31].T)
    copy_moe_weights(layer, restored)
    assert all(map(torch.equal, restored.parameters(), block.parameters()))


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(1, 6), st.booleans(), st.sampled_from([1.0, 2.5]), st.integers(1, 2))
def test_any_settings_that_the_config_states_are_accepted(top_k, normalize, scale, num_shared):
    changes = {"norm_topk_prob": normalize, "routed_scaling_factor": scale, "n_shared_experts": num_shared}
    block = build_block("glm4_moe", num_experts_per_tok=top_k, **changes)
    layer = build_layer(top_k, normalize=normalize, scale=scale, shared_size=8 * num_shared, **BIASED)
    copy_moe_weights(block, layer)
    assert_same_output(layer, block)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("qwen3_moe", {"top_k": 2}, "top_k is 2 in MoE and 3 in the block"),
        ("qwen3_moe", {"score": "sigmoid"}, "score is 'sigmoid' in MoE and 'softmax' in the block"),
        ("qwen3_moe", {"scale": 1.01}, "scale is 1.01 in MoE and 1.0"),
        ("qwen3_moe", {"activation": "geglu"}, "activation is .*geglu.* in MoE and .*swiglu"),
        ("qwen3_moe", {"activation": Activation(limit=100.0)}, "activation is .*limit=100.0"),
        ("qwen3_moe", {"shared_size": 8}, r"shared.down.weight is \[16, 8\] in MoE and missing in the block"),
        ("qwen3_moe", {"fisher": FisherRao(neutral_basis(EXPERTS, 4))}, "`fisher` projection"),
        ("olmoe", {}, "normalize is True in MoE and False"),
        ("deepseek_v3", DEEPSEEK, "groups is None in MoE and Groups"),
        ("glm4_moe", DEEPSEEK | {"shared_size": 4}, r"\[16, 4\] in MoE and \[16, 8\]"),
        ("qwen2_moe", {"shared_size": 8, "normalize": False}, "no counterpart of shared_expert_gate.weight"),
        ("llama4_text", {"top_k": 1, "score": "sigmoid", "shared_size": 8}, "multiplies the experts' inputs"),
        ("laguna", BIASED | {"shared_size": 8}, "router_logit_softcapping=2.0"),
        ("longcat_flash", {"normalize": False}, "zero_expert_num=4"),
        ("ergo", {}, "no counterpart of .*norm"),
        ("gemma4_text", {}, "no counterpart of"),
        ("zaya", {}, "no counterpart of .*gate.down_proj.weight"),
    ],
)
def test_a_difference_is_named_and_the_destination_is_unchanged(model_type, options, message):
    block = build_block(model_type)
    layer = build_layer(**options)
    assert_rejected(layer, block, message)
    assert_rejected(block, layer, message)


def test_a_group_limit_that_changes_few_tokens_is_named():
    block = build_block("deepseek_v3", n_routed_experts=64, n_group=8, topk_group=7, num_experts_per_tok=2)
    layer = MoE(HIDDEN, 8, 64, 2, **DEEPSEEK | {"bias": BiasBalancer(64)})
    assert_rejected(layer, block, r"groups is None in MoE and Groups\(count=8, kept=7")


@pytest.mark.parametrize("groups", [Groups(4, 4), Groups(4, 3, top=1)])
def test_a_group_limit_that_changes_no_token_is_accepted(groups):
    block, layer = build_block("glm4_moe"), build_layer(groups=groups, **DEEPSEEK)
    copy_moe_weights(layer, block)
    assert_same_output(layer, block)


def test_inference_mode_changes_neither_the_copy_nor_the_error():
    block, layer, other_layer = build_block("qwen3_moe"), build_layer(), build_layer(top_k=2)
    with torch.inference_mode():
        assert_rejected(other_layer, block, "top_k is 2 in MoE and 3 in the block")
        copy_moe_weights(layer, block)
    assert_same_output(layer, block)


def test_a_shared_expert_with_another_activation_is_named():
    block = build_block("glm4_moe")
    block.shared_experts.act_fn = torch.nn.ReLU()
    assert_rejected(build_layer(**DEEPSEEK), block, "the shared experts' activations differ")


def test_a_bias_is_neither_lost_nor_rounded():
    assert_rejected(build_layer(bias=BiasBalancer(EXPERTS)), build_block("qwen3_moe"), "non-zero selection bias")
    assert_rejected(build_block("gpt_oss"), build_layer(**EQUIVALENTS["gpt_oss"][1]), r"non-zero experts\.\w+_bias")
    assert_rejected(build_layer(**BIASED), build_block("minimax_m2").bfloat16(), "selection bias in torch.bfloat16")


def test_a_bias_that_only_the_destination_has_becomes_zero():
    block, layer = build_block("qwen3_moe"), build_layer(bias=BiasBalancer(EXPERTS), gate_bias=True)
    copy_moe_weights(block, layer)
    assert_same_output(layer, block)


def test_a_low_rank_gate_is_multiplied_out_and_training_settings_are_ignored():
    options = {"gate_basis": neutral_basis(EXPERTS, 4), "takagi": Takagi(EXPERTS, 0.1), "capacity_factor": 0.5}
    block, layer = build_block("qwen3_moe"), build_layer(**options)
    copy_moe_weights(layer, block)
    assert_same_output(layer, block)
    assert_rejected(block, layer, "low-rank gate")


def test_a_swapped_block_is_accepted_unless_it_routes_differently():
    model, layer = build_any_model("glm4_moe", experts_implementation="moe_fused"), build_layer(**DEEPSEEK)
    swap_routers(model, balancer=BiasBalancer(EXPERTS), takagi=Takagi(EXPERTS, 0.1))
    copy_moe_weights(layer, find_block(model.eval()))
    assert_same_output(layer, find_block(model))
    swap_routers(model, fisher=FisherRao(neutral_basis(EXPERTS, 4)))
    assert_rejected(find_block(model), layer, "swapped router with a projection")


def test_other_arguments_get_a_clear_error():
    layer, model = build_layer(), build_any_model("qwen3_moe")
    with pytest.raises(TypeError, match="got MoE and MoE"):
        copy_moe_weights(layer, layer)
    with pytest.raises(TypeError, match="Pass one layer's block"):
        copy_moe_weights(layer, model)
    with pytest.raises(ValueError, match="on meta"):
        copy_moe_weights(layer, find_block(model).to("meta"))


class RecordingBlock(torch.nn.Module):
    """An `MoE` that replaces a block, so that a model of one's own needs no attention code here."""

    def __init__(self):
        super().__init__()
        self.moe = MoE(HIDDEN, 8, EXPERTS, 3, **DEEPSEEK | {"bias": QuantileBalancer(EXPERTS)})

    def forward(self, hidden):
        output, self.routing = self.moe(hidden)
        return output


SERVE = """
import sys
sys.modules["moe_fused"] = None  # importing it would now raise
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
save_file({"logits": model(**load_file(sys.argv[2])).logits.detach()}, sys.argv[3])
"""


def test_a_model_pretrained_on_moe_is_served_by_transformers_alone(tmp_path):
    model, batch = build_any_model("glm4_moe"), make_batch(lengths=(16,) * 8, width=16)
    original_blocks, blocks = [layer.mlp for layer in model.model.layers], [RecordingBlock(), RecordingBlock()]
    for layer, block in zip(model.model.layers, blocks, strict=True):
        layer.mlp = block
    optimizer, logs = torch.optim.AdamW(model.parameters(), 1e-2), []
    track(model, optimizer)
    for _ in range(20):
        loss = model(**batch).loss
        routings = [block.routing for block in blocks]
        (loss + sum(routing.aux_loss for routing in routings)).backward()
        optimizer.step()
        optimizer.zero_grad()
        logs.append({"loss": loss.item()} | compute_load_metrics(routings))
    assert logs[-1]["loss"] < 0.7 * logs[0]["loss"]
    assert logs[-1]["router/peak_load_mean"] < logs[0]["router/peak_load_mean"]
    assert all(block.moe.router.balancer.bias.any() for block in blocks)

    inputs = {"input_ids": make_batch(lengths=(16, 16), width=16, seed=1)["input_ids"]}
    expected = model.eval()(**inputs).logits
    for layer, block, original in zip(model.model.layers, blocks, original_blocks, strict=True):
        copy_moe_weights(block.moe, original)
        layer.mlp = original
    paths = [tmp_path / name for name in ("model", "inputs.safetensors", "logits.safetensors")]
    model.save_pretrained(paths[0])
    save_file(inputs, paths[1])
    subprocess.run([sys.executable, "-c", SERVE, *paths], check=True, timeout=300)
    torch.testing.assert_close(load_file(paths[2])["logits"], expected)
