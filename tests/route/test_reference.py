"""The reference against the formulas' known values, brute force and numerical derivatives."""

import itertools
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from assertions import track_module
from random_inputs import SCORES

from moe_fused import FisherRao, Groups, Takagi, neutral_basis, route, takagi_profile
from moe_fused.reference.tree import Nodes, compute_variation

FORMULAS = {
    "softmax": lambda x: x.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda x: F.softplus(x).sqrt(),
}
PROFILE_AT_NINTHS = [0, 24, 36, 36, 42, 42, 36, 36, 24, 0]


def test_the_profile_at_depth_two():
    actual = 81 * takagi_profile(torch.arange(10, dtype=torch.float64) / 9, 2)
    torch.testing.assert_close(actual, torch.tensor(PROFILE_AT_NINTHS, dtype=torch.float64))


def test_the_profile_is_the_least_variation_of_any_set_of_leaves():
    least = [torch.inf] * 10
    for members in itertools.product([0.0, 1.0], repeat=9):
        inside = torch.tensor(members, dtype=torch.float64)
        sums = torch.stack([inside, 1 - inside], 1) / 9
        actual = compute_variation(sums, Nodes.build(9, 2, sums))[0].item()
        least[int(sum(members))] = min(least[int(sum(members))], 81 * actual)
    assert least == pytest.approx(PROFILE_AT_NINTHS)


@pytest.mark.parametrize(("x", "slope"), [(0.1, 4 / 3), (0.4, -2 / 3), (1 / 3, (4 / 3 - 2 / 3) / 2), (0.5, 0)])
def test_the_profiles_derivative_at_a_nondifferentiable_point_is_the_mean_of_both_sides(x, slope):
    x = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.grad(takagi_profile(x, 1), x)[0].item() == pytest.approx(slope)


def test_balanced_one_hot_routing_has_no_tree_loss(backend, device):
    out = route(50 * torch.eye(27, device=device), 1, takagi=Takagi(27, 1.0).to(device), backend=backend)
    assert out.stats.takagi.item() == pytest.approx(0, abs=1e-9)
    torch.testing.assert_close(out.stats.variation, out.stats.profile)


def test_uniform_probabilities_have_a_tree_loss_of_16_over_27(backend, device):
    out = route(
        torch.zeros(5, 27, device=device), 2, takagi=Takagi(27, 0.5).to(device), balance_weight=0.0, backend=backend
    )
    assert out.stats.takagi.item() == pytest.approx(16 / 27, rel=1e-5)
    assert out.aux_loss.item() == pytest.approx(8 / 27, rel=1e-5)


@pytest.mark.parametrize("score", SCORES)
def test_scores_and_statistics_follow_their_formulas(score):
    logits = 3 * torch.randn(40, 6, dtype=torch.float64)
    s = FORMULAS[score](logits)
    p, best = s / s.sum(-1, keepdim=True), s.topk(2)
    out = route(logits, 2, score=score, normalize=False, scale=3, return_stats=True, return_probs=True)
    assert torch.equal(out.indices, best.indices)
    assert out.aux_loss == 0
    load = best.indices.flatten().bincount(minlength=6) / 80
    expected = (6 * (load * p.mean(0)).sum(), logits.logsumexp(-1).square().mean(), -(p * p.log()).sum(-1).mean())
    torch.testing.assert_close((out.weights, out.probs, *out.stats[:4]), (3 * best.values, p, *expected, p.mean(0)))


def test_the_projection_follows_its_formula():
    logits, basis = torch.randn(30, 12, dtype=torch.float64), neutral_basis(12, 4)
    s = logits.sigmoid()
    x = 2 * (s / s.sum(-1, keepdim=True) + 1e-8).sqrt()
    v = (x @ basis.double() @ basis.double().T).clamp_min(1e-6)
    scores = v.square() / v.square().sum(-1, keepdim=True) * s.sum(-1, keepdim=True)
    out = route(logits, 3, fisher=FisherRao(basis), score="sigmoid", normalize=False)
    torch.testing.assert_close((out.weights, out.indices), tuple(scores.topk(3)))


def test_the_balance_per_sequence_is_the_mean_over_sequences_with_an_active_token():
    logits, mask = torch.randn(3, 10, 5, dtype=torch.float64), torch.ones(3, 10, dtype=torch.bool)
    mask[1], mask[2, 4:] = False, False
    sequence_losses = [route(rows, 2, balance_weight=1.0).aux_loss for rows in (logits[0], logits[2, :4])]
    actual = route(logits, 2, balance_weight=1.0, balance_scope="sequence", mask=mask).aux_loss
    torch.testing.assert_close(actual, sum(sequence_losses) / 2)


def test_the_moving_average_sets_the_value_and_leaves_the_batch_the_whole_gradient():
    probs = torch.randn(30, 9, dtype=torch.float64).softmax(-1).requires_grad_()
    smooth, raw = (
        track_module(Takagi(9, 1.0, warmup_steps=0)),
        track_module(Takagi(9, 1.0, warmup_steps=0, ema_decay=0)),
    )
    smooth.steps.fill_(1)
    smooth.ema.copy_(F.one_hot(probs.argmax(-1), 9).double().T @ probs.detach() / 30)
    gradients = [torch.autograd.grad(takagi(probs), probs)[0] for takagi in (smooth, raw)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-8)
    smooth.ema.fill_(1 / 81)
    assert smooth(probs) > 2 * raw(probs)
    assert smooth.eval()(probs) == raw(probs)


@pytest.mark.parametrize("penalty", ["hinge", "squared"])
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("rank", [None, 4])
def test_gradcheck(rank, score, penalty):
    settings = {
        "fisher": FisherRao(None if rank is None else neutral_basis(6, rank)),
        "takagi": track_module(Takagi(6, 1.0, depth=2, penalty=penalty, warmup_steps=0)),
        "groups": Groups(3, 2),
        "mask": torch.arange(7) > 0,
        "normalize": penalty == "hinge",
    }

    def compute_outputs(logits):
        out = route(logits, 2, score=score, balance_weight=0.5, z_weight=0.1, return_probs=True, **settings)
        return out.weights, out.aux_loss, out.probs

    logits = torch.randn(7, 6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(compute_outputs, logits, fast_mode=True)


@pytest.mark.parametrize("tokens", [4, 400])
def test_small_and_large_batches_break_ties_alike(tokens):
    logits = torch.randint(-2, 2, (tokens, 12)).float().masked_fill(torch.rand(tokens, 12) < 0.5, -torch.inf)
    logits[:, 7] = 0
    expected = logits.argsort(dim=-1, descending=True, stable=True)[:, :9]
    for bias in None, torch.zeros(12):
        assert torch.equal(route(logits, 9, bias=bias, backend="reference").indices, expected)


@pytest.mark.parametrize("top_k", [1, 2])
def test_the_documented_settings_for_mixtral_normalize_at_any_top_k(top_k):
    page = (Path(__file__).parents[2] / "docs" / "interface.md").read_text(encoding="utf-8")
    settings = eval(f"dict({re.search(r'\| Mixtral[^|]*\| `([^`]*)`', page)[1]})")
    logits = torch.randn(6, 8)
    best = logits.softmax(-1).topk(top_k).values
    torch.testing.assert_close(route(logits, top_k, **settings).weights, best / best.sum(-1, keepdim=True))
