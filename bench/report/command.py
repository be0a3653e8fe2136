"""Times every public entry point on a GPU, saves each result as it comes, and lists the worst ratios first."""

import argparse
import math
import os
import re
from pathlib import Path

import torch
from cases import registry
from cases.case import Case
from measure import workers
from measure.results import append_result, get_gpu_name, load_results

from . import docs, goals, tables

RESULTS = Path(__file__).resolve().parents[1] / "results"
PAGE = RESULTS.parents[1] / "docs" / "performance.md"
BUDGET = 480  # seconds


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Exit status 1 means that an implementation failed to run."
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--goals", action="store_true", help="the full and plain jobs' goals, at every real shape")
    form.add_argument("--all", action="store_true", help="every case; the default is the short form")
    parser.add_argument(
        "--match",
        action="append",
        default=[],
        metavar="TEXT",
        help="the cases whose name contains this text; repeatable",
    )
    parser.add_argument("--budget", type=float, metavar="SECONDS", help=f"default: {BUDGET}, and no limit with --all")
    parser.add_argument("--workers", type=int, help="processes that compile at once (default: by cores and memory)")
    parser.add_argument("--out", type=Path, metavar="FILE", help="appended to (default: bench/results/GPU.jsonl)")
    parser.add_argument("--resume", action="store_true", help="skip the cases that the file contains without a failure")
    parser.add_argument("--smoke", action="store_true", help="run the cases tiny, on the CPU: not a speed result")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--list", action="store_true", help="only name the cases")
    instead.add_argument("--show", action="store_true", help="only print the saved results")
    instead.add_argument("--write-docs", action="store_true", help="only write the saved results into the docs")
    return parser


def main() -> int:
    parser = build_parser()
    args = parser.parse_args()
    if args.show or args.write_docs:
        try:
            saved = load_results(*([args.out] if args.out else sorted(RESULTS.glob("*.jsonl"))))
            if args.write_docs:
                docs.write_docs(PAGE, saved)
            else:
                print("\n\n".join(map(tables.format_report, saved.values())) or "No results are saved.")
        except (OSError, ValueError) as error:
            parser.error(str(error))
        return 0
    form = "goals" if args.goals else "all" if args.all or args.match else "short"
    for pattern in args.match:
        if not registry.select_cases(form, [pattern], args.smoke):
            parser.error(f"--match: no case's name contains {pattern!r}; see --list --all")
    cases = registry.select_cases(form, args.match, args.smoke)
    if args.list:
        print(*(case.name for case in cases), sep="\n")
        return 0
    if args.workers is not None and args.workers < 1:
        parser.error(f"--workers must be at least 1, got {args.workers}")
    if not args.smoke and not torch.cuda.is_available():
        parser.error("there is no GPU to time; --smoke checks on the CPU that the cases run")
    os.environ["TRITON_INTERPRET"] = "1" if args.smoke else "0"  # the workers inherit it
    return run_benchmark(args, cases)


def run_benchmark(args: argparse.Namespace, cases: list[Case]) -> int:
    out = args.out
    if out is None and not args.smoke:
        out = RESULTS / f"{re.sub('[^a-z0-9]+', '-', torch.cuda.get_device_name().lower()).strip('-')}.jsonl"
    results = []
    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.touch()  # fails now, not after the first measurement
        if args.resume:
            saved = load_results(out).get(get_gpu_name(args.smoke), [])
            results = [result for result in saved if not goals.find_problems([result], "error")]
    done = {result["name"] for result in results}
    left = {case.name: case for case in cases if case.name not in done}
    budget = args.budget if args.budget is not None else math.inf if args.all or args.smoke else BUDGET
    count = args.workers or workers.get_default_worker_count(args.smoke)

    print(tables.SMOKE_NOTICE if args.smoke else f"Compiling up to {count} cases at a time.", flush=True)
    for result in workers.run_cases(list(left.values()), count, budget, args.smoke):
        if out is not None:
            append_result(out, result)
        results.append(result)
        del left[result["name"]]
        print(f"[{len(left)} left] {tables.format_progress(result)}", flush=True)
    if results:
        print(f"\n{tables.format_report(results, brief=True)}")
        if out is not None:
            print(f"\nSaved in {out}; --show prints every figure.")
    if left:
        print(f"\nThe budget ran out with {len(left)} cases left; --resume goes on from here.")
    return 1 if goals.find_problems(results, "error") else 0
