"""A model whose config has the fused routers' settings, but that lacks those routers, raises."""

import copy

import pytest
import torch
from huggingface_models import build_small_model, build_vision_language_model, compute_logits, make_batch
from swapped_models import build_swapped_model, load_model, make_fisher
from transformers import AutoModel, AutoModelForCausalLM

from moe_fused.integrations.huggingface import swap_routers, to_stock

MESSAGE = r"config\.moe_fused has settings for swapped routers, but"
OPTIONS = [{"fisher": make_fisher()}, {"bias_rate": 0.1}, {"z_weight": 0.1}]


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def assert_raises_on_every_path(model, directory):
    files, prompt = read_files(directory), make_batch()["input_ids"][:1]
    for call in (
        lambda: model.train()(**make_batch()),
        lambda: model.eval().generate(prompt, max_new_tokens=2),
        lambda: model.save_pretrained(directory),
        lambda: model.save_pretrained(directory, state_dict={}),  # as Trainer does under ZeRO-3
    ):
        with pytest.raises(RuntimeError, match=MESSAGE):
            call()
    assert read_files(directory) == files


@pytest.mark.parametrize("options", OPTIONS[::2], ids=["projection", "loss"])
@pytest.mark.parametrize("layer_indices", [(0, 1), (1,)])
@pytest.mark.parametrize("replacement", ["original block", "other block"])
def test_a_model_whose_blocks_were_replaced_raises(replacement, layer_indices, options, tmp_path):
    model = build_swapped_model(takagi=None, **options)
    model(**make_batch())
    model.save_pretrained(tmp_path)
    for index in layer_indices:
        original_block = build_small_model().model.layers[index].mlp
        model.model.layers[index].mlp = original_block if replacement == "original block" else torch.nn.Identity()
    assert_raises_on_every_path(model, tmp_path)


@pytest.mark.needs("deepspeed")
def test_a_model_that_deepspeeds_autoep_has_converted_raises(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    from deepspeed.module_inject.auto_ep import AutoEP
    from deepspeed.module_inject.auto_ep_config import parse_autoep_config

    model = build_swapped_model(fisher=make_fisher())
    model.save_pretrained(tmp_path)
    converter = AutoEP(model, parse_autoep_config({"enabled": True, "autoep_size": 1}))
    for layer_spec in converter.ep_parser():  # what `deepspeed.initialize` runs
        converter._replace_moe_layer_without_retarget(layer_spec, ep_size=1, ep_rank=0)
    assert type(model.model.layers[0].mlp).__name__ == "AutoEPMoELayer"
    assert_raises_on_every_path(model, tmp_path)


def test_removing_a_layer_is_not_an_error(tmp_path):
    model = build_swapped_model(fisher=make_fisher())
    del model.model.layers[1]
    model.config.num_hidden_layers = 1
    model.save_pretrained(tmp_path)
    assert torch.equal(compute_logits(load_model(tmp_path)), compute_logits(model))


@pytest.mark.parametrize("options", OPTIONS, ids=["projection", "bias", "loss"])
@pytest.mark.parametrize("get_config", [lambda config: config, copy.deepcopy], ids=["shared", "copied"])
def test_a_model_built_from_a_swapped_config_saves_only_after_to_stock(get_config, options, tmp_path):
    swapped = build_swapped_model(takagi=None, **options)
    model = AutoModelForCausalLM.from_config(get_config(swapped.config))
    with pytest.raises(RuntimeError, match=MESSAGE + r".*to_stock\(model\)"):
        model.save_pretrained(tmp_path)
    assert not read_files(tmp_path)
    to_stock(model).save_pretrained(tmp_path)
    assert torch.equal(compute_logits(AutoModelForCausalLM.from_pretrained(tmp_path)), compute_logits(model))
    swapped.config.save_pretrained(tmp_path)
    assert b"moe_fused" in read_files(tmp_path)["config.json"]


def test_settings_in_only_a_sub_config_are_not_saved_by_a_model_without_the_routers(tmp_path):
    swapped = build_vision_language_model()
    swap_routers(swapped.language_model, fisher=make_fisher())
    model = AutoModel.from_config(swapped.config)
    model.save_pretrained(tmp_path)
    assert b"moe_fused" not in read_files(tmp_path)["config.json"]
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_a_config_saved_by_another_models_override_keeps_its_settings_and_guard(tmp_path):
    teacher, student = build_swapped_model(fisher=make_fisher()), build_small_model()

    class Student(type(student)):
        def save_pretrained(self, directory):
            teacher.config.save_pretrained(directory)

    student.__class__ = Student
    student.save_pretrained(tmp_path / "by student")
    teacher.config.save_pretrained(tmp_path / "alone")
    assert read_files(tmp_path / "by student") == read_files(tmp_path / "alone")
    assert b"transformers_weights" in read_files(tmp_path / "alone")["config.json"]
