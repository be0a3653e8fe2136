"""The kernels against the float64 reference, feature by feature."""

import pytest
import torch
from assertions import (
    assert_gradient_close,
    assert_losses_close,
    assert_matches_reference,
    make_methods,
    pattern_like,
    track_module,
)
from random_inputs import SCORES

from moe_fused import FisherRao, Groups, Takagi, neutral_basis, route
from moe_fused.accuracy.subgradient_bounds import SubgradientRecorder
from moe_fused.routing.api import select_experts
from moe_fused.runtime.device import get_gpu

COMPILED = pytest.mark.compiled
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SHAPES = [(8, 2, 4, 1), (27, 2, 9, 3), (64, 8, 16, 3), (128, 8, 32, 3), (256, 8, 32, 3), (512, 10, 32, 3)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("experts", "top_k"), [(2, 1), (2, 2), (8, 7), (27, 3), (60, 4), (160, 6), (384, 6), (896, 16)]
)
def test_softmax_top_k_matches_the_reference(experts, top_k, dtype, device):
    assert_matches_reference(torch.randn(9, experts, device=device).to(dtype), top_k)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(("experts", "top_k", "rank", "depth"), SHAPES)
def test_projection_with_balance_and_takagi_losses(experts, top_k, rank, depth, dtype, device):
    logits = torch.randn(70, experts, device=device).to(dtype)
    assert_matches_reference(logits, top_k, balance_weight=0.01, **make_methods(experts, rank, depth, device))


@pytest.mark.parametrize(
    ("experts", "projected"),
    [(448, True), pytest.param(104, True, marks=COMPILED), pytest.param(448, False, marks=COMPILED), (896, False)],
)
def test_no_pass_runs_past_the_last_expert_whatever_its_chunks(experts, projected, device):
    settings = make_methods(experts, 8, 2, device) if projected else {}
    logits = torch.randn(3, experts, device=device)
    assert_matches_reference(logits, 5, balance_weight=0.1, return_probs=True, **settings)


@pytest.mark.parametrize("family", ["hopper", "tensor_memory", "other"])
@pytest.mark.parametrize(("experts", "rank", "depth"), [(72, 32, 2), (40, 40, 4), (72, 72, 1), (84, 8, 5)])
def test_the_tiles_of_each_family_of_gpus(experts, rank, depth, family, device, monkeypatch):
    gpu = get_gpu(device)
    if family == "hopper" and not gpu.hopper:
        pytest.skip("Hopper's tiles need its shared memory")
    gpu = gpu._replace(hopper=family == "hopper", tensor_memory=gpu.tensor_memory or family == "tensor_memory")
    monkeypatch.setattr("moe_fused.runtime.device.get_gpu", lambda device: gpu)
    logits = torch.randn(18, experts, device=device).bfloat16()
    assert_matches_reference(logits, 6, balance_weight=0.01, **make_methods(experts, rank, depth, device))


@pytest.mark.compiled(every_gpu=True)
def test_a_program_that_takes_several_tiles_adds_them_up(device):
    tokens = 70_000 if device.type == "cuda" else 700
    logits = torch.randn(tokens, 9, device=device)
    assert_matches_reference(logits, 2, balance_weight=0.01, z_weight=0.01, **make_methods(9, 4, 2, device))


def test_many_slots_are_counted_by_a_launch_of_their_own(device):
    logits, mask = torch.randn(1200, 8, device=device), torch.rand(1200, device=device) < 0.7
    logits[::3, :4] = -torch.inf
    assert_matches_reference(logits, 7, mask=mask)


@pytest.mark.compiled
def test_the_counting_launch_covers_more_experts_than_one_program_holds(device):
    assert_matches_reference(torch.randn(9, 600, device=device).bfloat16(), 5)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("fisher", ["none", "unconstrained", "basis"])
def test_each_score_with_each_projection(fisher, score, normalize, device):
    fisher = {"none": None, "unconstrained": FisherRao(), "basis": FisherRao(neutral_basis(20, 6)).to(device)}[fisher]
    settings = {"fisher": fisher, "score": score, "normalize": normalize, "scale": 2.5}
    logits = 3 * torch.randn(20, 20, device=device)
    assert_matches_reference(logits, 3, **settings)
    assert_matches_reference(logits, 3, balance_weight=0.3, z_weight=0.1, return_probs=True, **settings)


@pytest.mark.parametrize("penalty", ["hinge", "squared"])
@pytest.mark.parametrize(("experts", "depth"), [(2, 1), (7, 2), (27, 3), (40, 4), (100, 5)])
def test_takagi_at_every_depth(experts, depth, penalty, device):
    takagi = Takagi(experts, 0.7, depth=depth, penalty=penalty, warmup_steps=0).to(device)
    assert_matches_reference(2 * torch.randn(50, experts, device=device), 2, takagi=takagi, balance_weight=0.0)


@pytest.mark.parametrize("steps", [0, 5, 100])
@pytest.mark.parametrize("training", [True, False])
def test_the_moving_average_and_the_warm_up(steps, training, device):
    takagi = Takagi(10, 1.0).to(device).train(training)
    takagi.ema.copy_(torch.rand(9, 10) / 45)
    takagi.steps.fill_(steps)
    assert_matches_reference(torch.randn(21, 10, device=device), 2, takagi=takagi)


def test_leaves_can_be_given_for_a_tree_deeper_than_the_experts(device):
    takagi, leaves = Takagi(4, 1.0, depth=4, warmup_steps=0).to(device), torch.randint(81, (2, 30), device=device)
    assert_matches_reference(torch.randn(2, 30, 4, device=device), 1, takagi=takagi, leaves=leaves)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(
    ("experts", "top_k", "score", "groups"),
    [
        pytest.param(256, 8, "sigmoid", Groups(8, 4), marks=COMPILED),
        (160, 6, "softmax", Groups(8, 3, top=1)),
        (384, 8, "sqrtsoftplus", None),
        (30, 2, "sigmoid", Groups(3, 2, top=10)),
        (128, 5, "sigmoid", Groups(64, 40)),
        (1200, 4, "sigmoid", Groups(2, 1, top=3)),
    ],
)
def test_bias_and_groups(experts, top_k, score, groups, dtype, device):
    bias = torch.randn(experts, device=device) * (0.01 if score == "softmax" else 0.1)
    logits = torch.randn(6, experts, device=device).to(dtype)
    assert_matches_reference(logits, top_k, score=score, bias=bias, groups=groups, scale=2.5)


def test_bias_and_groups_with_both_methods(device):
    settings = {"score": "sigmoid", "bias": torch.randn(96, device=device) * 0.05, "groups": Groups(4, 2)}
    assert_matches_reference(torch.randn(40, 96, device=device), 6, **settings, **make_methods(96, 20, 2, device))


@pytest.mark.parametrize("projected", [False, True])
def test_replayed_experts_keep_their_order_and_may_repeat(projected, device):
    indices = torch.randint(12, (30, 5), device=device, dtype=torch.int16)
    settings = make_methods(12, 12, 2, device) if projected else {"normalize": False}
    out = assert_matches_reference(torch.randn(30, 12, device=device), 5, indices=indices, balance_weight=1, **settings)
    assert torch.equal(out.indices, indices.long())


@pytest.mark.parametrize("shape", [(3, 70), (2, 3, 5), (6, 1), (40,)])
@pytest.mark.parametrize("projected", [False, True])
def test_balance_per_sequence(shape, projected, device):
    mask = torch.rand(shape, device=device) < 0.8
    mask[0] = False
    settings = {"mask": mask, "balance_weight": 1.0, "balance_scope": "sequence"}
    settings |= make_methods(12, 5, 2, device) if projected else {}
    assert_matches_reference(torch.randn(*shape, 12, device=device), 2, **settings)


@pytest.mark.parametrize("index_dtype", [torch.int16, torch.int32])
def test_the_limits(index_dtype, device):
    logits = torch.randn(3, 4096, device=device)
    assert_matches_reference(logits.bfloat16() if index_dtype == torch.int16 else logits, 32, index_dtype=index_dtype)


def test_the_largest_rank_and_depth(device):
    assert_matches_reference(torch.randn(20, 260, device=device), 4, **make_methods(260, 256, 5, device))


def test_a_projection_of_more_experts_than_fixed_point_keys_hold(device):
    assert_matches_reference(torch.randn(8, 600, device=device), 5, fisher=FisherRao(neutral_basis(600, 20)).to(device))


@pytest.mark.parametrize("normalize", [True, False])
def test_a_learned_basis_gets_its_gradient(normalize, device):
    fisher = FisherRao(neutral_basis(70, 9), learn=True).to(device)
    logits = torch.randn(40, 70, device=device)
    logits[3], logits[5, :30] = -torch.inf, -torch.inf
    assert_matches_reference(logits, 3, fisher=fisher, normalize=normalize, balance_weight=1.0, return_probs=True)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("loss_scale", [2.0**-40, 2.0**40])
def test_the_gradient_is_accurate_at_any_loss_scale(loss_scale, dtype, device):
    logits = torch.randn(40, 27, device=device).to(dtype)
    assert_matches_reference(logits, 3, loss_scale=loss_scale, return_probs=True, **make_methods(27, 9, 3, device))


@pytest.mark.parametrize(("score", "top_k", "offset"), [("softmax", 1, 0), ("sigmoid", 5, 3)])
def test_a_bf16_gradient_that_mostly_cancels(score, top_k, offset, device):
    logits = (8 * torch.randn(8, 20, device=device) + offset).bfloat16()
    assert_matches_reference(logits, top_k, score=score, fisher=FisherRao(neutral_basis(20, 20)).to(device))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("score", SCORES[:2])
@pytest.mark.parametrize(("eps", "floor"), [(1e-7, 1e-6), (1e-5, 1e-6), (0.1, 1e-6), (1e-30, 0.3)])
def test_the_gradient_holds_where_eps_or_the_floor_is_large(eps, floor, score, dtype, device):
    fisher = FisherRao(neutral_basis(40, 12), eps=eps, floor=floor).to(device)
    logits = (2 * torch.randn(5, 40, device=device)).to(dtype)
    assert_matches_reference(logits, 3, score=score, balance_weight=1.0, fisher=fisher)


def test_a_tokens_gradient_does_not_depend_on_a_low_entropy_neighbour(device):
    fisher, logits = FisherRao(neutral_basis(40, 12)).to(device), torch.randn(5, 40, device=device)

    def gradient(x):
        weights = route(x.requires_grad_(), 3, fisher=fisher, backend="triton").weights
        return torch.autograd.grad(weights[:, 0].sum(), x)[0][:5]

    assert torch.equal(gradient(logits.clone()), gradient(torch.cat([logits, 30 * logits])))


@pytest.mark.parametrize("noise", [0.0, 0.01])
def test_a_constant_in_the_gradient_of_probs_cancels_for_bf16_logits(noise, device):
    fisher, logits = FisherRao(neutral_basis(8, 4)).to(device), torch.randn(64, 8, device=device).bfloat16()
    grad_output = (1 + noise * torch.randn(8, device=device)).expand(64, 8)
    actual, expected = (
        torch.autograd.grad(route(x, 2, fisher=fisher, return_probs=True, backend=backend).probs, x, grad_output)[0]
        for x, backend in ((logits.requires_grad_(), "triton"), (logits.double(), "reference"))
    )
    assert_gradient_close(actual, expected, grad_output.norm())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("spread", "offset"), [(0.01, 0), (12, 0), (1, 1000), (1, -100)])
def test_flat_peaked_and_shifted_logits(spread, offset, dtype, device):
    logits = (spread * torch.randn(30, 27, device=device) + offset).to(dtype)
    assert_matches_reference(logits, 3, balance_weight=1.0, z_weight=1e-3, **make_methods(27, 9, 1, device))


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(("width", "rank"), [(1, None), (37, None), (5000, None), (27, 9)])
def test_fisher_alone(width, rank, dtype, backend, device):
    fisher = FisherRao(None if rank is None else neutral_basis(width, rank)).to(device)
    scores = torch.randn(2, 4, width, device=device).to(dtype)
    scores[..., 1:] += torch.full((4, width - 1), torch.finfo(dtype).min, device=device, dtype=dtype).triu(8)
    scores[1, 2] = -torch.inf
    scores, float64_input = scores.requires_grad_(), scores.detach().double().requires_grad_()
    actual, expected = fisher(scores, backend=backend), fisher(float64_input, backend="reference")
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-5)
    grad_output = pattern_like(actual)
    actual.backward(grad_output)
    expected.backward(grad_output.double())
    assert_gradient_close(scores.grad, float64_input.grad, grad_output.norm())


@pytest.mark.parametrize("sums_to_one", [True, False])
@pytest.mark.parametrize("steps", [0, 200])
def test_takagi_alone_has_the_whole_gradient(steps, sums_to_one, device):
    takagi = track_module(Takagi(70, 0.5, depth=2, penalty="squared").to(device))
    takagi.ema.copy_(torch.rand(9, 70) / 315)
    takagi.steps.fill_(steps)
    logits, mask = 2 * torch.randn(50, 70, device=device), torch.rand(50, device=device) < 0.8
    probs = (logits.softmax(-1) if sums_to_one else logits.sigmoid()).requires_grad_()
    float64_input = probs.detach().double().requires_grad_()
    actual = takagi(probs, mask=mask, backend="triton")
    with SubgradientRecorder() as kinks:
        expected = takagi(float64_input, mask=mask, backend="reference")
    assert_losses_close(actual, expected)
    gradients = (
        torch.autograd.grad(actual, probs)[0],
        torch.autograd.grad(expected, float64_input, retain_graph=True)[0],
    )
    assert_gradient_close(*gradients, 0.0, lambda: kinks.compute_bound(expected, None, float64_input))


def test_select_experts_returns_the_weights_of_route_in_another_dtype(backend, device):
    logits = torch.randn(2, 5, 16, device=device, requires_grad=True)
    settings = {"score": "sigmoid", "normalize": True, "scale": 2.0, "bias": None, "groups": Groups(4, 2)}
    weights, indices = select_experts(logits, 3, weights_dtype=torch.float16, backend=backend, **settings)
    expected = route(logits, 3, backend="reference", **settings)
    assert torch.equal(indices, expected.indices)
    torch.testing.assert_close(weights, expected.weights.half())
    gradients = (torch.autograd.grad(output, logits, pattern_like(output))[0] for output in (weights, expected.weights))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_weights_dtype_rounds_the_fp32_results_once(dtype, backend, device):
    logits = torch.randn(5, 8, device=device, requires_grad=True)
    actual, expected = (route(logits, 2, return_probs=True, weights_dtype=x, backend=backend) for x in (dtype, None))
    pairs = [(actual.weights, actual.probs), (expected.weights.to(dtype), expected.probs.to(dtype))]
    torch.testing.assert_close(*pairs)
    grad_outputs = [torch.randn_like(output) for output in pairs[0]]
    torch.testing.assert_close(*(torch.autograd.grad(pair, logits, grad_outputs) for pair in pairs))


def test_float64_logits_return_float64_unless_weights_dtype_is_set():
    logits = torch.randn(5, 8, dtype=torch.float64)
    assert route(logits, 2).weights.dtype == torch.float64
    assert route(logits, 2, weights_dtype=torch.float32).weights.dtype == torch.float32
    with pytest.raises(ValueError, match="weights_dtype must be one of"):
        route(logits, 2, weights_dtype=torch.int32)
