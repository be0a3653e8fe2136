"""What version 0.2.0 saved of swapped models loads completely. Never write these fixtures again.

`expected.safetensors` holds each model's routers' tensors, and its output and loss on `make_batch(seed=9)`, in that
version.
"""

import shutil
from pathlib import Path

import pytest
import torch
from huggingface_models import build_small_model, make_batch
from original_routers import IS_OLDER_RELEASE
from safetensors.torch import load_file
from swapped_models import build_swapped_model, drop_labels, load_model, make_fisher, train_step
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from moe_fused.integrations.huggingface import from_pretrained, load_adapter, swap_routers

FIXTURES = Path(__file__).parents[1] / "fixtures/0.2.0"
EXPECTED = load_file(FIXTURES / "expected.safetensors")


def assert_matches_fixture(model, name):
    state = {f"{name}.state.{key}": value for key, value in model.state_dict().items() if ".gate." in key}
    expected = {key: value for key, value in EXPECTED.items() if key.startswith(f"{name}.state.")}
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    if name == "part":
        torch.testing.assert_close(model(**drop_labels(make_batch(seed=9)))[0], EXPECTED["part.output"])
        return
    output = model.eval()(**make_batch(seed=9), output_router_logits=True if name == "projection" else None)
    torch.testing.assert_close((output.logits, output.loss), (EXPECTED[f"{name}.output"], EXPECTED[f"{name}.loss"]))


@pytest.mark.parametrize("name", ["projection", "added_bias", "part"])
def test_a_guarded_directory_loads_and_is_guarded_when_saved_again(name, tmp_path):
    auto = AutoModel if name == "part" else AutoModelForCausalLM
    model = from_pretrained(auto, FIXTURES / name)
    assert_matches_fixture(model, name)
    assert_matches_fixture(from_pretrained(type(model), FIXTURES / name, experts_implementation="eager"), name)
    model.save_pretrained(tmp_path)
    assert_matches_fixture(from_pretrained(auto, tmp_path), name)
    for directory in (FIXTURES / name, tmp_path):
        with pytest.raises(ValueError, match=r"moe_fused\.integrations\.huggingface"):
            auto.from_pretrained(directory)


@pytest.mark.needs("peft")
@pytest.mark.parametrize("name", ["adapter", "adapter_with_routers"])
def test_an_adapter_loads_on_a_base_with_its_settings(name, tmp_path):
    model = load_adapter(load_model(shutil.copytree(FIXTURES / "projection", tmp_path / "moved")), FIXTURES / name)
    assert_matches_fixture(model, name)
    assert model.peft_config["default"].task_type == "CAUSAL_LM"
    for base in (build_small_model(), build_swapped_model(fisher=make_fisher())):
        with pytest.raises(ValueError, match=r"trained on moe_fused routers with .* but the base model has"):
            load_adapter(base, FIXTURES / name)


@pytest.mark.needs("kernels")  # which transformers' own modules name in this pickle
@pytest.mark.skipif(IS_OLDER_RELEASE, reason="it holds the modules of transformers 5.27")
def test_a_pickle_loads_trains_on_and_saves(tmp_path):
    model, loaded = torch.load(FIXTURES / "swapped.pt", weights_only=False), load_model(FIXTURES / "projection")
    assert_matches_fixture(model, "projection")
    model.save_pretrained(tmp_path / "as it was")
    assert_matches_fixture(load_model(tmp_path / "as it was"), "projection")

    swap_routers(model)  # which brings its config up to date
    assert_matches_fixture(model, "projection")
    model.save_pretrained(tmp_path / "upgraded")
    config = AutoConfig.from_pretrained(tmp_path / "upgraded")
    assert config.router_aux_loss_coef == 0.25 and "from_pretrained" in config.transformers_weights
    for each in (model, loaded):
        train_step(each, make_batch())
    torch.testing.assert_close(model.state_dict(), loaded.state_dict())
