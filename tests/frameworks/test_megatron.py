"""`FusedTopKRouter` against Megatron-Core's own router."""

from functools import partial

import pytest
import torch
from engines import cpu_in_place_of_cuda
from integration_helpers import materialize_with_nan, run_snippets
from megatron_routers import (
    BATCH,
    EXPERTS,
    HIDDEN,
    LENGTH,
    LOSS_SCALE,
    assert_matches_megatron,
    assert_results_close,
    make_config,
    make_inputs,
    make_router,
    patch_current_device,
    run_router,
    single_rank,  # noqa: F401
    start_logging,
)

# isort: split
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import ChainedOptimizer, FP32Optimizer, OptimizerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction

from moe_fused import FisherRao, Takagi, neutral_basis, route, track
from moe_fused.integrations.megatron import FusedTopKRouter

SIGMOID = {"moe_router_score_function": "sigmoid"}
PRE_SOFTMAX = {"moe_router_pre_softmax": True}
BIAS = SIGMOID | {"moe_router_enable_expert_bias": True}
GROUPS = {"moe_router_num_groups": 4, "moe_router_group_topk": 2}
INVARIANT = {"batch_invariant_mode": True}
SELECTIONS = {
    "softmax": {},
    "pre-softmax": PRE_SOFTMAX | {"moe_router_topk_scaling_factor": 2.5},
    "pre-softmax top-1": PRE_SOFTMAX | {"moe_router_topk": 1},
    "pre-softmax groups": PRE_SOFTMAX | GROUPS | {"moe_router_topk": 3},
    "sigmoid": SIGMOID,
    "sigmoid top-1": SIGMOID | {"moe_router_topk": 1},
    "bias": BIAS,
    "bias and groups": BIAS | GROUPS | {"moe_router_topk_scaling_factor": 2.5},
    "capacity": {"moe_expert_capacity_factor": 0.7},
    "capacity by position": BIAS | {"moe_expert_capacity_factor": 0.7, "moe_token_drop_policy": "position"},
    "padded to capacity": {"moe_expert_capacity_factor": 1.2, "moe_pad_expert_input_to_capacity": True},
}
AUX = {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.3}
Z = {"moe_z_loss_coeff": 0.1}
ALL = Z | {
    "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss", "global_aux_loss"],
    "moe_aux_loss_coeff": [0.3, 0.2, 0.4],
}
LOSSES = {
    "none": {"moe_router_load_balancing_type": "none"},
    "aux": AUX,
    "z": Z,
    "aux and z": AUX | Z,
    "sequence": AUX | {"moe_router_load_balancing_type": "seq_aux_loss"},
    "global": AUX | {"moe_router_load_balancing_type": "global_aux_loss"},
    "all": ALL,
    "all, per token": ALL | {"calculate_per_token_loss": True},
    "all, with MTP": ALL | {"mtp_num_layers": 1},
}


def make_modules(learn=False):
    return {"fisher": FisherRao(neutral_basis(EXPERTS, 6), learn=learn), "takagi": Takagi(EXPERTS, 2.0)}


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("losses", LOSSES)
@pytest.mark.parametrize("selection", SELECTIONS)
def test_routing_and_losses_equal_megatrons(selection, losses, padded, device):
    for sequences in (1, BATCH):
        assert_matches_megatron(SELECTIONS[selection] | LOSSES[losses], device, padded, "auto", sequences=sequences)


@pytest.mark.parametrize(
    ("losses", "padded", "sequences"), [("aux and z", False, BATCH), ("all, per token", True, BATCH), ("all", True, 1)]
)
@pytest.mark.parametrize(
    "selection", [name for name in SELECTIONS if "capacity" not in name]
)  # that is Megatron's code
def test_the_kernels_equal_megatron(selection, losses, padded, sequences, device):
    assert_matches_megatron(SELECTIONS[selection] | LOSSES[losses], device, padded, "triton", sequences=sequences)


@pytest.mark.parametrize("mode", ["eval", "no_grad"])
def test_evaluation_and_a_checkpoints_first_pass_log_and_count_nothing(mode, device):
    router = make_router(FusedTopKRouter, device, BIAS | ALL, **make_modules()).train(mode != "eval")
    get_moe_metrics_tracker().clear()
    with torch.no_grad():
        router.routing(make_inputs(device, False)[0])
    assert not any(entry.values.any() for entry in get_moe_metrics_tracker().metrics.values())
    assert not router.local_tokens_per_expert.any()


@pytest.mark.parametrize("selection", SELECTIONS)
def test_decoding_equals_megatrons(selection, backend, device):
    classes = partial(FusedTopKRouter, backend=backend), TopKRouter
    routers, logits = (
        [make_router(cls, device, SELECTIONS[selection] | ALL) for cls in classes],
        make_inputs(device, False)[0],
    )
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(*(router.eval().routing(logits) for router in routers))


@pytest.mark.parametrize(
    ("options", "late_options"),
    [
        ({}, {"moe_router_topk_scaling_factor": 2.5}),
        ({}, PRE_SOFTMAX),
        (SIGMOID, GROUPS),
        ({}, {"moe_aux_loss_coeff": 0.7, "moe_z_loss_coeff": 0.2, "moe_expert_capacity_factor": 0.7}),
        ({}, SIGMOID | {"moe_router_topk": 2}),  # Megatron's router does not reread these
        ({}, {"score_function": "sigmoid", "topk": 1}),  # its own copies of those two
    ],
)
def test_options_that_are_set_after_the_router_is_built_act_as_in_megatron(options, late_options, device):
    results = []
    for cls in (FusedTopKRouter, TopKRouter):
        router = make_router(cls, device, AUX | options)
        run_router(router, *make_inputs(device, False))
        for name, value in late_options.items():
            setattr(router.config if name.startswith("moe_") else router, name, value)
        results.append(run_router(router, *make_inputs(device, False)))
    assert_results_close(*results)


def test_an_unsupported_option_set_after_construction_raises(device):
    router = make_router(FusedTopKRouter, device, AUX)
    vars(router.config).update(GROUPS)
    with pytest.raises(ValueError, match="pre_softmax"):
        router.routing(make_inputs(device, False)[0])


@pytest.mark.parametrize("learn", [False, True])
def test_fisher_and_takagi_move_to_the_device_of_the_gate(learn, device):
    """Megatron's `gating` moves the gate to the GPU. Without a GPU, the meta device substitutes for it."""
    router = make_router(FusedTopKRouter, torch.device("cpu"), AUX, backend="reference", **make_modules(learn)).eval()
    target = device if device.type == "cuda" else torch.device("meta")
    router.weight = torch.nn.Parameter(router.weight.to(target))
    with torch.inference_mode():
        router.routing(make_inputs(target, False)[0])
    assert {(x.device.type, x.is_inference()) for x in router.state_dict().values()} == {(target.type, False)}


@pytest.mark.parametrize("sequences", [1, BATCH])
def test_with_no_loss_scale_set_the_losses_have_megatrons_default(sequences, device):
    gradients = []
    for cls in (FusedTopKRouter, TopKRouter):
        start_logging(device)
        moe_utils.MoEAuxLossAutoScaler.main_loss_backward_scale = None
        logits = make_inputs(device, False, sequences=sequences)[0].requires_grad_()
        weights = make_router(cls, device, LOSSES["sequence"]).routing(logits)[0]
        gradients += torch.autograd.grad(weights, logits, torch.zeros_like(weights))
    assert gradients[1].any()
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("padded", [False, True])
def test_the_kernels_finish_the_loss_of_several_sequences(padded, device, monkeypatch):
    monkeypatch.setattr(FusedTopKRouter, "_apply_seq_aux_loss", None)  # `TopKRouter` keeps its own
    assert_matches_megatron(SELECTIONS["bias and groups"] | LOSSES["sequence"], device, padded, "triton")


@pytest.mark.parametrize("losses", ["aux and z", "sequence", "global"])
def test_bf16_logits_give_bf16_weights(losses, backend, device):
    logits = torch.stack([torch.randperm(EXPERTS) / 4 for _ in range(LENGTH)]).view(-1, 2, EXPERTS)
    logits = logits.to(device, torch.bfloat16)
    fused = make_router(FusedTopKRouter, device, LOSSES[losses], backend=backend)
    torch.testing.assert_close(fused.routing(logits), make_router(TopKRouter, device, AUX).routing(logits))


@pytest.mark.parametrize("selection", ["softmax", "bias and groups"])
def test_a_recorded_selection_is_replayed_as_megatron_replays_it(selection, backend, device):
    options = SELECTIONS[selection] | AUX | {"moe_enable_routing_replay": True}
    results = []
    for cls in (partial(FusedTopKRouter, backend=backend), TopKRouter):
        router = make_router(cls, device, options)
        router.router_replay.set_router_replay_action(RouterReplayAction.RECORD)
        recorded = run_router(router, *make_inputs(device, False))
        router.router_replay.set_target_indices(router.router_replay.get_recorded_indices())
        router.router_replay.set_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
        results.append(run_router(router, *make_inputs(device, False, seed=1)))
        assert torch.equal(results[-1]["map"], recorded["map"])
    RouterReplay.clear_global_router_replay_instances()
    assert_results_close(*results)


def test_a_replay_that_repeats_an_expert_equals_megatrons(backend, device):
    """Callers fill the unrecorded rows with zeros."""
    results = []
    for cls in (partial(FusedTopKRouter, backend=backend), TopKRouter):
        router = make_router(cls, device, BIAS | AUX | {"moe_enable_routing_replay": True})
        indices = torch.tensor([[0, 0, 0, 0], [3, 1, 3, 7], [2, 4, 6, 8]], device=device).repeat(LENGTH, 1)
        router.router_replay.set_target_indices(indices)
        router.router_replay.set_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
        results.append(run_router(router, *make_inputs(device, False)) | {"counts": router.local_tokens_per_expert})
    RouterReplay.clear_global_router_replay_instances()
    assert_results_close(*results)


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("loss_type", ["aux_loss", "global_aux_loss"])
def test_fisher_and_takagi_give_the_selection_and_losses_of_route(loss_type, per_token, backend, device):
    options = AUX | Z | {"moe_router_load_balancing_type": loss_type, "calculate_per_token_loss": per_token}
    router = make_router(FusedTopKRouter, device, options, backend=backend, **make_modules())
    logits, grad_output, padding = make_inputs(device, True)
    actual = run_router(router, logits, grad_output, padding)

    leaf, is_active = logits.clone().requires_grad_(), ~padding.flatten()
    modules = {name: module.to(device) for name, module in make_modules().items()}
    out = route(leaf.flatten(0, 1), 4, balance_weight=0.3, z_weight=0.1, mask=is_active, backend="reference", **modules)
    probs = torch.zeros_like(grad_output).scatter(1, out.indices, out.weights)
    ((probs * grad_output).sum() + LOSS_SCALE * (is_active.sum() if per_token else 1) * out.aux_loss).backward()
    balance_name = loss_type.replace("aux_loss", "load_balancing_loss")
    logged = {balance_name: out.stats.balance, "z_loss": out.stats.z, "takagi_loss": out.stats.takagi}
    assert_results_close(actual, {"probs": probs.detach(), "map": probs != 0, "gradient": leaf.grad, "logged": logged})


@pytest.mark.parametrize(("options", "balance_weight"), [({}, 2.0), (AUX, 0.3), (LOSSES["global"], 0.3), (BIAS, 0.0)])
def test_takagi_adds_a_balance_loss_only_if_nothing_else_balances_the_load(options, balance_weight, device):
    router = make_router(FusedTopKRouter, device, options, takagi=Takagi(EXPERTS, 2.0))
    logits, grad_output, _ = make_inputs(device, False)
    actual = run_router(router, logits, 0 * grad_output, None)["gradient"]

    settings = {"score": router.score_function, "bias": router.expert_bias, "balance_weight": balance_weight}
    routing = route(logits.requires_grad_().flatten(0, 1), 4, takagi=Takagi(EXPERTS, 2.0).to(device), **settings)
    torch.testing.assert_close(actual, *torch.autograd.grad(LOSS_SCALE * routing.aux_loss, logits))


def test_an_optimizer_step_commits_the_moving_average_over_tp_dp_cp(device):
    shared = make_modules()
    router = make_router(FusedTopKRouter, device, AUX, **shared)
    optimizer = torch.optim.SGD(router.parameters(), lr=0.1)
    track(router, optimizer)
    run_router(router, *make_inputs(device, True))
    optimizer.step()
    assert router.takagi.state_group is parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
    assert (router.takagi.steps, shared["takagi"].steps, shared["takagi"].state_group) == (1, 0, None)
    assert router.takagi.ema.sum().item() == pytest.approx(1.0)


def test_an_untracked_takagi_loss_raises_with_the_line_to_add(device):
    router = make_router(FusedTopKRouter, device, AUX, **make_modules())
    run_router(router, *make_inputs(device, True))
    with pytest.raises(RuntimeError, match="track"):
        run_router(router, *make_inputs(device, True))


def test_checkpoints_keep_megatrons_keys_and_add_the_state_of_fisher_and_takagi(device):
    original, fused = (make_router(cls, device, AUX) for cls in (TopKRouter, FusedTopKRouter))
    assert list(fused.state_dict()) == list(original.state_dict())
    sharded = make_router(FusedTopKRouter, device, AUX, **make_modules()).bfloat16().sharded_state_dict()
    assert {name: tensor.dtype for name, tensor in sharded.items()} == {
        "weight": torch.bfloat16,
        "fisher.basis": torch.float32,
        "takagi.ema": torch.float32,
        "takagi.steps": torch.int64,
    }


def test_a_router_made_on_the_meta_device_initializes_fisher_and_takagi(device):
    modules = make_modules(learn=True)
    with torch.device("meta"):
        router = FusedTopKRouter(make_config(), moe_utils.get_default_pg_collection(), **modules)
    materialize_with_nan(router, device).reset_parameters()
    for name, module in modules.items():
        torch.testing.assert_close(getattr(router, name).state_dict(), module.state_dict(), check_device=False)


def test_a_learned_basis_has_its_gradient_summed_over_sequence_parallel_ranks_as_the_gate_does(device):
    config = make_config()
    config.sequence_parallel = True
    router = FusedTopKRouter(config, moe_utils.get_default_pg_collection(), **make_modules(learn=True))
    assert [parameter.sequence_parallel for parameter in router.parameters()] == [True, True]


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"moe_router_load_balancing_type": "sinkhorn"}, "moe_router_load_balancing_type"),
        ({"moe_router_dtype": "fp64"}, "moe_router_dtype"),
        (INVARIANT | PRE_SOFTMAX, "batch_invariant_mode"),
        (INVARIANT | {"moe_training_matches_inference": True}, "moe_training_matches_inference"),
        (GROUPS, "moe_router_pre_softmax"),
        (SIGMOID | GROUPS | {"moe_router_topk": 1}, "moe_router_group_topk"),
        (SIGMOID | GROUPS | {"num_moe_experts": 256, "moe_router_num_groups": 128}, "moe_router_num_groups"),
        ({"num_moe_experts": 64, "moe_router_topk": 33}, "moe_router_topk"),
        ({"num_moe_experts": 8192}, "num_moe_experts"),
    ],
)
def test_an_unsupported_option_raises_and_is_named(options, name):
    config = make_config()
    vars(config).update(options)
    with pytest.raises(ValueError, match=name):
        FusedTopKRouter(config, moe_utils.get_default_pg_collection())


@pytest.mark.parametrize("selection", ["softmax", "bias and groups"])
def test_in_batch_invariant_mode_a_token_is_sampled_and_trained_with_the_same_bits(selection, device):
    router = make_router(FusedTopKRouter, device, SELECTIONS[selection] | AUX, INVARIANT, backend="triton")
    logits = make_inputs(device, False)[0]
    trained = [part[:1] for part in router.routing(logits)]
    with torch.no_grad():
        torch.testing.assert_close(router.eval().routing(logits[:1, :1]), trained, rtol=0, atol=0)
    with pytest.raises(ValueError, match="batch_invariant_mode must be off with fisher"):
        make_router(FusedTopKRouter, device, SELECTIONS[selection], INVARIANT, **make_modules())


def get_moe_submodules(experts):
    return get_gpt_layer_local_spec(num_experts=experts).submodules.mlp.keywords["submodules"]


def build_layer(submodules, config):
    return MoELayer(config, submodules, layer_number=1, pg_collection=moe_utils.get_default_pg_collection())


def test_the_docs_page_builds_a_layer_whose_state_is_updated(device):
    sgd = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    with cpu_in_place_of_cuda():
        optimizer = ChainedOptimizer([FP32Optimizer(sgd, OptimizerConfig(clip_grad=0.0), None) for _ in range(2)])
    run_page = partial(run_snippets, "megatron.md", submodules=get_moe_submodules(64), optimizer=optimizer)
    layer = build_layer(run_page(model=[])["submodules"], make_config(num_moe_experts=64)).to(device)
    assert isinstance(layer.router, FusedTopKRouter) and layer.router.fisher.basis.shape == (64, 48)
    run_page(model=[layer])
    layer.router.routing(torch.randn(LENGTH, BATCH, 64, device=device))[0].sum().backward()
    optimizer.step_with_ready_grads()
    assert layer.router.takagi.steps == 1


@pytest.mark.parametrize("selection", ["softmax", "bias and groups"])
def test_a_whole_layer_gives_the_same_output_and_gradients(selection, device):
    results = []
    for cls in (FusedTopKRouter, TopKRouter):
        torch.manual_seed(0)
        submodules = get_moe_submodules(EXPERTS)
        submodules.router = cls
        with patch_current_device(device):
            layer = build_layer(submodules, make_config(**SELECTIONS[selection] | ALL)).to(device)
            hidden = torch.randn(LENGTH, BATCH, HIDDEN, device=device, requires_grad=True)
            start_logging(device)
            output, _ = layer(hidden)
            output.square().sum().backward()
        results.append((output, hidden.grad, layer.router.weight.grad, layer.router.local_tokens_per_expert))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
