"""Each batch-size class has its own tiles. A token's result must be the same in all, as in sampling and training."""

import pytest
import torch
from assertions import assert_matches_reference
from edge_cases import make_edge_case_logits

from moe_fused import Groups, route
from moe_fused.runtime.device import get_num_sms

COMPILED = pytest.mark.compiled


def pad_to_large_batch(rows, device):
    """Append enough random rows to select the tiles of the largest batch-size class."""
    extra_rows = torch.randn(64 * get_num_sms(device), rows.shape[1])
    return torch.cat([rows, extra_rows.to(rows.dtype)]).to(device)


@pytest.mark.parametrize(
    ("experts", "top_k", "dtype", "score", "biased", "groups"),
    [
        pytest.param(128, 8, torch.bfloat16, "softmax", False, None, marks=COMPILED),
        pytest.param(256, 8, torch.float32, "sigmoid", True, Groups(8, 4), marks=COMPILED),
        (60, 7, torch.float32, "softmax", False, None),
        (90, 5, torch.float16, "sigmoid", True, Groups(9, 3, top=5)),
        (384, 6, torch.float32, "sqrtsoftplus", True, None),
    ],
)
def test_a_token_keeps_its_bits_at_every_batch_size(experts, top_k, dtype, score, biased, groups, device):
    rows = torch.cat([torch.randn(1, experts) - 40, make_edge_case_logits(experts, top_k)]).to(dtype)
    bias = 0.01 * torch.randn(experts, device=device) if biased else None
    logits, settings = pad_to_large_batch(rows, device), {"score": score, "bias": bias, "groups": groups, "scale": 2.5}
    trained = route(logits, top_k, backend="triton", balance_weight=0.01, **settings)
    for first, end in (0, 1), (1, 2), (6, 7), (8, 9), (2, 10), (0, 13), (0, len(logits)):
        sampled = route(logits[first:end].clone(), top_k, backend="triton", **settings)
        assert torch.equal(sampled.indices, trained.indices[first:end])
        assert torch.equal(sampled.weights, trained.weights[first:end])


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(
    ("experts", "top_k", "groups", "balance_weight"),
    [
        (17, 17, None, 0.0),
        (160, 6, Groups(8, 3), 0.0),
        pytest.param(896, 16, None, 0.0, marks=COMPILED),
        pytest.param(72, 3, None, 0.1, marks=COMPILED),
        (1200, 32, Groups(20, 2), 0.1),
    ],
)
def test_a_few_tokens_match_the_reference(experts, top_k, groups, balance_weight, tokens, device):
    logits, bias = torch.randn(tokens, experts, device=device), 0.05 * torch.randn(experts, device=device)
    logits[0, 1::3] = -torch.inf
    assert_matches_reference(logits, top_k, score="sigmoid", bias=bias, groups=groups, balance_weight=balance_weight)


@pytest.mark.parametrize(("count", "tokens"), [pytest.param(4, 1, marks=COMPILED), (4, 6), (2, 1)])
def test_a_wide_group_is_scored_by_its_best_two_however_far_apart_they_lie(count, tokens, device):
    logits = torch.full((tokens, 4096), -5.0, device=device)
    logits[:, [0, 1023]], logits[:, -2:] = 4.0, 3.0
    out = assert_matches_reference(logits, 2, score="sigmoid", groups=Groups(count, 1))
    assert out.indices.tolist() == [[0, 1023]] * tokens
