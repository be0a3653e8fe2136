"""What the studies share: the seeds, the way an arm is tuned, and the form of a comparison."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from .run_log import Row
from .settings import Settings

MATCHED_LOSS = 0.01  # nats, or 1% of perplexity: losses this close count as equal


class Comparison(NamedTuple):
    """`arm` minus `baseline` on one measure. Each seed's differences are averaged over the cells that match."""

    stage: str
    arm: str
    baseline: str
    measure: str
    data: str | None = None  # None is every data set
    experts: int | None = None


@dataclass(frozen=True)
class Protocol:
    record_run: Callable[[str, str, Settings], Row]
    seeds: Sequence[int]
    tuning_seeds: Sequence[int]

    def tune_arm(self, arm: str, trials: Sequence[Settings], goal: str = "loss") -> Settings:
        """Of the trials that match the best one's loss, the one with the least `goal`."""
        rows = {
            trial: [
                self.record_run("tuning", arm, replace(trial, seed=s, held_out="tuning")) for s in self.tuning_seeds
            ]
            for trial in trials
        }

        def compute_mean(trial: Settings, measure: str) -> float:
            return fmean(row[measure] for row in rows[trial])

        best = min(compute_mean(trial, "loss") for trial in trials)
        matched = [trial for trial in trials if compute_mean(trial, "loss") <= best + MATCHED_LOSS]
        return min(matched, key=lambda trial: compute_mean(trial, goal))

    def test_arm(self, stage: str, arm: str, settings: Settings) -> None:
        for seed in self.seeds:
            self.record_run(stage, arm, replace(settings, seed=seed))
