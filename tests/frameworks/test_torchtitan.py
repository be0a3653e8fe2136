"""The overrides against torchtitan's own layer, in one process."""

import copy
from dataclasses import asdict, dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from integration_helpers import run_snippets
from property_testing import given, settings, st

pytest.importorskip("torchtitan", reason="torchtitan is not installed: see docs/torchtitan.md")

import torch_remat as remat
from recipe_tables import read_documented_recipes
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torchtitan.components.checkpointer import BaseCheckpointManager, CheckpointManager
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.config import Configurable, OverrideConfig, apply_overrides, derive
from torchtitan.config.override import parse_cli_imports
from torchtitan.models.common.activation import Sigmoid, SiLU, Softmax, SqrtSoftplus
from torchtitan.models.common.aux_loss import AuxLoss, register_aux_loss_zero_hook
from torchtitan.models.common.moe import MoE, QuantileBalancedTopKRouter, TokenChoiceTopKRouter
from torchtitan.models.common.moe.token_dispatcher import BaseEPTokenDispatcher
from torchtitan_layers import (
    BF16_EPSILON,
    EXPERTS,
    METHODS,
    apply_fused_overrides,
    assert_results_close,
    build_layer,
    build_original_and_fused,
    compute_expected_losses,
    make_config,
    make_inputs,
    run_layer,
    run_router,
)
from torchtitan_models import RECIPES, assert_trains_as_torchtitan, load_model_config, make_small_config

from moe_fused import neutral_basis
from moe_fused.integrations.torchtitan import FusedTokenDispatcher

BACKENDS = ("reference", "triton")
CPU = torch.device("cpu")
BIAS = {"load_balance_coeff": 1e-3}
SIGMOID = {"score_func": Sigmoid.Config(), "route_norm": True, "route_scale": 2.5}
SELECTIONS = {
    "softmax": {},
    "softmax, normalized, bias": {"router": {"route_norm": True}} | BIAS,
    "sigmoid": {"router": {"score_func": Sigmoid.Config()}},
    "sigmoid, bias and groups": {"router": SIGMOID | {"num_expert_groups": 4, "num_limited_groups": 2}} | BIAS,
    "a large epsilon": {"router": SIGMOID | {"route_norm_epsilon": 0.5}},
    "sqrtsoftplus": {"router": SIGMOID | {"score_func": SqrtSoftplus.Config()}} | BIAS,
}
BALANCE = {"aux_loss_coeff": 0.3}
LOSSES = {
    "none": {},
    "micro-batch": BALANCE,
    "only logged": {"aux_loss_coeff": 0.0},
    "batch": BALANCE | {"aux_loss_type": "batch_wise"},
}


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("losses", LOSSES)
@pytest.mark.parametrize("selection", SELECTIONS)
def test_the_router_gives_torchtitans_selection_gradients_counts_and_logged_loss(selection, losses, padded, device):
    original, fused = build_original_and_fused(SELECTIONS[selection] | LOSSES[losses], device)
    for seed in (1, 2):  # the batch-wise loss accumulates the counts
        assert_results_close(*(run_router(layer, *make_inputs(device, padded, seed)) for layer in (fused, original)))
    assert list(fused.state_dict()) == list(original.state_dict())


@pytest.mark.parametrize("training", [True, False])
def test_a_whole_layer_equals_torchtitans(training, backend, device):
    original, fused = build_original_and_fused(
        SELECTIONS["sigmoid, bias and groups"] | BALANCE, device, backend=backend
    )
    assert type(fused.routed_experts.token_dispatcher) is FusedTokenDispatcher
    actual, expected = (run_layer(layer.train(training), *make_inputs(device)) for layer in (fused, original))
    assert_results_close(actual, expected, BF16_EPSILON)
    assert torch.equal(actual["counts"], expected["counts"])


@pytest.mark.parametrize(
    ("options", "balance_weight"),
    [(BALANCE, 0.3), (LOSSES["batch"], 0.3), (LOSSES["only logged"], 0), ({}, 2.0), (BIAS, 0)],
    ids=["micro-batch", "batch", "turned off", "nothing else balances", "a bias balances"],
)
def test_fisher_and_takagi_give_the_losses_of_route_at_torchtitans_scale(options, balance_weight, device):
    layer = build_layer(apply_fused_overrides(make_config(**options), **METHODS), device)
    hidden, grad_output, keywords = make_inputs(device)
    actual = run_router(layer, hidden, 0 * grad_output, keywords)
    expected, _ = compute_expected_losses([1], device, balance_weight, layer.expert_bias_E)
    assert_results_close({name: actual[name] for name in expected}, expected)
    assert actual["router.gate.fisher.turn"].any()


def build_tracking_optimizers(layer):
    adam = AdamW.Config(pattern=".*", lr=0.1, fused=False)
    config = Optim.Config(optimizer=OptimizersContainer.Config(optimizers=[adam]))
    apply_overrides(OverrideConfig(imports=["moe_fused.integrations.torchtitan.track_state"]), config)
    return config.optimizer.build(model_parts=[layer])


@pytest.mark.parametrize("has_hook", [False, True])
def test_each_step_logs_its_takagi_loss_whether_or_not_the_model_has_torchtitans_hook(has_hook, device):
    layer = build_layer(apply_fused_overrides(make_config(), **METHODS), device)
    optimizers = build_tracking_optimizers(layer)
    if has_hook:
        register_aux_loss_zero_hook(optimizers, [layer], None)
    for seed in (1, 2):
        expected = run_router(layer, *make_inputs(device, seed=seed))["takagi_loss"]
        optimizers.step()
        assert AuxLoss.group_acc["dp", "takagi_loss"] == expected > 0
        assert layer.router.takagi_loss.instance_acc == 0


def test_rematerialization_changes_nothing_and_the_optimizer_updates_the_average_once(backend, device):
    results = []
    for checkpointed in (False, True):
        layer = build_layer(apply_fused_overrides(make_config(**BIAS | BALANCE), backend, **METHODS), device)
        if checkpointed:
            layer.configure_remat_regions(["*.w2.*"])
            layer.forward = remat.checkpoint(region_name="layer")(layer.forward)
        optimizers = build_tracking_optimizers(layer)
        results.append(run_layer(layer, *make_inputs(device)))
        optimizers.step()
        assert layer.router.gate.takagi.steps == 1
        results[-1]["ema"] = layer.router.gate.takagi.ema
    assert_results_close(*results, tolerance=0)


def test_the_router_and_the_dispatcher_compile_into_one_graph(device):
    config = apply_fused_overrides(make_config(**BIAS | BALANCE), **METHODS)
    config.router.gate.inplace_wgrad_accum = False  # torchtitan cannot compile that
    layers = [build_layer(config, device) for _ in range(2)]
    layers[0].compile(fullgraph=True, backend="aot_eager")
    assert_results_close(*(run_layer(layer, *make_inputs(device)) for layer in layers), BF16_EPSILON)


@pytest.mark.parametrize("build_device", ["meta", "cpu"])
def test_a_bf16_model_keeps_the_state_of_fisher_and_takagi_in_fp32(build_device, device):
    config = apply_fused_overrides(make_config(), **METHODS)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device(build_device):
            layer = config.build()
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.no_grad():
        layer.to_empty(device="cpu").init_states(buffer_device=device)
    gate = layer.router.gate
    assert (gate.weight.dtype, gate.takagi.ema.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(gate.fisher.start_basis, neutral_basis(EXPERTS, 9).to(device))


def test_with_cpu_offload_the_state_of_fisher_and_takagi_moves_to_the_buffers_device():
    layer = build_layer(apply_fused_overrides(make_config(), **METHODS), CPU)
    with torch.no_grad():
        layer.init_states(buffer_device=torch.device("meta"))  # a substitute for a GPU
    gate = layer.router.gate
    assert all(buffer.is_meta for buffer in gate.buffers()) and gate.fisher.turn.is_cpu


def test_the_docs_list_the_recipes_that_are_tested():
    assert read_documented_recipes("torchtitan.md") == list(RECIPES)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_as_with_torchtitans_router(name, backend, device):
    one_rank = SimpleNamespace(ep_enabled=False, tp=1, get_optional_mesh=lambda name: None)
    for recipe in RECIPES[name]:
        assert_trains_as_torchtitan(recipe, device, one_rank, backend)


@pytest.mark.parametrize("mode", ["rematerialized", "compiled", "frozen"])
def test_the_histogram_counts_each_token_once(mode, backend, device):
    configs = [make_small_config(*RECIPES["Kimi K3"][0]) for _ in range(2)]
    configs[0].router.gate.inplace_wgrad_accum, configs[0].router.freeze_gate = False, mode == "frozen"
    layers = build_layer(apply_fused_overrides(configs[0], backend), device), build_layer(configs[1], device)
    if mode == "rematerialized":
        layers[0].configure_remat_regions([])
        layers[0].forward = remat.checkpoint(region_name="layer")(layers[0].forward)
    if mode == "compiled":
        layers[0].compile(fullgraph=True, backend="aot_eager")
    for layer in layers:
        hidden, grad_output, keywords = make_inputs(device)
        run_layer(layer, hidden.requires_grad_(mode != "frozen"), grad_output, keywords)
    actual, expected = (layer.router.quantile_balancer.required_bias_histogram_EB for layer in layers)
    assert expected.any() and torch.equal(actual, expected)


def test_a_pipeline_that_splits_the_backward_pass_gets_the_same_gradients_and_state(backend, device):
    results = []
    for is_split in (False, True):
        layer = build_layer(
            apply_fused_overrides(make_small_config(*RECIPES["Kimi K3"][0]), backend, **METHODS), device
        )
        hidden, grad_output, keywords = make_inputs(device)
        weights = layer.router(hidden, layer.expert_bias_E, **keywords)[0]
        grad_output, parameters = grad_output[:, : weights.shape[1]], list(layer.router.parameters())
        if is_split:
            _, groups = stage_backward_input([weights.clone()], [grad_output], [hidden], iter(parameters))
            stage_backward_weight(iter(parameters), groups)
        else:
            weights.backward(grad_output)
        results.append(([x.grad for x in (hidden, *parameters)], dict(layer.router.named_buffers())))
    torch.testing.assert_close(*results)


def test_a_layer_with_padded_segments_equals_the_unpadded_original(backend, device):
    original = build_layer(make_config(**BIAS), device)
    fused = build_layer(apply_fused_overrides(make_config(pad_multiple=16, **BIAS), backend), device)
    original.expert_bias_E[[0, 7]] = fused.expert_bias_E[[0, 7]] = -9.0  # empty experts
    assert_results_close(*(run_layer(layer, *make_inputs(device)) for layer in (fused, original)), BF16_EPSILON)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 20), st.integers(3, 9), st.integers(1, 3), st.sampled_from([2, 3, 16]), st.sampled_from(BACKENDS))
def test_as_with_torchao_each_expert_gets_a_whole_multiple_of_rows_and_never_none(
    device, tokens, experts, k, multiple, backend
):
    generator = torch.Generator().manual_seed(tokens)
    hidden = torch.randn(tokens, 8, generator=generator).to(device)
    weights, ids = torch.rand(tokens, experts, generator=generator).to(device).topk(k)
    routing_map = torch.zeros(tokens, experts, dtype=torch.bool, device=device).scatter(1, ids, True)
    config = FusedTokenDispatcher.Config(num_experts=experts, top_k=k, pad_multiple=multiple, backend=backend)
    rows, sizes, metadata = config.build().dispatch(hidden, weights, ids, routing_map)

    segments = [hidden[column] for column in routing_map.T]
    segments = [F.pad(each, (0, 0, 0, -len(each) % multiple if len(each) else multiple)) for each in segments]
    assert sizes.tolist() == [len(each) for each in segments] and len(rows) % multiple == 0
    assert torch.equal(rows, F.pad(torch.cat(segments), (0, 0, 0, len(rows) - sum(sizes.tolist()))))
    torch.testing.assert_close(config.build().combine(rows, metadata, hidden), hidden * weights.sum(1, keepdim=True))


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "forced balance"])
def test_the_command_line_replaces_every_router_of_a_real_model(name):
    config = copy.deepcopy(load_model_config(*RECIPES[name][0][:2]))
    target = "moe_fused.integrations.torchtitan"
    arguments = [f'{target}.fused_router={{"takagi": {{"weight": 0.1}}}}']
    arguments += [f"{target}.fused_dispatch"] * (name != "Muse Spark")  # which takes only torchtitan's dispatchers
    apply_overrides(OverrideConfig(imports=parse_cli_imports(arguments)), config)
    layers = [layer for _, layer, *_ in config.traverse(MoE.Config)]
    assert all(layer.router.takagi == {"weight": 0.1} for layer in layers)
    if name != "Muse Spark":
        assert {type(layer.routed_experts.token_dispatcher) for layer in layers} == {FusedTokenDispatcher.Config}
    assert len(list(config.traverse(AuxLoss.Config))) >= len(layers)  # or the routers would get no denominator
    with torch.device("meta"):
        assert layers[-1].build().router.gate.takagi.num_experts == layers[-1].num_experts


def test_the_docs_page_builds_a_layer():
    config = make_config()
    apply_overrides(run_snippets("torchtitan.md")["overrides"], config)
    gate = build_layer(config, CPU).router.gate
    assert gate.fisher.basis.shape == (EXPERTS, 6) and gate.takagi.weight == 0.1


@pytest.mark.parametrize(
    ("router", "methods", "name"),
    [
        ({"score_func": SiLU.Config()}, {}, "score_func"),
        ({"score_func": Softmax.Config(dim=0)}, {}, "score_func"),
        ({"num_expert_groups": 5, "num_limited_groups": 2}, {}, "groups"),
        ({"num_expert_groups": 4}, {}, "groups"),
        ({}, {"fisher": {"rank": 3, "basis": None}}, "rank or a basis"),
        ({}, {"takagi": {"weight": -1.0}}, "weight"),
    ],
)
def test_an_unsupported_option_raises_and_is_named(router, methods, name):
    with pytest.raises(ValueError, match=name):
        apply_fused_overrides(make_config(router), **methods).build()


class CustomRouter(TokenChoiceTopKRouter):
    @dataclass(kw_only=True, slots=True)
    class Config(TokenChoiceTopKRouter.Config):
        pass


def test_another_class_of_router_or_dispatcher_is_not_replaced():
    config = make_config()
    config.router = derive(config.router, CustomRouter.Config)
    with pytest.raises(ValueError, match="got CustomRouter"):
        apply_fused_overrides(config)
    config = make_config()
    experts = config.routed_experts
    experts.token_dispatcher = derive(experts.token_dispatcher, BaseEPTokenDispatcher.Config)
    with pytest.raises(ValueError, match="got BaseEP"):
        apply_fused_overrides(config)


@pytest.fixture
def batch_invariant(monkeypatch):
    monkeypatch.setattr("torchtitan.distributed.batch_invariant._batch_invariant_enabled", True)


@pytest.mark.parametrize("options", [{"router": {"route_norm": True}}, SELECTIONS["sigmoid, bias and groups"]])
def test_in_batch_invariant_mode_a_token_is_sampled_and_trained_with_the_same_bits(options, batch_invariant, device):
    layer = build_layer(apply_fused_overrides(make_config(**options | BALANCE), "triton"), device)
    layer.router.gate.forward = lambda hidden: hidden[:, :EXPERTS]  # the real mode would replace the matmul
    hidden, _, keywords = make_inputs(device)
    trained = [part[:1] for part in layer.router(hidden, layer.expert_bias_E, **keywords)]
    with torch.no_grad():
        torch.testing.assert_close(layer.router.eval()(hidden[:1], layer.expert_bias_E), trained, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("router", "methods", "cause"),
    [
        ({}, {}, "not normalized"),
        ({"route_norm": True, "route_norm_epsilon": 0.5}, {}, "not normalized"),
        ({"route_norm": True, "num_expert_groups": 4, "num_limited_groups": 2}, {}, "groups"),
        (SIGMOID, METHODS, "fisher"),
    ],
)
def test_batch_invariance_is_rejected_where_a_sum_over_all_experts_enters(router, methods, cause, batch_invariant):
    with pytest.raises(ValueError, match=f"debug.batch_invariant.*{cause}"):
        apply_fused_overrides(make_config(router), **methods).build()


def test_batch_invariance_is_rejected_at_the_first_call_with_softmax_and_a_bias(batch_invariant, device):
    layer = build_layer(apply_fused_overrides(make_config(**SELECTIONS["softmax, normalized, bias"])), device)
    with pytest.raises(ValueError, match=r"debug\.batch_invariant.*bias"):
        run_router(layer, *make_inputs(device))


@dataclass(kw_only=True, slots=True)
class TrainerConfig(Configurable.Config):
    model: MoE.Config
    checkpointer: CheckpointManager.Config


@pytest.mark.parametrize("exports", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_a_hugging_face_export_is_rejected_if_it_would_route_differently(method, exports):
    checkpointer = CheckpointManager.Config(last_save_in_hf=exports, initial_load_in_hf=True)
    config = TrainerConfig(model=make_config(), checkpointer=checkpointer)
    overrides = OverrideConfig(imports=[("moe_fused.integrations.torchtitan.fused_router", {method: METHODS[method]})])
    if exports and method == "fisher":
        with pytest.raises(ValueError, match="last_save_in_hf must be off with fisher"):
            apply_overrides(overrides, config)
    else:
        apply_overrides(overrides, config)
        assert asdict(config.checkpointer) == asdict(checkpointer)
        assert getattr(config.model.router, method) == METHODS[method]


def test_deepseeks_export_with_takagi_equals_the_export_without(tmp_path):
    """DeepSeek's exporter raises a KeyError for an unknown key, and it runs only after the last training step."""
    adapter_config, exports = load_model_config("deepseek_v3", "debugmodel"), []
    from torchtitan.models.deepseek_v3.state_dict_adapter import DeepSeekV3StateDictAdapter

    for options in ({}, {"takagi": METHODS["takagi"]}):
        config = TrainerConfig(model=make_config(), checkpointer=CheckpointManager.Config(last_save_in_hf=True))
        apply_overrides(OverrideConfig(imports=[("moe_fused.integrations.torchtitan.fused_router", options)]), config)
        model = build_layer(config.model, CPU).router
        for name in ("router", "feed_forward", "1", "layers"):
            model = torch.nn.ModuleDict({name: model})
        checkpointer = config.checkpointer.build(
            model_parts=[model],
            optimizers=None,
            lr_schedulers=None,
            ema=None,
            extra_states={},
            sd_adapter=DeepSeekV3StateDictAdapter(adapter_config, None),
            base_folder=str(tmp_path),
        )
        checkpointer.close()
        exports.append(checkpointer.sd_adapter.to_hf(model.state_dict()))
    assert "layers.1.feed_forward.router.gate.takagi.ema" in model.state_dict()
    assert list(exports[0]) == ["model.layers.1.mlp.gate.weight"]
    torch.testing.assert_close(*exports, rtol=0, atol=0)


def test_an_export_with_takagi_by_another_checkpointer_is_rejected():
    config = TrainerConfig(model=make_config(), checkpointer=BaseCheckpointManager.Config(last_save_in_hf=True))
    imports = [("moe_fused.integrations.torchtitan.fused_router", {"takagi": METHODS["takagi"]})]
    with pytest.raises(ValueError, match="last_save_in_hf with takagi needs CheckpointManager"):
        apply_overrides(OverrideConfig(imports=imports), config)


def test_too_many_bins_are_rejected_by_name():
    config = make_config(SIGMOID)
    config.router = derive(config.router, QuantileBalancedTopKRouter.Config, num_bins=10**5)
    with pytest.raises(ValueError, match="num_bins"):
        apply_fused_overrides(config).build()


def test_a_bad_call_is_rejected_before_anything_is_counted(device):
    router = build_layer(apply_fused_overrides(make_config(), **METHODS), device).router
    hidden, _, keywords = make_inputs(device)
    with pytest.raises(ValueError, match="aux_loss_denominator"):
        router(hidden)
    with pytest.raises(TypeError, match="padding_mask_T"):
        router(hidden, **keywords | {"padding_mask_T": keywords["padding_mask_T"].long()})
    assert not router.tokens_per_expert_E.any()
