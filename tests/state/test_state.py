"""What a step commits, and what must not change it."""

import copy
import io
from pathlib import Path

import pytest
import torch
from property_testing import given, settings, st
from safetensors.torch import load_file
from small_moe import (
    EXPERTS,
    Model,
    assert_close,
    assert_same_bits,
    backward,
    batch,
    grads_of,
    make_router,
    sgd,
    state_of,
    train,
    twins,
)

from moe_fused import BiasBalancer, Takagi, route, step

FIXTURE = Path(__file__).parents[1] / "fixtures" / "router.safetensors"


def compute_leaf_sums(out):
    """S for nine experts on nine leaves, where a token's leaf is its first expert."""
    probs = out.probs.detach()
    return probs.new_zeros(EXPERTS, EXPERTS).index_add(0, out.indices[:, 0], probs) / len(probs)


def test_the_state_follows_the_formulas(device, backend):
    router = make_router(takagi=Takagi(EXPERTS, 1.0, ema_decay=0.75), return_probs=True, backend=backend).to(device)
    ema, bias = None, 0
    for seed in range(3):
        out = backward(router, batch(seed, device=device))
        step(router)
        ema = compute_leaf_sums(out) if ema is None else 0.75 * ema + 0.25 * compute_leaf_sums(out)
        bias = bias + 0.01 * (out.counts.double().mean() - out.counts).sign().float()
        assert_close((router.takagi.ema, router.balancer.bias), (ema, bias))
        assert router.takagi.steps == seed + 1


def test_takagi_alone_keeps_state_too(device, backend):
    takagi = Takagi(3, 1.0).to(device)
    probs = torch.tensor([[0.5, 0.25, 0.25], [0.0, 0.25, 0.75]], device=device, requires_grad=True)
    takagi(probs, backend=backend).backward()
    step(takagi)
    assert_close(takagi.ema.cpu(), torch.tensor([[0.25, 0.125, 0.125], [0, 0, 0], [0, 0.125, 0.375]]))


def test_an_expert_at_the_mean_count_keeps_its_bias(device):
    balancer = BiasBalancer(49).to(device)  # 49 · (1 / 49) is not 1 in floating point
    route(torch.eye(49, device=device, requires_grad=True), 1, bias=balancer).weights.sum().backward()
    step(balancer)
    assert not balancer.bias.any()


def test_only_a_step_updates_the_state(device, backend):
    router = make_router(backend=backend).to(device)
    before = state_of(router)
    backward(router, batch(0, device=device))
    assert_same_bits(state_of(router), before)


@pytest.mark.parametrize(
    "scenario", ["nothing", "forward only", "no_grad", "inference_mode", "eval", "all masked", "NaN"]
)
def test_a_step_without_valid_statistics_changes_nothing(scenario, device, backend):
    router = make_router(backend=backend).to(device)
    backward(router, batch(0, device=device))
    step(router)
    before, hidden = state_of(router), batch(1, device=device)
    if scenario == "forward only":
        router(hidden)
    elif scenario in ("no_grad", "inference_mode"):
        with getattr(torch, scenario)():
            router(hidden)
    elif scenario == "eval":
        backward(router.eval(), hidden)
    elif scenario == "all masked":
        backward(router, hidden, torch.zeros(len(hidden), dtype=torch.bool, device=device))
    elif scenario == "NaN":
        hidden[3, 0] = torch.nan
        backward(router, hidden)
    step(router.train())
    assert_same_bits(state_of(router), before)


def test_a_micro_batch_with_nan_does_not_affect_the_others(device, backend):
    clean, with_nan = twins(make_router(backend=backend).to(device))
    backward(with_nan, batch(1, device=device) * torch.nan)
    for router in (clean, with_nan):
        backward(router, batch(0, device=device))
        step(router)
    assert_same_bits(state_of(with_nan), state_of(clean))


@settings(derandomize=True, max_examples=15, deadline=None)
@given(sizes=st.lists(st.integers(0, 12), min_size=1, max_size=4), seed=st.integers(0, 99))
def test_the_state_does_not_depend_on_how_a_batch_is_split(sizes, seed, device):
    torch.manual_seed(seed)
    whole, split = twins(make_router().to(device))
    for step_index in range(2):
        hidden = batch(seed + step_index, sum(sizes), device=device)
        backward(whole, hidden)
        for part in hidden.split(sizes):
            backward(split, part)
        step(whole)
        step(split)
    assert_close(state_of(split), state_of(whole))


def test_all_forward_passes_can_come_before_the_backward_passes(device, backend):
    whole, split = twins(make_router(backend=backend).to(device))
    hidden = batch(0, device=device)
    backward(whole, hidden)
    for out in [split(part) for part in hidden.split([5, 19])]:
        out.aux_loss.backward()
    step(whole)
    step(split)
    assert_close(state_of(split), state_of(whole))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_gradient_and_no_state(reentrant, device, backend):
    results = []
    for mode in (None, reentrant):
        model = Model(layers=1, reentrant=mode, backend=backend).to(device)
        train(model, torch.optim.SGD(model.parameters(), 0.1), range(3), device)
        results.append((grads_of(model), state_of(model)))
    assert_same_bits(*results)


def test_a_checkpointed_micro_batch_counts_as_much_as_another(device):
    states = []
    for reentrant_modes in ([None, None, None], [None, True, False]):
        model = Model(layers=1).to(device)
        for seed, model.reentrant in enumerate(reentrant_modes):
            model(batch(seed, device=device)).backward()
        step(model)
        states.append(state_of(model))
    assert_same_bits(*states)


def test_the_bias_takes_a_thousand_small_steps_in_a_bf16_model(device):
    balancer = BiasBalancer(2, 1e-3).to(device, torch.bfloat16)
    for _ in range(1000):
        balancer.get_balancer_inputs().accumulator[0] += 1
        step(balancer)
    assert_close(balancer.bias.cpu(), torch.tensor([-1.0, 1.0]))


def test_resuming_from_a_checkpoint_gives_the_same_bits(device, backend):
    def make_model_and_optimizer(seed):
        model = Model(layers=1, seed=seed, learn=True, backend=backend).to(device)
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    first, second, file = make_model_and_optimizer(0), make_model_and_optimizer(1), io.BytesIO()
    train(*first, [0], device)
    torch.save([part.state_dict() for part in first], file)
    file.seek(0)
    for part, saved in zip(second, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(saved)
    assert_same_bits(train(*second, [1, 2], device), train(*first, [1, 2], device))
    assert_same_bits(second[0].state_dict(), first[0].state_dict())


def test_loading_clears_the_accumulators(device):
    router = make_router().to(device)
    saved = copy.deepcopy(router.state_dict())
    backward(router, batch(0, device=device))
    router.load_state_dict(saved)
    step(router)
    assert_same_bits(router.state_dict(), saved)


def test_a_bf16_checkpoint_put_into_a_meta_model_trains_in_fp32(device):
    saved = {name: tensor.to(device, torch.bfloat16) for name, tensor in make_router().state_dict().items()}
    with torch.device("meta"):
        router = make_router()
    router.load_state_dict(saved, assign=True)
    backward(router, batch(0, device=device).bfloat16())
    sgd(router, 0.1).step()
    assert (router.takagi.steps.dtype, router.takagi.steps) == (torch.int64, 1)
    assert_close(router.takagi.ema.sum().cpu(), torch.tensor(1.0))
    assert_same_bits(router.balancer.bias.abs().max().cpu(), torch.tensor(0.01))


@pytest.mark.parametrize("name", ["fixed", "learned"])
def test_a_state_dict_of_version_0_1_loads_and_routes_as_it_did(name, device, backend):
    """The fixture contains two routers after three steps of Adam, and what the reference then gave for `hidden`."""
    fixture = load_file(FIXTURE, device=str(device))
    router = make_router(learn=name == "learned", gate_bias=True, backend=backend).to(device)
    prefix = f"{name}.state."
    router.load_state_dict({key.removeprefix(prefix): value for key, value in fixture.items() if prefix in key})
    out = router(fixture["hidden"])
    for field in ("weights", "indices", "aux_loss"):
        assert_close(getattr(out, field), fixture[f"{name}.{field}"])
