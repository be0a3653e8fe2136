"""A swapped model is saved and loaded completely, and never as the original model where that would differ."""

import copy
import json
import pickle

import pytest
import torch
from huggingface_models import (
    EXPERTS,
    MODELS,
    build_small_model,
    build_vision_language_model,
    compute_logits,
    make_batch,
    make_takagi,
)
from original_routers import skip_on_older_transformers
from swapped_models import build_swapped_model, load_model, make_fisher, train_step
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, Qwen3MoeForCausalLM
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, model_type_to_module_name

from moe_fused import FisherRao, neutral_basis
from moe_fused.integrations.huggingface import aux_loss, from_pretrained, swap_routers, to_stock
from moe_fused.integrations.huggingface.models.registry import ROUTERS
from moe_fused.integrations.huggingface.swapping.saved_config import build_config_class, remove_load_guards

LOADER_PATTERN = r"moe_fused\.integrations\.huggingface\.from_pretrained"


@pytest.mark.parametrize("model_type", MODELS)
def test_a_trained_model_saves_and_loads_completely(model_type, device, tmp_path):
    model = build_swapped_model(model_type, device, fisher=make_fisher(learn=True), z_weight=0.01, bias_rate=0.01)
    train_step(model, make_batch(device))
    model.save_pretrained(tmp_path)
    loaded = load_model(tmp_path).to(device)
    assert type(loaded) is type(model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    for each in (model, loaded):
        train_step(each, make_batch(device, seed=1))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_the_state_stays_fp32_in_a_bf16_model_and_loads_into_another_head(tmp_path):
    model = build_swapped_model(fisher=make_fisher())
    train_step(model, make_batch())
    model.save_pretrained(tmp_path)
    gate = from_pretrained(AutoModel, tmp_path, dtype=torch.bfloat16).layers[1].mlp.gate
    assert gate.weight.dtype == torch.bfloat16
    torch.testing.assert_close(gate.takagi.ema, model.model.layers[1].mlp.gate.takagi.ema, rtol=0, atol=0)
    gate.fisher.reset_parameters()
    torch.testing.assert_close(gate.fisher.basis, make_fisher().basis, rtol=0, atol=0)


@pytest.mark.needs("accelerate")
def test_the_methods_work_with_an_offloaded_layer(tmp_path):
    model = build_swapped_model(fisher=make_fisher()).eval()
    model.save_pretrained(tmp_path / "swapped")
    build_small_model().save_pretrained(tmp_path / "original")
    parts = ("lm_head", "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb")
    offload = {"device_map": dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}, "offload_folder": tmp_path}
    swapped_late = AutoModelForCausalLM.from_pretrained(tmp_path / "original", **copy.deepcopy(offload))
    swap_routers(swapped_late, fisher=make_fisher(), takagi=make_takagi())
    for other in (swapped_late, from_pretrained(type(model), tmp_path / "swapped", **offload)):
        torch.testing.assert_close(other(**make_batch()).loss, model(**make_batch()).loss)


def test_an_original_checkpoint_loads_with_the_plain_swap(tmp_path):
    original = build_small_model("mixtral").eval()
    original.save_pretrained(tmp_path)
    loaded, report = from_pretrained(AutoModelForCausalLM, tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert type(loaded.model.layers[0].mlp.gate).__name__ == "FusedMixtralTopKRouter"
    actual, expected = (each(**make_batch(), output_router_logits=True).loss for each in (loaded, original))
    torch.testing.assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore:moe_fused=None")
def test_state_that_the_original_loader_dropped_is_reported(tmp_path):
    build_swapped_model(fisher=make_fisher()).save_pretrained(tmp_path / "whole")
    assert (
        json.loads((tmp_path / "whole/config.json").read_text())["moe_fused"]["balance_weight"] == make_takagi().weight
    )
    stripped = to_stock(build_swapped_model())
    stripped.config.moe_fused = json.loads((tmp_path / "whole/config.json").read_text())["moe_fused"]
    stripped.save_pretrained(tmp_path / "stripped")
    with pytest.raises(ValueError, match=r"lacks model\.layers\.0\.mlp\.gate\.fisher\.basis"):
        load_model(tmp_path / "stripped")
    assert not hasattr(load_model(tmp_path / "stripped", moe_fused=None).config, "moe_fused")


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_a_config_that_would_drop_the_saved_state_is_rejected(model_type, tmp_path):
    build_swapped_model(model_type, fisher=make_fisher()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"omits .*fisher\.basis and 5 more"):
        load_model(tmp_path, config=build_small_model(model_type).config)
    assert len(from_pretrained(AutoModel, tmp_path, num_hidden_layers=1).layers) == 1


def read_saved_config(directory):
    return json.loads((directory / "config.json").read_text())


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, Qwen3MoeForCausalLM])
@pytest.mark.parametrize("options", [{"fisher": make_fisher()}, {"bias_rate": 0.5}], ids=["projection", "bias"])
def test_only_our_loader_loads_a_model_that_routes_differently(options, loader, tmp_path):
    model = build_swapped_model(takagi=None, **options)
    train_step(model, make_batch())
    model.save_pretrained(tmp_path)
    for settings in ({}, {"experts_implementation": "moe_fused"}, {"moe_fused": None}):
        with pytest.raises(ValueError, match=LOADER_PATTERN):
            loader.from_pretrained(tmp_path, **settings)
    for settings in ({}, {"backend": "reference"}, {"config": AutoConfig.from_pretrained(tmp_path)}):
        loaded = from_pretrained(loader, tmp_path, **settings)
        assert torch.equal(compute_logits(loaded), compute_logits(model))
        assert loaded.config.to_diff_dict() == read_saved_config(tmp_path)
        assert loaded.config.hidden_act == "silu"
    with pytest.warns(UserWarning, match="will go to other experts.*to_stock"):
        original = from_pretrained(loader, tmp_path, moe_fused=None)
    assert not torch.allclose(compute_logits(original), compute_logits(model), atol=1e-3)
    assert "moe_fused" not in original.config.to_json_string().replace(str(tmp_path), "")


def test_the_load_guard_survives_copies_and_a_config_that_is_read_and_saved_again(tmp_path):
    model = pickle.loads(pickle.dumps(copy.deepcopy(build_swapped_model(fisher=make_fisher()))))
    model.save_pretrained(tmp_path)
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    with pytest.raises(KeyError, match=LOADER_PATTERN):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(compute_logits(load_model(tmp_path)), compute_logits(model))


def test_the_load_guards_are_removed_from_the_config_of_every_supported_model(tmp_path):
    model_names = {module.split(".")[2] for module, _ in ROUTERS}
    model_types = [model_type for model_type in CONFIG_MAPPING if model_type_to_module_name(model_type) in model_names]
    assert len(model_types) > 50
    for config in (AutoConfig.for_model(model_type) for model_type in model_types):
        config.moe_fused = {}
        config.save_pretrained(tmp_path / "plain")
        config.__class__ = build_config_class(original := type(config))
        config.save_pretrained(tmp_path / "marked")
        marked, plain = (
            original.from_dict(original.get_config_dict(tmp_path / name)[0]) for name in ("marked", "plain")
        )
        assert "from_pretrained" in marked.transformers_weights
        if getattr(plain, "output_gate_type", "") is None:  # which stands for this
            plain.output_gate_type = plain.hidden_act
        assert remove_load_guards(marked).to_dict() == plain.to_dict()


def test_a_program_that_relies_on_transformers_loader_for_the_settings_is_told_of_ours(tmp_path):
    build_swapped_model(z_weight=0.1).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(model.model.layers[0].mlp.gate).__module__.startswith("transformers.")
    for call in (swap_routers, aux_loss):
        with pytest.raises(ValueError, match=LOADER_PATTERN):
            call(model)


def test_remote_code_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="trust_remote_code must be omitted"):
        load_model(tmp_path, trust_remote_code=True)


@pytest.mark.parametrize("part", ["", "language_model"])
def test_routers_in_a_part_of_the_model_are_guarded_loaded_and_dropped(part, tmp_path):
    model = build_vision_language_model()
    swap_routers(model.get_submodule(part), fisher=make_fisher())
    model.save_pretrained(tmp_path)
    for loader in (AutoModel, type(model)):
        with pytest.raises((KeyError, ValueError), match=LOADER_PATTERN):
            loader.from_pretrained(tmp_path)
        torch.testing.assert_close(from_pretrained(loader, tmp_path).state_dict(), model.state_dict())
        with pytest.warns(UserWarning, match="moe_fused=None drops"):
            original = from_pretrained(loader, tmp_path, moe_fused=None)
        assert original.state_dict().keys() == build_vision_language_model().state_dict().keys()
        assert "moe_fused" not in original.config.to_json_string().replace(str(tmp_path), "")


def compute_loss(model):
    return model(**make_batch(), output_router_logits=True).loss


@pytest.mark.parametrize("auto", [AutoModelForCausalLM, AutoModelForImageTextToText])
def test_the_original_loss_is_off_in_use_and_keeps_its_coefficient_on_disk(auto, tmp_path):
    build = build_vision_language_model if auto is AutoModelForImageTextToText else build_small_model
    model = build(auto=auto, router_aux_loss_coef=0.25)
    with_original_loss, without = compute_loss(model), model(**make_batch()).loss
    assert with_original_loss > without + 0.1
    swap_routers(model, balance_weight=0.0)
    for _ in range(2):
        torch.testing.assert_close(compute_loss(model), without)
        model.save_pretrained(tmp_path)
        assert AutoConfig.from_pretrained(tmp_path).get_text_config().router_aux_loss_coef == 0.25
        model = from_pretrained(auto, tmp_path)
    swap_routers(model, balance_weight=None)
    torch.testing.assert_close(compute_loss(model), with_original_loss)
    assert "moe_fused" not in model.config.to_json_string().replace(str(tmp_path), "")


@pytest.mark.parametrize("options", [{"balance_weight": 0.5}, {"fisher": make_fisher()}], ids=["loss", "projection"])
def test_models_on_one_config_stay_as_each_was_built(options, tmp_path):
    first = build_small_model(router_aux_loss_coef=0.25)
    weights, expected = first.state_dict(), compute_loss(first)
    sibling = AutoModelForCausalLM.from_config(first.config)
    swap_routers(first, **options)
    later = AutoModelForCausalLM.from_config(first.config)
    for model in (sibling, later):
        model.load_state_dict(weights)
        torch.testing.assert_close(compute_loss(model), expected)
    for model in (sibling, to_stock(later)):
        model.save_pretrained(tmp_path)
        torch.testing.assert_close(compute_loss(load_model(tmp_path)), expected)
    first.save_pretrained(tmp_path)
    torch.testing.assert_close(compute_loss(load_model(tmp_path)), compute_loss(first))


def test_each_router_can_have_its_own_projection(tmp_path):
    model = build_small_model()
    ranks = dict(zip(swap_routers(model), (4, 7), strict=True))
    projections = {name: FisherRao(neutral_basis(EXPERTS, rank)) for name, rank in ranks.items()}
    with pytest.raises(ValueError, match=r"but it lacks model\.layers\.1\.mlp\.gate"):
        swap_routers(model, fisher=dict([*projections.items()][:1]))
    swap_routers(model, fisher=projections, balance_scope="sequence")
    model.save_pretrained(tmp_path)
    loaded = load_model(tmp_path)
    for name, projection in projections.items():
        assert torch.equal(loaded.get_submodule(name).fisher.basis, projection.basis)
    assert loaded(**make_batch()).loss == model.eval()(**make_batch()).loss
    assert from_pretrained(AutoModel, tmp_path).layers[1].mlp.gate.fisher.basis.shape == (EXPERTS, 7)


@pytest.mark.parametrize("model_type", ["inkling2", "minimax_m3_vl"])
def test_a_projection_on_a_text_backbone_that_cannot_guard_the_checkpoint_is_rejected(model_type):
    if model_type not in CONFIG_MAPPING:
        skip_on_older_transformers(model_type)
    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.for_model(model_type))
    with pytest.raises(ValueError, match="must be the outermost model"):
        swap_routers(model.language_model, fisher=FisherRao())
    swap_routers(model, fisher=FisherRao())
    assert "from_pretrained" in model.config.to_dict()["transformers_weights"]
