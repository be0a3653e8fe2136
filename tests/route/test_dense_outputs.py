"""The forward kernel's outputs for training frameworks: dense weights, routing maps and the unbiased top-k."""

import pytest
import torch
from assertions import fill_empty_with_nan

from moe_fused import FisherRao, Groups, neutral_basis
from moe_fused.routing.api import route_for_framework

COMPILED = pytest.mark.compiled


@pytest.mark.parametrize(
    ("experts", "top_k", "dtype", "selection_mode"),
    [
        pytest.param(256, 8, torch.float32, "groups", marks=COMPILED),
        (27, 3, torch.bfloat16, "bias"),
        (128, 7, torch.float32, "replay"),
        (8, 3, torch.float32, "replay"),
        (48, 4, torch.float32, "basis"),
    ],
)
@fill_empty_with_nan()
def test_whole_rows_match_the_reference(experts, top_k, dtype, selection_mode, device):
    logits, padding = torch.randn(37, experts, device=device).to(dtype), torch.rand(37, device=device) < 0.3
    logits[1], logits[2, 1:], logits[3, 5], padding[:4] = -torch.inf, -torch.inf, torch.nan, False
    settings = {"score": "sigmoid", "bias": 0.2 * torch.randn(experts, device=device), "padding": padding}
    if selection_mode == "groups":
        settings["groups"] = Groups(8, 4)
    elif selection_mode == "replay":
        settings["indices"] = torch.rand(37, experts, device=device).topk(top_k).indices
    elif selection_mode == "basis":
        settings["fisher"] = FisherRao(neutral_basis(experts, 12)).to(device)
    settings |= dict.fromkeys(["dense_weights", "return_map", "count_plain", "return_loss_map"], True)

    actual = route_for_framework(logits, top_k, backend="triton", **settings)
    expected = route_for_framework(logits.double(), top_k, backend="reference", **settings)
    for name in "indices", "counts", "routing_map", "loss_map":
        assert torch.equal(getattr(actual, name), getattr(expected, name)), name
    assert not torch.equal(actual.loss_map[4:], (actual.routing_map & ~padding[:, None])[4:])
    torch.testing.assert_close(actual.weights.double(), expected.weights.double(), rtol=0, atol=1e-5, equal_nan=True)
