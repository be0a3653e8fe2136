"""Runs a study's plan under a progress bar, skipping what its CSV already contains."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from .data import HELD_OUT, Task
from .protocol import Protocol
from .run_log import Row, RunLog
from .settings import Settings
from .train import run_experiment

Part = Callable[[Protocol, Sequence[Settings]], None]


class Size(NamedTuple):
    base: Settings
    seeds: Sequence[int]
    tuning_seeds: Sequence[int]
    held_out: int  # sequences


FULL = Size(Settings(), range(8), (100, 101), HELD_OUT)
QUICK = Size(Settings(steps=4, batch=8, width=8), range(2), (100,), 8)


def run_parts(parts: Sequence[Part], tasks: Mapping[str, Task], size: Size, path: Path, device: str) -> None:
    def visit_runs(record_run: Callable[[str, str, Settings], Row]) -> None:
        for part in parts:
            part(Protocol(record_run, size.seeds, size.tuning_seeds), [replace(size.base, data=name) for name in tasks])

    planned, done = set(), set()

    def count_run(*key: object) -> Row:
        planned.add(key)
        return defaultdict(float)

    def record_run(stage: str, arm: str, settings: Settings) -> Row:
        row = run_log.record_run(stage, arm, settings)
        done.add((stage, arm, settings))
        bar.set_postfix_str(f"{settings.data}, {stage}, {arm}", refresh=False)
        bar.update(len(done) - bar.n)
        return row

    visit_runs(count_run)  # a dry run: what tuning selects does not change the number of runs
    run_log = RunLog(
        path, lambda settings: run_experiment(tasks[settings.data].limit_held_out(size.held_out), settings, device)
    )
    with tqdm(total=len(planned), unit="run", desc=path.stem, miniters=1) as bar:
        visit_runs(record_run)
