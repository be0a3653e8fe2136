"""The sums over tokens: those that a training framework is given, and each sequence's own."""

import pytest
import torch
from assertions import assert_matches_reference, fill_empty_with_nan

from moe_fused import FisherRao, Groups, neutral_basis
from moe_fused.routing.api import route_for_framework


@pytest.mark.parametrize(
    ("experts", "extra"),
    [
        pytest.param(64, {"groups": Groups(8, 4), "balance_weight": 0.5}, marks=pytest.mark.compiled),
        (27, {"normalize": False}),
        (24, {"rank": 8, "balance_weight": 0.5, "entropy_weight": 0.1}),
    ],
)
@fill_empty_with_nan()
def test_the_returned_sums_and_the_dense_weights_have_the_references_gradients(experts, extra, device):
    logits, padding = torch.randn(70, experts, device=device), torch.rand(70, device=device) < 0.3
    logits[2, 1:], padding[2] = -torch.inf, False
    settings = {"score": "sigmoid", "bias": 0.2 * torch.randn(experts, device=device), "padding": padding, **extra}
    settings |= {"dense_weights": True, "count_plain": True, "return_sums": True}
    if rank := settings.pop("rank", 0):
        settings["fisher"] = FisherRao(neutral_basis(experts, rank)).to(device)
    grad_output = {
        "weights": torch.randn(experts, 70, device=device).T,
        "prob_sums": torch.randn(2 * experts, device=device)[::2],
        "aux_loss": torch.tensor(30.0, device=device),
    }

    def run_forward_backward(logits, backend):
        out = route_for_framework(logits.requires_grad_(), 4, backend=backend, **settings)
        actual = [out.counts, out.loss_counts, out.prob_sums, out.aux_loss]
        for names in ["prob_sums"], list(grad_output):
            total = sum((getattr(out, name) * grad_output[name]).sum() for name in names)
            actual += torch.autograd.grad(total, logits, retain_graph=True)
        return [part.double() for part in actual]

    actual, expected = (
        run_forward_backward(logits.clone(), "triton"),
        run_forward_backward(logits.double(), "reference"),
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    assert not torch.equal(actual[0], actual[1])


@pytest.mark.parametrize(
    ("sequences", "length", "experts"), [(7, 3, 600), (2, 300, 100), pytest.param(2, 4200, 12, marks=pytest.mark.slow)]
)
def test_short_and_long_sequences_are_balanced_alike(sequences, length, experts, device):
    logits, mask = torch.randn(sequences, length, experts, device=device), torch.rand(sequences, length) < 0.8
    mask[1] &= sequences == 2  # one of the short ones is all padding
    assert_matches_reference(logits, 2, mask=mask.to(device), balance_weight=1.0, balance_scope="sequence")
