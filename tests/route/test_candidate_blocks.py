"""The top-k of wide rows through candidate blocks, on inputs with near ties between blocks."""

import pytest
import torch
from assertions import assert_matches_reference
from edge_cases import make_edge_case_logits

from moe_fused import Groups, route

COMPILED = pytest.mark.compiled
SHAPES = [
    (64, 8),
    (128, 1),
    (132, 3),
    pytest.param(256, 8, marks=COMPILED(every_gpu=True)),
    (288, 8),
    (512, 10),
    (1200, 17),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("experts", "top_k"), SHAPES)
def test_the_order_is_that_of_a_stable_sort(experts, top_k, dtype, device):
    logits = make_edge_case_logits(experts, top_k).to(device, dtype)
    expected = logits.double().cpu().sort(dim=1, descending=True, stable=True).indices[:, :top_k]
    assert torch.equal(route(logits, top_k, backend="triton").indices.cpu(), expected)


@pytest.mark.parametrize("row", [1, 7, 8, 9])
@pytest.mark.parametrize("tokens", [1, 9])
def test_a_near_tie_is_found_with_no_other_in_its_tile(row, tokens, device):
    logits = make_edge_case_logits(256, 7)[row].to(device).repeat(tokens, 1)
    expected = logits.sort(descending=True, stable=True).indices[:, :7]
    assert torch.equal(route(logits, 7, backend="triton").indices, expected)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("experts", "top_k", "groups"),
    [
        (256, 8, Groups(8, 4)),
        (256, 8, Groups(32, 1, top=1)),  # the kept group is one block, so the other candidates are in dropped groups
        (160, 6, Groups(8, 3)),
        (384, 8, Groups(8, 4)),  # each group is 6 blocks
        (240, 4, Groups(3, 2, top=1)),
        (384, 2, None),
        (896, 16, None),
        (576, 32, None),  # a chunk has fewer blocks than top_k
    ],
)
def test_a_bias_and_groups_change_the_candidate_blocks(experts, top_k, groups, score, device):
    bias = torch.randn(experts, device=device) * 0.01 - 2
    logits = make_edge_case_logits(experts, top_k).to(device)
    assert_matches_reference(logits, top_k, score=score, bias=bias, groups=groups, balance_weight=0.1)


@pytest.mark.compiled
def test_a_group_of_several_blocks_is_scored_by_its_two_best_experts(device):
    """Group 5's best expert is not the row's best, so the group wins only by its runner-up."""
    runner_ups = [241, 250, 287, 287]  # in the block of expert 240, in the next, in the last, and tied with expert 240
    logits = torch.full((40, 384), -4.0)
    logits[:, 0], logits[:, 240] = 2.0, 1.0
    logits[range(40), runner_ups * 10] = torch.tensor([0.5, 0.5, 0.5, 1.0] * 10)
    logits[-1, 5] = -torch.inf  # the last tile takes the branch for masked logits
    out = route(logits.to(device), 2, score="sigmoid", groups=Groups(8, 1), backend="triton")
    assert out.indices.tolist() == [[240, expert] for expert in runner_ups * 10]


@pytest.mark.compiled
@pytest.mark.parametrize("invalid_value", [torch.nan, -torch.nan, torch.inf])
@pytest.mark.parametrize("biased", [False, True])
def test_an_invalid_token_touches_no_other(biased, invalid_value, device):
    logits, bias = torch.randn(9, 256, device=device), torch.randn(256, device=device) if biased else None
    clean = route(logits, 8, bias=bias, backend="triton")
    logits[3, 77] = invalid_value
    out = route(logits, 8, bias=bias, backend="triton")
    assert torch.equal(out.weights[:3], clean.weights[:3]) and torch.equal(out.indices[:3], clean.indices[:3])
    assert out.weights[3].isnan().all() and out.indices[3].tolist() == list(range(8))


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=COMPILED)])
def test_rows_need_not_be_aligned_or_contiguous(dtype, device):
    memory = torch.randn(5 * 260, device=device).to(dtype)
    for logits in memory[1:1281].view(5, 256), memory.view(5, 260)[:, 3:259], memory[:1280].view(256, 5).T:
        assert_matches_reference(logits, 8, normalize=False)
