"""Swapped routers under PEFT."""

import pytest
import torch
from huggingface_models import (
    EXPERTS,
    assert_same_gradients,
    build_small_model,
    collect_gradients,
    compute_expected_loss,
    compute_logits,
    make_batch,
    make_takagi,
)
from more_models import build_any_model
from swapped_models import build_swapped_model, enable_checkpointing, load_model, make_fisher, train_step

from moe_fused import FisherRao, QuantileBalancer, Takagi, span_basis
from moe_fused.integrations.huggingface import (
    load_adapter,
    record_routing,
    replay_routing,
    router_stats,
    swap_routers,
    to_stock,
)

peft = pytest.importorskip("peft")

METHODS = {"fisher": make_fisher(learn=True), "takagi": make_takagi(), "bias_rate": 0.05}


def add_lora(model, **settings):
    settings = {"target_modules": ["q_proj"]} | settings
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **settings))


def save_and_load_base(directory, model_type="qwen3_moe", **options):
    build_swapped_model(model_type, **{"takagi": None} | options).save_pretrained(directory)
    return load_model(directory)


@pytest.mark.parametrize("swap_first", [True, False])
@pytest.mark.parametrize("saved", ["gate", "mlp"])
def test_a_saved_router_gets_its_losses(saved, swap_first):
    original = build_small_model()
    model = add_lora(
        enable_checkpointing(build_swapped_model() if swap_first else build_small_model(), "plain"),
        modules_to_save=[saved],
    )
    swap_routers(model, takagi=make_takagi())
    torch.autograd.backward([model(**make_batch()).loss, compute_expected_loss(original, make_batch())])
    actual, expected = (
        [grad for name, grad in collect_gradients(each).items() if ".gate." in name] for each in (model, original)
    )
    assert_same_gradients(dict(enumerate(actual)), dict(enumerate(expected)))
    assert len(router_stats(model)) == 2


@pytest.mark.parametrize("model_type", ["qwen3_moe", "glm4_moe"])
def test_a_saved_router_trains_its_state_and_is_saved_with_the_adapter(model_type, tmp_path):
    base = save_and_load_base(tmp_path / "base", model_type, **METHODS)
    model = add_lora(load_model(tmp_path / "base"), modules_to_save=["gate"])
    for seed in range(3):
        train_step(model, make_batch(seed=seed))
    gate = model.base_model.model.model.layers[0].mlp.gate
    trained, original = gate.modules_to_save["default"].state_dict(), gate.original_module.state_dict()
    assert trained["takagi.steps"] == 3
    assert [name for name in trained if torch.equal(trained[name], original[name])] == ["fisher.start_basis"]
    with model.disable_adapter():
        assert torch.equal(compute_logits(model), compute_logits(base))

    model.save_pretrained(tmp_path / "adapter")
    loaded = load_adapter(base, tmp_path / "adapter", is_trainable=True)
    for each in (model, loaded):
        train_step(each, make_batch(seed=3))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)

    expected = model.eval()(**make_batch()).loss
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    for each in (merged, load_model(tmp_path / "merged")):
        torch.testing.assert_close(each(**make_batch()).loss, expected)


VARIANTS = ["lora", "prefix", "prompt", "added"]


def add_adapter(kind, base):
    if kind == "added":  # transformers' own way, with no PeftModel
        base.add_adapter(peft.LoraConfig(r=2, task_type="CAUSAL_LM", target_modules=["q_proj"]))
        return base
    config = {"prefix": peft.PrefixTuningConfig, "prompt": peft.PromptTuningConfig}.get(kind)
    return peft.get_peft_model(base, config(num_virtual_tokens=3, task_type="CAUSAL_LM")) if config else add_lora(base)


def make_calibrated_fisher(seed):
    return FisherRao(span_basis(torch.rand(20, EXPERTS, generator=torch.Generator().manual_seed(seed)).softmax(1), 6))


@pytest.mark.parametrize("kind", VARIANTS)
@pytest.mark.parametrize("options", [{"fisher": make_fisher()}, {"bias_rate": 0.0}], ids=["projection", "bias"])
def test_training_on_a_base_that_is_not_on_disk_is_rejected(kind, options):
    model = add_adapter(kind, build_swapped_model(takagi=None, **options))
    with pytest.raises(RuntimeError, match=r"save and reload the base: model\.save_pretrained"):
        train_step(model, make_batch())
    assert model.router_aux_loss_coef == build_small_model().router_aux_loss_coef
    assert compute_logits(model).isfinite().all()


@pytest.mark.filterwarnings("ignore:moe_fused=None")
def test_a_base_whose_bias_was_dropped_or_trained_since_it_was_saved_is_rejected(tmp_path):
    trained = save_and_load_base(tmp_path, bias_rate=0.1)
    train_step(trained, make_batch())
    swap_routers(trained, bias_rate=0.0)
    for base in (trained, load_model(tmp_path, moe_fused=None)):
        with pytest.raises(RuntimeError, match="save and reload the base"):
            train_step(add_lora(base), make_batch())


def test_the_rate_can_change_while_an_adapter_trains(tmp_path):
    model = add_lora(save_and_load_base(tmp_path, bias_rate=0.1), modules_to_save=["gate"])
    for rate in (0.1, 0.5):
        swap_routers(model, bias_rate=rate)
        train_step(model, make_batch())
    bias = model.base_model.model.model.layers[0].mlp.gate.balancer.bias
    assert bias.abs().max().item() == pytest.approx(0.6)


def test_a_basis_that_an_adapter_would_not_save_is_not_trained(tmp_path):
    model = add_lora(build_small_model())
    swap_routers(model, fisher=make_fisher(learn=True))
    with pytest.raises(RuntimeError, match="save and reload the base"):
        train_step(model, make_batch())
    model = add_lora(save_and_load_base(tmp_path, fisher=make_fisher(learn=True)))
    model.base_model.model.model.layers[1].mlp.gate.fisher.requires_grad_()
    with pytest.raises(RuntimeError, match=r"updates the basis of model\.layers\.1"):
        train_step(model, make_batch())


@pytest.mark.parametrize(
    ("model_type", "options", "settings", "name"),
    [
        ("qwen3_moe", {"bias_rate": 0.1}, {"target_modules": "all-linear"}, "gate"),
        ("glm4_moe", {"bias_rate": 0.1}, {"target_parameters": ["gate.weight"]}, "gate"),
        ("glm4_moe", {"balancer": QuantileBalancer(EXPERTS)}, {}, "gate"),
        ("qwen3_moe", {"takagi": make_takagi()}, {}, "gate"),
        ("granitemoe", {"bias_rate": 0.1}, {"modules_to_save": ["gate"]}, "router"),
    ],
)
def test_state_that_is_updated_is_saved_with_the_adapter_or_training_raises(
    model_type, options, settings, name, tmp_path
):
    model = add_lora(save_and_load_base(tmp_path / "base", model_type, **options), **settings)
    with pytest.raises(RuntimeError, match=rf'modules_to_save=\["{name}"\]'):
        train_step(model, make_batch())
    model = add_lora(load_model(tmp_path / "base"), modules_to_save=[name])
    before = {key: value.clone() for key, value in model.state_dict().items() if key.endswith(("bias", "ema"))}
    train_step(model, make_batch())
    assert any(not torch.equal(model.state_dict()[key], value) for key, value in before.items())
    model.save_pretrained(tmp_path / "adapter")
    loaded = load_adapter(load_model(tmp_path / "base"), tmp_path / "adapter")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_bias_that_is_frozen_needs_no_saving(tmp_path):
    trained = build_swapped_model(takagi=None, balancer=QuantileBalancer(EXPERTS))
    train_step(trained, make_batch())
    trained.save_pretrained(tmp_path / "base")
    swap_routers(base := load_model(tmp_path / "base"), bias_rate=0.0)
    train_step(model := add_lora(base), make_batch())
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(
        compute_logits(load_adapter(load_model(tmp_path / "base"), tmp_path / "adapter")), compute_logits(model)
    )


@pytest.mark.parametrize("kind", VARIANTS)
def test_an_adapter_loads_on_its_base_and_on_no_other(kind, tmp_path):
    train_step(
        model := add_adapter(kind, save_and_load_base(tmp_path / "base", fisher=make_calibrated_fisher(0))),
        make_batch(),
    )
    model.save_pretrained(tmp_path / "adapter")
    swap_routers(recalibrated := load_model(tmp_path / "base"), fisher=make_calibrated_fisher(1))
    for other in (
        build_small_model(),
        save_and_load_base(tmp_path / "other", fisher=make_calibrated_fisher(1)),
        recalibrated,
    ):
        with pytest.raises(ValueError, match=r"must (be|route as) the adapter's base"):
            load_adapter(other, tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"huggingface\.from_pretrained"):
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert torch.equal(
        compute_logits(load_adapter(load_model(tmp_path / "base"), tmp_path / "adapter")), compute_logits(model)
    )


def test_our_loader_finds_the_base_of_an_adapters_directory(tmp_path):
    train_step(model := add_lora(save_and_load_base(tmp_path / "base", fisher=make_calibrated_fisher(0))), make_batch())
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(compute_logits(load_model(tmp_path / "adapter")), compute_logits(model))


def test_an_adapter_that_updated_the_models_own_bias_is_an_original_adapter(tmp_path):
    build_small_model("glm4_moe").save_pretrained(tmp_path / "base")
    swap_routers(base := load_model(tmp_path / "base"), bias_rate=0.5)
    train_step(model := add_lora(base, modules_to_save=["gate"]), make_batch())
    model.save_pretrained(tmp_path / "adapter")
    expected = compute_logits(model)
    torch.testing.assert_close(
        compute_logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")), expected
    )
    with pytest.raises(ValueError, match="merge_and_unload"):
        to_stock(model)
    torch.testing.assert_close(compute_logits(to_stock(model.merge_and_unload())), expected)


def test_an_adapter_on_the_gates_weight_gets_the_losses():
    original, model = (
        add_lora(each(), target_parameters=["gate.weight"]) for each in (build_small_model, build_swapped_model)
    )
    for module in model.modules():
        module.training &= not isinstance(module, Takagi)  # its average would not be saved
    torch.autograd.backward([model(**make_batch()).loss, compute_expected_loss(original, make_batch())])
    assert any(".gate.lora_B" in name and gradient.any() for name, gradient in collect_gradients(model).items())
    assert_same_gradients(collect_gradients(model), collect_gradients(original))


def test_a_saved_router_is_recorded_and_replayed_as_one_layer():
    model = add_lora(build_swapped_model(takagi=None), modules_to_save=["gate"])
    indices = torch.rand(2, 7, 2, 12).topk(3).indices
    with replay_routing(model, indices), record_routing(model) as recorded:
        model(**make_batch())
    assert torch.equal(recorded.indices.long(), indices)


def test_evaluating_a_prefix_is_not_taken_for_generation():
    model = add_adapter("prefix", build_swapped_model()).eval()
    expected = model(**make_batch()).loss, router_stats(model)
    with torch.no_grad():
        torch.testing.assert_close((model(**make_batch()).loss, router_stats(model)), expected)
    assert [int(layer.counts.sum()) for layer in expected[1].values()] == [3 * 11] * 2


def test_a_bf16_base_does_not_round_the_bias_of_an_adapter(tmp_path):
    build_any_model("longcat_flash").bfloat16().save_pretrained(tmp_path / "base")
    swap_routers(base := load_model(tmp_path / "base"), bias_rate=1e-5)
    model = add_lora(base, target_modules=["o_proj"], modules_to_save=["router"])
    train_step(model, make_batch())
    model.save_pretrained(tmp_path / "adapter")
    actual = load_adapter(load_model(tmp_path / "base"), tmp_path / "adapter").state_dict()
    biases = {name: value for name, value in model.state_dict().items() if name.endswith("correction_bias")}
    assert any(not torch.equal(bias, bias.bfloat16().float()) for bias in biases.values())
    torch.testing.assert_close({name: actual[name] for name in biases}, biases, rtol=0, atol=0)
