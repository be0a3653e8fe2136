"""A large basis is split by a launch of its own, and past rank E/2 the kernels multiply by its complement."""

import copy
import pickle

import pytest
import torch
from assertions import assert_matches_reference, make_methods
from torch.utils.checkpoint import checkpoint

from moe_fused import FisherRao, Groups, neutral_basis, route
from moe_fused.routing.kernel_config import get_basis_columns


def make_fisher(experts, rank, device, **settings):
    return FisherRao(neutral_basis(experts, rank), **settings).to(device)


@pytest.mark.parametrize(
    ("experts", "rank", "learn", "columns"),
    [
        (128, 96, False, (32, True, True)),
        (256, 192, False, (64, True, True)),
        (128, 96, True, (96, False, True)),
        (160, 90, False, (90, False, True)),  # 70 columns take as wide a block as 90
        (64, 64, False, (64, False, False)),
        (27, 20, False, (20, False, False)),
    ],
)
def test_the_complement_is_taken_where_it_is_narrower(experts, rank, learn, columns):
    inputs = make_fisher(experts, rank, "cpu", learn=learn).get_fisher_inputs()
    assert get_basis_columns(inputs.basis, inputs.frame) == columns


@pytest.mark.parametrize(
    ("experts", "rank", "dtype", "spread"),
    [
        (128, 96, torch.float32, 1),
        (256, 192, torch.bfloat16, 4),
        (60, 45, torch.float16, 1),
        (41, 40, torch.float32, 8),
    ],
)
def test_projection_with_balance_and_takagi_losses(experts, rank, dtype, spread, device):
    logits = (spread * torch.randn(20, experts, device=device)).to(dtype)
    assert_matches_reference(logits, 8, balance_weight=0.1, **make_methods(experts, rank, 3, device))


@pytest.mark.parametrize(
    "settings",
    [
        lambda device: {"normalize": False, "return_probs": True, "entropy_weight": 0.1, "z_weight": 0.01},
        lambda device: {"score": "sigmoid", "groups": Groups(4, 2), "bias": 0.05 * torch.randn(48, device=device)},
        lambda device: {"indices": torch.randint(3, (9, 4), device=device)},
    ],
    ids=["losses", "groups", "replay"],
)
def test_other_options_with_masked_logits_and_padding(settings, device):
    logits, mask = torch.randn(9, 48, device=device), torch.arange(9, device=device) < 7
    logits[::2, 5::3], logits[8] = -torch.inf, torch.nan
    assert_matches_reference(logits, 4, fisher=make_fisher(48, 36, device), mask=mask, **settings(device))


def test_a_learned_basis_that_is_split_in_advance(device):
    assert_matches_reference(torch.randn(9, 128, device=device), 4, fisher=make_fisher(128, 70, device, learn=True))


CHANGES = {
    "data": lambda fisher, basis: fisher.basis.data.copy_(basis),
    "state_dict": lambda fisher, basis: fisher.load_state_dict({"basis": basis}),
    "another rank": lambda fisher, basis: setattr(fisher, "basis", basis[:, :34].contiguous()),
    "axes": lambda fisher, basis: fisher.basis.copy_(torch.eye(40, 36)),
}


@pytest.mark.parametrize("change", [pytest.param("data", marks=pytest.mark.compiled), *list(CHANGES)[1:]])
def test_the_complement_follows_any_change_of_the_basis(change, device):
    fisher, logits = make_fisher(40, 36, device), torch.randn(9, 40, device=device)
    assert_matches_reference(logits, 4, fisher=fisher, balance_weight=0.1)
    CHANGES[change](fisher, neutral_basis(40, 36, seed=1).to(device))
    assert_matches_reference(logits, 4, fisher=fisher, balance_weight=0.1)


@pytest.mark.parametrize(("experts", "rank"), [(12, 9), (40, 36), (160, 70)], ids=["small", "complement", "large"])
def test_the_gradient_is_that_of_the_basis_which_the_forward_pass_saw(experts, rank, device):
    logits, gradients = torch.randn(5, experts, device=device, requires_grad=True), []
    for backend in "triton", "reference":
        fisher = make_fisher(experts, rank, device)
        out = route(logits, 4, fisher=fisher, balance_weight=1.0, backend=backend)
        fisher.basis.copy_(neutral_basis(experts, rank, seed=1))
        route(logits, 4, fisher=fisher, balance_weight=1.0, backend=backend)  # updates the completed basis
        gradients += torch.autograd.grad(out.weights[:, 0].sum() + out.aux_loss, logits)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("value", [pytest.param(0.5, marks=pytest.mark.compiled), torch.nan])
def test_a_basis_that_has_lost_its_complement_makes_the_tokens_invalid_until_it_is_reset(value, device):
    fisher, logits = make_fisher(40, 36, device), torch.randn(9, 40, device=device, requires_grad=True)
    fisher.basis[39, 35] = value
    for _ in range(2):
        out = route(logits, 4, fisher=fisher, balance_weight=0.1, backend="triton")
        assert out.weights.isnan().all() and out.aux_loss.isnan()
        assert torch.equal(out.indices, torch.arange(4, device=device).expand(9, 4))
    assert torch.autograd.grad(out.weights.sum(), logits)[0].isnan().all()
    fisher.reset_parameters()
    assert_matches_reference(logits, 4, fisher=fisher, balance_weight=0.1)


def test_a_pickle_with_an_unpadded_completed_basis_loads(device):
    """Release 0.2 stored the frame without its padding."""
    fisher = make_fisher(40, 36, device)
    fisher._frame = fisher._frame[:, :40].contiguous()
    loaded_module = pickle.loads(pickle.dumps(fisher))
    assert torch.equal(loaded_module.basis, fisher.basis)
    assert_matches_reference(torch.randn(9, 40, device=device), 4, fisher=loaded_module)


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.compiled), torch.bfloat16])
@pytest.mark.parametrize("rank", [12, 36])
def test_a_large_eps_repeats_the_last_pass(rank, dtype, device):
    logits, fisher = (3 * torch.randn(9, 40, device=device)).to(dtype), make_fisher(40, rank, device, eps=0.01)
    assert_matches_reference(logits, 4, fisher=fisher, score="sigmoid", normalize=False, z_weight=0.1)


def test_the_complement_follows_under_torch_compile(device):
    fisher, logits = make_fisher(40, 36, device), torch.randn(9, 40, device=device, requires_grad=True)

    def weights(fisher, backend):
        return route(logits, 4, fisher=fisher, backend=backend).weights

    compiled = torch.compile(weights, fullgraph=True, backend="aot_eager")
    for seed in range(2):
        fisher.basis.data.copy_(neutral_basis(40, 36, seed=seed))
        results = compiled(fisher, "triton"), weights(copy.deepcopy(fisher), "reference")
        torch.testing.assert_close(*[(out, torch.autograd.grad(out[:, 0].sum(), logits)) for out in results])


def test_the_completed_basis_follows_the_basis_to_its_device_before_anything_is_traced(device):
    fisher = make_fisher(40, 36, device)
    fisher.to("meta").to_empty(device=device)
    assert fisher._frame.device == fisher.basis.device

    def weights(logits):
        return checkpoint(lambda x: route(x, 4, fisher=fisher, backend="triton").weights, logits, use_reentrant=False)

    logits = torch.randn(3, 40, device=device, requires_grad=True)
    assert torch.equal(torch.compile(weights, fullgraph=True, backend="aot_eager")(logits), weights(logits))


@pytest.mark.parametrize("loaded", [False, True])
def test_a_basis_that_is_only_roughly_orthonormal_is_used_as_it_is(loaded, device):
    perturbed_basis = neutral_basis(40, 36) + 1e-5 * torch.rand(40, 36)
    fisher = make_fisher(40, 36, device) if loaded else FisherRao(perturbed_basis).to(device)
    if loaded:
        fisher.load_state_dict({"basis": perturbed_basis})
    assert_matches_reference(4 * torch.randn(9, 40, device=device), 4, fisher=fisher, return_probs=True)
