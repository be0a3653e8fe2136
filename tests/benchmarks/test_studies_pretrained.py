"""The study of a pretrained model, on a tiny one, and the page that reports the committed run."""

import csv

import pytest
import torch
from huggingface_models import EXPERTS
from more_models import build_any_model

pytest.importorskip("matplotlib")
pytest.importorskip("scipy")
from studies import cli, pretrained


def test_the_study_finds_no_change_at_full_rank_and_some_below():
    calibration, test = torch.randint(2, 32, (2, 4, 16))
    rows = pretrained.measure_ranks(
        build_any_model("granitemoe").eval(), calibration, {"text": test}, [3, EXPERTS], [3]
    )
    findings = {(row["basis"], row["rank"]): row for row in rows}
    assert list(findings) == [("none", None), ("calibrated", 3), ("calibrated", EXPERTS), ("neutral", 3)]
    assert findings["none", None]["loss"] == pytest.approx(build_any_model("granitemoe")(test, labels=test).loss.item())
    assert findings["calibrated", EXPERTS]["kept"] == 1
    assert findings["calibrated", EXPERTS]["change"] == pytest.approx(0, abs=1e-5)
    assert 0.25 < findings["neutral", 3]["kept"] < findings["calibrated", 3]["kept"] < 1


def test_the_studies_page_shows_the_committed_run():
    with (cli.RESULTS / "pretrained.csv").open(encoding="utf-8") as file:
        assert pretrained.format_table(list(csv.DictReader(file))) in cli.PAGE.read_text(encoding="utf-8")
