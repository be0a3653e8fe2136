"""The part of docs/performance.md that is generated from the saved results."""

import re
from collections.abc import Iterator
from pathlib import Path

from cases.case import COPY, OURS
from cases.experts import DECODING_TOKENS, TRANSFORMERS
from cases.shapes import MODEL_SHAPES, STANDARD_SHAPES, TOKENS
from measure.results import Result

from . import goals
from .goals import get_best_measurement
from .tables import format_environment, format_headlines, format_number, format_table

BEGIN, END = "<!-- results: written by `python bench/report.py --write-docs` -->", "<!-- end of results -->"
PLOTTED_JOBS = ("full", "plain")
PLOTTED_IMPLEMENTATIONS = {"eager": "C1s-", "compiled": "C2^-", "triton_kernels": "C4v-", OURS: "C0o-", COPY: "C7:"}
ROUTER_ROWS = {"full": (OURS, "compiled", "eager"), "plain": (OURS, "triton_kernels", "eager")}


def format_section(by_gpu: dict[str, list[Result]], image: str | None) -> str:
    if not by_gpu:
        return "No results from a GPU are committed, so there are no figures here."
    picture = [f"![Device time at each shape]({image})"] * bool(image)
    return "\n\n".join([*picture, *map(format_summary, by_gpu.values())])


def format_summary(results: list[Result]) -> str:
    """Summarize one GPU's results. `tables.format_report` has every measurement."""
    measured = goals.sort_worst_first(list(goals.evaluate_goals(results)))
    missed = sum(goal_result.attainment < 1 for goal_result in measured)
    failed = len(goals.find_problems(results, "error"))
    return "\n\n".join(
        [
            format_environment(results),
            " ".join(format_headlines(results)),
            *_format_router_table(results),
            *_format_experts_table(results),
            *_format_decoding_table(results),
            f"Missed goals: {missed} of {len(measured)}. Failed runs: {failed}. "
            "`python bench/report.py --show` lists them, and every measurement.",
        ]
    )


def _format_router_table(results: list[Result]) -> Iterator[str]:
    by_name = {result["name"]: result for result in results}
    rows = []
    for job, implementations in ROUTER_ROWS.items():
        shapes = [shape.full_name if job == "full" else shape.plain_name for shape in STANDARD_SHAPES]
        columns = [by_name.get(f"{job}/{shape}/{TOKENS}/bf16") for shape in shapes]
        for name in implementations:
            times = [result and get_best_measurement(result, name, "device_us") for result in columns]
            if any(times):
                rows.append([f"{job}, {name}", *map(format_number, times)])
    if rows:
        yield f"The router's device µs, on {TOKENS:,} tokens:"
        yield format_table(["E/k", *(f"{shape.experts}/{shape.top_k}" for shape in STANDARD_SHAPES)], rows)


def _get_model_label(result: Result) -> str:
    return f"{result['shape'].split()[0]} {result['dtype']}"


def _format_experts_table(results: list[Result]) -> Iterator[str]:
    columns = [result for result in results if (result["job"], result["tokens"]) == ("experts", TOKENS)]
    rows = []
    for name in dict.fromkeys(name for result in columns for name in result["contenders"]):
        if any(tflops := [goals.compute_tflops(result, name) for result in columns]):
            peak = goals.divide_optional(goals.get_measurement(columns[0], name, "peak_bytes"), 1e9)
            rows.append([name, *map(format_number, [*tflops, peak])])
    if rows:
        yield (
            f"The experts' TFLOP/s in wall time, training on {TOKENS:,} tokens, and the first column's peak memory. "
            "cuBLAS runs only the GEMMs. Liger autotunes over a subset of its tiles."
        )
        yield format_table(["", *map(_get_model_label, columns), "GB"], rows)


def _format_decoding_table(results: list[Result]) -> Iterator[str]:
    cells: dict[str, dict[int, str]] = {}
    for result in results:
        if share := goals.compute_bandwidth_share(result, OURS):
            speedup = format_number(goals.compute_best_ratio(result, TRANSFORMERS, "wall"))
            cells.setdefault(_get_model_label(result), {})[result["tokens"]] = f"{share:.0%} ({speedup}×)"
    if cells:
        yield "Decoding: our share of the memory bandwidth in device time, and wall-time speedup over transformers."
        rows = ([label, *(row.get(tokens, "-") for tokens in DECODING_TOKENS)] for label, row in cells.items())
        yield format_table(["tokens", *map(str, DECODING_TOKENS)], rows)


def write_docs(page: Path, by_gpu: dict[str, list[Result]]) -> None:
    """Replace the text between the two markers of `page`, and save the plot next to it."""
    if any(result["smoke"] for results in by_gpu.values() for result in results):
        raise ValueError("the results contain a smoke run, which is not a speed result")
    parts = re.split(f"{re.escape(BEGIN)}.*?{re.escape(END)}", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    if len(parts) != 2:
        raise ValueError(f"{page} must contain the lines {BEGIN} and {END}, once each")
    image = page.with_suffix(".png")
    plotted = plot_device_times(max(by_gpu.values(), key=len, default=[]), image)
    text = format_section(by_gpu, image.name if plotted else None)
    page.write_text(f"{parts[0]}{BEGIN}\n\n{text}\n\n{END}{parts[1]}", encoding="utf-8")


def plot_device_times(results: list[Result], path: Path) -> bool:
    """Plot device time at the model and standard shapes. Return False if `results` has none of them."""
    shapes = {
        name: shape
        for shape in [*STANDARD_SHAPES, *MODEL_SHAPES.values()]
        for name in (shape.plain_name, shape.full_name)
    }
    selected = [r for r in results if r["shape"] in shapes and (r["tokens"], r["dtype"]) == (TOKENS, "bf16")]
    selected.sort(key=lambda result: shapes[result["shape"]])
    panels = {job: rows for job in PLOTTED_JOBS if (rows := [r for r in selected if r["job"] == job])}
    if not panels:
        return False
    from matplotlib.figure import Figure  # only writing the docs needs it

    canvas = Figure(figsize=(5.5 * len(panels), 4.2), layout="constrained")
    lines = {}
    for axes, (job, rows) in zip(canvas.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for name, style in PLOTTED_IMPLEMENTATIONS.items():
            if points := [
                (x, time) for x, r in enumerate(rows) if (time := get_best_measurement(r, name, "device_us"))
            ]:
                (lines[name],) = axes.semilogy(*zip(*points, strict=True), style)
        axes.set(title=f"{job} job", xlabel="experts, and k", ylabel="device time, µs")
        axes.set_xticks(range(len(rows)), ["{}\n{}".format(*shapes[r["shape"]]) for r in rows])
        axes.grid(alpha=0.3)
    canvas.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=len(lines) or 1, frameon=False)
    canvas.suptitle(f"{results[0]['gpu']}: forward and backward, {TOKENS:,} tokens of bf16 logits")
    canvas.savefig(path, dpi=110)
    return True
