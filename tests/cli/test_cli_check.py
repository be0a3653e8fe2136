"""The check of the kernels: it detects bugs, and raises no false alarm."""

import math
import os

import pytest
import torch
from property_testing import given, settings, st
from random_inputs import SCORES

from moe_fused import Groups, route
from moe_fused.accuracy import comparison, topk
from moe_fused.accuracy.topk import TIE_TOLERANCE
from moe_fused.cli import accuracy
from moe_fused.cli.accuracy import check_sample
from moe_fused.cli.batch import Batch
from moe_fused.cli.route_spec import RouteSpec


def scale_gradient(tensor, factor):
    """Return the same value, with a gradient that is `factor` times as large."""
    return tensor + (factor - 1) * (tensor - tensor.detach())


INJECTED_BUGS = {
    "invalid or repeated ids": lambda routing: routing._replace(indices=routing.indices[:, :1].repeat(1, 2)),
    "ids that differ": lambda routing: routing._replace(indices=routing.indices.flip(-1)),
    "selection": lambda routing: routing._replace(indices=routing.indices.flip(-1)),
    "counts": lambda routing: routing._replace(counts=routing.counts + 1),
    "weights": lambda routing: routing._replace(weights=routing.weights + 2e-5),
    "aux_loss": lambda routing: routing._replace(aux_loss=routing.aux_loss + math.nan),
    "takagi": lambda routing: routing._replace(stats=routing.stats._replace(takagi=routing.stats.takagi * 1.001)),
    "gradient of the weights": lambda routing: routing._replace(weights=scale_gradient(routing.weights, 1.001)),
    "gradient of the losses": lambda routing: routing._replace(aux_loss=scale_gradient(routing.aux_loss, 1.001)),
}


@pytest.mark.parametrize("name", INJECTED_BUGS)
def test_a_bug_in_the_kernels_gives_status_1_and_saves_nothing(name, run_on_logits, monkeypatch):
    def route_with_bug(logits, top_k, **options):
        routing = route(logits, top_k, **options | {"backend": "reference"})
        return INJECTED_BUGS[name](routing) if options.get("backend") == "triton" else routing

    monkeypatch.setattr(comparison, "route", route_with_bug)
    status, printed, _ = run_on_logits(
        torch.randn(16, 8), "--out", "o.pt", *["--groups", "2,1"] * (name == "selection")
    )
    assert status == 1 and os.listdir() == ["logits.pt"]
    assert any(line.startswith(f"  {name} ") and line.endswith("MISMATCH") for line in printed.splitlines())


EDGE_CASES = {
    "all equal": lambda: torch.zeros(16, 27),
    "few values": lambda: torch.randint(2, (32, 27)).bfloat16(),
    "one-hot": lambda: 50 * torch.eye(27),
    "nearly uniform": lambda: 1e-4 * torch.randn(32, 27),
    "at non-differentiable points": lambda: 1e-6 * torch.randn(32, 27),
    "saturated": lambda: 1000 * torch.randn(16, 27).half(),
    "huge": lambda: 1e30 * torch.randn(16, 27),
    "collapsed": lambda: torch.randn(16, 27) + 12 * torch.eye(27)[0],
    "log-probabilities with masked logits": lambda: torch.randn(16, 27).relu().log(),
}


@pytest.mark.parametrize("case", EDGE_CASES)
def test_ties_and_non_differentiable_points_raise_no_false_alarm(case, device):
    findings = check_sample(RouteSpec.build(27, 2, 9, None, device), Batch.from_logits(EDGE_CASES[case]().to(device)))
    assert [finding for finding in findings if not finding.passed] == []


@pytest.mark.parametrize("score", SCORES)
def test_a_bias_groups_and_a_scale_raise_no_false_alarm(score, device):
    logits = torch.cat([make()[:4, :24].float() for make in EDGE_CASES.values()]).clamp(max=1e4).to(device)
    bias = torch.randint(3, (24,), device=device) / 10
    spec = RouteSpec.build(
        24, 4, 0, 0, device, score=score, bias=bias, groups=Groups(6, 2), scale=40.0, normalize=False
    )
    assert [finding for finding in check_sample(spec, Batch.from_logits(logits)) if not finding.passed] == []


def test_the_scale_of_the_weights_does_not_widen_what_the_losses_gradient_is_allowed():
    logits, allowed = torch.randn(8, 6), []
    for scale in 1.0, 40.0:
        actual = comparison.compare_with_reference(
            logits, 2, {"balance_weight": 0.01, "scale": scale}, backend="reference"
        ).findings
        allowed += [finding.allowed for finding in actual if finding.name == "gradient of the losses"]
    assert allowed[0] == allowed[1]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(1, 3), st.integers(1, 3), st.sampled_from(["softmax", "sigmoid"]))
def test_every_way_to_break_ties_passes_and_a_worse_selection_does_not(seed, kept, top, score):
    torch.manual_seed(seed)
    logits, groups = torch.randint(4, (64, 12)).double().log(), Groups(4, kept, top)  # ties and masked logits
    spec = RouteSpec(3, {"score": score, "bias": torch.randint(2, (12,)) / 4, "groups": groups})
    scores = topk.compute_selection_scores(logits, spec.options)[(logits > -math.inf).any(1)]
    logits = logits[(logits > -math.inf).any(1)]
    perturbed = spec.route(logits + 1e-8 * torch.randn_like(logits), backend="reference").indices
    assert topk.compute_score_gap(scores, perturbed, groups, TIE_TOLERANCE, TIE_TOLERANCE).max() <= TIE_TOLERANCE

    ungrouped = route(logits, 3, score=score, bias=spec.bias, backend="reference").indices
    uses_too_many_groups = (ungrouped // 3).sort().values.diff().count_nonzero(1) >= kept
    has_no_masked_logit = (logits > -math.inf).gather(1, ungrouped).all(1)
    assert (
        topk.compute_score_gap(scores, ungrouped, groups, TIE_TOLERANCE, TIE_TOLERANCE)[
            uses_too_many_groups & has_no_masked_logit
        ]
        > TIE_TOLERANCE
    ).all()


def test_the_best_experts_of_the_wrong_group_have_a_score_gap():
    scores = torch.tensor([[0.9, 0.0, 0.5, 0.5]], dtype=torch.float64)
    assert topk.compute_score_gap(scores, torch.tensor([[2]]), Groups(2, 1), TIE_TOLERANCE, TIE_TOLERANCE) == 0
    assert topk.compute_score_gap(scores, torch.tensor([[0]]), Groups(2, 1), TIE_TOLERANCE, TIE_TOLERANCE) == math.inf


@pytest.mark.parametrize("best_of_the_other", [0.4, 0.6], ids=["has_no_better_expert", "has_a_better_expert"])
@pytest.mark.parametrize(("lead", "is_right"), [(0.9 * TIE_TOLERANCE, True), (1.1 * TIE_TOLERANCE, False)])
def test_a_group_may_be_skipped_only_if_it_leads_by_no_more_than_a_tie(best_of_the_other, lead, is_right):
    scores = torch.tensor([[0.5, 0.25, best_of_the_other, 0.75 + lead - best_of_the_other]], dtype=torch.float64)
    assert (
        topk.compute_score_gap(scores, torch.tensor([[0]]), Groups(2, 1), TIE_TOLERANCE, TIE_TOLERANCE) <= TIE_TOLERANCE
    ) == is_right


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU checks every expert and layer")
def test_the_interpreter_checks_a_wide_file_on_its_first_experts_and_a_few_layers(run_on_logits, monkeypatch):
    monkeypatch.setattr(accuracy, "MAX_INTERPRETED_EXPERTS", 9)
    torch.save(torch.randn(12), "bias.pt")
    status, printed, _ = run_on_logits(list(torch.randn(5, 4, 12)), "--bias", "bias.pt", "--depth", "0")
    assert status == 0 and "on 12 tokens from layers 0, 2, 4 and the first 9 experts" in printed


def test_without_triton_it_routes_and_says_that_nothing_was_checked(run_on_logits, monkeypatch):
    monkeypatch.setattr(accuracy, "is_installed", lambda package: package != "triton")
    status, printed, _ = run_on_logits(torch.randn(4, 8))
    assert status == 0 and "Check: not run" in printed and "balance" in printed
