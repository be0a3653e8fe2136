"""Files that version 0.3.0 saved load completely and resume training. Never regenerate these fixtures.

Each model was saved after three steps of `train`. `expected.safetensors` contains its tensors at that point, its output
on the batch with seed 9, and the losses and tensors of two more steps, all computed by version 0.3.0.
"""

from pathlib import Path

import huggingface_models
import pytest
import torch
from original_routers import IS_OLDER_RELEASE
from safetensors.torch import load_file
from small_moe import assert_close, assert_same_bits, batch
from transformers import AutoModelForCausalLM

from moe_fused import step, track
from moe_fused.integrations.huggingface import from_pretrained, load_adapter

FIXTURES = Path(__file__).parents[1] / "fixtures/0.3.0"
EXPECTED = load_file(FIXTURES / "expected.safetensors")


def get_expected(prefix):
    return {key.removeprefix(prefix): value for key, value in EXPECTED.items() if key.startswith(prefix)}


def get_router_state(model):
    return {key: value for key, value in model.state_dict().items() if ".gate." in key}


def train(model, compute_loss):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
    track(model.train(), optimizer)
    for seed in (3, 4):
        optimizer.zero_grad()
        losses.append(compute_loss(model, seed))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def compute_layer_loss(layer, seed):
    output, routing = layer(batch(seed))
    return output.square().mean() + routing.aux_loss


def compute_model_loss(model, seed):
    return model(**huggingface_models.make_batch(seed=seed)).loss


@torch.no_grad()
def load_and_check_layer(name):
    layer = torch.load(FIXTURES / "layers.pt", weights_only=False)[name]
    assert_same_bits(layer.state_dict(), get_expected(f"{name}.saved."))
    assert_close(layer(batch(9))[0], EXPECTED[f"{name}.output"])
    return layer


@torch.no_grad()
def check_model(model, name):
    assert_same_bits(get_router_state(model), get_expected(f"{name}.saved."))
    output = model.eval()(**huggingface_models.make_batch(seed=9))
    assert_close((output.logits, output.loss), (EXPECTED[f"{name}.output"], EXPECTED[f"{name}.loss"]))


def test_pickled_layer_with_both_methods_and_a_shared_expert_resumes_training():
    layer = load_and_check_layer("bias")
    assert_close(train(layer, compute_layer_loss), EXPECTED["bias.losses"])
    assert_close(layer.state_dict(), get_expected("bias.trained."))


def test_pickled_layer_with_a_quantile_balancer_resumes_balancing():
    """The updated bias depends on the histogram's bins, so the load is checked instead of stored values."""
    layer = load_and_check_layer("quantile")
    tokens = batch(0, 900) + 1  # the shift gives some experts a higher mean logit
    track(layer)
    peak_counts = []
    for _ in range(4):
        output, routing = layer(tokens)
        output.sum().backward()
        step(layer)
        peak_counts.append(routing.counts.max().item())
    assert peak_counts[-1] < 1.15 * (900 * 2 / 9) < peak_counts[0]


@pytest.mark.needs("kernels")  # transformers' own modules refer to that package in this pickle
@pytest.mark.skipif(IS_OLDER_RELEASE, reason="the pickle contains the modules of transformers 5.27")
def test_pickled_swapped_model_resumes_training_and_saves(tmp_path):
    model = torch.load(FIXTURES / "swapped.pt", weights_only=False)
    check_model(model, "swapped")
    model.save_pretrained(tmp_path)
    check_model(from_pretrained(AutoModelForCausalLM, tmp_path), "swapped")
    assert_close(train(model, compute_model_loss), EXPECTED["swapped.losses"])
    assert_close(get_router_state(model), get_expected("swapped.trained."))


def test_save_pretrained_directory_resumes_training():
    model = from_pretrained(AutoModelForCausalLM, FIXTURES / "base")
    check_model(model, "swapped")
    assert_close(train(model, compute_model_loss), EXPECTED["swapped.losses"])
    assert_close(get_router_state(model), get_expected("swapped.trained."))


@pytest.mark.needs("peft")
def test_adapter_loads_on_its_base(monkeypatch):
    monkeypatch.chdir(FIXTURES)  # the adapter names its base by a relative path
    check_model(load_adapter(from_pretrained(AutoModelForCausalLM, "base"), "adapter"), "adapter")
