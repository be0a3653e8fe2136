"""The recipes of docs/huggingface.md run, and make models that can be served."""

import pytest
import torch
from huggingface_models import build_small_model, compute_logits, make_batch
from integration_helpers import run_snippets
from transformers import AutoModelForCausalLM, TrainingArguments

trl = pytest.importorskip("trl")


@pytest.mark.filterwarnings("ignore::FutureWarning", "error:.*no serving engine")
def test_the_docs_page_runs(tmp_path, monkeypatch):
    import trainer_runs

    monkeypatch.chdir(tmp_path)
    models = {
        "Qwen/Qwen3-30B-A3B": build_small_model(num_experts=128),
        "zai-org/GLM-4.5-Air": build_small_model("glm4_moe"),
    }
    for name, model in models.items():
        for part in (model, trainer_runs.build_tokenizer()):
            part.save_pretrained(name)  # a directory comes before the hub
    settings = {"max_steps": 2, "per_device_train_batch_size": 2, "bf16": False, "disable_tqdm": True}
    settings["dataloader_pin_memory"] = False
    names = run_snippets(
        "huggingface.md",
        arguments=TrainingArguments("run", **settings),
        dataset=[{name: value[row] for name, value in make_batch().items()} for row in range(2)],
        dpo_arguments=trl.DPOConfig("dpo", **settings),
        preferences=trainer_runs.build_dataset("DPO"),
        tokens=make_batch(lengths=(7, 7))["input_ids"],
        prompts=make_batch(lengths=(7, 7))["input_ids"],
        reward=lambda sequences: sequences.float().mean(1),
        engine_records=[torch.rand(length, 2, 128).topk(3).indices.byte().numpy() for length in (5, 3)],
    )
    assert names["model"].model.layers[0].mlp.gate.takagi.steps == 3
    assert names["recorded"].indices.shape == (2, 14, 2, 3)
    assert (names["indices"][1, 3:] == -1).all()
    start = models["zai-org/GLM-4.5-Air"].model.layers[0].mlp.gate.e_score_correction_bias
    for directory in ("shipped", "merged"):
        original = AutoModelForCausalLM.from_pretrained(directory)
        assert not torch.equal(original.model.layers[0].mlp.gate.e_score_correction_bias, start)
    torch.testing.assert_close(
        compute_logits(AutoModelForCausalLM.from_pretrained("shipped")), compute_logits(names["policy"].cpu())
    )
