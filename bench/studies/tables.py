"""Markdown tables of runs and of findings."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from .analysis import Finding
from .protocol import Comparison
from .run_log import Row


class Format(NamedTuple):
    heading: str
    decimals: int


FORMATS = {
    "loss": Format("loss", 3),
    "perplexity": Format("perplexity", 2),
    "accuracy": Format("accuracy %", 1),
    "load_variance": Format("load variance", 3),
    "load_cv": Format("load CV", 3),
    "entropy": Format("entropy", 2),
    "spikes": Format("spikes %", 2),
    "dead": Format("dead %", 1),
    "churn": Format("churn %", 2),
    "dropped": Format("dropped %", 1),
    "communication": Format("communication %", 1),
    "variation": Format("B", 3),
    "profile": Format("T", 3),
}
LEVEL = 0.05


def format_markdown(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in (header, ["---"] * len(header), *lines))


def format_means(rows: Sequence[Row], labels: Sequence[str], measures: Sequence[str]) -> str:
    """One line for each combination of `labels`, averaged over its seeds."""
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["data"]):
        groups[tuple(row[label] for label in labels)].append(row)
    lines = [
        [*key, *(f"{fmean(row[name] for row in group):.{FORMATS[name].decimals}f}" for name in measures)]
        for key, group in groups.items()
    ]
    return format_markdown([*labels, *(FORMATS[name].heading for name in measures)], lines)


def format_primary(findings: Mapping[Comparison, Finding], label: str = "stage") -> str:
    lines = [
        [
            getattr(comparison, label),
            FORMATS[comparison.measure].heading,
            f"{finding.baseline_mean:.{FORMATS[comparison.measure].decimals}f}",
            _format_difference(comparison.measure, finding),
            _format_signed(finding.effect.standardised, 1),
            f"{finding.effect.p:.3f}",
            f"{finding.adjusted:.3f}",
        ]
        for comparison, finding in findings.items()
        if finding.primary
    ]
    first = "runs" if label == "stage" else "against"
    return format_markdown([first, "measure", "baseline", "difference [95% interval]", "d_z", "p", "Holm p"], lines)


def format_differences(
    findings: Mapping[Comparison, Finding], requested: Sequence[Comparison], labels: Sequence[str]
) -> str:
    """The requested findings, with a column for each measure."""
    lines: dict[tuple[object, ...], list[str]] = defaultdict(list)
    for comparison in filter(findings.__contains__, requested):
        key = tuple(getattr(comparison, label) or "all" for label in labels)
        lines[key].append(_format_difference(comparison.measure, findings[comparison]))
    headings = dict.fromkeys(FORMATS[comparison.measure].heading for comparison in requested)
    return format_markdown([*labels, *headings], ([*key, *cells] for key, cells in lines.items()))


def _format_difference(measure: str, finding: Finding) -> str:
    """Bold where it survives its family's correction."""
    effect, decimals = finding.effect, FORMATS[measure].decimals
    mean, low, high = (_format_signed(value, decimals) for value in (effect.difference, effect.low, effect.high))
    return f"**{mean}** [{low}, {high}]" if finding.adjusted < LEVEL else f"{mean} [{low}, {high}]"


def _format_signed(value: float, decimals: int) -> str:
    return f"{value:+.{decimals}f}".replace("-", "−")
