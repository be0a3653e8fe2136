"""Edge cases of the top-k selection, including bugs that other routers have shipped."""

import pytest
import torch
from assertions import assert_matches_reference, fill_empty_with_nan, make_methods, track_module
from random_inputs import SCORES

from moe_fused import FisherRao, Groups, Takagi, neutral_basis, route

INF, NAN = torch.inf, torch.nan
CASES = ["default", "full", "grouped"]


def make_settings(name, device):
    """Settings for 12 experts, one for each way in which the kernels rank."""
    if name == "grouped":
        return {"score": "sigmoid", "bias": torch.linspace(0, 0.1, 12, device=device), "groups": Groups(3, 2)}
    return {"balance_weight": 0.1, "z_weight": 0.1, **make_methods(12, 5, 2, device)} if name == "full" else {}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("invalid_value", "dtype"), [(NAN, torch.float32), (-NAN, torch.bfloat16), (INF, torch.float16)]
)
def test_an_invalid_token_has_valid_ids_and_nan_weights_and_touches_no_other(
    invalid_value, dtype, name, backend, device
):
    valid_logits = torch.randn(5, 12, device=device).to(dtype)
    logits = valid_logits.clone()
    logits[1], logits[3, 7] = invalid_value, invalid_value
    out = route(logits.requires_grad_(), 3, backend=backend, **make_settings(name, device))
    expected = route(valid_logits, 3, backend=backend, **make_settings(name, device))
    assert out.indices[[1, 3]].tolist() == [[0, 1, 2]] * 2
    assert torch.equal(out.counts, out.indices.flatten().bincount(minlength=12))
    assert out.weights[[1, 3]].isnan().all()
    assert out.aux_loss.isnan() == (name == "full")
    assert torch.equal(out.indices[::2], expected.indices[::2])
    assert torch.equal(out.weights[::2], expected.weights[::2])
    (out.weights.sum() + out.aux_loss).backward()
    assert logits.grad[[1, 3]].isnan().all()  # a loss scaler must see it
    assert logits.grad[::2].isfinite().all()


@pytest.mark.parametrize("experts", [4, 8])
def test_an_expert_is_never_selected_twice(experts, backend, device):
    bias = torch.full((experts,), -INF, device=device)
    bias[2] = 0
    assert route(torch.zeros(1, experts, device=device), 3, bias=bias, backend=backend).indices.tolist() == [[2, 0, 1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("experts", [12, 600])
def test_ties_go_to_the_lowest_index(experts, dtype, backend, device):
    logits = torch.zeros(2, experts, device=device, dtype=dtype)
    logits[1, ::2] = -0.0
    for settings in {}, {"bias": torch.ones(experts, device=device)}, {"groups": Groups(2, 1)}:
        assert route(logits, 4, backend=backend, **settings).indices.tolist() == [[0, 1, 2, 3]] * 2


def test_the_order_is_exactly_that_of_the_logits(backend, device):
    base = torch.randn(4, 32, device=device)
    pairs = torch.stack([base, base.nextafter(base + 1)], -1).flatten(1)
    wide = torch.randn(4, 64, device=device)
    for logits in pairs, -pairs.abs(), 1 + 1e-5 * wide, 100 + 1e-4 * wide, wide.round(), 1000 * wide - 4000:
        expected = logits.argsort(dim=-1, descending=True, stable=True)[:, :7]
        assert torch.equal(route(logits, 7, backend=backend).indices, expected)


def test_a_negative_bias_does_not_let_dropped_groups_in(backend, device):
    logits = torch.randn(20, 16, device=device)
    logits[:, 8:] += 10
    bias = torch.full((16,), -2.0, device=device)
    assert (route(logits, 6, score="sigmoid", bias=bias, groups=Groups(4, 2), backend=backend).indices >= 8).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_padding_lanes_never_win(dtype, backend, device):
    logits = (torch.randn(10, 27, device=device) - 50).to(dtype)
    assert_matches_reference(logits, 25, backend)
    assert_matches_reference(logits, 25, backend, score="sigmoid", bias=torch.full((27,), -3.0, device=device))


@pytest.mark.parametrize("score", SCORES[1:])
@pytest.mark.parametrize("level", [-100.0, -5000.0])
def test_tiny_scores_still_normalise(level, score, backend, device):
    logits = torch.full((3, 8), level, device=device)
    out = assert_matches_reference(logits, 4, backend, score=score, balance_weight=1.0)
    assert out.weights.tolist() == [[0.25] * 4] * 3


def test_a_bias_that_selects_tiny_scores_still_normalises(backend, device):
    logits, bias = torch.tensor([[0.0, -200, -201]], device=device), torch.tensor([0.0, 3, 2], device=device)
    out = route(logits, 2, bias=bias, backend=backend)
    torch.testing.assert_close(out.weights.cpu(), torch.tensor([[1.0, 0]]).softmax(-1))


def test_sizes_need_not_be_powers_of_two(backend, device):
    logits = torch.randn(7, 384, device=device)
    assert torch.equal(route(logits, 6, backend=backend).indices, logits.topk(6).indices)


def test_tf32_and_autocast_change_nothing(backend, device):
    logits, settings = torch.randn(64, 64, device=device), make_methods(64, 16, 3, device)
    expected = route(logits, 8, backend=backend, **settings)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, torch.bfloat16):
            actual = route(logits, 8, backend=backend, **settings)
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(actual[:4], expected[:4], rtol=0, atol=0)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("masked_logit", [-INF, torch.finfo(torch.float32).min, -1e4, -8192.0])
def test_a_masked_expert_ranks_last_with_no_weight_or_count(masked_logit, name, backend, device):
    logits = torch.randn(4, 12, device=device)
    logits[0, 2:], logits[1], logits[2, 8:] = masked_logit, masked_logit, masked_logit
    out = assert_matches_reference(logits, 3, backend, return_probs=True, **make_settings(name, device))
    assert sorted(out.indices[0, :2].tolist()) == [0, 1]
    assert out.weights[0, 2] == 0
    assert not out.weights[1].any()
    assert not out.probs[logits == masked_logit].any()
    assert (out.indices[2] < 8).all()
    assert out.counts.sum() == 2 + 0 + 3 + 3


def test_a_masked_expert_adds_nothing_to_its_group_and_a_masked_group_ranks_last(backend, device):
    logits = torch.tensor([[-INF, -INF, 0, -INF, 0, 0]], device=device)
    bias = torch.tensor([9.0, 9, -2, 9, -2, -2], device=device)  # the groups score nothing, -1.5 and -3
    for kept, expected in (1, [2, 3]), (2, [2, 4]):
        out = route(logits, 2, score="sigmoid", bias=bias, groups=Groups(3, kept), backend=backend)
        assert out.indices.tolist() == [expected]


def test_experts_at_the_floor_rank_above_masked_ones(backend, device):
    fisher = FisherRao(torch.eye(8)[:, 6:], floor=1e-9).to(device)
    logits = torch.tensor([[-INF, 0, 0, 0, 0, 0, 1, 2]], device=device)
    assert assert_matches_reference(logits, 4, backend, fisher=fisher).indices.tolist() == [[7, 6, 1, 2]]


@pytest.mark.parametrize("bad_id", [-1, 12, 2**32 + 1])
@pytest.mark.parametrize("argument", ["indices", "leaves"])
def test_an_id_out_of_range_makes_an_invalid_token(argument, bad_id, backend, device):
    ids = torch.ones((3, 2) if argument == "indices" else (3,), dtype=torch.int64, device=device)
    ids.view(3, -1)[1, -1] = bad_id
    settings = {
        "fisher": FisherRao(neutral_basis(12, 4)).to(device),
        "takagi": track_module(Takagi(12, 1.0).to(device)),
    }
    out = route(torch.randn(3, 12, device=device), 2, backend=backend, **settings, **{argument: ids})
    assert out.weights.isnan().tolist() == [[False] * 2, [True] * 2, [False] * 2]
    assert out.indices[1].tolist() == [0, 1]
    assert out.aux_loss.isnan()


@pytest.mark.parametrize("invalid_value", [NAN, -0.5, 3.0])
def test_takagi_alone_returns_nan_for_what_is_no_probability(invalid_value, backend, device):
    probs, takagi = torch.rand(4, 9, device=device), track_module(Takagi(9, 1.0).to(device))
    probs[2, 5] = invalid_value
    assert takagi(probs, backend=backend).isnan()
    assert takagi(probs, mask=torch.arange(4, device=device) != 2, backend=backend).isfinite()


@pytest.mark.parametrize(("experts", "top_k", "groups"), [(12, 3, Groups(4, 1)), (96, 8, Groups(24, 2))])
def test_padding_stays_out_when_the_kept_groups_hold_just_k_experts(experts, top_k, groups, backend, device):
    assert_matches_reference(torch.randn(64, experts, device=device), top_k, backend, score="sigmoid", groups=groups)


@fill_empty_with_nan()
def test_an_invalid_token_with_near_ties_fills_every_slot(backend, device):
    logits = torch.tensor([[1, 1 + 2**-23, 1 + 2**-22, 0, -1, -2, -3, NAN]] * 2, device=device)
    out = route(logits, 3, mask=torch.tensor([True, False], device=device), backend=backend)
    assert out.indices.tolist() == [[0, 1, 2]] * 2
    assert out.weights[0].isnan().all()
    assert out.weights[1].tolist() == [0] * 3


@pytest.mark.parametrize("score", SCORES[1:])
def test_projected_scores_with_a_large_sum_keep_the_order(score, device):
    fisher = FisherRao(neutral_basis(256, 32)).to(device)
    assert_matches_reference(1 + 0.02 * torch.randn(256, 256, device=device), 8, fisher=fisher, score=score)


@pytest.mark.compiled
def test_a_tokens_bits_do_not_depend_on_its_neighbours(device):
    logits, fisher = torch.randn(8, 32, device=device), FisherRao(neutral_basis(32, 8)).to(device)
    expected = route(logits, 4, fisher=fisher, backend="triton")
    logits[0, 2:] = -INF  # forces the exact top-k rounds for this token
    assert torch.equal(route(logits, 4, fisher=fisher, backend="triton").weights[1:], expected.weights[1:])
