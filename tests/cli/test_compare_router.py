"""`compare_router` accepts correct routers, names what is wrong with others, and has no side effect."""

import contextlib
import copy
import functools

import pytest
import torch
from property_testing import given, settings, st

import moe_fused
from moe_fused import BiasBalancer, Groups, QuantileBalancer, Takagi, route
from moe_fused.accuracy import comparison
from moe_fused.benchmark import compare_router, router_report, timing

EXPERTS = 16
MEASURE_TIMES = router_report._measure_times


@pytest.fixture(autouse=True)
def skip_timing(monkeypatch):
    """On a GPU each report would take a run of torch.compile."""
    monkeypatch.setattr(router_report, "_measure_times", lambda *_: (None, {}))


def route_like_mixtral(logits, top_k=2):
    weights, indices = logits.softmax(-1).topk(top_k, sorted=False)
    return weights / weights.sum(-1, keepdim=True), indices


def route_like_qwen3(logits, loss_weight=0.01):
    probs = logits.softmax(-1, dtype=torch.float32)
    weights, indices = probs.topk(4)
    fractions = torch.nn.functional.one_hot(indices, EXPERTS).float().mean((0, 1))
    loss = loss_weight * EXPERTS * (fractions * probs.mean(0)).sum()
    return (weights / weights.sum(-1, keepdim=True)).to(torch.bfloat16), indices, loss


def route_like_deepseek_v3(logits, bias):
    scores = logits.sigmoid()
    biased = (scores + bias).unflatten(-1, (4, -1))
    dropped_groups = biased.topk(2).values.sum(-1).topk(2, largest=False).indices
    is_dropped = torch.zeros_like(biased[..., 0], dtype=torch.bool).scatter(-1, dropped_groups, True)
    indices = biased.masked_fill(is_dropped[..., None], -torch.inf).flatten(-2).topk(3).indices.flip(-1)
    weights = scores.gather(-1, indices)
    return 2.5 * weights / (weights.sum(-1, keepdim=True) + 1e-20), indices


def get_mismatches(report):
    assert report.matches == ("MISMATCH" not in str(report))
    return [finding.name for finding in report.findings if not finding.passed]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model", ["mixtral", "qwen3", "deepseek_v3"])
def test_a_correct_router_matches(model, dtype, device):
    logits, bias = torch.randn(512, EXPERTS).to(device, dtype), torch.randn(EXPERTS).to(device) / 10
    deepseek_options = {"top_k": 3, "score": "sigmoid", "bias": bias, "groups": Groups(4, 2), "scale": 2.5}
    router, options = {
        "mixtral": (route_like_mixtral, {"top_k": 2}),
        "qwen3": (route_like_qwen3, {"top_k": 4, "balance_weight": 0.01}),
        "deepseek_v3": (functools.partial(route_like_deepseek_v3, bias=bias), deepseek_options),
    }[model]
    report = compare_router(router, logits, **options)
    assert report.matches and not report.causes, str(report)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(2, 40), st.integers(1, 8), st.sampled_from([0.0, 0.01, 1.0, 10.0]))
def test_ties_and_the_order_of_experts_are_not_mismatches(seed, num_experts, top_k, std):
    generator, top_k = torch.Generator().manual_seed(seed), min(top_k, num_experts)
    logits = std * torch.randn(3, 7, num_experts, generator=generator).round()
    report = compare_router(functools.partial(route_like_mixtral, top_k=top_k), logits, top_k, normalize=True)
    assert report.matches, str(report)


def modify_outputs(modify):
    return lambda logits: modify(*route_like_mixtral(logits))


def detach_denominator(logits):
    weights, indices = logits.softmax(-1).topk(2)
    return weights / weights.sum(-1, keepdim=True).detach(), indices


WEIGHTS, GRADIENT = ["weights", "gradient of the weights"], ["gradient of the weights"]


@pytest.mark.parametrize(
    ("router", "options", "expected", "cause"),
    [
        (modify_outputs(lambda w, i: (1.005 * w, i)), {}, ["weights"], "1.005 times route's, so `scale` differs"),
        (route_like_mixtral, {"scale": 2.0}, WEIGHTS, "0.5 times route's, so `scale` differs"),
        (lambda x: x.softmax(-1).topk(2), {}, WEIGHTS, "pass normalize=False"),
        (route_like_mixtral, {"normalize": False}, WEIGHTS, "pass normalize=True"),
        (modify_outputs(lambda w, i: (w.detach(), i)), {}, GRADIENT, "detached"),
        (detach_denominator, {}, GRADIENT, "detached"),
        (route_like_mixtral, {"z_weight": 0.1}, ["loss", "gradient of the loss"], "the router's loss is 0,"),
        (modify_outputs(lambda w, i: (w, (i + 1) % EXPERTS)), {}, ["selection"], ""),
        (modify_outputs(lambda w, i: (w, i + EXPERTS)), {}, ["invalid or repeated ids"], ""),
    ],
)
def test_a_wrong_router_is_rejected_with_the_quantity_and_the_cause(router, options, expected, cause, device):
    report = compare_router(router, torch.randn(64, EXPERTS).to(device, torch.bfloat16), 2, **options)
    assert get_mismatches(report)[: len(expected)] == expected
    assert cause in str(report) and len(report.causes) == bool(cause)


@pytest.mark.parametrize(("num_experts", "std"), [(8, 2.0), (128, 1.0), (512, 0.5)])
def test_bf16_weights_allow_only_the_rounding_of_the_selection_scores(num_experts, std, device):
    def select_in_bf16(logits, bias=0.0):
        probs = logits.softmax(-1).bfloat16()
        indices = (probs + bias).topk(4).indices
        return probs.gather(-1, indices), indices

    logits = std * torch.randn(256, num_experts).to(device)
    assert compare_router(select_in_bf16, logits, 4, normalize=False).matches
    with_bias = functools.partial(select_in_bf16, bias=torch.rand(num_experts).to(device) / (4 * num_experts))
    assert get_mismatches(compare_router(with_bias, logits, 4, normalize=False)) == ["selection"]


def test_a_wrong_loss_weight_is_the_only_mismatch(device):
    report = compare_router(route_like_qwen3, torch.randn(64, EXPERTS).to(device), 4, balance_weight=0.04)
    assert get_mismatches(report) == ["loss", "gradient of the loss"]


def test_replayed_indices_are_the_expected_selection():
    logits, indices = torch.randn(8, EXPERTS), torch.rand(8, EXPERTS).topk(2).indices
    assert compare_router(lambda x: (x.gather(1, indices).softmax(1), indices), logits, 2, indices=indices).matches
    assert get_mismatches(compare_router(route_like_mixtral, logits, 2, indices=indices)) == ["selection"]


def test_an_error_in_route_itself_is_a_mismatch(monkeypatch):
    def route_with_error(logits, top_k, **options):
        routing = route(logits, top_k, **options)
        return routing if logits.dtype == torch.float64 else routing._replace(weights=routing.weights + 1e-3)

    monkeypatch.setattr(comparison, "route", route_with_error)
    assert get_mismatches(compare_router(route_like_mixtral, torch.randn(8, EXPERTS), 2)) == ["route's own weights"]


@pytest.mark.parametrize(
    ("router", "error", "message"),
    [
        (lambda x: x.softmax(-1), TypeError, r"\(weights, indices\) .* got torch.float32 \[8, 16\]"),
        (lambda x: None, TypeError, "got NoneType"),
        (lambda x: {"weights": x, "indices": x}, TypeError, "got dict"),
        (lambda x: route_like_mixtral(x)[::-1], TypeError, r"then integer indices, got \(torch.int64 \[8, 2\]"),
        (lambda x: route_like_mixtral(x, 3), ValueError, r"shape \[8, 2\] for top_k=2, got \(torch.float32 \[8, 3\]"),
        (lambda x: (*route_like_mixtral(x), x), ValueError, r"scalar loss, got torch.float32 \[8, 16\]"),
        ("softmax", TypeError, "router must be a function of the logits, got str"),
    ],
)
def test_other_return_values_raise(router, error, message):
    with pytest.raises(error, match=message):
        compare_router(router, torch.randn(8, EXPERTS), 2)


@pytest.mark.parametrize("logits", [torch.zeros(0, 4), torch.tensor([[0.0, torch.nan]])])
def test_logits_that_cannot_be_compared_raise(logits):
    with pytest.raises(ValueError, match="at least one token, and no NaN"):
        compare_router(route_like_mixtral, logits, 2)


def test_the_logits_are_unchanged_even_in_inference_mode():
    with torch.inference_mode():
        logits = torch.randn(8, EXPERTS)
        original = logits.clone()
        assert compare_router(lambda x: route_like_mixtral(x.add_(1)), logits, 2).matches
    assert torch.equal(logits, original)


def enable_timing(monkeypatch, device):
    """Use the real timers on a GPU. Elsewhere run the timed calls on the CPU, with constant times."""
    monkeypatch.setattr(router_report, "_measure_times", MEASURE_TIMES)
    if device.type != "cuda":
        monkeypatch.setattr(timing, "use_side_stream", lambda device: contextlib.nullcontext())
        monkeypatch.setattr(timing, "measure_device_us", lambda call: call() and 1.0)
        monkeypatch.setattr(timing, "measure_wall_us", lambda call: call() and 2.0)
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)


def test_times_are_measured_only_on_a_gpu_and_the_stream_is_restored(monkeypatch, device):
    enable_timing(monkeypatch, device)
    stream = torch.cuda.current_stream() if device.type == "cuda" else None
    report = compare_router(route_like_mixtral, torch.randn(512, EXPERTS).to(device, torch.bfloat16), 2)
    assert report.matches and not report.timing_errors, str(report)
    if device.type == "cuda":
        assert torch.cuda.current_stream() == stream and list(report.times_us) == ["fused", "eager", "compiled"]
        assert all(times.device > 0 and times.wall > 0 for times in report.times_us.values())
        assert "device us" in str(report)
    else:
        assert report.times_us is None and "not measured" in str(report)


@pytest.mark.parametrize("balancer_class", [BiasBalancer, QuantileBalancer])
def test_the_state_of_a_balancer_and_of_takagi_is_unchanged(balancer_class, monkeypatch, device):
    enable_timing(monkeypatch, device)
    modules = torch.nn.ModuleDict({"bias": balancer_class(EXPERTS), "takagi": Takagi(EXPERTS, 0.1)}).to(device)
    modules["bias"].bias.normal_(std=0.05)
    moe_fused.track(modules)
    logits, state = torch.randn(64, EXPERTS).to(device), copy.deepcopy(modules.state_dict())
    copies = dict(copy.deepcopy(modules).eval())

    def route_with_copies(logits):
        routing = route(logits, 2, **copies)
        return routing.weights, routing.indices, routing.aux_loss

    report = compare_router(route_with_copies, logits, 2, **modules)
    times_us = report.times_us or MEASURE_TIMES(route_with_copies, logits, 2, dict(modules))[0]
    assert report.matches and list(times_us) == ["fused", "eager", "compiled"], str(report)
    moe_fused.step(modules)  # would apply any statistics that the comparison had accumulated
    torch.testing.assert_close(modules.state_dict(), state, rtol=0, atol=0)


def test_a_tracked_router_that_is_never_stepped_does_not_count_as_synchronizing(monkeypatch, device):
    if device.type != "cuda":  # emulate the sync debug mode for `torch.equal`
        modes, equal = ["default"], torch.equal

        def compare_on_host(*tensors):
            if modes[-1] == "error":
                raise RuntimeError("called a synchronizing CUDA operation")
            return equal(*tensors)

        monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
        monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
        monkeypatch.setattr(torch, "equal", compare_on_host)
    router = moe_fused.Router(8, EXPERTS, 2, takagi=Takagi(EXPERTS, 0.1), bias=BiasBalancer(EXPERTS)).to(device)
    moe_fused.track(router)
    hidden = torch.randn(32, 8).to(device).requires_grad_()
    call = timing.build_training_call(router, hidden)
    assert not any(timing.has_host_sync(call) for _ in range(4))
    assert timing.has_host_sync(lambda: torch.equal(hidden, hidden + 1))
