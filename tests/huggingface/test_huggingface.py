"""A swapped model computes what the original one does."""

import copy
import io

import pytest
import torch
from huggingface_models import (
    EXPERTS,
    HIDDEN,
    MODELS,
    assert_same_gradients,
    build_small_model,
    collect_gradients,
    make_batch,
)
from more_models import build_any_model
from torch import nn
from transformers import AutoModelForCausalLM

from moe_fused import BiasBalancer, FisherRao, Takagi, neutral_basis
from moe_fused.integrations.huggingface import swap_routers


def run_model(model, device, router_logits=True):
    if model.config.model_type == "granitemoe" and "router_logits" not in model._can_record_outputs:
        router_logits = False  # the original model cannot return them in transformers 5.17
    output = model(**make_batch(device), output_router_logits=router_logits)
    output.loss.backward()
    return {name: output.get(name) for name in ("loss", "aux_loss", "logits", "router_logits")}


@pytest.mark.parametrize("model_type", MODELS)
def test_outputs_loss_and_gradients_do_not_change(model_type, backend, device):
    original, swapped = build_small_model(model_type, device), build_small_model(model_type, device)
    assert len(swap_routers(swapped, backend=backend)) == 2  # DeepSeek V4's third is its hash router
    torch.testing.assert_close(run_model(swapped, device), run_model(original, device))
    assert_same_gradients(collect_gradients(swapped), collect_gradients(original))
    assert list(swapped.state_dict()) == list(original.state_dict())
    assert swapped.config.to_dict() == original.config.to_dict()


@pytest.mark.needs("accelerate")
@pytest.mark.parametrize("model_type", [*MODELS, "ernie4_5_moe"])  # ERNIE keeps its bias in a submodule
def test_the_swap_takes_effect_under_a_device_map(model_type, backend, device, tmp_path):
    built = build_small_model(model_type) if model_type in MODELS else build_any_model(model_type)
    built.save_pretrained(tmp_path / "model")
    target_device = 0 if device.type == "cuda" else "cpu"
    device_map = {name: target_device for name, _ in built.model.named_modules(prefix="model") if name.count(".") == 1}
    device_map |= {
        name: target_device
        for name, _ in built.model.layers.named_modules(prefix="model.layers")
        if name.count(".") == 2
    }
    del device_map["model.layers"]
    device_map |= {"lm_head": target_device, "model.layers.1": "disk"}
    original, swapped = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "model", device_map=device_map, offload_folder=tmp_path / name)
        for name in ("original", "swapped")
    )
    routers = [swapped.get_submodule(name) for name in swap_routers(swapped, backend=backend)]
    torch.testing.assert_close(run_model(swapped, device), run_model(original, device))
    assert_same_gradients(collect_gradients(swapped), collect_gradients(original))
    for router in routers:  # only the fused forward pass reads this
        assert hasattr(router, "_hf_hook")
        router.backend = "neither"
        with pytest.raises(ValueError, match="backend must be"):
            router(torch.randn(2, HIDDEN, device=device))


@pytest.mark.parametrize("model_type", MODELS)
def test_generate_gives_the_same_tokens(model_type, device):
    original, swapped = build_small_model(model_type, device).eval(), build_small_model(model_type, device).eval()
    swap_routers(swapped)
    prompt = {name: make_batch(device)[name].flip(1) for name in ("input_ids", "attention_mask")}
    assert torch.equal(swapped.generate(**prompt, max_new_tokens=3), original.generate(**prompt, max_new_tokens=3))


def test_router_logits_are_still_captured_by_hooks_from_before_the_swap(device):
    model = build_small_model("mixtral", device)
    expected = model(**make_batch(device), output_router_logits=True).router_logits
    swap_routers(model)
    torch.testing.assert_close(model(**make_batch(device), output_router_logits=True).router_logits, expected)


@pytest.mark.parametrize("with_methods", [False, True])
def test_a_swapped_model_deep_copies_and_pickles(with_methods, device):
    model = build_small_model("deepseek_v3", device)
    methods = {"fisher": FisherRao(neutral_basis(EXPERTS, 6)), "takagi": Takagi(EXPERTS, 1.0), "bias_rate": 0.01}
    swap_routers(model, **methods if with_methods else {})
    loss = model(**make_batch(device)).loss  # a graph is alive while the copies are made
    torch.save(model, file := io.BytesIO())
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    loss.backward()
    for other in copies:
        assert type(other.model.layers[0].mlp.gate) is type(model.model.layers[0].mlp.gate)
        other(**make_batch(device)).loss.backward()
        assert_same_gradients(collect_gradients(other), collect_gradients(model))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3"])
def test_a_swapped_model_compiles_as_one_graph(model_type, backend, device):
    torch.compiler.reset()
    original, swapped = (
        build_small_model(model_type, device, experts_implementation="batched_mm", num_hidden_layers=1)
        for _ in range(2)
    )
    swap_routers(swapped, backend=backend)
    compiled = torch.compile(swapped, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    torch.testing.assert_close(
        run_model(compiled, device, router_logits=False), run_model(original, device, router_logits=False)
    )
    assert_same_gradients(collect_gradients(swapped), collect_gradients(original))


def test_a_model_with_no_known_router_is_rejected():
    with pytest.raises(ValueError, match=r"one of the families Mixtral, .* got a Linear with none"):
        swap_routers(nn.Linear(2, 2))


def test_a_subclass_of_a_known_router_is_not_swapped():
    model = build_small_model()
    gate = model.model.layers[0].mlp.gate
    gate.__class__ = type(type(gate).__name__, (type(gate),), {"__module__": __name__})
    assert swap_routers(model) == ["model.layers.1.mlp.gate"]


def test_a_block_that_bypasses_its_router_is_rejected():
    from transformers.integrations import mxfp4

    model = build_small_model("gpt_oss")
    layer = model.model.layers[1]
    if hasattr(mxfp4, "Mxfp4GptOssMLP"):
        layer.mlp = mxfp4.Mxfp4GptOssMLP(layer.mlp.router, layer.mlp.experts)
    else:
        layer.mlp.forward = mxfp4.mlp_forward.__get__(layer.mlp)
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.router .* bypass the router"):
        swap_routers(model)
    assert type(model.model.layers[0].mlp.router).__name__ == "GptOssTopKRouter"


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"takagi": Takagi(EXPERTS + 1, 1.0)}, ValueError, "takagi must be made for the router's 12 experts, got 13"),
        ({"fisher": torch.eye(EXPERTS)}, TypeError, "fisher must be a FisherRao"),
        ({"balance_weight": -1.0}, ValueError, "balance_weight must be at least 0"),
        ({"z_weight": None}, TypeError, "z_weight must be a number"),
        ({"bias_rate": float("nan")}, ValueError, "bias_rate must be"),
        ({"balancer": torch.zeros(EXPERTS)}, TypeError, "balancer must be a BiasBalancer, a QuantileBalancer"),
        ({"balancer": BiasBalancer(EXPERTS), "bias_rate": 0.1}, ValueError, "pass only one of the two"),
        ({"backend": "cuda"}, ValueError, "backend must be one of"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(bad, error, message):
    model = build_small_model()
    before = repr(model), model.config.to_dict()
    with pytest.raises(error, match=message):
        swap_routers(model, **bad)
    assert (repr(model), model.config.to_dict()) == before


def test_methods_can_follow_a_plain_swap():
    model = build_small_model()
    assert swap_routers(model) == swap_routers(model, takagi=Takagi(EXPERTS, 1.0))
    assert model.model.layers[0].mlp.gate.takagi.weight == 1.0
