"""Files that released versions wrote load completely, and resume training with that version's results.

Never regenerate these fixtures. Each model took three steps of `train` and was saved, with its routers' tensors and the
losses and tensors that its version reached in two more steps.
"""

import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from small_moe import assert_close, assert_same_bits, batch
from torch import nn
from transformers import AutoModelForCausalLM

from moe_fused import BiasBalancer, FisherRao, Groups, Router, Takagi, route, track
from moe_fused.integrations.huggingface import from_pretrained
from moe_fused.ties import GateTie, ParentTie

FIXTURES = Path(__file__).parents[1] / "fixtures"
PICKLES = {"0.1.0": FIXTURES / "modules.pt", "0.2.0": FIXTURES / "0.2.0/modules.pt"}
EXPECTED = {"0.1.0": FIXTURES / "expected.safetensors", "0.2.0": FIXTURES / "0.2.0/modules.safetensors"}
PICKLED_CLASSES = [Router, FisherRao, Takagi, BiasBalancer, GateTie, ParentTie, Groups, nn.ModuleDict, nn.Linear]


def train(model, compute_loss, seeds):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
    track(model, optimizer)
    for seed in seeds:
        optimizer.zero_grad()
        losses.append(compute_loss(seed))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def assert_loads_and_resumes(version, name, model, compute_loss, part=""):
    stored = load_file(EXPECTED[version])

    def select_stored(prefix):
        return {key.removeprefix(prefix): value for key, value in stored.items() if key.startswith(prefix)}

    def get_tensors():
        return {key: value for key, value in model.state_dict().items() if part in key}

    assert_same_bits(get_tensors(), select_stored(f"{name}.saved."))
    assert_close(train(model, compute_loss, range(3, 5)), stored[f"{name}.losses"])
    assert_close(get_tensors(), select_stored(f"{name}.trained."))


@pytest.mark.parametrize(
    ("version", "name"),
    [("0.1.0", "fixed"), *((version, name) for version in PICKLES for name in ("router", "modules"))],
)
def test_a_released_pickle_loads_and_resumes(version, name):
    """Two routers that together contain every kind of tensor, and the three modules beside a plain gate."""
    with torch.serialization.safe_globals(PICKLED_CLASSES):
        model = torch.load(PICKLES[version], weights_only=True)[name]
    assert_same_bits(copy.deepcopy(model).state_dict(), model.state_dict())

    def compute_loss(seed):
        if name == "modules":
            out = route(model.gate(batch(seed)), 2, fisher=model.fisher, takagi=model.takagi, bias=model.balancer)
        else:
            out = model(batch(seed))
        return out.weights.square().sum() + out.aux_loss

    assert_loads_and_resumes(version, name, model, compute_loss)


@pytest.mark.parametrize("name", ["qwen3_moe", "glm4_moe"])
def test_a_released_save_pretrained_directory_loads_and_resumes(name):
    """Both methods and a bias, which is an added tensor in Qwen3 and the model's own in GLM-4."""
    model = from_pretrained(AutoModelForCausalLM, FIXTURES / name).train()

    def compute_loss(seed):
        ids = torch.randint(2, 32, (2, 7), generator=torch.Generator().manual_seed(seed))
        return model(ids, labels=ids).loss

    assert_loads_and_resumes("0.1.0", name, model, compute_loss, ".gate.")
