"""Logits far from 0, and groups whose size is no power of two. Compiled code takes its own path through both."""

import pytest
import torch
from assertions import assert_matches_reference
from random_inputs import SCORES

from moe_fused import FisherRao, Groups, neutral_basis, route

OFFSETS = [0, -15, -25, -100, 60, 4090, -4090, 4100, -4100, -8189, 1e6]


@pytest.mark.parametrize("projected", [pytest.param(False, marks=pytest.mark.compiled), True])
@pytest.mark.parametrize("score", SCORES)
def test_each_token_may_lie_anywhere(score, projected, device):
    """The token at offset -8189 has logits on both sides of the masking threshold."""
    offsets = torch.tensor(OFFSETS, device=device)
    logits = 2 * torch.randn(len(offsets), 16, device=device) + offsets[:, None]
    fisher = FisherRao(neutral_basis(16, 8)).to(device) if projected else None
    settings = {"score": score, "fisher": fisher, "balance_weight": 0.5, "entropy_weight": 0.1, "return_probs": True}
    indices = logits.topk(3).indices  # scores this small tie in any precision
    assert_matches_reference(logits, 3, indices=indices, **settings)


@pytest.mark.parametrize("score", SCORES)
def test_the_sum_of_the_largest_scores_fits(score, device):
    out = route(torch.full((2, 16), 3e38, device=device), 2, score=score, return_probs=True, backend="triton")
    torch.testing.assert_close(out.weights, torch.full_like(out.weights, 1 / 2))
    torch.testing.assert_close(out.probs, torch.full_like(out.probs, 1 / 16))


@pytest.mark.compiled
@pytest.mark.parametrize("neighbour", [torch.nan, -torch.inf, 3e38, -8000.0])
def test_a_tokens_bits_do_not_depend_on_its_neighbours(neighbour, device):
    logits = 3 * torch.randn(4, 16, device=device)

    def route_first_tokens():
        leaf = logits.clone().requires_grad_()
        weights = route(leaf, 3, normalize=False, backend="triton").weights[:3]
        return weights, torch.autograd.grad(weights.sum(), leaf)[0][:3]

    expected = route_first_tokens()
    logits[3] = neighbour
    torch.testing.assert_close(route_first_tokens(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("experts", "groups", "dtype"),
    [
        pytest.param(160, Groups(8, 3, 1), torch.bfloat16, marks=pytest.mark.compiled),
        (96, Groups(4, 2), torch.float32),
        (45, Groups(3, 2, 3), torch.float32),
    ],
)
def test_groups_of_any_size_with_masked_logits(experts, groups, dtype, device):
    logits = torch.randn(9, experts, device=device).to(dtype)
    logits[0, : experts // 2], logits[1, 4:] = -torch.inf, -torch.inf
    assert_matches_reference(logits, 6, groups=groups, normalize=False)
