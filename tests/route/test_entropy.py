"""The entropy loss."""

import math

import pytest
import torch
from assertions import assert_matches_reference
from random_inputs import SCORES

from moe_fused import FisherRao, Router, neutral_basis, route


def test_it_is_the_mean_entropy_of_the_active_tokens(backend, device):
    logits = torch.randn(9, 6, device=device, requires_grad=True)
    mask = torch.arange(9, device=device) < 7
    actual = route(logits, 2, entropy_weight=0.3, mask=mask, backend=backend).aux_loss
    expected = 0.3 * torch.distributions.Categorical(logits=logits[:7]).entropy().mean()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("fisher", ["none", "unconstrained", "basis"])
def test_with_each_score_and_projection_and_with_masked_logits(fisher, score, device):
    fisher = {"none": None, "unconstrained": FisherRao(), "basis": FisherRao(neutral_basis(20, 6)).to(device)}[fisher]
    logits = (3 * torch.randn(12, 20, device=device)).masked_fill(torch.rand(12, 20, device=device) < 0.1, -math.inf)
    assert_matches_reference(logits, 3, score=score, fisher=fisher, entropy_weight=0.5, balance_weight=0.1)


def test_a_positive_weight_makes_a_router_more_confident(backend, device):
    router = Router(8, 6, 2, balance_weight=0.0, entropy_weight=1.0, backend=backend, device=device)
    hidden, optimizer = torch.randn(16, 8, device=device), torch.optim.SGD(router.parameters(), lr=1.0)
    before = router(hidden)
    before.aux_loss.backward()
    optimizer.step()
    assert router(hidden).stats.entropy < before.stats.entropy
