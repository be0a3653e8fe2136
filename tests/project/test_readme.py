"""The README's examples run, and every link between the pages resolves."""

import re
from pathlib import Path

import pytest
import torch
from integration_helpers import run_snippets
from more_models import build_any_model
from transformers import AutoModelForCausalLM

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "bench" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_every_example_runs_and_does_what_the_text_says(monkeypatch, capsys, device):
    monkeypatch.setattr(
        AutoModelForCausalLM, "from_pretrained", lambda _, **settings: build_any_model("qwen3_moe", **settings)
    )
    names = run_snippets("../README.md")
    routing, logits = names["routing"], names["logits"]
    assert logits.device.type == device.type and 0 < logits.grad.norm() < 1
    assert routing.counts.sum() == 2 * 4096 and routing.stats.takagi > 0

    weights, indices = names["fused_router"](logits)
    assert [(x.dtype, x.shape) for x in (weights, indices)] == [
        (x.dtype, x.shape) for x in names["eager_router"](logits)
    ]
    torch.testing.assert_close(weights, names["eager_router"](logits.float())[0].bfloat16())
    assert torch.equal(logits.gather(1, indices), logits.topk(2).values)

    assert names["report"].matches and "The router matches route." in capsys.readouterr().out
    assert names["model"].get_experts_implementation() == {"": "moe_fused"}
    assert type(names["model"].model.layers[0].mlp.gate).__name__ == "FusedQwen3MoeTopKRouter"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:|#)([\w./-]+)[)#]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
