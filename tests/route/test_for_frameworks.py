"""`route_for_framework` against `route` and a few lines of PyTorch."""

import pytest
import torch
from property_testing import given, settings, st

from moe_fused import FisherRao, Groups, neutral_basis, route
from moe_fused.routing.api import route_for_framework

ALL_OUTPUTS = dict.fromkeys(["dense_weights", "return_map", "count_plain", "return_sums", "return_loss_map"], True)


def compute_expected(logits, top_k, padding, selection_options, **options):
    active, zeros = ~padding, torch.zeros_like(logits)
    out = route(logits, top_k, mask=active, return_probs=True, **selection_options, **options)
    unbiased_indices = route(logits, top_k, **options).indices
    loss_map = zeros.bool().scatter(1, unbiased_indices, True) & active[:, None] & (logits > -8192)
    counts, sums = loss_map.sum(0), out.probs[active].sum(0)
    balance = logits.shape[1] * (counts / counts.sum() * sums).sum() / active.sum()
    dense, chosen = zeros.scatter(1, out.indices, out.weights), zeros.bool().scatter(1, out.indices, True)
    return dense, sums, 0.5 * balance, out.indices, out.counts, chosen, counts, loss_map


def check_outputs_and_gradients(
    router, device, tokens, experts, top_k, selection_mode, rank=0, score="sigmoid", dtype=torch.float32
):
    logits = torch.randn(tokens, experts, device=device)
    logits[::4, 1] = -torch.inf
    padding = torch.arange(tokens, device=device) % 3 == 1
    selection_options = {
        "nothing": {},
        "bias": {"bias": torch.rand(experts, device=device) / 4},
        "groups": {"bias": torch.rand(experts, device=device) / 4, "groups": Groups(2, 1)},
        "replay": {"indices": torch.rand(tokens, experts, device=device).topk(top_k).indices.int()},
    }[selection_mode]
    options = {"score": score, "fisher": FisherRao(neutral_basis(experts, rank)).to(device) if rank else None}
    fused, exact = logits.clone().requires_grad_(), logits.double().requires_grad_()
    out = router(
        fused,
        top_k,
        padding=padding,
        balance_weight=0.5,
        weights_dtype=dtype,
        **ALL_OUTPUTS,
        **selection_options,
        **options,
    )
    actual = (
        out.weights,
        out.prob_sums,
        out.aux_loss,
        out.indices,
        out.counts,
        out.routing_map,
        out.loss_counts,
        out.loss_map,
    )
    expected = compute_expected(exact, top_k, padding, selection_options, **options)
    assert out.weights.dtype == dtype
    torch.testing.assert_close(actual[0], expected[0].to(dtype))
    torch.testing.assert_close(actual[1:3], expected[1:3], check_dtype=False, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(actual[3:], expected[3:])
    for output, expected_output in zip(actual[:3], expected[:3], strict=True):  # each gradient with the others absent
        grad_output = torch.randn(output.shape[::-1], device=device).to(output.dtype).t()
        (gradient,) = torch.autograd.grad(output, fused, grad_output, retain_graph=True)
        (expected_gradient,) = torch.autograd.grad(expected_output, exact, grad_output.double(), retain_graph=True)
        assert (
            gradient - expected_gradient
        ).norm() <= 1e-4 * expected_gradient.norm() + 1e-6 * grad_output.float().norm()


def bind_backend(backend):
    return lambda *arguments, **options: route_for_framework(*arguments, backend=backend, **options)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param((40, 16, 4, "groups"), marks=pytest.mark.compiled),
        (70, 256, 8, "groups", 0, "sigmoid", torch.bfloat16),
        (9, 12, 3, "bias", 9, "softmax"),
        (9, 12, 2, "replay", 0, "sqrtsoftplus"),
        (300, 7, 2, "nothing", 0, "softmax"),
    ],
    ids=str,
)
def test_every_result_and_gradient(case, backend, device):
    check_outputs_and_gradients(bind_backend(backend), device, *case)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(3, 70), st.integers(1, 3), st.sampled_from(["bias", "groups", "replay"]))
def test_random_shapes(device, tokens, half, top_k, selection_mode):
    check_outputs_and_gradients(bind_backend("triton"), device, tokens, 2 * half, top_k, selection_mode)


def test_it_compiles_as_one_graph(backend, device):
    def route_compiled(*arguments, **options):
        return torch.compile(bind_backend(backend), backend="aot_eager", fullgraph=True)(*arguments, **options)

    with torch._functorch.config.patch(donated_buffer=False):  # the check runs the backward pass three times
        check_outputs_and_gradients(route_compiled, device, 9, 8, 2, "groups")


def test_the_sums_need_no_loss(backend, device):
    logits = torch.randn(9, 8, device=device, requires_grad=True)
    out = route_for_framework(logits, 2, return_sums=True, backend=backend)
    expected = logits.softmax(-1).sum(0)
    torch.testing.assert_close(
        (out.prob_sums, out.loss_counts, out.aux_loss), (expected, out.counts, expected[:0].sum())
    )
    torch.testing.assert_close(*(torch.autograd.grad(sums[3], logits) for sums in (out.prob_sums, expected)))


@pytest.mark.parametrize(
    ("length", "sequences", "experts", "rank", "is_strided"),
    [pytest.param(21, 3, 48, 0, False, marks=pytest.mark.compiled), (70, 2, 72, 60, False), (5, 7, 12, 0, True)],
)
def test_interleaved_sequences_share_one_normalization(length, sequences, experts, rank, is_strided, backend, device):
    tokens, top_k = length * sequences, 3
    logits = torch.randn(tokens, 2 * experts, device=device)[:, ::2]
    logits = logits if is_strided else logits.contiguous()
    padding = torch.arange(tokens, device=device) % sequences == 1  # all of sequence 1, and the last token
    padding[-1] = True
    bias = {"bias": torch.rand(experts, device=device) / 4}
    options = {"score": "sigmoid", "fisher": FisherRao(neutral_basis(experts, rank)).to(device) if rank else None}
    fused, exact = logits.detach().requires_grad_(), logits.double().requires_grad_()
    arguments = {"padding": padding, "interleaved_sequences": sequences, "balance_weight": 0.5, "return_probs": True}
    out = route_for_framework(fused, top_k, backend=backend, **arguments, **ALL_OUTPUTS, **bias, **options)

    dense, sums, _, indices, counts, routing_map, _, loss_map = compute_expected(exact, top_k, padding, bias, **options)
    probs = route(exact, top_k, return_probs=True, **options).probs
    per_sequence = [x.view(length, sequences, experts).sum(0) for x in (loss_map, probs * ~padding[:, None])]
    mean_length = (~padding).sum() // sequences
    loss = 0.5 * experts * (per_sequence[0] * per_sequence[1]).sum() / (sequences * top_k * mean_length**2)
    actual, expected = (out.aux_loss, out.weights, out.prob_sums, out.probs), (loss, dense, sums, probs)
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(
        (out.indices, out.counts, out.routing_map, out.loss_map), (indices, counts, routing_map, loss_map)
    )
    grad_outputs = [torch.randn_like(output) for output in actual]
    for count in 1, 4:  # the loss alone, since the other gradients are much larger
        (gradient,) = torch.autograd.grad(actual[:count], fused, grad_outputs[:count], retain_graph=True)
        (expected_gradient,) = torch.autograd.grad(expected[:count], exact, grad_outputs[:count], retain_graph=True)
        assert (gradient - expected_gradient).norm() <= 1e-4 * expected_gradient.norm()


@pytest.mark.parametrize("sequences", [0, 4])
def test_interleaved_sequences_must_divide_the_tokens(sequences):
    with pytest.raises(ValueError, match=f"must divide the 9 tokens, got {sequences}"):
        route_for_framework(torch.randn(9, 8), 2, interleaved_sequences=sequences)
