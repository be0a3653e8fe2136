"""Results as Markdown, for the terminal and for the docs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from cases.case import COPY, OURS
from cases.peers import LIGER
from cases.shapes import TOKENS
from measure.results import Result

from . import goals
from .goals import GoalResult, get_measurement

SMOKE_NOTICE = "SMOKE RUN on the CPU at a tiny size: this shows that the cases run, and is not a speed result."
MAX_BRIEF_ROWS = 15


def format_report(results: list[Result], brief: bool = False) -> str:
    """Results of one GPU, the worst ratios first. A brief report cuts the lists short and has no table for each job."""
    if any(result["smoke"] for result in results):
        return "\n\n".join([SMOKE_NOTICE, f"Cases run: {len(results)}.", *_format_problems(results)])
    goal_results, max_rows = list(goals.evaluate_goals(results)), MAX_BRIEF_ROWS if brief else None
    blocks = [
        format_environment(results),
        *format_headlines(results),
        *_format_worst_goals(goal_results, max_rows),
        *_format_goal_summary(goal_results),
    ]
    blocks += [*_format_slower_timings(results, max_rows), *_format_copy_ratios(results), *_format_throughput(results)]
    if not brief:
        blocks.append(
            "Below, times are in µs. Other implementations are ratios to ours: device time / wall time / memory."
        )
        blocks += [f"#### {job}\n\n{_format_job_table(rows)}" for job, rows in _group_by_job(results).items()]
    return "\n\n".join([*blocks, *_format_problems(results)])


def format_headlines(results: list[Result]) -> Iterator[str]:
    """Yield a sentence for each main job, over its bf16 cases from 4,096 tokens up, and one for each large block."""
    for job, baseline, title in (("full", "compiled", "`torch.compile`"), ("plain", "eager", "eager PyTorch")):
        rows = [r for r in results if (r["job"], r["dtype"]) == (job, "bf16") and r["tokens"] >= 4096]
        device, wall = (
            format_range(goals.compute_best_ratio(r, baseline, clock) for r in rows) for clock in ("device", "wall")
        )
        if rows:
            yield (
                f"The {job} job, forward and backward, is {device} times as fast as {title} in device time and "
                f"{wall} times in wall time, over {len(rows)} bf16 cases from 4,096 tokens up."
            )
    for block in (r for r in results if r["job"] == "MoE block" and r["tokens"] == TOKENS):
        eager, compiled, liger = (
            format_number(goals.compute_best_ratio(block, name, "wall")) for name in ("eager", "compiled", LIGER)
        )
        yield (
            f"A whole block ({block['shape']}) trains at {format_number(goals.compute_tflops(block, OURS))} TFLOP/s: "
            f"{eager} times transformers' default, {compiled} times that compiled, and {liger} times Liger."
        )


def format_progress(result: Result) -> str:
    if errors := goals.find_problems([result], "error"):
        return f"{result['name']}: FAILED in {errors[0][1]}: {errors[0][2]}"
    if result["smoke"]:
        return f"{result['name']}: ran {', '.join(n for n, e in result['contenders'].items() if 'wall_us' in e)}"
    times = ", ".join(
        f"{name} {format_number(entry.get('device_us'))} / {format_number(entry.get('wall_us'))}"
        for name, entry in result["contenders"].items()
    )
    return f"{result['name']}: device / wall µs: {times}"


def format_environment(results: list[Result]) -> str:
    def describe_build(result: Result) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
        return f"{versions}, commit {result['commit']}, {result['date']}"

    builds = Counter(map(describe_build, results))
    return f"### {results[0]['gpu']}\n\n" + "\n".join(f"- {count} cases: {text}" for text, count in builds.items())


def _format_worst_goals(goal_results: list[GoalResult], max_rows: int | None) -> Iterator[str]:
    measured = goals.sort_worst_first(goal_results)
    missed = sum(goal_result.attainment < 1 for goal_result in measured)
    yield f"#### Worst ratios first\n\n{missed} of {len(measured)} measured goals are missed."
    shown = measured[: max_rows or max(missed, MAX_BRIEF_ROWS)]
    rows = (
        (v.case, v.label, format_number(v.value), _format_bound(v), "**no**" if v.attainment < 1 else "yes")
        for v in shown
    )
    yield format_table(("case", "measure", "result", "goal", "met"), rows)


def _format_goal_summary(goal_results: list[GoalResult]) -> Iterator[str]:
    groups = defaultdict(list)
    for goal_result in goal_results:
        groups[goal_result.job, goal_result.label, _format_bound(goal_result)].append(goal_result)

    def format_row(group: list[GoalResult]) -> tuple[str, ...]:
        measured = goals.sort_worst_first(group)
        met = sum(goal_result.attainment >= 1 for goal_result in measured)
        return (
            format_range(v.value for v in measured),
            str(met),
            str(len(measured) - met),
            str(len(group) - len(measured)),
        )

    yield "#### Each goal"
    header = ("job", "measure", "goal", "results", "met", "missed", "not measured")
    yield format_table(header, ((*goal, *format_row(group)) for goal, group in groups.items()))


def _format_slower_timings(results: list[Result], max_rows: int | None) -> Iterator[str]:
    slower = goals.find_slower_timings(results)
    yield f"#### Slower timings\n\nTimings in which another implementation is faster: {len(slower)}."
    if slower:
        rows = ((*where, format_number(ratio)) for ratio, *where in slower[:max_rows])
        yield format_table(("case", "implementation", "clock", "its time / ours"), rows)


def _format_copy_ratios(results: list[Result]) -> Iterator[str]:
    """A copy of a few tokens is only a launch, and says nothing of the memory's speed."""
    if by_job := _group_by_job(
        [result for result in results if result["tokens"] >= 4096 and goals.compute_copy_ratio(result)]
    ):
        yield "#### Distance from a copy\n\nOur device time over that of the job's copy, from 4,096 tokens up."
        yield format_table(
            ("job", "copies"),
            ((job, format_range(map(goals.compute_copy_ratio, rows))) for job, rows in by_job.items()),
        )


def _format_throughput(results: list[Result]) -> Iterator[str]:
    for key, title, compute in [
        ("flops", "TFLOP/s in wall time", goals.compute_tflops),
        ("weight_bytes", "Share of the memory bandwidth in device time", goals.compute_bandwidth_share),
    ]:
        if rows := [result for result in results if result.get(key)]:
            names = list(dict.fromkeys(name for result in rows for name in result["contenders"]))
            yield f"#### {title}"
            cells = ([r["name"], *(format_number(compute(r, name)) for name in names)] for r in rows)
            yield format_table(["case", *names], cells)


def _group_by_job(results: list[Result]) -> dict[str, list[Result]]:
    return {job: [r for r in results if r["job"] == job] for job in dict.fromkeys(r["job"] for r in results)}


def _format_job_table(results: list[Result]) -> str:
    def format_cells(result: Result) -> dict[str, str]:
        ours = {
            "device": get_measurement(result, OURS, "device_us"),
            "wall": get_measurement(result, OURS, "wall_us"),
            "peak MiB": goals.divide_optional(get_measurement(result, OURS, "peak_bytes"), 2**20),
            "copies": goals.compute_copy_ratio(result),
            "first call, s": get_measurement(result, OURS, "first_call_s"),
        }
        row = {"shape": result["shape"], "tokens": f"{result['tokens']:,}", "dtype": result["dtype"]}
        row |= {name: format_number(value) for name, value in ours.items() if value}
        for name in result["contenders"]:
            if name not in (OURS, COPY):
                row[name] = " / ".join(
                    format_number(goals.compute_ratio(result, name, measure)) for measure in goals.KEYS
                )
        return row

    rows = list(map(format_cells, results))
    header = list(dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row))
    return format_table(header, ([row.get(name, "-") for name in header] for row in rows))


def _format_problems(results: list[Result]) -> Iterator[str]:
    if skipped := Counter(f"{name} ({why})" for _, name, why in goals.find_problems(results, "skipped")):
        yield "Not measured:\n\n" + "\n".join(f"- {label}: {count} cases" for label, count in skipped.items())
    if errors := goals.find_problems(results, "error"):
        yield "Failed:\n\n" + "\n".join(f"- {case}, {name}: {message}" for case, name, message in errors)


def _format_bound(goal_result: GoalResult) -> str:
    return f"{'≤' if goal_result.at_most else '≥'} {goal_result.goal:g}"


def format_range(values: Iterable[float | None]) -> str:
    known = [value for value in values if value is not None]
    return " to ".join(dict.fromkeys(map(format_number, (min(known, default=None), max(known, default=None)))))


def format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    cells = [list(header), *map(list, rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells]
    lines.insert(1, f"|{'|'.join('-' * (width + 2) for width in widths)}|")
    return "\n".join(lines)
