"""Each study's tables, from its CSV alone."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

from . import balancing, fisher, tables, takagi
from .analysis import Finding, compute_findings, select_rows
from .protocol import Comparison
from .run_log import Row, write_csv
from .stats import Effect

FISHER_MEASURES = ("loss", "load_variance", "entropy", "spikes", "dead")
TAKAGI_MEASURES = ("loss", "churn", "communication", "load_cv", "dropped", "variation")
BALANCING_MEASURES = ("loss", "load_cv", "dropped", "churn")


class Report(NamedTuple):
    findings: dict[Comparison, Finding]
    tables: dict[str, str]


def build_fisher_report(rows: Sequence[Row]) -> Report:
    def compare_with_softmax(
        arms: Sequence[str], data: Sequence[str | None] = (None,), experts: Sequence[int | None] = (None,)
    ) -> list[Comparison]:
        cells = product(fisher.ROUTER_RATES, data, experts, arms, FISHER_MEASURES)
        return [Comparison(stage, arm, "softmax", measure, d, e) for stage, d, e, arm, measure in cells]

    arms = ["Fisher", "Euclidean", "low-rank gate", "Fisher, no basis"]
    ranks = ["Fisher" if rank == 6 else f"Fisher, rank {rank}" for rank in sorted((*fisher.OTHER_RANKS, 6))]
    pooled = compare_with_softmax(arms)
    by_rank = compare_with_softmax([*ranks, "softmax, balance 0.1"], experts=[8])
    by_cell = compare_with_softmax(arms, _list_datasets(rows), fisher.EXPERTS)
    findings = compute_findings(rows, fisher.PRIMARY, chain(pooled, by_rank, by_cell))
    tested = [row for row in rows if row["stage"] in fisher.ROUTER_RATES]
    controls = select_rows(rows, stage="control") + select_rows(rows, stage="normal", arm="softmax")
    cell = ["data", "stage", "experts", "arm"]
    return Report(
        findings,
        {
            "fisher-primary": tables.format_primary(findings),
            "fisher-arms": tables.format_differences(findings, pooled, ["stage", "arm"]),
            "fisher-ranks": tables.format_differences(findings, by_rank, ["stage", "arm"]),
            "fisher-controls": tables.format_means(controls, ["data", "arm", "experts"], ["loss", "accuracy"]),
            "fisher-cells": tables.format_differences(findings, by_cell, cell),
            "fisher-means": tables.format_means(tested, [*cell, "rank", "lr"], ["accuracy", *FISHER_MEASURES]),
        },
    )


def build_takagi_report(rows: Sequence[Row]) -> Report:
    def list_comparisons(stage: str, pairs: Sequence[tuple[str, str]], data: Sequence[str | None]) -> list[Comparison]:
        return [Comparison(stage, *pair, measure, d) for d, pair, measure in product(data, pairs, TAKAGI_MEASURES)]

    arm_pairs = [(arm, "balance") for arm in takagi.TRIALS if arm != "balance"]
    arm_pairs += [("Takagi", arm) for arm in takagi.TRIALS if arm not in ("balance", "Takagi")]
    ablations = [(arm, baseline) for arm, (baseline, _) in takagi.ABLATIONS.items() if baseline]
    requested = {
        "takagi-arms": list_comparisons("tuned", arm_pairs, [None]),
        "takagi-ablations": list_comparisons("ablation", ablations, [None]),
        "takagi-longer": list_comparisons("longer", [("weight 0.1", "off")], [None]),
        "takagi-arms-by-data": list_comparisons("tuned", arm_pairs, _list_datasets(rows)),
        "takagi-ablations-by-data": list_comparisons("ablation", ablations, _list_datasets(rows)),
    }
    findings = compute_findings(rows, takagi.PRIMARY, chain(*requested.values()))
    tuned, measures = select_rows(rows, stage="tuned"), ["perplexity", "accuracy", *TAKAGI_MEASURES[1:], "entropy"]
    return Report(
        findings,
        {
            "takagi-primary": tables.format_primary(findings),
            "takagi-means": tables.format_means(tuned, ["data", "arm"], measures),
            "takagi-settings": tables.format_means(
                tuned, ["data", "arm", "balance_weight", "extra_weight", "router_lr"], []
            ),
            **{
                name: tables.format_differences(findings, some, ["data"] * name.endswith("data") + ["arm", "baseline"])
                for name, some in requested.items()
            },
            "takagi-longer-means": tables.format_means(
                select_rows(rows, stage="longer"), ["data", "arm", "steps"], measures
            ),
            "takagi-ablation-means": tables.format_means(
                select_rows(rows, stage="ablation"), ["data", "arm"], [*measures, "dead"]
            ),
        },
    )


def build_balancing_report(rows: Sequence[Row]) -> Report:
    def compare_with_others(data: Sequence[str | None]) -> list[Comparison]:
        others = sorted({row["arm"] for row in rows} - {"quantile"})
        cells = product(data, others, BALANCING_MEASURES)
        return [Comparison(balancing.STAGE, "quantile", other, measure, d) for d, other, measure in cells]

    pooled, by_data = compare_with_others([None]), compare_with_others(_list_datasets(rows))
    findings = compute_findings(rows, balancing.PRIMARY, chain(pooled, by_data))
    by_arm = sorted(rows, key=lambda row: row["arm"])
    return Report(
        findings,
        {
            "balancing-primary": tables.format_primary(findings, label="baseline"),
            "balancing-means": tables.format_means([row | {"data": ""} for row in by_arm], ["arm"], BALANCING_MEASURES),
            "balancing-arms": tables.format_differences(findings, pooled, ["arm", "baseline"]),
            "balancing-arms-by-data": tables.format_differences(findings, by_data, ["data", "arm", "baseline"]),
            "balancing-means-by-data": tables.format_means(by_arm, ["data", "arm"], [*BALANCING_MEASURES, "dead"]),
        },
    )


def save_report(study: str, report: Report, directory: Path) -> None:
    """Writes every table, and every comparison with its p."""
    sections = (f"## {name}\n\n{table}\n" for name, table in report.tables.items())
    (directory / f"{study}.md").write_text("\n".join(sections), encoding="utf-8")
    lines = (
        comparison._asdict()
        | {"primary": finding.primary, "adjusted": f"{finding.adjusted:.4g}"}
        | {name: f"{value:.4g}" for name, value in finding.effect._asdict().items()}
        for comparison, finding in report.findings.items()
    )
    write_csv(
        directory / f"{study}-comparisons.csv", ["primary", *Comparison._fields, *Effect._fields, "adjusted"], lines
    )


def insert_tables(page: str, named: Mapping[str, str]) -> str:
    """Puts each table between its `<!-- table: NAME -->` and the next `<!-- end -->`."""
    marks = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marks.sub(lambda match: f"{match[1]}\n{named[match[2]]}\n\n{match[3]}", page)


def _list_datasets(rows: Sequence[Row]) -> list[str]:
    return sorted({row["data"] for row in rows})
