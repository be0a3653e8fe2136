"""`calibrated_fisher` gives each router the `span_basis` of its own distributions."""

import pytest
import torch
from huggingface_models import EXPERTS, make_batch
from integration_helpers import run_snippets
from more_models import build_any_model
from transformers import AutoModelForCausalLM

from moe_fused import FisherRao, neutral_basis, span_basis
from moe_fused.integrations.huggingface import calibrated_fisher, swap_routers

BATCHES = [make_batch(lengths=(9, 4, 7), width=9), make_batch(lengths=(3, 8), width=11, seed=1)]


def compute_softmax(outputs):
    return outputs[0].softmax(-1)


def compute_sigmoid(outputs):
    return outputs[0].sigmoid() / outputs[0].sigmoid().sum(-1, keepdim=True)


DISTRIBUTIONS = {
    "qwen3_moe": compute_softmax,
    "deepseek_v3": compute_sigmoid,
    "afmoe": compute_sigmoid,
    "gemma4_text": lambda outputs: outputs[0],
    "llama4_text": lambda outputs: compute_sigmoid(outputs[1:]),
}


def compute_projector(basis):
    return basis @ basis.T


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("model_type", DISTRIBUTIONS)
def test_each_basis_spans_its_routers_distributions_on_the_active_tokens(model_type, swap, device):
    model, original = build_any_model(model_type, device), build_any_model(model_type).eval()
    if swap:
        swap_routers(model, z_weight=0.1)
    actual = calibrated_fisher(model, iter(BATCHES), rank=5)
    captured = {name: [] for name in actual}
    for name, outputs in captured.items():
        original.get_submodule(name).register_forward_hook(lambda *call, outputs=outputs: outputs.append(call[2]))
    for inputs in BATCHES:
        for row in inputs["input_ids"]:
            original(row[row != 0][None])
    assert len(actual) == 2
    for name, outputs in captured.items():
        expected = span_basis(torch.cat([*map(DISTRIBUTIONS[model_type], outputs)]), 5)
        torch.testing.assert_close(
            compute_projector(actual[name].basis), compute_projector(expected), atol=1e-4, rtol=0
        )


def test_the_calibrated_projection_changes_a_model_less_than_a_neutral_one():
    def measure_change(fisher):
        model = build_any_model("qwen3_moe")
        swap_routers(model, fisher=fisher)
        return (model(**BATCHES[0]).logits - original(**BATCHES[0]).logits)[BATCHES[0]["attention_mask"].bool()].norm()

    original = build_any_model("qwen3_moe")
    assert measure_change(calibrated_fisher(original, BATCHES, EXPERTS)) < 1e-3
    assert measure_change(calibrated_fisher(original, BATCHES, 9)) < measure_change(
        FisherRao(neutral_basis(EXPERTS, 9))
    )


def test_the_model_is_left_as_it_was_also_after_an_error():
    model = build_any_model("deepseek_v3", attention_dropout=0.5)
    swap_routers(model, bias_rate=0.1)
    model.model.layers[0].eval()

    def capture_state():
        modules = [(module.training, len(module._forward_hooks)) for module in model.model.layers.modules()]
        return modules, [x.tolist() for x in (*model.state_dict().values(), torch.get_rng_state())]

    before = capture_state()
    assert all(fisher.learn for fisher in calibrated_fisher(model, BATCHES, 4, learn=True).values())
    with pytest.raises(TypeError, match="batches must contain dictionaries of the model's inputs, got a str"):
        calibrated_fisher(model, BATCHES[0], 4)
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    assert capture_state() == before


@pytest.mark.parametrize(
    ("batches", "rank", "message"),
    [
        (BATCHES, EXPERTS + 1, "rank must be from 1 to 12, got 13"),
        ([], 4, "none reached model.layers.0.mlp.gate"),
        ([make_batch(lengths=(3,))], 4, r"layers.0.mlp.gate needs more tokens, or a lower rank: .* span 3 dimensions"),
        ([{"text": "a"}], 4, r"each batch must contain input_ids or inputs_embeds, got \['text'\]"),
        ([{"inputs_embeds": torch.full((1, 8, 16), torch.nan)}], 4, "computes logits that are NaN"),
    ],
)
def test_bad_input_is_named(batches, rank, message):
    with pytest.raises(ValueError, match=message):
        calibrated_fisher(build_any_model("qwen3_moe"), batches, rank)


def test_the_examples_of_the_models_page_run(monkeypatch):
    def load(name, **settings):
        return build_any_model("qwen3_moe", num_experts=128, **settings)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", load)
    model = run_snippets("models.md", batches=[make_batch(lengths=(64, 64, 50), width=64)])["model"]
    assert model.get_experts_implementation() == {"": "moe_fused"}
    assert model.model.layers[1].mlp.gate.fisher.basis.shape == (128, 96)
    assert model(**make_batch()).loss.isfinite()
