"""Paired comparisons across seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


class Effect(NamedTuple):
    difference: float  # mean of arm − baseline
    low: float  # Student's 95% interval for that mean
    high: float
    standardised: float  # Cohen's d_z: the mean over the differences' standard deviation
    p: float  # two-sided, from flipping the pairs' signs: exact up to 13 pairs


def compare_paired(arm: ArrayLike, baseline: ArrayLike) -> Effect:
    arm, baseline = np.asarray(arm, float), np.asarray(baseline, float)
    if arm.shape != baseline.shape or arm.size < 2 or not np.isfinite([arm, baseline]).all():
        raise ValueError(f"arm and baseline need the same two or more seeds, all finite; got {arm} and {baseline}")
    differences = arm - baseline
    mean, spread = float(differences.mean()), float(differences.std(ddof=1))
    margin = float(stats.t.ppf(0.975, arm.size - 1)) * spread / arm.size**0.5
    test = stats.permutation_test((differences,), np.mean, permutation_type="samples", rng=0)
    return Effect(mean, mean - margin, mean + margin, mean / spread if spread else float("nan"), float(test.pvalue))


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted p-values that bound the chance of any false finding in the family."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()


def adjust_false_discovery(p_values: Sequence[float]) -> list[float]:
    """Benjamini–Hochberg q-values, which bound the expected share of false findings."""
    return stats.false_discovery_control(p_values).tolist()
