"""The studies from the command line: the quick size, resuming, and the page that reports the committed runs."""

import pytest

pytest.importorskip("matplotlib")
pytest.importorskip("scipy")
from studies import balancing, cli, fisher, report, run_log, runner, takagi


def run_quick_study(study, directory, *options):
    cli.main([study, "--quick", "--out", str(directory), *options])
    return run_log.read_runs(directory / f"{study}.csv")


@pytest.mark.parametrize(
    ("study", "arms"),
    [
        ("fisher", {"softmax", "Euclidean", "Fisher", "Fisher, no basis", "low-rank gate", "Fisher, rank 3"}),
        ("takagi", {"balance", "Takagi", "smoothness", "weight 1", "depth 1", "squared", "raw batches"}),
    ],
)
def test_the_quick_study_runs_its_arms_and_reports_them(study, arms, tmp_path, capsys):
    rows = run_quick_study(study, tmp_path)
    tuning, tested = ([row for row in rows if (row["stage"] == "tuning") is side] for side in (True, False))
    assert arms <= {row["arm"] for row in tested}
    assert all(0 < row["loss"] < 3 for row in rows)
    assert not {row["seed"] for row in tuning} & {row["seed"] for row in tested}
    assert ({row["held_out"] for row in tuning}, {row["held_out"] for row in tested}) == ({"tuning"}, {"test"})
    trials = [row["arm"] for row in tuning if row["experts"] > 1]
    assert len({trials.count(arm) for arm in trials}) == 1, "every arm gets as many trials"
    assert (tmp_path / f"{study}.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr()
    assert "Holm p" in printed.out and f"{len(rows)}/{len(rows)}" in printed.err


def test_the_balancing_study_measures_the_load_of_the_biased_selection(tmp_path):
    rows = run_quick_study("balancing", tmp_path, "--steps", "12", "--batch", "32")
    variation = {row["arm"]: row["load_cv"] for row in rows}
    assert len(variation) == 5 and variation["quantile"] < 0.75 * variation["sign 0.001"]


def test_an_interrupted_study_resumes_to_the_same_result(tmp_path, monkeypatch):
    def run_study(name):
        path = tmp_path / name
        runner.run_parts([takagi.run_primary], tasks, runner.QUICK, path, "cpu")
        return path.read_text()

    def run_until_limit(task, settings, device, run=runner.run_experiment):
        if len(trained) == limit:
            raise KeyboardInterrupt
        trained.append(settings)
        return run(task, settings, device)

    tasks, trained, limit = dict([cli.data.load_task("clusters")]), [], None
    monkeypatch.setattr(runner, "run_experiment", run_until_limit)
    whole, in_order = run_study("whole.csv"), list(trained)
    trained, limit = [], 8
    with pytest.raises(KeyboardInterrupt):
        run_study("broken.csv")
    limit = None
    assert run_study("broken.csv") == whole
    assert trained == in_order, "nothing is trained twice"


def test_runs_of_another_size_are_rejected_and_kept(tmp_path, capsys):
    path = tmp_path / "takagi.csv"
    run_log.RunLog(path, lambda settings: {"loss": 1.0}).record_run("tuning", "balance", runner.FULL.base)
    before = path.read_text()
    with pytest.raises(SystemExit):
        run_quick_study("takagi", tmp_path)
    assert "steps is 4" in capsys.readouterr().err
    assert path.read_text() == before


def test_a_foreign_csv_is_not_overwritten(tmp_path):
    (tmp_path / "mine.csv").write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match="has the columns"):
        run_log.RunLog(tmp_path / "mine.csv", dict)


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--steps", "0"], "1 or more"), (["--width", "7"], "even"), (["--data", "cifar-10"], "cifar-10=DIRECTORY")],
)
def test_bad_options_are_explained(options, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_quick_study("fisher", tmp_path, *options)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("study", [fisher, takagi, balancing])
def test_the_committed_runs_are_the_whole_plan_and_nothing_else(study):
    name = study.__name__.rpartition(".")[2]
    committed = run_log.RunLog(cli.RESULTS / f"{name}.csv", lambda settings: pytest.fail(f"{settings} never ran"))
    requested = set()

    def record_run(stage, arm, settings):
        requested.add((stage, arm, settings))
        return committed.measures_by_settings[settings]

    protocol = runner.Protocol(record_run, runner.FULL.seeds, runner.FULL.tuning_seeds)
    for part in (study.run_primary, study.run_exploratory):
        part(protocol, [runner.Settings(data) for data in cli.DEFAULT_DATA])
    assert len(requested) == len(committed.rows)


def test_the_pages_tables_come_from_the_committed_runs():
    tables = {}
    for study, definition in cli.STUDIES.items():
        tables |= definition.build_report(run_log.read_runs(cli.RESULTS / f"{study}.csv")).tables
    page = cli.PAGE.read_text(encoding="utf-8")
    assert tables["fisher-primary"] in page and tables["takagi-primary"] in page
    assert report.insert_tables(page, tables) == page
