"""Edge cases of the losses, including bugs that other routers have shipped. tests/state covers sharding."""

import copy

import pytest
import torch
from assertions import assert_matches_reference, make_methods

from moe_fused import BiasBalancer, Takagi, route, track


def make_all_losses(device):
    return {"balance_weight": 0.5, "z_weight": 0.1, **make_methods(12, 5, 2, device)}


def run_forward_backward(logits, backend, **settings):
    logits = logits.detach().requires_grad_()
    out = route(logits, 3, backend=backend, **settings)
    (out.weights[..., 0].sum() + out.aux_loss).backward()
    return out, logits.grad


@pytest.mark.parametrize("scope", ["batch", "sequence"])
@pytest.mark.parametrize("padding", [1.5, torch.nan, torch.inf, 3e38])
def test_padding_changes_no_count_loss_or_gradient(padding, scope, backend, device):
    logits = torch.randn(2, 9, 12, device=device)
    padded = torch.cat([logits, torch.full((2, 4, 12), padding, device=device)], 1)
    mask = (torch.arange(13, device=device) < 9).expand(2, 13)
    expected, expected_gradient = run_forward_backward(logits, backend, balance_scope=scope, **make_all_losses(device))
    actual, gradient = run_forward_backward(padded, backend, balance_scope=scope, mask=mask, **make_all_losses(device))
    torch.testing.assert_close(actual[2:5], expected[2:5])
    torch.testing.assert_close(gradient[:, :9], expected_gradient)
    if padding < torch.inf:
        torch.testing.assert_close(actual.weights[:, 9:].sum(-1), torch.ones(2, 4, device=device))
    else:
        assert not actual.weights[:, 9:].any()
        assert not gradient[:, 9:].any()


def test_a_token_with_every_expert_masked_counts_as_masked(backend, device):
    logits = torch.randn(8, 12, device=device)
    logits[7] = -torch.inf
    actual, expected = (
        run_forward_backward(rows, backend, **make_all_losses(device))[0] for rows in (logits, logits[:7])
    )
    torch.testing.assert_close(actual[2:5], expected[2:5])


def test_with_every_token_masked_the_loss_is_zero_whatever_the_state(backend, device):
    settings = make_all_losses(device)
    settings["takagi"].ema.fill_(1 / 108)
    settings["takagi"].steps.fill_(500)
    logits = torch.randn(5, 12, device=device, requires_grad=True)
    out = route(logits, 3, mask=torch.zeros(5, dtype=torch.int64, device=device), backend=backend, **settings)
    assert out.aux_loss == 0
    assert not out.counts.any()
    assert not torch.autograd.grad(out.aux_loss, logits)[0].any()


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("top_k", [1, 2, 8])
def test_a_balanced_load_returns_one_at_any_k(top_k, score, backend, device):
    logits = torch.stack([torch.arange(8.0).roll(shift) for shift in range(8)]).to(device)
    out = route(logits, top_k, score=score, balance_weight=1.0, backend=backend)
    assert out.aux_loss.item() == pytest.approx(1, rel=1e-6)


def test_a_collapsed_load_returns_the_number_of_experts(backend, device):
    logits = torch.zeros(6, 8, device=device).index_fill(1, torch.tensor([3], device=device), 40.0)
    assert route(logits, 1, balance_weight=1.0, backend=backend).aux_loss.item() == pytest.approx(8)


def test_with_no_loss_on_there_are_no_stats_and_the_loss_is_zero(backend, device):
    logits = torch.randn(4, 12, device=device, requires_grad=True)
    out = route(logits, 3, backend=backend)
    assert out.stats is None
    assert out.probs is None
    assert out.aux_loss == 0
    assert not torch.autograd.grad(out.aux_loss, logits)[0].any()


@pytest.mark.compiled
def test_every_run_returns_the_same_bits_and_the_first_is_no_exception(backend, device):
    logits, settings = torch.randn(20_000 if device.type == "cuda" else 130, 12, device=device), make_all_losses(device)
    first = run_forward_backward(logits, backend, **settings)
    for _ in range(20 if device.type == "cuda" else 1):
        torch.testing.assert_close(run_forward_backward(logits, backend, **settings), first, rtol=0, atol=0)


def test_a_large_loss_scale_on_a_loss_that_does_not_depend_on_q(device):
    fisher = make_methods(8, 4, 1, device)["fisher"]
    assert_matches_reference(torch.randn(2, 8, device=device), 2, fisher=fisher, z_weight=1e-3, loss_scale=2.0**32)


@pytest.mark.parametrize(
    ("takagi_weight", "options", "expected"),
    [
        (0.3, {}, 0.3),
        (0.001, {}, 0.01),
        (0.3, {"bias": torch.zeros(9)}, 0.3),
        (0.3, {"bias": BiasBalancer(9)}, 0.0),
        (0.3, {"balance_weight": 0.0}, 0.0),
        (0.3, {"balance_weight": 0.02}, 0.02),
    ],
)
def test_takagi_enables_the_default_balance_loss(takagi_weight, options, expected, backend, device):
    options = {name: copy.deepcopy(value).to(device) if name == "bias" else value for name, value in options.items()}
    out = route(
        torch.randn(12, 9, device=device), 2, takagi=Takagi(9, takagi_weight).to(device), backend=backend, **options
    )
    torch.testing.assert_close(out.aux_loss, takagi_weight * out.stats.takagi + expected * out.stats.balance)


@pytest.mark.parametrize(("options", "collapses"), [({}, False), ({"balance_weight": 0.0}, True)])
def test_training_on_the_takagi_loss_collapses_the_load_only_without_the_balance_loss(options, collapses):
    gate, takagi, hidden = torch.nn.Linear(16, 9), Takagi(9, 0.1, warmup_steps=0), torch.randn(256, 16)
    optimizer = torch.optim.Adam(gate.parameters(), lr=0.05)
    track(torch.nn.ModuleList([gate, takagi]), optimizer)
    for _ in range(150):
        out = route(gate(hidden), 1, takagi=takagi, **options)
        optimizer.zero_grad()
        out.aux_loss.backward()
        optimizer.step()
    assert (out.counts == 0).any() == collapses
