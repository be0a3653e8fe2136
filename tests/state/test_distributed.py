"""Two real processes with unequal token counts, over gloo on the CPU, against one process with all the tokens."""

import os
import pickle
import subprocess
import sys

import engines
import pytest
import torch
import two_ranks
from small_moe import (
    EXPERTS,
    Model,
    assert_close,
    assert_same_bits,
    backward,
    batch,
    make_router,
    state_of,
    train,
)
from two_ranks import BACKENDS, ENGINES, PIPELINES, RUNS, AuxOnly, make_sequences, train_with_loss_group

from moe_fused import QuantileBalancer, Takagi, neutral_basis, route, step

pytestmark = pytest.mark.xdist_group("two_ranks")


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(output_directory):
    """Launches the processes once. `ranks(name, *arguments)` returns each rank's result of that run."""
    env = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with open(output_directory / "log", "a+") as log:
        commands = ([sys.executable, two_ranks.__file__, output_directory, rank] for rank in "01")
        processes = [subprocess.Popen(command, env=env, stdout=log, stderr=log) for command in commands]
        try:
            codes = [process.wait(900) for process in processes]
        finally:
            for process in processes:
                process.kill()
    assert codes == [0, 0], (output_directory / "log").read_text()
    results = [torch.load(output_directory / f"rank{rank}.pt", weights_only=True) for rank in range(2)]
    return lambda *run: [result[run] for result in results]


@pytest.mark.parametrize(
    ("engine", "scope", "backend"), [run[1:] for run in RUNS if run[0] is two_ranks.run_with_loss_group]
)
def test_with_loss_group_the_losses_gradients_and_state_are_those_of_one_process(ranks, engine, scope, backend):
    model = AuxOnly(layers=2 if backend == "reference" else 1, learn=True, z_weight=0.01, balance_scope=scope)
    expected = train_with_loss_group(model, model, lambda tensor: tensor)
    assert_close(ranks("run_with_loss_group", engine, scope, backend), [expected] * 2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rank_without_tokens_gets_the_pooled_loss_and_the_state(ranks, backend):
    router = make_router()
    loss = router(batch(0)).aux_loss
    loss.backward()
    step(router)
    expected = [(loss, rank * 2 * router.weight.grad, state_of(router)) for rank in range(2)]
    assert_close(ranks("run_one_rank_without_tokens", backend), expected)


@pytest.mark.parametrize("run", [*((engine,) for engine in ENGINES), ("ddp, forward first", "triton")], ids=str)
def test_the_state_of_micro_batches_on_two_ranks_is_that_of_one_batch(ranks, run):
    model = Model(layers=1)
    for seed in (0, 2):
        model(*map(torch.cat, zip(make_sequences(seed), make_sequences(seed + 1), strict=True))).backward()
        step(model)
    first, second = ranks("run_micro_batches", *run)
    assert_same_bits(first, second)
    assert_close(first, state_of(model))


def test_a_rank_that_skipped_the_layer_still_commits(ranks):
    router = make_router()
    backward(router, batch(0))
    step(router)
    assert_close(ranks("run_rank_skipping_layer"), [state_of(router)] * 2)


@pytest.mark.parametrize("run", ["run_modules_without_gate", "run_replicated_buffers"])
def test_a_module_outside_a_router_shares_its_state_over_its_ranks(ranks, run):
    takagi = Takagi(EXPERTS, 1.0)
    route(torch.randn(5, EXPERTS, requires_grad=True), 2, takagi=takagi).aux_loss.backward()
    step(takagi)
    assert_close(ranks(run), [state_of(takagi)] * 2)


def test_zero_redundancy_optimizer_commits_once(ranks):
    model = Model()
    model(*make_sequences(0)).backward()
    step(model)
    assert_close(ranks("run_zero_redundancy"), [state_of(model)] * 2)


def test_fsdp_mixed_precision_from_the_meta_device_keeps_the_state_in_fp32(ranks):
    (trained, loaded, basis), second = ranks("run_mixed_precision")
    assert_same_bits(second, (trained, loaded, basis))
    assert_same_bits(loaded, trained)
    assert trained["blocks.0.router.takagi.steps"] == 2
    assert_close(trained["blocks.0.router.takagi.ema"].sum(), torch.tensor(1.0))
    assert_same_bits(trained["blocks.0.router.balancer.bias"].abs().max(), torch.tensor(0.02))
    assert_same_bits(trained["blocks.0.router.fisher.start_basis"], neutral_basis(EXPERTS, 4))
    assert (basis - neutral_basis(EXPERTS, 4)).norm() > 0.01
    assert_close(basis.T @ basis, torch.eye(4))


@pytest.mark.parametrize(("scenario", "tokens"), [("track", 0), ("step", 24)])
def test_unknown_groups_raise_on_every_rank_and_nothing_is_lost(ranks, scenario, tokens):
    for message, state, pending_tokens in ranks("run_unknown_ranks", scenario):
        assert "moe_fused.track(model, optimizer, state_group=group)" in message
        assert state["blocks.0.router.takagi.steps"] == 0
        assert pending_tokens == tokens


def test_a_stage_with_no_router_causes_no_hang(ranks):
    with_router, without = ranks("run_unknown_ranks", "a stage with no router")
    assert "state_group" in with_router[0]
    assert without is None


def test_the_shape_inference_pass_of_a_pipeline_stage_is_not_counted(ranks):
    assert_same_bits(ranks("run_pipeline_stage"), [(torch.ones(4).double(), torch.zeros(4))] * 2)


def test_quantile_balancing_on_two_ranks_gives_the_bits_of_one_batch(ranks):
    router = make_router(bias=QuantileBalancer(EXPERTS), takagi=None, score="sigmoid")
    for seed in range(2):
        backward(router, *make_sequences(seed))
        step(router)
    assert router.balancer.bias.any()
    assert_same_bits(ranks("run_quantile_balancer"), [router.balancer.bias] * 2)


@pytest.mark.parametrize("scenario", PIPELINES)
def test_pipeline_stages_keep_their_own_state(ranks, scenario):
    for rank, state in enumerate(ranks("run_pipeline", scenario)):
        model = Model(layers=1)
        train(model, torch.optim.SGD(model.parameters(), 0.1), [rank, 2 + rank])
        assert_close(state, state_of(model))


@pytest.mark.parametrize("scenario", ["eager", "compiled"])
def test_what_one_rank_does_alone_joins_no_collective(ranks, scenario):
    assert ranks("run_extra_work_on_one_rank", scenario) == [2, 2]


def test_with_uneven_inputs_ddp_can_stop_every_rank_at_the_same_step(ranks):
    (first, state), (second, other) = ranks("run_uneven_inputs")
    assert "exhausted" in first
    assert "exhausted" in second
    assert_same_bits(state, other)
    assert state["blocks.0.router.takagi.steps"] == 2


@pytest.mark.parametrize(
    "run",
    [
        pytest.param((run.__name__, scenario), marks=pytest.mark.needs(*engines.NEEDS[run]))
        for run, scenario in engines.RUNS
    ],
    ids=str,
)
def test_an_engine_in_bf16_commits_its_own_model_and_loses_no_bit(ranks, run):
    """The expected state is computed here from the counts and probabilities of the two ranks' routers."""
    first, second = ranks(*run)
    assert_same_bits(first["state"], second["state"])
    assert_same_bits(first["bystander"], engines.state_of(engines.make_model()))
    assert first["weights moved"]
    for layer in ("router", "layer"):
        expected = engines.state_of(engines.make_model())[layer]
        for step_index in range(engines.STEPS):
            passes = [
                recorded_pass
                for rank in (first, second)
                for recorded_pass in rank["passes"][layer][2 * step_index : 2 * step_index + 2]
            ]
            indices, probs = map(torch.cat, zip(*passes, strict=True))
            counts = indices.flatten().bincount(minlength=EXPERTS)
            sums = torch.zeros(EXPERTS, EXPERTS).index_add(0, indices[:, 0], probs) / len(probs)
            expected["ema"] = (expected["ema"] + sums) / 2
            expected["steps"] += 1
            expected["bias"] += engines.RATE * (counts.double().mean() - counts).sign().float()
        actual = first["state"][layer]
        assert_close(actual.pop("ema").clone(), expected.pop("ema"))
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("engine", two_ranks.REPLACED_OPTIMIZER_ENGINES)
def test_resharding_is_no_weight_change_and_a_replaced_optimizer_raises_on_every_rank(ranks, engine):
    for change_count, message in ranks("run_replaced_optimizer", engine):
        assert change_count == 0
        assert "buffers were not updated" in message


def test_a_learned_basis_that_is_sharded_alone_raises(ranks):
    for message in ranks("run_fisher_sharded_alone"):
        assert "Apply it to the router" in message


def test_copies_and_pickles_keep_their_process_groups(ranks):
    assert ranks("run_router_copies") == [[True] * 3] * 2


def test_a_pickle_from_a_distributed_run_trains_in_one_process_with_a_warning(ranks, output_directory):
    with pytest.warns(UserWarning, match=r"(state|loss)_group was saved with ranks \[0, 1\]"):
        router = pickle.loads((output_directory / "router0.pickle").read_bytes())  # written by this test's own process
    backward(router, batch(0))
    step(router)
    assert router.takagi.steps == 1


def test_a_step_for_60_layers_takes_one_collective_and_does_not_synchronize(ranks):
    for names in ranks("record_step_operations"):
        assert [name for name in names if "c10d" in name] == ["c10d.allreduce_.default"]
        assert not [name for name in names if "scalar_dense" in name or "copy" in name]
