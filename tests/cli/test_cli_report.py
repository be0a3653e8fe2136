"""The ranks' load, the capacity line, the CSV file and the heatmap."""

import csv
import itertools
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from property_testing import given, settings, st

from moe_fused import dispatch_plan
from moe_fused.cli import output
from moe_fused.cli.load_stats import LayerLoad
from moe_fused.metrics.heatmap import plot_heatmap

pytestmark = pytest.mark.usefixtures("skip_check")


def build_logits(*counts):
    """Return logits under which top-1 routing gives the experts those counts."""
    return 50 * torch.eye(len(counts)).repeat_interleave(torch.tensor(counts), 0)


def build_load(*counts):
    load = LayerLoad(len(counts))
    load.counts.add_(torch.tensor(counts))
    return load


def read_csv_rows():
    with open("load.csv", newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_ranks_have_contiguous_shards_of_the_experts(run_on_logits, parse_table):
    printed = run_on_logits([build_logits(5, 1, 5, 1), build_logits(1, 2, 4, 5)], "--top-k", 1, "--ranks", 2)[1]
    assert [(row["rank_load"], row["rank"]) for row in parse_table(printed).values()] == [(1, 0), (1.5, 1)]
    assert "busiest rank    layer 1 (1.50x), layer 0 (1.00x)\n" in printed


def test_each_layer_drops_what_exceeds_its_own_capacity(run_on_logits):
    # The mean is 5, so the capacities are 5, 7 and 10, and the first layer alone drops 7, 5 and 2 of the 40 choices.
    printed = run_on_logits([build_logits(12, 4, 4, 0), build_logits(5, 5, 5, 5)], "--top-k", 1)[1]
    assert re.search(r"capacity factor .*: 17\.50% at 1, 12\.50% at 1\.25, 5\.00% at 2\n", printed)


@given(st.integers(1, 60), st.integers(3, 9), st.sampled_from([1, 1.25, 2]))
@settings(max_examples=25, deadline=None, derandomize=True)
def test_the_dropped_slots_are_those_that_a_plan_drops(tokens, experts, factor):
    torch.manual_seed(tokens)
    indices = (torch.randn(tokens, experts) + torch.arange(experts)).topk(2).indices
    plan = dispatch_plan(indices, experts, capacity=math.ceil(factor * tokens * 2 / experts))
    assert (
        build_load(*indices.flatten().bincount(minlength=experts).tolist()).count_dropped(factor) == (~plan.kept).sum()
    )


def test_the_csv_has_each_experts_tokens_and_weights_without_the_masked_tokens(run_on_logits):
    probs = torch.tensor([[0.5, 0.3, 0.15, 0.05], [0.1, 0.6, 0.25, 0.05], [math.nan] * 4])
    status, _, _ = run_on_logits([probs.log(), probs.flip(1).log()], "--no-normalize", "--out", "load.csv")
    rows = read_csv_rows()
    assert status == 0 and Path("load.csv").read_bytes().startswith(b'"layer","expert","tokens","weight_sum"\r\n')
    assert [(row["layer"], row["expert"]) for row in rows] == list(itertools.product("01", "0123"))
    assert [int(row["tokens"]) for row in rows] == [1, 2, 1, 0, 0, 1, 2, 1]
    assert [float(row["weight_sum"]) for row in rows] == pytest.approx([0.5, 0.9, 0.25, 0, 0, 0.25, 0.9, 0.5])


def test_a_layers_name_stays_text_in_a_spreadsheet(run_on_logits):
    plain = ["12", "gate", 'a,"b";=c', "層", "market"]
    risky = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "1.10", "007", "1-2", "1e5", "TRUE", "mar1", "Sept-2", "'a"]
    cells = {name: name for name in plain} | {name: f"'{name}" for name in risky}
    cells |= {"\t=1": r"'\t=1", "a\r=1": r"a\r=1"}
    assert run_on_logits(dict.fromkeys(cells, torch.zeros(1, 2)), "--key", "*", "--out", "load.csv")[0] == 0
    assert sorted(row["layer"] for row in read_csv_rows()[::2]) == sorted(cells.values())
    assert Path("load.csv").read_bytes().startswith(b"\xef\xbb\xbf"), "or Excel would garble 層"


@pytest.mark.needs("matplotlib")
def test_the_heatmap_has_each_layers_own_load_and_marks_idle_experts(run_on_logits, monkeypatch):
    import matplotlib.image

    figures = []
    monkeypatch.setattr(
        output, "plot_heatmap", lambda *arguments: figures.append(plot_heatmap(*arguments)) or figures[0]
    )
    layers = {"$_$": build_logits(6, 2, 0, 0), "a\nb": build_logits(1, 1, 0, 2), "層": torch.zeros(0, 4)}
    assert run_on_logits(layers, "--key", "*", "--top-k", 1, "--plot", "load.PNG")[::2] == (0, "")
    axes = figures[0].axes[0]
    assert axes.images[0].get_array().tolist() == [[3, 1, None, None], [1, 1, None, 2], [None] * 4]
    assert axes.collections[0].get_offsets().tolist() == [[2, 0], [3, 0], [2, 1]]
    assert matplotlib.image.imread(Path("load.PNG")).std() > 0.1


def get_colors(*counts):
    image = plot_heatmap("", [("0", build_load(*counts))]).axes[0].images[0]
    return image.to_rgba(image.get_array())[0, :, :3]


@pytest.mark.needs("matplotlib")
@pytest.mark.parametrize("others", [[30] * 8, [300] * 8, [30_000] * 8, [1_000_000] * 8, [3] * 250 + [300]])
def test_counts_a_factor_of_ten_apart_do_not_look_alike(others):
    distinct = get_colors(0, 3, 30, *others)[[0, 1, 2, -1] if others[-1] > 30 else [0, 1, 2]]
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(distinct, 2)) > 0.2


@pytest.mark.needs("matplotlib")
def test_a_load_near_the_mean_has_one_color_in_every_plot():
    np.testing.assert_allclose(get_colors(500, 2000, 500, 1000)[:2], get_colors(500, 2000, 1, 1499)[:2], atol=0.02)
