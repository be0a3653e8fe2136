"""`python -m moe_fused` on a file of logits: the report, the options and the saved files."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_models import EXPERTS, HIDDEN, build_small_model, make_batch

from moe_fused import FisherRao, neutral_basis, route
from moe_fused.cli import logits_command, report

pytestmark = pytest.mark.usefixtures("skip_check")

# Layer i sends all its 6 tokens to experts 2i and 2i + 1. Pooled, the load would be even.
COLLAPSED = 50 * torch.eye(4).repeat_interleave(2, 1)[:, None].expand(4, 6, 8)


@pytest.mark.parametrize(
    ("logits", "options"),
    [
        (tuple(COLLAPSED), []),
        ({f"model.layers.{i}.gate": x for i, x in enumerate(COLLAPSED)}, ["--key", "model.*.gate"]),
        (COLLAPSED.transpose(0, 1), ["--layer-dim", "1"]),
        ([list(COLLAPSED[:, :2]), list(COLLAPSED[:, 2:])], ["--batches"]),
    ],
)
def test_layers_are_never_pooled_into_one_load(logits, options, run_on_logits, parse_table):
    status, printed, _ = run_on_logits(logits, *options, "--out", "o.pt")
    assert status == 0 and "4 layers of 6 tokens" in printed
    for layer, (name, row) in enumerate(parse_table(printed).items()):
        expected = {"variation": 1.732, "busiest": 4, "expert": 2 * layer, "idle": 6, "entropy": 0.6931, "balance": 4}
        assert name == str(layer) and expected.items() <= row.items()
    assert torch.equal(torch.load("o.pt")["counts"], 6 * (COLLAPSED[:, 0] > 0))


def test_a_stacked_tensor_gets_a_hint_of_layer_dim(run_on_logits):
    assert "[4, 6, 8] is read as one layer" in run_on_logits(COLLAPSED)[1]
    assert "--layer-dim" not in run_on_logits(COLLAPSED[:1])[1]


def test_the_worst_layers_are_named(run_on_logits):
    even, one_idle, collapsed = torch.eye(4).repeat(3, 1), torch.eye(4)[:3].repeat(4, 1), torch.eye(4)[[1] * 12]
    printed = run_on_logits([2 * x for x in (even, collapsed, even, one_idle)], "--top-k", "1")[1]
    assert "most uneven     layer 1 (1.732), layer 3 (0.577), layer 0 (0.000)\n" in printed
    assert "busiest expert  layer 1 (4.00x), layer 3 (1.33x), layer 0 (1.00x)\n" in printed
    assert "idle experts    layer 1 (3), layer 3 (1)\n" in printed


def test_random_routing_has_the_variation_that_the_report_expects_of_it(run_on_logits, parse_table):
    printed = run_on_logits(list(torch.randn(16, 256, 64)), "--top-k", "16", "--depth", "0")[1]
    assert "256 tokens routed at random would give 0.108" in printed
    assert np.mean([row["variation"] for row in parse_table(printed).values()]) == pytest.approx(0.108, rel=0.1)


@pytest.mark.parametrize(
    ("names", "pattern", "short"),
    [
        (["layers.0.mlp.gate", "layers.10.mlp.gate"], "layers.*.mlp.gate", ["0", "10"]),
        (["a.b", "a.b.b"], "a.*", ["b", "b.b"]),
        (["x", "y"], "*", ["x", "y"]),
    ],
)
def test_layers_are_named_by_the_part_of_their_names_that_differs(names, pattern, short):
    assert report.shorten_names(names) == (pattern, short)


def test_logits_are_routed_as_they_are_unless_a_rank_is_given(run_on_logits, parse_table, assert_row):
    logits = 3 * torch.randn(200, 16)
    assert_row(parse_table(run_on_logits(logits)[1])["0"], logits.topk(2).indices, 16)
    projected = route(logits, 2, fisher=FisherRao(neutral_basis(16, 4))).indices
    assert_row(parse_table(run_on_logits(logits, "--rank", "4")[1])["0"], projected, 16)


@torch.no_grad()
def test_deepseek_layers_get_the_routing_that_the_model_has(run_on_logits, parse_table, assert_row):
    model = build_small_model("deepseek_v3")
    logits, weights, indices = zip(*(x.mlp.gate(torch.randn(50, HIDDEN)) for x in model.model.layers), strict=True)
    safetensors.torch.save_model(model, "model.safetensors")
    options = "--top-k 3 --score sigmoid --groups 4,2 --scale 2.5 --bias model.safetensors --bias-key *_correction_bias"
    status, printed, _ = run_on_logits(logits, *options.split(), "--out", "o.pt")
    assert status == 0 and "sigmoid top-3, a bias, 2 of 4 groups, scale 2.5" in printed
    for row, selected in zip(parse_table(printed).values(), indices, strict=True):
        assert_row(row, selected, EXPERTS)
    saved, zeros = torch.load("o.pt"), torch.zeros(2, 50, EXPERTS)
    expected = zeros.scatter(2, torch.stack(indices), torch.stack(weights))
    torch.testing.assert_close(zeros.scatter(2, saved["indices"], saved["weights"]), expected)


def test_the_example_in_the_docs_saves_a_file_of_layers(run_command, parse_table):
    page = (Path(__file__).parents[2] / "docs" / "cli.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(code, {"torch": torch, "model": build_small_model(), "inputs": make_batch()})
    assert list(parse_table(run_command("logits.pt", "--top-k", "3")[1])) == ["0", "1"]


def test_no_normalize_keeps_the_scores_as_the_weights(run_on_logits):
    logits = torch.randn(5, 8)
    run_on_logits(logits, "--no-normalize", "--out", "o.pt")
    torch.testing.assert_close(torch.load("o.pt")["weights"], logits.softmax(-1).topk(2).values)


@pytest.mark.parametrize(
    ("name", "load"),
    [("o.pt", torch.load), ("o.SAFETENSORS", safetensors.torch.load_file), ("o.npz", lambda name: dict(np.load(name)))],
)
def test_a_file_that_is_routed_in_chunks_is_reported_and_saved_whole(
    name, load, run_on_logits, parse_table, monkeypatch, device
):
    monkeypatch.setitem(logits_command.MAX_LOGITS_PER_CALL, device.type, 8 * 4)
    logits = torch.randn(2, 5, 8, dtype=torch.float64)
    status, printed, _ = run_on_logits(logits, "--top-k", "3", "--out", name)
    assert status == 0 and "converted to torch.float32" in printed
    best, indices = logits.float().topk(3)
    counts, mask = indices.flatten().bincount(minlength=8), torch.ones(2, 5, dtype=torch.bool)
    saved = {key: torch.as_tensor(value) for key, value in load(name).items()}
    torch.testing.assert_close(saved, {"weights": best.softmax(-1), "indices": indices, "counts": counts, "mask": mask})

    row, probs = parse_table(printed)["0"], logits.softmax(-1).view(10, 8)
    assert row["entropy"] == pytest.approx(-(probs * probs.log()).sum().item() / 10, rel=1e-3)
    assert row["balance"] == pytest.approx(8 * (counts / 30 * probs.mean(0)).sum().item(), rel=1e-3)
    assert row["z"] == pytest.approx(logits.logsumexp(-1).square().mean().item(), rel=1e-3)


def test_prints_the_known_load_and_losses_of_balanced_one_hot_routing(run_on_logits, parse_table):
    printed = run_on_logits(100 * torch.eye(9).repeat(2, 1), "--top-k", "1")[1]
    row = parse_table(printed)["0"]
    assert (row["variation"], row["busiest"], row["idle"], row["balance"]) == (0, 1, 0, 1)
    assert row["takagi"] < 1e-9 and row["entropy"] < 1e-9 and "0: 2  1: 2" in printed


def test_tokens_that_cannot_be_routed_are_masked_and_counted(run_on_logits):
    logits = torch.randn(8, 8)
    logits[0, 1], logits[1, 2], logits[2], logits[3, :7] = math.nan, math.inf, -math.inf, -math.inf
    status, printed, _ = run_on_logits(logits, "--out", "o.pt")
    saved = torch.load("o.pt")
    assert status == 0 and "masked 3 tokens" in printed and "nan" not in printed
    assert saved["mask"].tolist() == [False] * 3 + [True] * 5 and saved["counts"].sum() == 1 + 4 * 2
    assert saved["weights"][:4].tolist() == [[0, 0], [0, 0], [0, 0], [1, 0]]


def test_a_layer_with_no_token_does_not_hide_the_others(run_on_logits, parse_table):
    layers = [torch.full((3, 8), math.nan), torch.zeros(0, 8), torch.randn(5, 8)]
    status, printed, _ = run_on_logits(layers, "--key", "*", "--out", "o.pt")
    assert status == 0 and [bool(row) for row in parse_table(printed).values()] == [False, False, True]
    assert "in layer 0 (3)" in printed and torch.load("o.pt")["mask"].tolist() == [False] * 3 + [True] * 5


def test_probabilities_are_rejected_and_their_logarithm_is_accepted(run_on_logits):
    probs = torch.rand(4, 8).softmax(-1)
    status, printed, error = run_on_logits([torch.randn(4, 8), probs])
    assert (status, printed) == (2, "") and "probabilities" in error and "save their logarithm" in error
    assert run_on_logits(probs.log())[0] == 0


PADDED = 50 * torch.eye(4)[torch.tensor([[0, 1, 3], [2, 3, 3]])]  # only the padding selects expert 3
MASK = torch.tensor([[1, 1, 0], [1, 0, 0]])


@pytest.mark.parametrize(
    ("contents", "options"),
    [
        ({"router_logits": (PADDED.view(6, 4),) * 2, "attention_mask": MASK}, []),
        ({"logits": torch.stack([PADDED] * 2, 1), "mask": MASK.bool()}, ["--layer-dim", "1"]),
        ([{"layers": [x, x], "attention_mask": mask} for x, mask in zip(PADDED, MASK, strict=True)], ["--batches"]),
    ],
)
def test_a_saved_mask_excludes_the_padding(contents, options, run_on_logits):
    status, printed, _ = run_on_logits(contents, *options, "--top-k", 1, "--out", "o.pt")
    assert status == 0 and "masked 6 tokens: padding" in printed
    assert torch.load("o.pt")["counts"].tolist() == [[1, 1, 1, 0]] * 2


@pytest.mark.parametrize("mask", [MASK[:1], 2 * MASK])
def test_a_mask_that_does_not_describe_the_tokens_is_rejected(mask, run_on_logits):
    status, _, error = run_on_logits({"logits": PADDED, "attention_mask": mask})
    assert status == 2 and "a mask must have one value for each token" in error
