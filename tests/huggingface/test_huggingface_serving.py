"""`to_stock`, and what a saved model is to a process that lacks this package."""

import copy
import subprocess
import sys
import warnings

import pytest
import torch
from huggingface_models import EXPERTS, build_small_model, compute_logits, make_batch, make_takagi
from more_models import BIASES, build_any_model
from swapped_models import build_swapped_model, load_model, make_fisher, train_step
from transformers import AutoModelForCausalLM

from moe_fused import FisherRao, QuantileBalancer, step, track
from moe_fused.integrations.huggingface import swap_routers, to_stock
from moe_fused.integrations.huggingface.routers.added_bias import get_model_bias

# GLM-4's bias is updated in place. The others keep theirs in the block, in a parameter or in a submodule.
WITH_A_BIAS = ["glm4_moe", "afmoe", "ernie4_5_moe", "hy_v3", "laguna", "lfm2_moe", "minimax_m2", "zaya"]


def build_trained_model(model_type, **options):
    model = build_any_model(model_type)
    swap_routers(model, **options)
    train_step(model, make_batch())
    return model


def describe_structure(model):
    """Each module's class, the names of its attributes, and its number of hooks."""
    return [
        (type(each), sorted(vars(each)), list(each._modules), len(each._forward_hooks | each._forward_pre_hooks))
        for each in model.modules()
    ]


@pytest.mark.parametrize("model_type", WITH_A_BIAS)
@pytest.mark.parametrize("kind", ["sign", "quantile"])
def test_the_original_model_has_the_trained_bias_and_no_added_members(kind, model_type):
    original = build_any_model(model_type)
    experts = EXPERTS + (model_type == "zaya")  # and its logit for skipping
    balancer = {"bias_rate": 0.3} if kind == "sign" else {"balancer": QuantileBalancer(experts)}
    model = build_trained_model(model_type, z_weight=0.01, balance_weight=0.01, **balancer)
    expected, weights = compute_logits(model), copy.deepcopy(model.state_dict())
    assert to_stock(model) is model
    torch.testing.assert_close(compute_logits(model), expected)
    assert describe_structure(model) == describe_structure(original)
    assert model.config.to_dict() == original.config.to_dict()
    assert model.state_dict().keys() == original.state_dict().keys()
    if model_type != "glm4_moe":  # the bias mattered
        original.load_state_dict(weights, strict=False)
        assert not torch.allclose(compute_logits(original), expected, atol=1e-4)


def test_a_bias_is_not_rounded_into_a_16_bit_model():
    model = build_trained_model("minimax_m2", bias_rate=1e-4).bfloat16()
    block = model.model.layers[0].mlp
    expected = block.e_score_correction_bias.float() + block.gate.balancer.bias
    to_stock(model)
    assert torch.equal(block.e_score_correction_bias, expected)


def test_the_original_loss_is_back_and_the_model_can_be_swapped_again():
    model, original = (
        to_stock(build_swapped_model(bias_rate=0.1)),
        build_small_model(),
    )  # a bias that is still 0 is dropped
    torch.testing.assert_close(*(each(**make_batch(), output_router_logits=True).loss for each in (model, original)))
    swap_routers(model, takagi=make_takagi())
    torch.testing.assert_close(model(**make_batch()).loss, build_swapped_model()(**make_batch()).loss)


@pytest.mark.parametrize("undo", [to_stock, lambda inner: swap_routers(inner, takagi=None)])
def test_the_original_loss_is_back_where_only_the_inner_model_is_changed(undo):
    model, original = build_swapped_model(), build_small_model()
    undo(model.model)
    torch.testing.assert_close(*(each(**make_batch(), output_router_logits=True).loss for each in (model, original)))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"fisher": make_fisher()}, "has a projection"), ({"bias_rate": 0.1}, "has a trained bias")],
)
def test_a_model_that_would_route_differently_is_rejected_and_left_as_it_was(options, message):
    model = build_trained_model("qwen3_moe", **options)
    before = describe_structure(model), model.config.to_dict(), compute_logits(model).tolist()
    with pytest.raises(ValueError, match=message):
        to_stock(model)
    assert (describe_structure(model), model.config.to_dict(), compute_logits(model).tolist()) == before


def test_a_bias_that_is_not_in_memory_is_rejected():
    model = build_trained_model("laguna", bias_rate=0.1)
    first, last = (layer.mlp.gate for layer in model.model.layers)
    before = first.e_score_correction_bias.clone()
    last.e_score_correction_bias = torch.nn.Parameter(torch.empty(EXPERTS, device="meta"))
    for call in (to_stock, lambda model: swap_routers(model, balancer=QuantileBalancer(EXPERTS))):
        with pytest.raises(ValueError, match="sharded, offloaded or not yet loaded"):
            call(model)
    assert torch.equal(first.e_score_correction_bias, before)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("glm4_moe", {"fisher": FisherRao()}, "a projection"),
        ("mixtral", {"bias_rate": 0.1}, "a bias"),
        ("qwen3_moe", {"balancer": QuantileBalancer(EXPERTS)}, "a bias"),
        ("qwen3_moe", {"takagi": make_takagi(), "z_weight": 0.1}, None),
        ("glm4_moe", {"bias_rate": 0.1}, None),
        ("minimax_m2", {"bias_rate": 0.1}, None),
    ],
)
def test_a_setting_that_no_engine_can_serve_is_announced_once(model_type, options, message):
    model = build_any_model(model_type)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            swap_routers(model, **options)
    messages = [str(warning.message) for warning in caught if "no serving engine" in str(warning.message)]
    assert [message in each for each in messages] == [True] * (message is not None)


LOAD_WITHOUT_PACKAGE = """
import pathlib, sys, torch, transformers

sys.modules["moe_fused"] = None  # so that importing it fails
for directory in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True)
    except ValueError as error:
        print(directory.name, "names our loader" if "huggingface.from_pretrained" in str(error) else error)
        continue
    inputs, expected = torch.load(directory / "expected.pt")
    torch.testing.assert_close(model(**inputs).logits, expected)
    print(directory.name, "has unexpected tensors" if any(report.values()) else "is original")
"""


def test_each_row_of_the_docs_table_holds_in_a_process_without_this_package(tmp_path):
    rows = {
        "losses is original": build_trained_model("mixtral", z_weight=0.1, balance_weight=0.1),
        "own-bias is original": build_trained_model("glm4_moe", balancer=QuantileBalancer(EXPERTS)),
        "takagi has unexpected tensors": build_trained_model("mixtral", takagi=make_takagi()),
        "takagi-to_stock is original": build_trained_model("mixtral", takagi=make_takagi()),
        "block-bias names our loader": build_trained_model("minimax_m2", bias_rate=0.3),
        "block-bias-to_stock is original": build_trained_model("minimax_m2", bias_rate=0.3, takagi=make_takagi()),
        "no-bias names our loader": build_trained_model("gpt_oss", bias_rate=0.3),
        "projection names our loader": build_trained_model("llama4_text", fisher=FisherRao()),
    }
    for row, model in rows.items():
        directory, expected = tmp_path / row.split()[0], compute_logits(model)
        (to_stock(model) if "to_stock" in row else model).save_pretrained(directory)
        torch.save((make_batch(), expected), directory / "expected.pt")
        if "to_stock" in row:
            assert not [file for file in directory.iterdir() if b"moe_fused" in file.read_bytes()]
    printed = subprocess.run(
        [sys.executable, "-c", LOAD_WITHOUT_PACKAGE, tmp_path], capture_output=True, text=True, check=True
    )
    assert {line for line in printed.stdout.splitlines() if not line.startswith("[")} == rows.keys()  # DeepSpeed logs


def train_bf16_bias(model_type, initial_bias):
    """Ten steps at rate 0.001 with frozen weights. Return the model, and its first router's name and total bias."""
    model = build_any_model(model_type).bfloat16()
    for name, tensor in model.state_dict().items():
        if name.endswith(BIASES):
            tensor.copy_(initial_bias(tensor.numel()).view_as(tensor))
    name = swap_routers(model, bias_rate=0.001)[0]
    track(model)
    for _ in range(10):
        model.train()(**make_batch()).loss.backward()
        step(model)
    router = model.get_submodule(name)
    added_bias = router.balancer.bias if router.has_added_bias else 0
    return model, name, get_model_bias(model, name).float() + added_bias


@pytest.mark.parametrize("model_type", [*WITH_A_BIAS, "longcat_flash"])
def test_the_trained_bias_of_a_bf16_model_survives_transformers_loader(model_type, tmp_path):
    model, name, trained_bias = train_bf16_bias(model_type, lambda size: torch.full((size,), 5.0))
    assert trained_bias.max() - trained_bias.min() > 0.005
    to_stock(model).save_pretrained(tmp_path)
    loaded_bias = get_model_bias(AutoModelForCausalLM.from_pretrained(tmp_path), name).float()
    # A constant offset does not change the selection.
    torch.testing.assert_close(loaded_bias - loaded_bias.mean(), trained_bias - trained_bias.mean(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("model_type", ["minimax_m2", "longcat_flash"])
def test_a_bias_that_bf16_cannot_represent_is_saved_only_for_our_loader(model_type, tmp_path):
    model, _, _ = train_bf16_bias(model_type, lambda size: torch.linspace(0, 8, size))
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"would round its bias to torch\.bfloat16"):
        to_stock(model)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"huggingface\.from_pretrained"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(load_model(tmp_path).state_dict(), state, rtol=0, atol=0, check_dtype=False)
