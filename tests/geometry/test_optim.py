import copy

import pytest
import torch
from property_testing import given, settings, st
from sphere_oracle import remove_radial_component, rotate_along_geodesic
from torch.nn import Parameter
from torch.testing import assert_close

from moe_fused.geometry.basis import neutral_basis, span_basis
from moe_fused.optim import FisherRaoSGD


def make_uniform(*shape, **options):
    return Parameter(torch.full(shape, 1 / shape[-1], **options))


def fit_target(optimizer, p, target, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (-target * p.log()).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_fits_a_distribution(momentum, device):
    target, p = torch.randn(3, 8, device=device).softmax(-1), make_uniform(3, 8, device=device)
    fit_target(FisherRaoSGD([p], lr=0.2, momentum=momentum), p, target, 80)
    assert_close(p.detach(), target, rtol=0, atol=1e-5)


def test_with_a_basis_it_finds_the_best_distribution_of_the_family():
    # The family contains the distributions that are uniform within each pair.
    basis = span_basis(torch.eye(3).repeat_interleave(2, 1) / 2)
    target, p = torch.tensor([0.1, 0.2, 0.05, 0.15, 0.3, 0.2]), make_uniform(6)
    fit_target(FisherRaoSGD([p], lr=0.2, momentum=0.5, basis=basis), p, target, 80)
    assert_close(p.detach(), torch.tensor([0.15, 0.15, 0.1, 0.1, 0.25, 0.25]), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("lr", "momentum"), [(0.1, 0), (0.1, 0.9), (1.5, 0.9)])
def test_momentum_is_parallel_transported_through_the_faces_of_the_simplex(lr, momentum):
    cost, p = torch.randn(2, 5, dtype=torch.float64), make_uniform(2, 5, dtype=torch.float64)
    root, velocity, optimizer = p.detach().sqrt(), torch.zeros_like(cost), FisherRaoSGD([p], lr, momentum)
    for _ in range(6):
        velocity = momentum * velocity - remove_radial_component(root, 2 * root * cost) / 4
        root, velocity = rotate_along_geodesic(root, velocity, lr)
        p.grad = cost
        optimizer.step()
    assert not momentum or (root < 0).any(), "no face was crossed"
    assert_close(p.detach(), root.square(), rtol=0, atol=1e-5)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 1000), st.floats(1e-3, 1e3), st.sampled_from([0, 0.9]), st.booleans())
def test_stays_inside_the_simplex_at_any_step_size(seed, lr, momentum, constrained):
    generator = torch.Generator().manual_seed(seed)
    p = Parameter(torch.eye(8)[:4] / 2 + torch.eye(8)[4:] / 2)
    optimizer = FisherRaoSGD([p], lr, momentum, neutral_basis(8, 4) if constrained else None)
    for _ in range(8):
        p.grad = torch.randn(4, 8, generator=generator)
        optimizer.step()
        assert (p > 0).all()
        assert_close(p.sum(-1), torch.ones(4))


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_a_zero_step_changes_nothing(momentum):
    p = Parameter((3 * torch.randn(2, 8)).softmax(-1))
    start = p.detach().clone()
    optimizer = FisherRaoSGD([p], 0.0, momentum, neutral_basis(8, 4))
    p.grad = torch.randn(2, 8) * torch.tensor([[0.0], [1.0]])
    optimizer.step()
    assert torch.equal(p, start)
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.step()
    assert torch.equal(p[0], start[0]) and not torch.equal(p[1], start[1])


def test_resuming_gives_the_same_bits():
    target, p = torch.randn(8).softmax(-1), make_uniform(8)
    optimizer = FisherRaoSGD([p], 0.1, 0.9, neutral_basis(8, 4))
    fit_target(optimizer, p, target, 3)
    resumed_p = copy.deepcopy(p)
    resumed = FisherRaoSGD([resumed_p], 1.0)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    fit_target(optimizer, p, target, 3)
    fit_target(resumed, resumed_p, target, 3)
    assert torch.equal(p, resumed_p)


def test_a_closure_and_a_sparse_gradient_update_only_the_rows_in_use():
    table = torch.nn.Embedding.from_pretrained(torch.full((3, 4), 0.25), freeze=False, sparse=True)

    def closure():
        loss = table(torch.tensor(1))[0]
        loss.backward()
        return loss

    assert FisherRaoSGD(table.parameters(), 0.1).step(closure) == 0.25
    assert (table.weight[[0, 2]] == 0.25).all() and table.weight[1, 0] < 0.25


@pytest.mark.parametrize(
    ("group", "error", "message"),
    [
        ({"params": [Parameter(torch.tensor([1.0, -2.0]))]}, ValueError, r"params\[0\] must contain probabilities"),
        ({"params": [Parameter(torch.ones(4))]}, ValueError, "sums to 4"),
        ({"params": [make_uniform(4, dtype=torch.bfloat16)]}, TypeError, "bfloat16"),
        ({"params": [make_uniform(4)], "lr": -1}, ValueError, "lr must be"),
        ({"params": [make_uniform(4)], "momentum": 1.5}, ValueError, "momentum must be"),
        ({"params": [make_uniform(4)], "basis": torch.eye(3)}, ValueError, "each of the 4 entries"),
        ({"params": [make_uniform(4)], "basis": torch.ones(4, 2)}, ValueError, "orthonormal"),
    ],
)
def test_a_bad_group_is_named_and_not_added(group, error, message):
    optimizer = FisherRaoSGD([make_uniform(4)], 0.1)
    with pytest.raises(error, match=message):
        optimizer.add_param_group(group)
    assert len(optimizer.param_groups) == 1
