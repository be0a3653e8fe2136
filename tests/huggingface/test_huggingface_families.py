"""Every listed router class computes, once swapped, what it did."""

import copy
import re
from pathlib import Path

import pytest
import torch
from huggingface_models import CHECKPOINTING, COMMON, HIDDEN, assert_same_gradients, collect_gradients, make_batch
from more_models import MORE_MODELS, build_any_model
from original_routers import OTHER_SETTINGS, build_original_router, compute_dense_outputs, make_router_arguments
from swapped_models import load_model
from transformers import AutoConfig
from transformers.models.ernie4_5_vl_moe import Ernie4_5_VLMoeTextModel

from moe_fused import route, step
from moe_fused.integrations.huggingface import record_routing, replay_routing, swap_routers
from moe_fused.integrations.huggingface.models.accessors import (
    compute_router_logits,
    get_gate_weight,
    get_num_experts,
    get_route_settings,
    unpack_selection,
)
from moe_fused.integrations.huggingface.models.registry import FAMILIES, ROUTERS

EVERY_CLASS = [name for _, name in ROUTERS]
ONE_OF_EACH = [family.classes.split()[-1].split(".")[1] for family in FAMILIES.values()]


def make_swapped_copy(original, backend="auto"):
    swapped = copy.deepcopy(original)
    assert swap_routers(swapped, backend=backend) == [""]
    return swapped


def assert_same_routing(original, backend, device):
    hidden, grad_output = (
        torch.randn(24, HIDDEN, device=device),
        torch.randn(24, get_num_experts(original), device=device),
    )
    results = []
    for router in (make_swapped_copy(original, backend), original):
        leaf = hidden.clone().requires_grad_()
        formats, logits, weights = compute_dense_outputs(router, leaf)
        (weights * grad_output).sum().backward()
        results.append((formats, (logits, weights), collect_gradients(router) | {"hidden": leaf.grad}))
    actual, expected = results
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1])
    assert_same_gradients(actual[2], expected[2])


@pytest.mark.parametrize("class_name", EVERY_CLASS)
def test_every_listed_class_has_its_familys_arithmetic(class_name, device):
    no_groups = {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "expert_selection_fn": "sigmoid"}
    for changes in ({}, OTHER_SETTINGS, no_groups):
        assert_same_routing(build_original_router(class_name, device, **changes), "reference", device)


@pytest.mark.parametrize("class_name", ONE_OF_EACH)
def test_each_family_runs_on_the_kernels(class_name, device):
    assert_same_routing(build_original_router(class_name, device), "triton", device)


def test_axk2_may_have_no_groups(device):
    assert_same_routing(
        build_original_router("AXK2TopkRouter", device, n_group=None, topk_group=None), "reference", device
    )


@pytest.mark.parametrize("class_name", ONE_OF_EACH)
def test_a_single_expert_is_normalized_only_where_the_original_router_does_so(class_name, device):
    original = build_original_router(class_name, device, num_experts_per_tok=1)
    hidden = torch.randn(8, HIDDEN, device=device)
    torch.testing.assert_close(
        compute_dense_outputs(make_swapped_copy(original), hidden)[1:], compute_dense_outputs(original, hidden)[1:]
    )


@pytest.mark.parametrize("class_name", EVERY_CLASS)
def test_a_bf16_router_returns_the_original_dtypes_and_logits(class_name, device):
    original = build_original_router(class_name, device)
    if not class_name.startswith("Inkling2"):  # whose original forward pass needs its fp32 weight
        original.bfloat16()
    hidden = torch.randn(8, HIDDEN, device=device).bfloat16()
    actual, expected = (
        compute_dense_outputs(make_swapped_copy(original), hidden),
        compute_dense_outputs(original, hidden),
    )
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1])


@pytest.mark.parametrize(
    "class_name", ["DeepseekV3TopkRouter", "ErgoTopkRouter", "HunYuanMoEV1Gate", "MiniMaxM2TopKRouter"]
)
def test_an_fp32_gate_is_rounded_to_the_hidden_states_dtype_only_where_the_original_one_is(class_name, device):
    original = build_original_router(class_name, device)
    hidden = torch.randn(8, HIDDEN, device=device).bfloat16()
    torch.testing.assert_close(
        compute_dense_outputs(make_swapped_copy(original), hidden)[1:], compute_dense_outputs(original, hidden)[1:]
    )


@pytest.mark.parametrize("class_name", ONE_OF_EACH)
def test_route_selects_as_an_original_router_does_from_its_logits_and_settings(class_name, device):
    router = build_original_router(class_name, device)
    call = make_router_arguments(router, torch.randn(24, HIDDEN, device=device))
    logits = compute_router_logits(router, *call)
    assert logits.shape == (24, get_num_experts(router)) == (24, len(get_gate_weight(router)))
    selected = route(logits, **get_route_settings(router, *call)).indices
    assert torch.equal(selected.sort().values, unpack_selection(router, router(*call))[1].sort().values)


def test_a_floor_under_ernies_sum_of_weights_is_rejected_where_it_could_matter():
    with pytest.raises(ValueError, match=r"moe_norm_min must be at most 1e-06, .* got 0\.1"):
        swap_routers(build_original_router("Ernie4_5_MoeTopKRouter", moe_norm_min=0.1))


def test_the_docs_list_every_model_directory():
    model_names = {module.split(".")[2] for module, _ in ROUTERS}
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    rows = [line.split("|")[3] for line in page.splitlines() if line.startswith(tuple(f"| {x} |" for x in FAMILIES))]
    assert set(re.findall(r"`(\w+)`", "".join(rows))) == model_names
    assert f"{len(model_names)} model directories" in page


def compute_loss_and_logits(model, device):
    output = model(**make_batch(device))
    output.loss.backward()
    return output.loss, output.logits


@pytest.mark.parametrize("model_type", MORE_MODELS)
def test_an_entire_model_keeps_its_outputs_gradients_and_generated_tokens(model_type, device):
    original, swapped = build_any_model(model_type, device), build_any_model(model_type, device)
    swap_routers(swapped)
    torch.testing.assert_close(compute_loss_and_logits(swapped, device), compute_loss_and_logits(original, device))
    assert_same_gradients(collect_gradients(swapped), collect_gradients(original))
    assert list(swapped.state_dict()) == list(original.state_dict())
    prompt = {"input_ids": make_batch(device)["input_ids"][:1], "max_new_tokens": 2}
    assert torch.equal(swapped.eval().generate(**prompt), original.eval().generate(**prompt))


@pytest.mark.parametrize("model_type", MORE_MODELS)
def test_a_balancer_starts_from_the_models_own_bias_wherever_that_is_kept(model_type, device, tmp_path):
    original, swapped = build_any_model(model_type, device), build_any_model(model_type, device)
    names = swap_routers(swapped, bias_rate=0.5, z_weight=0.01)
    before = compute_loss_and_logits(swapped, device)[1]
    torch.testing.assert_close(before, original(**make_batch(device)).logits)
    step(swapped)
    assert all(swapped.get_submodule(name).balancer.bias.abs().max() > 0.25 for name in names)
    after = swapped.eval()(**make_batch(device)).logits
    assert not torch.allclose(after, before)
    swapped.save_pretrained(tmp_path)
    torch.testing.assert_close(load_model(tmp_path).to(device)(**make_batch(device)).logits, after)


@pytest.mark.parametrize("model_type", ["afmoe", "gemma4_text"])
def test_a_router_with_submodules_and_arguments_compiles_as_one_graph(model_type, device):
    torch.compiler.reset()
    model = build_any_model(model_type, device)
    router = model.get_submodule(swap_routers(model)[0])
    call = make_router_arguments(router, torch.randn(8, HIDDEN, device=device))
    torch.testing.assert_close(torch.compile(router, fullgraph=True, backend="eager")(*call), router(*call))


@pytest.mark.parametrize("model_type", ["afmoe", "gemma4_text", "jetmoe", "longcat_flash", "zaya"])
def test_a_model_replays_its_own_record_under_checkpointing(model_type, device):
    original, swapped = build_any_model(model_type, device), build_any_model(model_type, device)
    swap_routers(swapped)
    with record_routing(swapped) as recorded, torch.no_grad():
        swapped(**make_batch(device))
    if swapped.supports_gradient_checkpointing:
        getattr(swapped, f"{CHECKPOINTING}_enable")()
    with replay_routing(swapped, recorded.indices):
        actual = compute_loss_and_logits(swapped, device)
    torch.testing.assert_close(actual[0], compute_loss_and_logits(original, device)[0])
    assert_same_gradients(collect_gradients(swapped), collect_gradients(original))


def test_ernie_vl_takes_a_plain_swap_on_images_and_rejects_a_mask_on_a_part_of_the_batch():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
    sizes = {"moe_num_experts": 12, "moe_intermediate_size": [8, 8], "mlp_layer_types": ["sparse"] * 2}
    original = Ernie4_5_VLMoeTextModel(
        AutoConfig.for_model("ernie4_5_vl_moe_text", **COMMON, **sizes, rope_parameters=rope)
    )
    swapped, ids = copy.deepcopy(original), make_batch(lengths=(7,))["input_ids"]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "moe_mm_token_type_ids": ids % 2}
    assert len(swap_routers(swapped)) == 4
    torch.testing.assert_close(swapped(**inputs)[0], original(**inputs)[0])
    swap_routers(swapped, z_weight=0.1)
    with pytest.raises(ValueError, match="splits such a batch between two routers"):
        swapped(**inputs)
    inputs["moe_mm_token_type_ids"] = torch.zeros_like(ids)
    torch.testing.assert_close(swapped(**inputs)[0], original(**inputs)[0])
