"""Router: a gate, `route`, and its own copies of the modules."""

import copy
import pickle

import pytest
import torch
from small_moe import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    assert_close,
    assert_same_bits,
    backward,
    batch,
    make_router,
    sgd,
    state_of,
    twins,
)

from moe_fused import BiasBalancer, FisherRao, Groups, Router, Takagi, neutral_basis, route, step


def test_a_router_is_a_linear_layer_and_route(device, backend):
    settings = {"score": "sigmoid", "groups": Groups(3, 2), "scale": 2.5, "z_weight": 0.1, "return_probs": True}
    settings |= {"bias": torch.randn(EXPERTS, device=device), "takagi": Takagi(EXPERTS, 1.0).to(device)}
    linear = torch.nn.Linear(HIDDEN, EXPERTS, device=device)
    router = Router(HIDDEN, EXPERTS, TOP_K, gate_bias=True, device=device, backend=backend, **settings)
    router.load_state_dict(linear.state_dict(), strict=False)
    hidden = batch(0, 2, 6, device=device)
    mask, leaves = hidden[..., 0] > -1, torch.randint(9, (2, 6), device=device)
    expected = route(linear(hidden), TOP_K, balance_weight=1.0, mask=mask, leaves=leaves, **settings)
    assert_close(router(hidden, mask, leaves), expected)


def test_a_selection_is_replayed(device):
    indices = torch.tensor([[8, 0], [3, 4]], device=device)
    assert_same_bits(make_router().to(device)(batch(0, 2, device=device), indices=indices).indices, indices)


def test_the_balance_loss_is_on_unless_there_is_a_balancer():
    baseline = Router(HIDDEN, EXPERTS, TOP_K)(batch(0))
    assert_close(baseline.aux_loss, 0.01 * baseline.stats.balance)
    assert Router(HIDDEN, EXPERTS, TOP_K, bias=BiasBalancer(EXPERTS))(batch(0)).aux_loss == 0


@pytest.mark.parametrize(
    ("weight", "settings", "expected"),
    [(0.3, {}, 0.3), (0.001, {}, 0.01), (0.3, {"balance_weight": 0.02}, 0.02), (0.3, {"bias": BiasBalancer(9)}, 0)],
)
def test_the_default_balance_weight_is_at_least_takagis(weight, settings, expected):
    out = Router(HIDDEN, EXPERTS, TOP_K, takagi=Takagi(EXPERTS, weight), **settings)(batch(0))
    assert_close(out.aux_loss, weight * out.stats.takagi + expected * out.stats.balance)


def test_with_a_gate_basis_the_logits_are_u_h(device):
    basis = neutral_basis(EXPERTS, 4).to(device)
    router = Router(HIDDEN, EXPERTS, TOP_K, gate_basis=basis, gate_bias=True, return_probs=True, device=device)
    torch.nn.init.normal_(router.bfloat16().bias)
    assert router.weight.shape == (4, HIDDEN)
    hidden = batch(0, device=device).bfloat16()
    logits = (hidden.float() @ router.weight.float().T + router.bias.float()) @ basis.T
    assert_close(router(hidden).probs, logits.softmax(-1))


def test_logits_that_bf16_cannot_tell_apart_are_distinguished(device):
    router = Router(2, 2, 1, device=device, dtype=torch.bfloat16)
    router.weight.data = torch.tensor([[1, 0], [1, 2**-12]], device=device, dtype=torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        assert router(torch.ones(1, 2, device=device, dtype=torch.bfloat16)).indices == 1


def test_nan_in_masked_hidden_states_changes_no_gradient(device, backend):
    padded, baseline = twins(make_router(backend=backend).to(device))
    hidden = batch(0, device=device)
    backward(baseline, hidden[:20])
    hidden[20:] = torch.nan
    backward(padded, hidden, torch.arange(24, device=device) < 20)
    assert_close(padded.weight.grad, baseline.weight.grad)


def test_nan_in_an_unmasked_hidden_state_reaches_the_gradient(device, backend):
    router, hidden = make_router(backend=backend).to(device), batch(0, device=device)
    hidden[3] = torch.nan
    backward(router, hidden, torch.ones(24, dtype=torch.bool, device=device))
    assert router.weight.grad.isnan().any()


def test_buffers_may_be_rewritten_between_forward_and_backward_as_ddp_does(device, backend):
    first = make_router(gate_basis=neutral_basis(EXPERTS, 3), backend=backend).to(device)
    second = copy.deepcopy(first)
    outs = [router(batch(0, device=device)) for router in (first, second)]
    for buffer in second.buffers():
        buffer.copy_(buffer.clone())
    for out in outs:
        out.aux_loss.backward()
    assert_same_bits(second.weight.grad, first.weight.grad)


def test_one_instance_configures_every_layer():
    takagi, balancer = Takagi(EXPERTS, 1.0), BiasBalancer(EXPERTS)
    first, second = (make_router(takagi=takagi, bias=balancer) for _ in range(2))
    backward(first, batch(0))
    step(torch.nn.ModuleList([first, second]))
    assert (first.takagi.steps, second.takagi.steps, takagi.steps) == (1, 0, 0)
    assert first.balancer.bias.any()
    assert not second.balancer.bias.any()
    assert not balancer.bias.any()


def test_the_copies_take_the_routers_mode_and_dtype_and_keep_their_state():
    takagi = Takagi(EXPERTS, 1.0).eval()
    takagi.steps += 5
    router = make_router(takagi=takagi, learn=True, dtype=torch.bfloat16)
    assert router.takagi.training
    assert router.takagi.steps == 5
    assert {param.dtype for param in router.parameters()} == {torch.bfloat16}
    assert router.fisher.basis.dtype == router.takagi.ema.dtype == torch.float32


@pytest.mark.parametrize("how", ["argument", "context"])
@pytest.mark.parametrize("extras", [False, True])
def test_a_router_made_on_the_meta_device_is_right_after_reset_parameters(how, extras, device):
    settings = {"gate_basis": neutral_basis(EXPERTS, 3), "bias": torch.rand(EXPERTS), "learn": True} if extras else {}
    with torch.device("meta" if how == "context" else "cpu"):
        lazy = make_router(gate_bias=True, device="meta" if how == "argument" else None, **settings)
    assert all(tensor.is_meta for tensor in lazy.state_dict().values())
    for tensor in lazy.to_empty(device=device).state_dict().values():
        tensor.fill_(7)
    eager = make_router(gate_bias=True, device=device, **settings)
    lazy.reset_parameters()
    assert 0 < lazy.weight.abs().max() <= HIDDEN**-0.5
    lazy.weight.data.copy_(eager.weight)
    for router in (lazy, eager):
        backward(router, batch(0, device=device))
        step(router)
    assert_same_bits(lazy.state_dict(), eager.state_dict())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_trains_like_the_original(clone):
    original = make_router(learn=True)
    other = clone(original)
    for router in (original, other):
        backward(router, batch(0))
        sgd(router, 0.1).step()
    assert other.takagi.steps == 1
    assert_same_bits(other.state_dict(), original.state_dict())


def test_a_router_whose_first_call_is_in_inference_mode_trains_afterwards(device):
    router, fresh = twins(make_router(learn=True).to(device))
    with torch.inference_mode():
        router(batch(0, device=device))
    for each in (router, fresh):
        backward(each, batch(1, device=device))
        step(each)
    assert_same_bits(state_of(router), state_of(fresh))


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"hidden_size": 0}, ValueError, "hidden_size"),
        ({"num_experts": 5000}, ValueError, "num_experts"),
        ({"top_k": 10}, ValueError, "top_k"),
        ({"score": "tanh"}, ValueError, "score"),
        ({"balance_wieght": 0.1}, TypeError, "there is no option 'balance_wieght'.*balance_weight"),
        ({"mask": None}, TypeError, "there is no option 'mask'"),
        ({"dtype": torch.int32}, ValueError, "dtype"),
        ({"bias": True}, TypeError, "gate_bias"),
        ({"bias": torch.zeros(8)}, ValueError, r"bias.*\[9\], got \[8\]"),
        ({"bias": BiasBalancer(8)}, ValueError, "9 experts, got 8"),
        ({"takagi": Takagi(27, 1.0)}, ValueError, "takagi.*9 experts, got 27"),
        ({"takagi": 1.0}, TypeError, "takagi must be a Takagi"),
        ({"fisher": FisherRao(neutral_basis(8, 3))}, ValueError, "fisher.*9 experts, got 8"),
        ({"gate_basis": neutral_basis(8, 3)}, ValueError, "gate_basis"),
        ({"gate_basis": torch.ones(9, 3)}, ValueError, "gate_basis must have orthonormal"),
    ],
)
def test_a_bad_setting_raises_when_the_router_is_built(settings, error, message):
    with pytest.raises(error, match=message):
        Router(**{"hidden_size": HIDDEN, "num_experts": EXPERTS, "top_k": TOP_K} | settings)


@pytest.mark.parametrize(
    ("hidden", "error", "message"),
    [
        (torch.zeros(4, 7), ValueError, r"hidden must have shape \[\.\.\., 8\], got \[4, 7\]"),
        (torch.zeros(4, 8, dtype=torch.int64), TypeError, "hidden.*int64"),
        (torch.zeros(4, 8, device="meta"), ValueError, "hidden.*device"),
        ([0.0] * 8, TypeError, "hidden must be a tensor"),
    ],
)
def test_bad_hidden_states_raise(hidden, error, message):
    with pytest.raises(error, match=message):
        make_router()(hidden)
