"""python -m bench.studies fisher | takagi | balancing | page"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

from . import balancing, data, fisher, interpolation, plots, report, takagi
from .run_log import SIZE, Row, read_runs, write_csv
from .runner import FULL, QUICK, run_parts


class Study(NamedTuple):
    module: ModuleType
    build_report: Callable[[Sequence[Row]], report.Report]
    plot_findings: Callable[..., Figure]


STUDIES = {
    "fisher": Study(fisher, report.build_fisher_report, plots.plot_fisher),
    "takagi": Study(takagi, report.build_takagi_report, plots.plot_takagi),
    "balancing": Study(balancing, report.build_balancing_report, plots.plot_balancing),
}
DEFAULT_DATA = ["gcide", "clusters", "fashion-mnist"]
RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[2] / "docs" / "studies.md"
SPEEDS = "fisher-speed.csv"


def main(argv: Sequence[str] | None = None) -> None:
    parser = _build_parser()
    args = parser.parse_args(argv)
    try:
        if args.command == "page":
            rebuild_page()
        else:
            run_study(args)
    except ValueError as error:
        parser.error(str(error))


def run_study(args: argparse.Namespace) -> None:
    size = QUICK if args.quick else FULL
    size = size._replace(base=replace(size.base, **{name: getattr(args, name) for name in SIZE if getattr(args, name)}))
    if size.base.width % 2:
        raise ValueError(f"--width is {size.base.width}; it must be even, for the two attention heads")
    tasks = dict(map(data.load_task, args.data or (["clusters"] if args.quick else DEFAULT_DATA)))
    out = args.out or Path("build", "studies-quick" if args.quick else "studies")
    out.mkdir(parents=True, exist_ok=True)

    study = STUDIES[args.command].module
    parts = [study.run_primary] if args.primary else [study.run_primary, study.run_exploratory]
    run_parts(parts, tasks, size, out / f"{args.command}.csv", args.device)
    if study is fisher and not (out / SPEEDS).exists():
        rows = interpolation.measure_speeds(next(iter(tasks.values())), size.base, args.device)
        write_csv(out / SPEEDS, rows[0], rows)
    print(write_results(args.command, out, figures=out)[f"{args.command}-primary"])
    print(f"All tables are in {out / args.command}.md, beside the runs and the figures.")


def write_results(study: str, directory: Path, figures: Path) -> dict[str, str]:
    """Writes the tables and figures of the runs in `directory`, and returns the tables."""
    result = STUDIES[study].build_report(read_runs(directory / f"{study}.csv"))
    report.save_report(study, result, directory)
    STUDIES[study].plot_findings(result.findings).savefig(figures / f"{study}.png")
    if study == "fisher":
        plots.plot_speeds(directory / SPEEDS).savefig(figures / "fisher-speed.png")
    return result.tables


def rebuild_page() -> None:
    figures = PAGE.with_suffix("")
    figures.mkdir(exist_ok=True)
    tables = {name: table for study in STUDIES for name, table in write_results(study, RESULTS, figures).items()}
    PAGE.write_text(report.insert_tables(PAGE.read_text(encoding="utf-8"), tables), encoding="utf-8")


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"is {text}; it must be 1 or more")
    return int(text)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.studies")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("page", help="rebuild the tables and figures of docs/studies.md from the committed runs")
    for name in STUDIES:
        command = commands.add_parser(name, help=f"run or resume the {name} study")
        command.add_argument(
            "--data",
            nargs="+",
            metavar="NAME[=DIRECTORY]",
            help=f"any of clusters, {', '.join(data.LOADERS)} (default: {' '.join(DEFAULT_DATA)})",
        )
        command.add_argument("--quick", action="store_true", help="a few steps on clusters: checks the code only")
        command.add_argument("--primary", action="store_true", help="only the arms of the primary comparisons")
        command.add_argument("--out", type=Path, help="where runs are kept (default: build/studies)")
        command.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
        for size in SIZE:
            command.add_argument(f"--{size}", type=parse_positive_int, help=f"default: {getattr(FULL.base, size)}")
    return parser
