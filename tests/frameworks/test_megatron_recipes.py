"""The recipes in the docs' table, and quantile balancing, hash layers, flex dispatchers, diagnostics and MTP."""

from types import SimpleNamespace

import pytest
import torch
from megatron_recipes import (
    GLOBAL_BATCH,
    HASH,
    QUANTILES,
    RECIPES,
    VOCABULARY,
    assert_trains_as_megatron,
    enable_compact_indices,
    make_bias_options,
    make_flex_options,
    make_loss_options,
    to_routing_map,
)
from megatron_routers import (
    BATCH,
    EXPERTS,
    LENGTH,
    assert_results_close,
    get_logged_losses,
    make_inputs,
    make_router,
    patch_current_device,
    run_router,
    single_rank,  # noqa: F401
    start_logging,
)
from recipe_tables import read_documented_recipes
from torch.utils.checkpoint import checkpoint

# isort: split
from megatron.core.tensor_observation import capture_tensor_observations
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction

from moe_fused import FisherRao, Takagi, neutral_basis
from moe_fused.integrations.megatron import FusedTopKRouter


def test_the_docs_list_the_recipes_that_are_tested():
    assert read_documented_recipes("megatron.md") == list(RECIPES)


@pytest.mark.parametrize(("backend", "sequences"), [("triton", 1), ("reference", 2)])
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_as_with_megatrons_router(name, backend, sequences, device):
    for options, late_options in RECIPES[name]:
        assert_trains_as_megatron(options, late_options, device, backend, sequences)


@pytest.mark.parametrize("name", ["DeepSeek V3", "Qwen3-Next, Qwen3.5", "Kimi K3"])
def test_recomputed_micro_batches_in_a_pipelines_order_are_counted_once(name, backend, device):
    results = []
    for cls, arguments in ((FusedTopKRouter, {"backend": backend}), (TopKRouter, {})):
        router = make_router(cls, device, RECIPES[name][0][0], **arguments)
        batches = [make_inputs(device, False, seed, sequences=1) for seed in range(3)]
        start_logging(device, loss_scale=1e4)
        with patch_current_device(device):
            # As Megatron's own checkpoint does, this one runs the first pass without gradients.
            outputs = [checkpoint(router.routing, x.requires_grad_(), use_reentrant=True)[0] for x, *_ in batches]
            for weights, (_, grad_output, _) in zip(outputs, batches, strict=True):
                weights.backward(grad_output)
        results.append(([x.grad for x, *_ in batches], dict(router.named_buffers()), get_logged_losses()))
    torch.testing.assert_close(*results)


def test_quantiles_of_each_micro_batch_train_as_with_megatrons_router(backend, device):
    assert_trains_as_megatron(QUANTILES, make_flex_options(), device, backend, sequences=2)


@pytest.mark.parametrize(
    ("late_options", "dtype"),
    [
        (make_flex_options("deepep"), torch.int64),
        (make_flex_options("hybridep"), torch.int16),
        (make_flex_options("hybridep") | {"moe_hybridep_routing_map_mode": "bool"}, torch.bool),
        (make_flex_options("deepep") | {"moe_router_fusion": False}, torch.bool),
        ({"moe_virtual_expert_load_balance": True}, torch.int64),
    ],
)
def test_a_flex_dispatcher_gets_the_selection_in_its_expected_format(late_options, dtype, backend, device):
    logits = make_inputs(device, False)[0]
    with enable_compact_indices():
        weights, selection = make_router(FusedTopKRouter, device, {}, late_options, backend=backend).routing(logits)
    expected, routing_map = make_router(TopKRouter, device, {}).routing(logits)
    assert selection.dtype == dtype and torch.equal(to_routing_map(selection), routing_map)
    is_compact = "moe_virtual_expert_load_balance" in late_options
    torch.testing.assert_close(weights, expected.gather(1, selection) if is_compact else expected)


def test_the_histogram_excludes_padding(backend, device):
    fused = make_router(FusedTopKRouter, device, QUANTILES | GLOBAL_BATCH, backend=backend)
    original = make_router(TopKRouter, device, QUANTILES | GLOBAL_BATCH)
    logits, grad_output, padding = make_inputs(device, True)
    run_router(fused, logits, grad_output, padding)
    run_router(original, logits[~padding][:, None], grad_output[~padding.flatten()], None)
    assert original.qb_histogram.any() and torch.equal(fused.qb_histogram, original.qb_histogram)


@pytest.mark.parametrize("setting", [{"training": False}, {"frozen_expert_bias": True}])
def test_evaluation_and_a_frozen_bias_leave_the_histogram_empty(setting, device):
    router = make_router(FusedTopKRouter, device, QUANTILES | GLOBAL_BATCH)
    vars(router).update(setting)
    run_router(router, *make_inputs(device, False))
    assert not router.qb_histogram.any()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"moe_router_pre_softmax": True, "moe_z_loss_coeff": 0.1},
        {"moe_router_score_function": "sigmoid", "moe_router_force_load_balancing": True},
        {"moe_enable_routing_replay": True},
    ],
)
def test_a_hash_layer_equals_megatrons(options, backend, device):
    ids, results = torch.randint(VOCABULARY, (BATCH, LENGTH), device=device), []
    for cls, arguments in ((FusedTopKRouter, {"backend": backend}), (TopKRouter, {})):
        router = make_router(cls, device, HASH | make_loss_options("aux_loss", 0.3) | options, **arguments)
        if router.router_replay is not None:
            router.router_replay.set_router_replay_action(RouterReplayAction.RECORD)
        results.append(run_router(router, *make_inputs(device, True), input_ids=ids))
        if router.router_replay is not None:
            results[-1]["recorded"] = to_routing_map(router.router_replay.get_recorded_indices())
    RouterReplay.clear_global_router_replay_instances()
    assert_results_close(*results)


def capture_diagnostics(router, *inputs):
    observations = []
    with capture_tensor_observations(
        lambda *observation: observations.append(observation), frozenset({"router_diagnostics"})
    ):
        run_router(router, *inputs)
    ((owner, name, kind, summary, *dimensions),) = observations
    assert (owner, name, kind) == (router, "router_diagnostics", "router_diagnostics")
    return summary, dimensions


@pytest.mark.parametrize(
    ("options", "late_options", "padded"),
    [
        (make_bias_options() | make_loss_options("seq_aux_loss", 0.3), make_flex_options("deepep"), True),
        ({"moe_expert_capacity_factor": 0.7}, {}, False),
        (QUANTILES, {}, False),
    ],
)
def test_the_diagnostics_equal_megatrons(options, late_options, padded, backend, device):
    fused = make_router(FusedTopKRouter, device, options, late_options, backend=backend)
    original = make_router(TopKRouter, device, options)
    if original.qb_beta is not None:
        fused.qb_beta = original.qb_beta = torch.linspace(-1, 1, EXPERTS, device=device)
    with enable_compact_indices():
        torch.testing.assert_close(
            *(capture_diagnostics(each, *make_inputs(device, padded)) for each in (fused, original))
        )
    fused.cp_group = SimpleNamespace(size=lambda: 2)
    with pytest.raises(NotImplementedError, match="router_diagnostics"):
        capture_diagnostics(fused, *make_inputs(device, padded))


@pytest.mark.parametrize("per_token", [False, True])
def test_a_repeated_mtp_layer_scales_its_losses_as_megatrons_does(per_token, device):
    options = make_loss_options("seq_aux_loss", 0.3) | {"moe_z_loss_coeff": 0.1, "calculate_per_token_loss": per_token}
    late_options = {"mtp_num_layers": 2, "mtp_use_repeated_layer": True}
    routers = [
        make_router(cls, device, options, late_options, is_mtp_layer=True) for cls in (FusedTopKRouter, TopKRouter)
    ]
    assert_results_close(*(run_router(router, *make_inputs(device, True, sequences=1)) for router in routers))


@pytest.mark.parametrize(
    ("options", "late_options", "methods", "name"),
    [
        (QUANTILES | GLOBAL_BATCH, {"moe_router_qb_num_bins": 10**5}, {}, "moe_router_qb_num_bins"),
        (QUANTILES, {}, {"fisher": FisherRao(neutral_basis(EXPERTS, 6))}, "estimation_scope"),
        ({}, {"dynamic_context_parallel": True}, {"takagi": Takagi(EXPERTS, 1.0)}, "dynamic_context_parallel"),
    ],
)
def test_unsupported_options_raise_at_construction(options, late_options, methods, name, device):
    with pytest.raises(ValueError, match=name):
        make_router(FusedTopKRouter, device, options, late_options, **methods)


@pytest.mark.parametrize(("options", "name"), [(HASH, "input_ids"), (QUANTILES, "padding_mask")])
def test_a_call_that_megatron_rejects_raises(options, name, device):
    with pytest.raises(ValueError, match=name):
        run_router(make_router(FusedTopKRouter, device, options), *make_inputs(device, True))
