"""The tolerance at non-differentiable points admits either one-sided derivative, and rejects a wrong gradient."""

import pytest
import torch
from assertions import assert_gradient_close, assert_matches_reference

from moe_fused import FisherRao, Takagi, neutral_basis, route
from moe_fused.accuracy.subgradient_bounds import SubgradientRecorder


def compute_gradient_and_slack(offset):
    """Three tokens, each in a leaf of its own. Expert 0's mean in the middle leaf lies `offset` from the root's."""
    probs = [[0.2, 0.5, 0.2, 0.1], [0.3 + offset, 0.1, 0.2, 0.4 - offset], [0.4, 0.2, 0.3, 0.1]]
    logits = torch.tensor(probs, dtype=torch.float64).log().requires_grad_()
    with SubgradientRecorder() as kinks:
        loss = route(logits, 1, takagi=Takagi(4, 1.0, depth=1), leaves=torch.arange(3), balance_weight=0.0).aux_loss
    return torch.autograd.grad(loss, logits, retain_graph=True)[0], lambda: kinks.compute_bound(loss, None, logits)


def test_the_derivative_of_the_other_side_passes_only_with_the_slack():
    (left, _), (right, slack) = compute_gradient_and_slack(-1e-8), compute_gradient_and_slack(1e-8)
    torch.testing.assert_close(slack(), (left - right).abs())
    assert_gradient_close(left, right, 1.0, slack)
    with pytest.raises(AssertionError, match="gradient off"):
        assert_gradient_close(left, right, 1.0)


def test_a_gradient_a_little_past_the_other_derivative_fails():
    (left, _), (right, slack) = compute_gradient_and_slack(-1e-8), compute_gradient_and_slack(1e-8)
    with pytest.raises(AssertionError, match="gradient off"):
        assert_gradient_close(left + 0.01 * (left - right), right, 1.0, slack)


def test_there_is_no_slack_away_from_a_nondifferentiable_point():
    assert not compute_gradient_and_slack(1e-5)[1]().any()


@pytest.mark.parametrize("learn", [False, True])
def test_the_kernels_stay_within_the_slack_where_all_leaves_hold_nearly_the_same_tokens(learn, device):
    logits = torch.randn(4, 9, device=device).repeat(3, 1) + 1e-7 * torch.randn(12, 9, device=device)
    settings = {"fisher": FisherRao(neutral_basis(9, 5), learn=learn).to(device), "takagi": Takagi(9, 1.0).to(device)}
    assert_matches_reference(logits, 2, leaves=torch.arange(12, device=device) // 4, **settings)
