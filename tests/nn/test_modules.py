"""FisherRao, Takagi and the balancers: their settings, their buffers, and the first two called alone."""

import copy
import pickle

import pytest
import torch
from small_moe import assert_close, assert_same_bits, state_of

from moe_fused import BiasBalancer, FisherRao, QuantileBalancer, Takagi, neutral_basis, route, track

MODULES = {
    "fisher": lambda: FisherRao(neutral_basis(9, 4)),
    "learned": lambda: FisherRao(neutral_basis(9, 4), learn=True),
    "takagi": lambda: Takagi(9, 1.0),
    "balancer": lambda: BiasBalancer(9),
    "quantiles": lambda: QuantileBalancer(9, 20),
}
each_module = pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)


def compute_projection(logits, basis):
    v = (2 * (logits.softmax(-1) + 1e-8).sqrt() @ basis @ basis.T).clamp(min=1e-6)
    return v.square() / v.square().sum(-1, keepdim=True)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: FisherRao(torch.ones(9, 2)), ValueError, "basis must have orthonormal"),
        (lambda: FisherRao(learn=True), ValueError, "learn=True needs a basis"),
        (lambda: FisherRao(neutral_basis(9, 4), learn="yes"), TypeError, "learn"),
        (lambda: FisherRao(eps=0.0), ValueError, "eps"),
        (lambda: FisherRao(floor=-1.0), ValueError, "floor"),
        (lambda: Takagi(1, 1.0), ValueError, "num_experts"),
        (lambda: Takagi(9, float("nan")), ValueError, "weight"),
        (lambda: Takagi(9, 1.0, depth=6), ValueError, "depth"),
        (lambda: Takagi(9, 1.0, penalty="abs"), ValueError, "penalty.*'hinge', 'squared'"),
        (lambda: Takagi(9, 1.0, ema_decay=1.0), ValueError, "ema_decay"),
        (lambda: Takagi(9, 1.0, warmup_steps=-1), ValueError, "warmup_steps"),
        (lambda: Takagi(9, 1.0, state_group=[0, 1]), TypeError, "state_group"),
        (lambda: BiasBalancer(9.0), TypeError, "num_experts"),
        (lambda: BiasBalancer(9, -1e-3), ValueError, "rate"),
        (lambda: QuantileBalancer(9, 1), ValueError, "bins"),
        (lambda: QuantileBalancer(9, 1e-3), TypeError, "bins"),
    ],
)
def test_a_bad_setting_raises_and_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(("experts", "depth"), [(2, 1), (8, 1), (9, 2), (26, 2), (27, 3), (243, 3)])
def test_the_default_depth_is_log3_clamped_to_1_to_3(experts, depth):
    assert Takagi(experts, 1.0).ema.shape == (3**depth, experts)


@each_module
@pytest.mark.parametrize("cast", [torch.nn.Module.bfloat16, torch.nn.Module.double, lambda m: m.type(torch.half)])
def test_a_cast_leaves_the_buffers_alone(make, cast):
    module = make()
    for buffer in module.buffers():
        buffer += 1001 if buffer.dtype == torch.int64 else 1e-3 * torch.randn_like(buffer)
    before = state_of(module)
    assert_same_bits(state_of(cast(module)), before)


@each_module
def test_buffers_are_fp32_under_another_default_dtype(make):
    expected = state_of(make())
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert_same_bits(state_of(make()), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@each_module
def test_reset_parameters_fills_a_module_that_was_made_on_the_meta_device(make, device):
    with torch.device("meta"):
        module = make()
    module.to_empty(device=device)
    for tensor in module.state_dict().values():
        tensor.fill_(7)
    module.reset_parameters()
    assert_same_bits(module.state_dict(), make().to(device).state_dict())


@each_module
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_is_equal_and_separate(make, clone):
    module = make()
    other = clone(module)
    assert repr(other) == repr(module)
    assert_same_bits(other.state_dict(), module.state_dict())
    for tensor in other.state_dict().values():
        tensor.fill_(7)
    assert_same_bits(module.state_dict(), make().state_dict())


def test_fisher_keeps_its_own_copy_of_the_basis():
    basis = neutral_basis(9, 4)
    fisher = FisherRao(basis)
    basis.zero_()
    assert_same_bits(fisher.basis, neutral_basis(9, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fisher_alone_returns_the_projection_in_the_dtype_of_its_input(dtype, device, backend):
    basis = neutral_basis(9, 4).to(device)
    logits = torch.randn(2, 5, 9, device=device).to(dtype)
    expected = compute_projection(logits.double(), basis.double()).to(dtype)
    torch.testing.assert_close(FisherRao(basis)(logits, backend=backend), expected)


def test_fisher_without_a_basis_replaces_the_softmax_of_causal_attention(device, backend):
    scores = torch.randn(2, 6, 6, device=device) + torch.full((6, 6), -torch.inf, device=device).triu(1)
    attention = FisherRao()(scores, backend=backend)
    assert_close(attention, scores.softmax(-1))
    assert not attention.triu(1).any()


def test_takagi_alone_returns_the_known_values(device, backend):
    takagi = Takagi(27, 0.5).to(device)
    track(takagi)
    uniform = takagi(torch.full((27, 27), 1 / 27, device=device), backend=backend)
    assert uniform.item() == pytest.approx(0.5 * 16 / 27, rel=1e-4)
    assert takagi(torch.eye(27, device=device), backend=backend).item() == pytest.approx(0, abs=1e-7)


def test_a_loaded_basis_is_used_at_once(device, backend):
    fisher, other = (FisherRao(neutral_basis(9, 4, seed=seed)).to(device) for seed in (0, 1))
    logits = torch.randn(5, 9, device=device)
    fisher(logits, backend=backend)
    fisher.load_state_dict(other.state_dict())
    assert_close(fisher(logits, backend=backend), compute_projection(logits, other.basis))


def test_a_learned_basis_starts_at_the_given_one():
    assert_same_bits(MODULES["learned"]().basis, neutral_basis(9, 4))


def test_a_learned_basis_is_the_cayley_transform_of_its_start():
    fisher = MODULES["learned"]().double()
    torch.nn.init.normal_(fisher.turn)
    start, identity = neutral_basis(9, 4).double(), torch.eye(9).double()
    outward = (identity - start @ start.T) @ fisher.turn
    skew = outward @ start.T - start @ outward.T
    assert_close(fisher.basis, torch.linalg.solve(identity - skew / 2, (identity + skew / 2) @ start))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda params: torch.optim.SGD(params, lr=100.0, momentum=0.9),
        lambda params: torch.optim.AdamW(params, lr=0.1, weight_decay=1.0),
    ],
)
def test_a_learned_basis_moves_and_stays_orthonormal(optimizer, dtype):
    fisher = MODULES["learned"]().to(dtype)
    optimizer = optimizer(fisher.parameters())
    for _ in range(10):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            route(torch.randn(16, 9), 2, fisher=fisher, normalize=False).weights.mean().backward()
        optimizer.step()
    assert (fisher.basis - neutral_basis(9, 4)).norm() > 0.1
    torch.testing.assert_close(fisher.basis.T @ fisher.basis, torch.eye(4), rtol=0, atol=1e-5)


def test_a_learned_basis_finds_the_subsphere_of_its_targets():
    fisher = MODULES["learned"]()
    targets = compute_projection(torch.randn(64, 9) / 2, neutral_basis(9, 4, seed=1))
    optimizer = torch.optim.Adam(fisher.parameters(), lr=0.05)
    losses = []
    for _ in range(150):
        optimizer.zero_grad()
        losses.append((fisher(targets.log()) - targets).square().sum())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 100


def test_a_learned_basis_is_fresh_after_a_step_and_gets_the_gradient_of_the_formula(device, backend):
    fisher = MODULES["learned"]().to(device)
    logits, grad_output = torch.randn(2, 12, 9, device=device)
    fisher(logits, backend=backend).backward(grad_output)
    torch.optim.SGD(fisher.parameters(), lr=0.05).step()
    actual, expected = fisher(logits, backend=backend), compute_projection(logits, fisher.basis)
    assert_close(actual, expected)
    actual_grad, expected_grad = (torch.autograd.grad(q, fisher.turn, grad_output)[0] for q in (actual, expected))
    assert (actual_grad - expected_grad).norm() < 1e-4 * expected_grad.norm()
