"""The studies' figures. A dot is a mean over seeds, and a bar its 95% interval."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .analysis import Finding
from .protocol import MATCHED_LOSS, Comparison
from .tables import FORMATS


def plot_fisher(findings: Mapping[Comparison, Finding]) -> Figure:
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    for stage, axes in zip(("normal", "large"), figure.subplots(2, 4, sharey=True), strict=True):
        lines = {arm: (stage, arm, "softmax") for arm in ("Fisher", "Euclidean", "low-rank gate", "Fisher, no basis")}
        _plot_intervals(axes, findings, lines, ("loss", "load_variance", "spikes", "dead"), experts=8)
        axes[0].set_ylabel(f"{stage} router learning rate")
    return _add_legend(figure, "Each arm minus softmax, 8 experts (left of the line is better)")


def plot_takagi(findings: Mapping[Comparison, Finding]) -> Figure:
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    upper, lower = figure.subplots(2, 4, sharey="row", height_ratios=(4, 3))
    measures = ("loss", "churn", "communication", "load_cv")
    arms = ("Takagi", "smoothness", "entropy penalty", "slower router")
    _plot_intervals(upper, findings, {arm: ("tuned", arm, "balance") for arm in arms}, measures)
    _plot_intervals(
        lower, findings, {f"weight {w}": ("ablation", f"weight {w}", "off") for w in (0.01, 0.1, 1)}, measures
    )
    upper[0].set_ylabel("tuned arms")
    lower[0].set_ylabel("Takagi, balance weight 0.1")
    return _add_legend(figure, "Each arm minus the balance loss alone (left of the line is better)")


def plot_balancing(findings: Mapping[Comparison, Finding]) -> Figure:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    lines = {
        comparison.baseline: (comparison.stage, comparison.arm, comparison.baseline)
        for comparison in sorted(findings, key=lambda each: each.baseline)
    }
    _plot_intervals(figure.subplots(1, 4, sharey=True), findings, lines, ("loss", "load_cv", "dropped", "churn"))
    return _add_legend(figure, "The quantile balancer minus each other arm (left of the line is better)")


def plot_speeds(path: Path) -> Figure:
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axis = figure.subplots()
    for name, label, colour in (("linear", "linear mixing", "C1"), ("slerp", "slerp", "C0")):
        for pair in dict.fromkeys(row["pair"] for row in rows):
            points = [(float(row["t"]), float(row[name])) for row in rows if row["pair"] == pair]
            (line,) = axis.plot(*zip(*points, strict=True), color=colour, linewidth=1, alpha=0.6)
        line.set_label(label)
    axis.set(xlabel="t", ylabel="Fisher speed / total distance", xlim=(0, 1), ylim=(0, None))
    axis.legend(loc="upper center", frameon=False)
    return figure


def _plot_intervals(
    axes: Sequence[Axes],
    findings: Mapping[Comparison, Finding],
    lines: Mapping[str, tuple[str, str, str]],
    measures: Sequence[str],
    experts: int | None = None,
) -> None:
    """`lines` gives each label's stage, arm and baseline. Each data set has its colour."""
    names = sorted({comparison.data for comparison in findings if comparison.data})
    for axis, measure in zip(axes, measures, strict=True):
        axis.axvline(0, color="black", linewidth=0.8)
        if measure == "loss":
            axis.axvspan(-MATCHED_LOSS, MATCHED_LOSS, color="0.9")
        for y, line in enumerate(lines.values()):
            for i, data in enumerate(names):
                if finding := findings.get(Comparison(*line, measure, data, experts)):
                    mean, high = finding.effect.difference, finding.effect.high
                    offset = 0.6 * (i - (len(names) - 1) / 2) / len(names)
                    axis.errorbar(mean, y + offset, xerr=high - mean, fmt="o", markersize=4, color=f"C{i}", label=data)
        axis.set(xlabel=FORMATS[measure].heading, ylim=(len(lines) - 0.5, -0.5))
        axis.set_yticks(range(len(lines)), list(lines))
        axis.locator_params("x", nbins=4)


def _add_legend(figure: Figure, title: str) -> Figure:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    unique = dict(zip(labels, handles, strict=True))
    figure.legend(unique.values(), unique, loc="outside lower center", ncols=len(unique), frameon=False)
    figure.suptitle(title)
    return figure
