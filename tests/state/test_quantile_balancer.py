"""The bias that a step of quantile balancing gives."""

import functools

import pytest
import torch
from property_testing import given, settings, st
from small_moe import HIDDEN, assert_same_bits, backward, batch, tracked
from torch import nn

from moe_fused import Groups, MoE, QuantileBalancer, Router, route, step

EXPERTS, TOP_K = 16, 3


def sample_skewed_logits(tokens, seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(tokens, EXPERTS, generator=generator) + torch.linspace(-1, 1, EXPERTS)).to(device)


def make_balancer(device="cpu", bins=1000):
    return tracked(QuantileBalancer(EXPERTS, bins).to(device))


def accumulate(module, logits, top_k=TOP_K, **settings):
    out = route(logits, top_k, bias=module, **{"score": "sigmoid"} | settings)
    out.weights.sum().backward()
    return out.counts


def compute_scores(logits, score):
    return logits.sigmoid() if score == "sigmoid" else logits.softmax(-1)


def measure_peak_loads(logits, top_k, score, step_count):
    """Returns the largest load over the mean load, before each of `step_count` steps on one batch."""
    module, peaks = tracked(QuantileBalancer(logits.shape[1]).to(logits.device)), []
    for _ in range(step_count):
        counts = accumulate(module, logits, top_k, score=score)
        step(module)
        peaks.append(counts.max().item() / counts.double().mean().item())
    return peaks


def measure_exact_peak_loads(logits, top_k, score, step_count):
    """The same for the published method, with sorted margins in place of a histogram."""
    (tokens, experts), scores, bias, peaks = logits.shape, compute_scores(logits, score), 0, []
    for _ in range(step_count):
        top_scores, indices = (scores + bias).topk(top_k + 1)
        peaks.append(indices[:, :-1].flatten().bincount().max().item() * experts / (tokens * top_k))
        bias = (top_scores[:, -1:] - scores).kthvalue(tokens * top_k // experts, 0).values
        bias = bias - bias.mean()
    return peaks


def sample_logits(tokens, experts, std, skew, seed=0):
    """Each expert's mean logit has the standard deviation `skew * std`."""
    generator = torch.Generator().manual_seed(seed)
    return std * (torch.randn(tokens, experts, generator=generator) + skew * torch.randn(experts, generator=generator))


@pytest.mark.parametrize("score", ["sigmoid", "softmax"])
def test_the_bias_is_the_nearest_quantile_of_the_margins_to_within_a_bin(score, device, backend):
    module = make_balancer(device)
    for seed in range(2):
        logits, before = sample_skewed_logits(320, seed, device), module.bias.double()
        accumulate(module, logits, score=score, backend=backend)
        step(module)
        scores = compute_scores(logits.double(), score)
        margins = (scores + before).topk(TOP_K + 1).values[:, -2:].mean(1, keepdim=True) - scores
        target_count = 320 * TOP_K // EXPERTS
        expected = before.clamp(*margins.sort(0).values[target_count - 1 : target_count + 1])
        bin_widths = (2 ** (66 / 1000) - 1) * (expected - before).abs() + 1e-6
        assert ((module.bias - (expected - expected.mean())).abs() <= bin_widths + bin_widths.mean()).all()


def test_a_quantile_is_interpolated_within_its_bin_and_an_expert_at_its_target_is_not_changed():
    """Fifteen tokens at top-1 of 3 need the fifth margin. A bin is 16.5 octaves, and the middle edge is the bias."""
    module = QuantileBalancer(3, 4)
    module.get_balancer_inputs().accumulator.copy_(torch.tensor([4, 4, 7, 0, 0, 0, 5, 10, 5, 0, 0, 10, 15]))
    step(module)
    changes = torch.tensor([1 - 2 ** (0.75 * 16.5), 2**16.5 - 1, 0], dtype=torch.float64) / 2**32
    torch.testing.assert_close(module.bias.double(), changes - changes.mean(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("score", ["sigmoid", "softmax"])
@pytest.mark.parametrize("std", [0.02, 1.0, 6.0])
@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(512, 8, 1), (1024, 32, 2), (512, 128, 16)])
def test_the_peak_load_is_within_a_tenth_of_exact_quantiles(tokens, experts, top_k, std, score, device):
    logits = sample_logits(tokens, experts, std, skew=0.2).to(device)
    actual, expected = (measure(logits, top_k, score, 14) for measure in (measure_peak_loads, measure_exact_peak_loads))
    assert max(actual[10:]) <= 1.1 * max(expected[10:])


def test_scores_smaller_than_a_thousandth_of_their_range_are_balanced(device):
    logits = sample_logits(2048, 512, std=0.3, skew=0.5).to(device)
    peaks = measure_peak_loads(logits, 10, "softmax", 7)
    assert peaks[0] > 5
    assert max(peaks[5:]) <= 1.1


def test_top_1_of_a_low_entropy_softmax_does_not_oscillate(device):
    logits = sample_logits(4096, 64, std=6.0, skew=0.3, seed=2).to(device)
    assert max(measure_peak_loads(logits, 1, "softmax", 16)[10:]) < 1.15


@pytest.mark.parametrize(
    "build", [functools.partial(Router, HIDDEN, EXPERTS), functools.partial(MoE, HIDDEN, 8, EXPERTS)]
)
@pytest.mark.parametrize(
    ("top_k", "settings", "message"),
    [(2, {"groups": Groups(4, 2)}, "groups"), (2, {"score": "sqrtsoftplus"}, "sqrtsoftplus"), (EXPERTS, {}, "top_k")],
)
def test_settings_without_a_quantile_are_rejected_when_the_layer_is_built(build, top_k, settings, message):
    with pytest.raises(ValueError, match=message):
        build(top_k, bias=QuantileBalancer(EXPERTS), **settings)


@settings(derandomize=True, max_examples=15, deadline=None)
@given(sizes=st.lists(st.integers(0, 40), min_size=1, max_size=4), seed=st.integers(0, 99), top_k=st.integers(1, 15))
def test_micro_batches_with_padding_give_the_bits_of_one_batch_without(sizes, seed, top_k):
    whole, split = make_balancer(bins=50), make_balancer(bins=50)
    for step_index in range(2):
        logits = sample_skewed_logits(sum(sizes), seed + step_index)
        accumulate(whole, logits, top_k)
        for part in logits.split(sizes):
            padded = torch.cat([part, 9 * sample_skewed_logits(3), torch.full((1, EXPERTS), torch.nan)])
            accumulate(split, padded, top_k, mask=torch.arange(len(padded)) < len(part))
        step(nn.ModuleList([whole, split]))
    assert_same_bits(split.bias, whole.bias)


@pytest.mark.parametrize("scenario", ["no pass", "no token", "all padding", "NaN", "eval"])
def test_the_bias_is_unchanged_without_valid_statistics(scenario, device, backend):
    idle, busy, logits = make_balancer(device), make_balancer(device), sample_skewed_logits(20, device=device)
    before = idle.bias.normal_().clone()
    accumulate(busy, logits, backend=backend)
    if scenario == "NaN":
        logits[3, 1] = torch.nan
    if scenario != "no pass":
        logits = logits[: 0 if scenario == "no token" else None].requires_grad_()
        mask = torch.full((len(logits),), scenario != "all padding", device=device)
        accumulate(idle.train(scenario != "eval"), logits, mask=mask, backend=backend)
    step(nn.ModuleList([idle, busy]))
    assert_same_bits(idle.bias, before)
    assert busy.bias.any()


def test_a_few_steps_balance_a_skewed_router(device):
    router = Router(HIDDEN, EXPERTS, TOP_K, gate_bias=True, score="sigmoid", bias=make_balancer(), device=device)
    router.bias.data[:2] = 2.0
    peaks = []
    for seed in range(6):
        counts = backward(router, batch(seed, 2048, device=device)).counts.float()
        step(router)
        peaks.append(counts.max() / counts.mean())
    assert peaks[0] > 3
    assert peaks[-1] < 1.25
    assert list(router.state_dict()) == ["weight", "bias", "balancer.bias"]
    assert router.settings["balance_weight"] == 0


def test_a_compiled_router_gives_the_same_bias(device, backend):
    torch.compiler.reset()
    eager, compiled = make_balancer(device), make_balancer(device)
    run = torch.compile(route, backend="aot_eager", fullgraph=True)
    for seed in range(2):
        logits = sample_skewed_logits(40, seed, device).requires_grad_()
        accumulate(eager, logits, backend=backend)
        run(logits, TOP_K, bias=compiled, score="sigmoid", backend=backend).weights.sum().backward()
        step(nn.ModuleList([eager, compiled]))
    assert eager.bias.any()
    assert_same_bits(compiled.bias, eager.bias)
