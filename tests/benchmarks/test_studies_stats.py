"""The studies' statistics."""

import itertools

import numpy as np
import pytest
from property_testing import given, settings, st

pytest.importorskip("scipy")
from scipy.stats import ttest_rel
from studies import analysis, balancing, fisher, stats, takagi
from studies.protocol import Comparison


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(-9, 9), min_size=8, max_size=8))
def test_p_is_the_share_of_sign_flips_at_least_as_extreme(differences):
    sums = np.array(list(itertools.product((-1, 1), repeat=8))) @ differences
    baseline = 100.0 * np.arange(8)  # what the seeds share must cancel
    assert stats.compare_paired(baseline + differences, baseline).p == pytest.approx(
        np.mean(abs(sums) >= abs(sum(differences)))
    )


def test_the_interval_and_effect_size_are_the_paired_t_tests():
    arm, baseline = np.random.default_rng(0).normal(size=(2, 8))
    effect, expected = stats.compare_paired(arm, baseline), ttest_rel(arm, baseline)
    assert (effect.low, effect.high) == pytest.approx(tuple(expected.confidence_interval()))
    assert effect.standardised == pytest.approx(expected.statistic / 8**0.5)


@pytest.mark.parametrize("arm", [[1.0, float("nan")], [1.0, 2.0, 3.0]])
def test_a_diverged_or_unpaired_run_is_not_averaged_away(arm):
    with pytest.raises(ValueError, match="same two or more seeds, all finite"):
        stats.compare_paired(arm, [1.0, 2.0])


def test_holm_steps_down_and_never_decreases():
    assert stats.adjust_holm([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])
    assert stats.adjust_holm([0.6, 0.7]) == [1, 1]


@pytest.mark.parametrize("study", [fisher, takagi, balancing])
def test_one_unanimous_effect_survives_the_primary_correction(study):
    assert stats.adjust_holm([2 / 256] + [1.0] * (len(study.PRIMARY) - 1))[0] < 0.05


def test_cells_of_one_seed_count_once_and_families_are_corrected_apart():
    rows = [
        {"stage": "s", "arm": arm, "seed": seed, "data": data, "experts": 8, "loss": seed + gain, "churn": gain}
        for arm, data, gain in [("a", "x", 1), ("a", "y", 3), ("b", "x", 0), ("b", "y", 0), ("b", "unpaired", 50)]
        for seed in range(8)
    ]
    loss, churn, missing = (Comparison("s", a, "b", m) for a, m in [("a", "loss"), ("a", "churn"), ("c", "loss")])
    findings = analysis.compute_findings(rows, [loss, churn], [loss, loss._replace(data="y"), missing])
    assert (findings[loss].effect.difference, findings[loss].effect.p, findings[loss].adjusted) == (2, 2 / 256, 4 / 256)
    assert [(f.effect.difference, f.adjusted) for f in findings.values() if not f.primary] == [(3, 2 / 256)]
