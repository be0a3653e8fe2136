"""The histogram of margins that quantile balancing solves, against its definition in float64."""

import pytest
import torch
from property_testing import given, settings, st

from moe_fused import FisherRao, Groups, neutral_basis, route
from moe_fused.inputs import BalancerInputs, Histogram
from moe_fused.routing.api import route_for_framework


class HistogramBalancer:
    """The minimal balancer interface that `route` calls."""

    def __init__(self, bias, bins):
        self.bias, self.bins = bias, bins
        self.accumulator = bias.new_zeros(len(bias) * bins + 1, dtype=torch.int64)

    def get_balancer_inputs(self):
        return BalancerInputs(self.bias, self.accumulator, self.bins)

    def count(self, logits, top_k, router=route, **options):
        router(logits.detach().requires_grad_(), top_k, bias=self, **options).weights.sum().backward()
        return self.accumulator[:-1].view(-1, self.bins)


def compute_scores(logits, score, fisher):
    s = logits.double().softmax(-1) if score == "softmax" else logits.double().sigmoid()
    q = route(logits.double(), 1, score=score, fisher=fisher, return_probs=True).probs
    return q * s.sum(-1, keepdim=True)


def assert_is_the_histogram(actual, logits, top_k, bias, score="sigmoid", fisher=None, bounds=None):
    """A framework's with `bounds`, else a balancer's. Rounding decides the bin of a margin within 4e-6 of an edge."""
    s, bias = compute_scores(logits, score, fisher), bias.double()
    top_scores = (s + bias).masked_fill(logits <= -8192, -torch.inf).topk(top_k + 1).values
    edges = torch.linspace(*bounds or (-1, 1), actual.shape[1] + 1, dtype=torch.float64, device=s.device)[1:-1]
    if bounds:
        margins = top_scores[:, -1:] - s
    else:
        margins = top_scores[:, -2:].mean(1, keepdim=True) - s - bias
        edges = edges.sign() * (2 ** (33 * edges.abs()) - 1) / 2**32
    margins = margins.T.sort().values.contiguous()
    lower_bound, upper_bound = (
        torch.searchsorted(margins, (edges + slack).repeat(len(bias), 1)) for slack in (-4e-6, 4e-6)
    )
    below = actual.cumsum(1)
    assert (below[:, -1] == len(logits)).all()
    assert ((lower_bound <= below[:, :-1]) & (below[:, :-1] <= upper_bound)).all()


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "bins", "score", "rank", "dtype"),
    [
        pytest.param(70, 12, 3, 100, "sigmoid", 0, torch.float32, marks=pytest.mark.compiled),
        pytest.param(20, 27, 2, 50, "softmax", 9, torch.float32, marks=pytest.mark.compiled),
        (3100, 5, 1, 1000, "softmax", 0, torch.bfloat16),
        (9, 160, 6, 4096, "sigmoid", 0, torch.float16),
        (9, 128, 8, 1000, "sigmoid", 96, torch.float32),
        (1, 2, 1, 1, "sigmoid", 0, torch.float32),
    ],
)
def test_the_active_tokens_margins_are_counted(tokens, experts, top_k, bins, score, rank, dtype, backend, device):
    logits, bias = (2 * torch.randn(tokens, experts, device=device)).to(dtype), torch.rand(experts, device=device) / 9
    logits[::3, 0], logits[4:5, top_k:] = -torch.inf, -1e4  # that token has no (k + 1)-th expert
    mask = torch.arange(tokens, device=device) % 5 != 3
    logits[3:4] = torch.nan  # padding
    fisher = FisherRao(neutral_basis(experts, rank)).to(device) if rank else None
    balancer = HistogramBalancer(bias, bins)
    actual = balancer.count(logits, top_k, mask=mask, score=score, fisher=fisher, backend=backend)
    assert_is_the_histogram(actual, logits[mask], top_k, bias, score, fisher)
    assert balancer.accumulator[-1] == top_k * mask.sum()

    histogram = Histogram(torch.zeros(experts, bins, dtype=torch.int32, device=device))
    options = {"score": score, "fisher": fisher, "bias": bias, "padding": ~mask, "backend": backend}
    route_for_framework(logits, top_k, histogram=histogram, **options).weights.sum().backward()
    bounds = bias.min().item() - 1, bias.max().item() + 1
    assert_is_the_histogram(histogram.counts, logits[mask], top_k, bias, score, fisher, bounds)


@pytest.mark.compiled
def test_tiny_scores_are_binned_by_their_selection(backend, device):
    """The 8th and 9th scores are mostly under 1e-6, and the lower half of the bins must still count the selections."""
    logits, balancer = 6 * torch.randn(40, 16, device=device), HistogramBalancer(torch.zeros(16, device=device), 1000)
    logits[:, 0] += 10
    scores = logits.double().softmax(-1).topk(9).values
    logits = logits[scores[:, 7] - scores[:, 8] > 1e-12]
    actual = balancer.count(logits, 8, backend=backend)
    assert torch.equal(actual[:, :500].sum(1), logits.topk(8).indices.flatten().bincount(minlength=16))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(2, 70), st.integers(1, 9), st.integers(1, 300), st.sampled_from(["softmax", "sigmoid"]))
def test_ties_and_strides_count_as_the_definition_says(device, experts, top_k, bins, score):
    top_k, bias = min(top_k, experts - 1), torch.zeros(experts, device=device)
    logits = torch.randint(-3, 3, (experts, 11), device=device).float().T
    actual = HistogramBalancer(bias, bins).count(logits, top_k, score=score, backend="triton")
    assert_is_the_histogram(actual, logits, top_k, bias, score)


def test_scores_that_tie_at_the_cutoff_count_as_selected(backend, device):
    """Otherwise an expert that is overloaded through saturated sigmoids would appear to have no token."""
    logits = torch.tensor([[40.0, 40.0, 0.0], [40.0, 0.0, 40.0]], device=device)
    actual = HistogramBalancer(torch.zeros(3, device=device), 1000).count(logits, 1, score="sigmoid", backend=backend)
    assert actual[:, :500].sum(1).tolist() == [2, 1, 1]


def test_micro_batches_add_up_to_their_batch_exactly(backend, device):
    logits, bias = torch.randn(300, 16, device=device), torch.rand(16, device=device)
    whole, parts = HistogramBalancer(bias, 1000), HistogramBalancer(bias, 1000)
    whole.count(logits, 4, score="sigmoid", backend=backend)
    for part in logits.split([1, 0, 40, 259]):
        parts.count(part, 4, score="sigmoid", backend=backend)
    assert torch.equal(whole.accumulator, parts.accumulator)


def test_a_nan_discards_the_batch_for_a_balancer_and_the_token_for_a_framework(backend, device):
    logits, bias = torch.randn(9, 8, device=device), torch.rand(8, device=device)
    logits[8, 2] = torch.nan
    balancer = HistogramBalancer(bias, 10)
    balancer.count(logits, 2, backend=backend)
    assert not balancer.accumulator.any()

    histogram = Histogram(
        torch.zeros(8, 10, dtype=torch.int32, device=device), torch.tensor([-0.5, 0.7], device=device)
    )
    out = route_for_framework(
        logits, 2, score="sigmoid", bias=bias, histogram=histogram, backend=backend
    )  # a frozen gate
    out.weights[:8].sum().backward()
    assert_is_the_histogram(histogram.counts, logits[:8], 2, bias, bounds=(-0.5, 0.7))


def test_compiled_micro_batches_count_as_eager_ones(backend, device):
    logits, bias = torch.randn(2, 9, 8, device=device, requires_grad=True), torch.rand(8, device=device)
    eager, traced = HistogramBalancer(bias, 30), HistogramBalancer(bias, 30)
    eager.count(logits, 2, backend=backend)
    call = torch.compile(
        lambda x: route(x, 2, bias=traced, backend=backend).weights, backend="aot_eager", fullgraph=True
    )
    in_flight = [call(part) for part in logits]
    for weights in in_flight:
        weights.sum().backward(retain_graph=True)
    assert eager.accumulator.any() and torch.equal(traced.accumulator, eager.accumulator)


@pytest.mark.parametrize(
    ("top_k", "options", "name"),
    [
        (2, {"groups": Groups(4, 2)}, "groups"),
        (2, {"indices": torch.zeros(3, 2, dtype=torch.int64)}, "replay"),
        (2, {"score": "sqrtsoftplus"}, "sqrtsoftplus"),
        (8, {}, "top_k"),
    ],
)
def test_an_option_without_a_quantile_raises_and_is_named(top_k, options, name):
    with pytest.raises(ValueError, match=name):
        route(torch.randn(3, 8), top_k, bias=HistogramBalancer(torch.zeros(8), 10), **options)
