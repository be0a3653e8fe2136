"""The CSV of finished runs, which is also what lets a study resume."""

import csv
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from .settings import Settings

MEASURES = (
    "loss",
    "perplexity",
    "accuracy",
    "load_variance",
    "load_cv",
    "entropy",
    "spikes",
    "dead",
    "churn",
    "dropped",
    "communication",
    "variation",
    "profile",
)
COLUMNS = {"stage": str, "arm": str} | {f.name: f.type for f in fields(Settings)} | dict.fromkeys(MEASURES, float)
SIZE = ("steps", "batch", "width")

Row = dict[str, Any]


class RunLog:
    """One row for each stage, arm and settings. Settings that two arms share are trained once."""

    def __init__(self, path: Path, train: Callable[[Settings], Mapping[str, float]]) -> None:
        self.path, self.train = path, train
        self.rows = read_runs(path) if path.exists() else []
        self.measures_by_settings = {
            _parse_settings(row): {name: row[name] for name in MEASURES if name in row} for row in self.rows
        }

    def record_run(self, stage: str, arm: str, settings: Settings) -> Row:
        earlier = next((row for row in self.rows if row["stage"] == stage), None)
        for name in SIZE:
            if earlier and earlier[name] != getattr(settings, name):
                raise ValueError(
                    f"{name} is {getattr(settings, name)}, but {self.path} contains runs with {earlier[name]}; "
                    "use that, or another --out"
                )
        if settings not in self.measures_by_settings:
            # Rounded here, so that a resumed study tunes on the same values as an uninterrupted one.
            self.measures_by_settings[settings] = {
                name: float(f"{value:.6g}") for name, value in self.train(settings).items()
            }
        row = {"stage": stage, "arm": arm} | asdict(settings) | self.measures_by_settings[settings]
        if row not in self.rows:
            self.rows.append(row)
            write_csv(self.path, COLUMNS, self.rows)
        return row


def read_runs(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8") as file:
        reader = csv.DictReader(file)
        if reader.fieldnames != list(COLUMNS):
            raise ValueError(f"{path} has the columns {reader.fieldnames}; a file of runs has {list(COLUMNS)}")
        return [{name: COLUMNS[name](text) for name, text in row.items() if text} for row in reader]


def write_csv(path: Path, columns: Iterable[str], rows: Iterable[Row]) -> None:
    """Replaces the file atomically, so that an interrupt leaves the old one intact."""
    temporary = path.with_suffix(".tmp")
    with temporary.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(columns), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    temporary.replace(path)


def _parse_settings(row: Row) -> Settings:
    return Settings(**{f.name: row[f.name] for f in fields(Settings)})
