"""From a study's runs to its comparisons, each with its effect and its corrected p."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from . import stats
from .protocol import Comparison
from .run_log import Row


class Finding(NamedTuple):
    primary: bool
    baseline_mean: float
    effect: stats.Effect
    adjusted: float  # Holm's p among the primary comparisons, or Benjamini–Hochberg's q among the rest


def select_rows(rows: Iterable[Row], **requested: object) -> list[Row]:
    """Returns the rows that have all the requested values. None matches any value."""
    return [row for row in rows if all(value is None or row[name] == value for name, value in requested.items())]


def average_by_seed(rows: Sequence[Row], comparison: Comparison) -> tuple[list[float], list[float]]:
    """The arm's and the baseline's value for each seed, averaged over the cells that both have run.

    Cells of one seed share their batches or weights, so they are one observation, not several.
    """
    stage, arm, baseline, measure, data, experts = comparison
    rows = select_rows(rows, stage=stage, data=data, experts=experts)
    arm_runs, baseline_runs = (
        {(row["seed"], row["data"], row["experts"]): row[measure] for row in select_rows(rows, arm=name)}
        for name in (arm, baseline)
    )
    cells = defaultdict(list)
    for key in sorted(arm_runs.keys() & baseline_runs.keys()):
        cells[key[0]].append(key)
    arm_values, baseline_values = (
        [fmean(side[k] for k in keys) for keys in cells.values()] for side in (arm_runs, baseline_runs)
    )
    return arm_values, baseline_values


def compute_findings(
    rows: Sequence[Row], primary: Sequence[Comparison], others: Iterable[Comparison]
) -> dict[Comparison, Finding]:
    """Leaves out the comparisons whose arms have not run."""
    findings = {}
    exploratory = [comparison for comparison in dict.fromkeys(others) if comparison not in primary]
    for family, correct in ((primary, stats.adjust_holm), (exploratory, stats.adjust_false_discovery)):
        samples = {comparison: pair for comparison in family if len((pair := average_by_seed(rows, comparison))[0]) > 1}
        effects = {comparison: stats.compare_paired(*pair) for comparison, pair in samples.items()}
        adjusted = correct([effect.p for effect in effects.values()])
        for (comparison, effect), p in zip(effects.items(), adjusted, strict=True):
            findings[comparison] = Finding(family is primary, fmean(samples[comparison][1]), effect, p)
    return findings
