"""`moe_fused.metrics` agrees with a plain count, and does not synchronize with the host."""

import collections
import math
import pickle
import statistics

import pytest
import torch
from integration_helpers import run_snippets
from property_testing import given, settings, st
from torch._subclasses.fake_tensor import FakeTensorMode

from moe_fused import BiasBalancer, MoE, Takagi, route
from moe_fused.metrics import compute_load_metrics, plot_load


def compute_floats(*args, **kwargs):
    metrics = compute_load_metrics(*args, **kwargs)
    assert all(x.shape == () and x.dtype == torch.float32 and not x.requires_grad for x in metrics.values())
    return {name.removeprefix("router/"): value.item() for name, value in metrics.items()}


def count_experts(indices, num_experts):
    counter = collections.Counter(indices.flatten().tolist())
    return [counter[expert] for expert in range(num_experts)]


def summarize(**columns):
    means = {f"{name}_mean": statistics.mean(values) for name, values in columns.items()}
    return means | {f"{name}_max": max(values) for name, values in columns.items()}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(3, 20), st.integers(1, 3), st.integers(1, 3), st.booleans())
def test_every_metric_agrees_with_a_plain_count(seed, num_experts, top_k, num_layers, has_padding):
    torch.manual_seed(seed)
    logits = 2 * torch.randn(num_layers, 2, 9, num_experts)
    earlier_logits = logits + torch.randn_like(logits)
    mask = torch.arange(9) < torch.tensor([[9], [4 if has_padding else 9]])
    routings, previous = (
        [route(layer, top_k, mask=mask, z_weight=0.1) for layer in layers] for layers in (logits, earlier_logits)
    )

    columns, churn = collections.defaultdict(list), []
    for rows, earlier_rows in zip(logits[:, mask], earlier_logits[:, mask], strict=True):
        indices, earlier_indices = rows.topk(top_k).indices, earlier_rows.topk(top_k).indices
        counts, probs = count_experts(indices, num_experts), rows.softmax(-1)
        columns["peak_load"].append(max(counts) / statistics.mean(counts))
        columns["idle_experts"].append(counts.count(0))
        columns["balance"].append(num_experts * math.sumprod(counts, probs.mean(0).tolist()) / sum(counts))
        columns["z"].append(rows.logsumexp(-1).square().mean().item())
        columns["entropy"].append(-(probs * probs.log()).sum(-1).mean().item())
        pairs = zip(indices.tolist(), earlier_indices.tolist(), strict=True)
        churn.append(sum(len(set(now) - set(before)) for now, before in pairs) / sum(counts))
    expected = summarize(**columns) | {"entropy_min": min(columns["entropy"]), "aux_loss": 0.1 * sum(columns["z"])}
    assert compute_floats(routings) == pytest.approx(expected, rel=1e-4)
    expected["churn"] = statistics.mean(churn)
    assert compute_floats(routings, previous, mask=mask) == pytest.approx(expected, rel=1e-4)


def test_churn_ignores_the_order_of_experts_and_is_nan_if_padding_is_not_identified():
    logits, mask = torch.tensor([[3.0, 2, 1], [3, 2, 1]]), torch.tensor([True, False])
    earlier = torch.tensor([[2.0, 3, 1], [1, 2, 3]])
    assert compute_floats([route(logits, 2)], [route(earlier, 2)])["churn"] == 0.25
    padded = [route(logits, 2, mask=mask)], [route(earlier, 2, mask=mask)]
    assert compute_floats(*padded, mask=mask)["churn"] == 0 and math.isnan(compute_floats(*padded)["churn"])


def test_a_balancer_alone_gives_the_load_metrics(device):
    layer = MoE(8, 8, 4, 1, bias=BiasBalancer(4), device=device).eval()
    _, routing = layer(torch.randn(6, 8).to(device), indices=torch.tensor([[0], [0], [0], [1], [1], [2]]).to(device))
    assert routing.stats is None and compute_floats([routing]) == summarize(peak_load=[2], idle_experts=[1])


def test_a_value_covers_only_the_layers_that_have_it_and_have_a_token():
    logits = torch.zeros(4, 27)
    with_takagi = route(logits, 1, takagi=Takagi(27, 1.0).eval())
    all_padding = route(logits, 1, mask=torch.zeros(4, dtype=torch.bool), return_stats=True)
    metrics = compute_floats([with_takagi, route(logits[:, :3], 1), all_padding])
    assert metrics["takagi_mean"] == pytest.approx(16 / 27)  # docs/mathematics.md, for uniform probabilities
    assert metrics["entropy_min"] == pytest.approx(math.log(27)) and metrics["peak_load_mean"] == (27 + 3) / 2
    assert set(compute_floats([all_padding]).values()) == {0}


def test_a_nan_logit_shows_in_the_losses():
    metrics = compute_floats([route(torch.tensor([[0.0, math.nan]]), 1, z_weight=0.1)])
    assert math.isnan(metrics["aux_loss"]) and math.isnan(metrics["z_mean"]) and math.isnan(metrics["z_max"])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_layer_with_a_capacity_reports_its_dropped_slots_without_the_padding(is_compiled, device):
    layer = MoE(8, 8, 4, 1, capacity_factor=1.0, device=device)
    forward = torch.compile(layer, backend="aot_eager", fullgraph=True) if is_compiled else layer
    indices = torch.tensor([0, 0, 0, 0, 0, 1, 0, 0], device=device)[:, None]
    mask = torch.arange(8, device=device) < 6
    output, routing = forward(torch.randn(8, 8).to(device), mask=mask, indices=indices)
    assert routing.dropped == 3 == (~output[mask].any(1)).sum()  # expert 0 has 5 active tokens and a capacity of 2
    assert compute_floats([routing])["dropped_fraction_max"] == 0.5


def test_a_routing_with_a_dropped_count_still_has_six_fields_and_pickles():
    with torch.no_grad():
        _, routing = MoE(8, 8, 4, 2, capacity_factor=0.5)(torch.randn(16, 8))
    weights, _, _, _, _, probs = routing
    assert weights is routing.weights and probs is routing[-1]
    assert pickle.loads(pickle.dumps(routing)).dropped == routing.dropped > 0
    assert MoE(8, 8, 4, 2)(torch.randn(16, 8))[1].dropped is None


def test_the_metrics_do_not_synchronize(device):
    """A fake tensor has no data, so reading a value or a data-dependent shape raises."""
    layer = MoE(8, 8, 4, 2, capacity_factor=1.0, takagi=Takagi(4, 0.1), device=device)
    mask = torch.arange(16, device=device) < 12
    routings = [layer(torch.randn(16, 8).to(device), mask=mask)[1]] * 2
    with FakeTensorMode(allow_non_fake_inputs=True):
        metrics = compute_load_metrics(routings, routings, mask=mask) | compute_load_metrics(routings, routings)
        with pytest.raises(Exception, match="_local_scalar_dense"):
            metrics["router/churn"].item()
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            compute_load_metrics(routings, routings, mask=mask), compute_load_metrics(routings, routings)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_invalid_arguments_raise():
    routing = route(torch.randn(4, 3), 1)
    for routings, message in (routing, "got a Routing"), ([], r"got \[\]"), ([(None, routing)], "'tuple'"):
        with pytest.raises(TypeError, match=f"one Routing for each layer.*{message}"):
            compute_load_metrics(routings)
    with pytest.raises(ValueError, match="previous must be the same batch"):
        compute_load_metrics([routing], [routing, routing])
    with pytest.raises(ValueError, match=r"mask must have the tokens' shape \[4\], got \[3\]"):
        compute_load_metrics([routing], [routing], mask=torch.ones(3))


@pytest.mark.needs("matplotlib")
def test_the_plot_has_a_row_for_each_layer(device):
    logits = torch.eye(4, device=device)
    axes = plot_load([route(logits[[0, 0, 0, 1]], 1), route(logits, 1)]).axes[0]
    assert axes.images[0].get_array().tolist() == [[3, 1, None, None], [1, 1, 1, 1]]
    with pytest.raises(ValueError, match="no layer has routed a token"):
        plot_load([route(logits[:0], 1)])


@pytest.mark.needs("matplotlib")
def test_the_example_in_the_docs_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mask = torch.arange(8) < 6
    routings = [route(torch.randn(8, 4), 2, mask=mask)]
    names = run_snippets("metrics.md", routings=routings, previous=routings, mask=mask)
    assert names["metrics"]["router/churn"] == 0 and (tmp_path / "load.png").stat().st_size > 0
