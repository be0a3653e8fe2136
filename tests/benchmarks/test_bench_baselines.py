"""A ratio means something only if both sides compute the same thing."""

from types import SimpleNamespace

import pytest
import torch
from property_testing import given, settings, st
from triton.testing import do_bench_cudagraph

from moe_fused import FisherRao, Groups, Takagi, dispatch_plan, neutral_basis, route
from moe_fused.benchmark import baselines, timing


def assert_same(baseline, fused, logits):
    """Compares the outputs, and the gradient of each differentiable one alone."""
    logits = logits.requires_grad_()
    for actual, expected in zip(baseline(logits), fused(logits), strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
        if expected.requires_grad:
            grad_output = torch.randn_like(expected)
            ours, theirs = (
                torch.autograd.grad(y, logits, grad_output, retain_graph=True)[0] for y in (expected, actual)
            )
            assert ours.norm() > 0 and (ours - theirs).norm() <= 1e-4 * ours.norm()


@pytest.mark.parametrize("top_k", [1, 2, 6])
def test_plain_baseline_is_route(top_k, device):
    logits = torch.randn(50, 27, device=device)
    assert_same(lambda x: baselines.route_softmax(x, top_k), lambda x: route(x, top_k, backend="reference")[:2], logits)


def test_grouped_baseline_is_route(device):
    bias, groups = torch.randn(64, device=device) / 10 - 2, Groups(8, 4)
    assert_same(
        lambda x: baselines.route_grouped_sigmoid(x, 8, bias, groups, 2.5),
        lambda x: route(x, 8, score="sigmoid", bias=bias, groups=groups, scale=2.5, backend="reference")[:2],
        torch.randn(50, 64, device=device),
    )


def test_grouped_baseline_with_a_balance_loss_for_each_sequence_is_route(device):
    options = {"bias": torch.randn(64, device=device) / 10, "groups": Groups(8, 4), "scale": 2.5, "balance_weight": 0.1}

    def fused(x):
        out = route(x, 8, score="sigmoid", balance_scope="sequence", backend="reference", **options)
        return out.weights, out.indices, out.aux_loss

    assert_same(
        lambda x: baselines.route_grouped_sigmoid_with_loss(x, 8, **options),
        fused,
        torch.randn(3, 20, 64, device=device),
    )


def test_grouped_softmax_baseline_is_route(device):
    groups = Groups(8, 3, top=1)
    assert_same(
        lambda x: baselines.route_grouped_softmax(x, 6, groups),
        lambda x: route(x, 6, normalize=False, groups=groups, backend="reference")[:2],
        torch.randn(50, 160, device=device),
    )


@given(st.data())
@settings(max_examples=25, deadline=None, derandomize=True)
def test_the_full_baseline_is_route_with_any_of_the_commands_options(data):
    torch.manual_seed(0)
    choices = {
        "score": ["softmax", "sigmoid", "sqrtsoftplus"],
        "bias": [None, torch.randn(12) / 10],
        "groups": [None, Groups(4, 2), Groups(3, 1, 1)],
        "normalize": [None, True, False],
        "scale": [1.0, 2.5],
    }
    options = {name: data.draw(st.sampled_from(values)) for name, values in choices.items()}
    fisher = data.draw(st.sampled_from([None, FisherRao(neutral_basis(12, 9))]))

    def fused(x):
        out = route(x, 3, fisher=fisher, balance_weight=0.1, backend="reference", **options)
        return out.weights, out.indices, out.aux_loss

    assert_same(
        lambda x: baselines.route_with_losses(x, 3, fisher and fisher.basis, None, 0.1, **options),
        fused,
        torch.randn(30, 12),
    )


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize(
    ("experts", "top_k", "rank", "depth"), [(8, 2, 4, 1), (27, 1, 9, 3), (64, 8, 16, 3), (10, 2, 0, 3), (8, 2, 4, 0)]
)
def test_full_baseline_is_route(experts, top_k, rank, depth, one_hot, device):
    fisher = FisherRao(neutral_basis(experts, rank)).to(device) if rank else None
    takagi = Takagi(experts, 1.0, depth=depth, warmup_steps=0).to(device) if depth else None
    tables = baselines.TreeTables.build(experts, depth, device) if depth else None

    def fused(x):
        out = route(x, top_k, fisher=fisher, takagi=takagi, balance_weight=0.01, backend="reference")
        return out.weights, out.indices, out.aux_loss

    logits = torch.randn(50, experts, device=device)
    assert_same(
        lambda x: baselines.route_with_losses(x, top_k, fisher and fisher.basis, tables, 0.01, one_hot=one_hot),
        fused,
        logits,
    )


@pytest.mark.parametrize("rank", [None, 9])
def test_projection_baseline_is_the_module(rank, device):
    fisher = FisherRao(rank and neutral_basis(27, rank)).to(device)
    logits = 3 * torch.randn(50, 27, device=device)
    assert_same(
        lambda x: [baselines.compute_projected_softmax(x, fisher.basis)],
        lambda x: [fisher(x, backend="reference")],
        logits,
    )


def test_tree_baseline_is_the_module(device):
    takagi, tables = Takagi(27, 1.0, warmup_steps=0).to(device), baselines.TreeTables.build(27, 3, device)
    probs = torch.randn(50, 27, device=device).softmax(-1)
    assert_same(
        lambda q: [baselines.compute_tree_loss(q, q.argmax(-1), tables)],
        lambda q: [takagi(q, backend="reference")],
        probs,
    )


@pytest.mark.parametrize("experts", [3, 1000, 4096])
def test_dispatch_baseline_is_the_plan(experts, device):
    indices = torch.cat([torch.arange(experts), torch.randint(experts, (experts,))]).view(-1, 2).to(device)
    plan = dispatch_plan(indices, experts, backend="reference")
    torch.testing.assert_close(baselines.sort_by_expert(indices, experts), (plan.order, plan.offsets))


def test_a_training_call_repeats_the_same_backward_pass():
    x, scale = torch.randn(3, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    call = timing.build_training_call(lambda x: (scale * x, x.argmax()), x, parameters=[scale])
    for _ in range(2):
        torch.testing.assert_close(call(), (2 * torch.arange(3).cos(), x.detach() @ torch.arange(3).cos()))
    assert x.grad is None


def test_a_wave_has_any_size_and_its_rows_differ():
    assert timing.generate_cosine_like(torch.empty(())) == 1 and timing.generate_cosine_like(
        torch.empty(0, 3)
    ).shape == (0, 3)
    wave = timing.generate_cosine_like(torch.empty(600, 2048, dtype=torch.bfloat16))
    assert wave.dtype == torch.bfloat16 and len(wave[:, :64].unique(dim=0)) == 600


class SimulatedDevice:
    """A stream with a clock, in µs. The host takes 30 to queue anything, and the device runs it when it is free."""

    def __init__(self):
        self.host = self.free_at = 0.0

    def queue(self, duration):
        self.host += 30
        self.free_at = max(self.free_at, self.host) + duration
        return self.free_at

    def event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None, elapsed_time=lambda end: (end.time - event.time) / 1e3)
        event.record = lambda: setattr(event, "time", self.queue(0))
        return event


def test_a_replay_that_is_shorter_than_its_launch_does_not_read_slow(monkeypatch):
    device = SimulatedDevice()
    monkeypatch.setattr(torch.cuda, "Event", device.event)
    graph = SimpleNamespace(replay=lambda: device.queue(5))
    busy_work = SimpleNamespace(add_=lambda _: device.queue(2 * timing.BUSY_BYTES / 5e6))  # at 5 TB/s
    assert timing._measure_replay_us(graph, busy_work) == pytest.approx(5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_gpu_timers_measure_a_copy_and_decline_a_call_that_waits(device):
    x = torch.ones(2**20, device=device)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert timing.measure_device_us(x.clone) > 0 and timing.measure_wall_us(x.clone) > 0
        assert timing.measure_peak_bytes(x.clone) == x.nbytes
        assert timing.measure_device_us(lambda: x.sum().item()) is None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_long_call_takes_the_device_time_that_tritons_timer_gives(device):
    x = torch.randn(2**27, device=device)
    with torch.cuda.stream(torch.cuda.Stream()):
        tritons = 1e3 * do_bench_cudagraph(x.clone, return_mode="median")
        assert timing.measure_device_us(x.clone) == pytest.approx(tritons, rel=0.2)
