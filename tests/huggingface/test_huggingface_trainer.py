"""The methods under transformers' own `Trainer`."""

import types

import pytest
import torch
from huggingface_models import (
    CHECKPOINTING,
    COMMON,
    EXPERTS,
    LOCAL,
    assert_same_gradients,
    build_small_model,
    collect_gradients,
    compute_expected_loss,
    make_batch,
    make_takagi,
)
from swapped_models import build_swapped_model
from trainer_runs import build_sequential_trainer as trainer
from trainer_runs import split_into_rows
from transformers import AutoConfig, AutoModelForCausalLM, TrainerCallback

from moe_fused import FisherRao, neutral_basis
from moe_fused.integrations.huggingface import from_pretrained, prepare_trainer, swap_routers

pytestmark = [
    pytest.mark.needs("accelerate"),
    pytest.mark.skipif(torch.cuda.device_count() > 1, reason="Trainer would use nn.DataParallel"),
]


class FirstGradients(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.gradients = {name: value.cpu() for name, value in collect_gradients(model).items()}


def run_first_step(directory, batches, backend="auto", **changes):
    model = build_small_model()
    swap_routers(model, takagi=make_takagi(), backend=backend)
    run = prepare_trainer(
        trainer(model, directory, split_into_rows(*batches), gradient_accumulation_steps=len(batches), **changes)
    )
    run.add_callback(captured := FirstGradients())
    return run.train().training_loss, captured.gradients, model.model.layers[0].mlp.gate.takagi.state_dict()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_neither_the_gradient_nor_the_state(reentrant, backend, tmp_path):
    original = build_small_model()
    compute_expected_loss(original, make_batch()).backward()
    checkpointing = {CHECKPOINTING: True, f"{CHECKPOINTING}_kwargs": {"use_reentrant": reentrant}}
    plain, recomputed = (
        run_first_step(tmp_path, [make_batch()], backend, **changes) for changes in ({}, checkpointing)
    )
    assert_same_gradients(plain[1], collect_gradients(original))
    assert_same_gradients(recomputed[1], collect_gradients(original))
    assert plain[2]["steps"] == 1
    torch.testing.assert_close(recomputed[2], plain[2])


def test_accumulation_keeps_the_scale(backend, tmp_path):
    once, thrice = (run_first_step(tmp_path, [make_batch()] * count, backend) for count in (1, 3))
    assert thrice[0] == pytest.approx(once[0], rel=1e-5)
    assert_same_gradients(thrice[1], once[1])
    torch.testing.assert_close(thrice[2], once[2])


def test_unequal_micro_batches_count_by_their_predicted_tokens(tmp_path):
    original, long, short = build_small_model(), make_batch(lengths=(7, 6)), make_batch(lengths=(2, 3), seed=1)
    loss = (11 * compute_expected_loss(original, long) + 3 * compute_expected_loss(original, short)) / 14
    loss.backward()
    actual = run_first_step(tmp_path, [long, short])
    assert actual[0] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(actual[1], collect_gradients(original))


def test_more_padding_changes_no_loss(tmp_path):
    narrow, wide = (run_first_step(tmp_path, [make_batch(width=width)]) for width in (7, 12))
    assert wide[0] == pytest.approx(narrow[0], rel=1e-5)
    assert_same_gradients(wide[1], narrow[1])
    torch.testing.assert_close(wide[2], narrow[2])


def test_label_smoothing_says_that_it_would_drop_the_loss(tmp_path):
    with pytest.raises(RuntimeError, match=r"aux_loss\(model\)"):
        trainer(build_swapped_model(), tmp_path, split_into_rows(make_batch()), label_smoothing_factor=0.1).train()


def test_a_trainer_that_is_not_prepared_says_that_the_state_would_not_be_updated(tmp_path):
    swap_routers(model := build_small_model(), takagi=make_takagi())
    with pytest.raises(RuntimeError, match=r"add `prepare_trainer\(trainer\)`"):
        trainer(model, tmp_path, split_into_rows(make_batch()), max_steps=2).train()


def test_the_state_is_updated_under_an_optimizer_whose_step_never_runs(tmp_path):
    """As with `optim="lomo"`, which updates the weights in the backward pass."""
    swap_routers(model := build_small_model(), takagi=make_takagi())
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.step = types.MethodType(lambda *_: None, optimizer)
    run = prepare_trainer(trainer(model, tmp_path, split_into_rows(make_batch()), max_steps=3))
    run.optimizer = optimizer
    run.train()
    assert model.model.layers[0].mlp.gate.takagi.steps == 3


def test_a_later_trainer_must_be_prepared_too(tmp_path):
    swap_routers(model := build_small_model("glm4_moe"), bias_rate=0.01)
    first = prepare_trainer(trainer(model, tmp_path, split_into_rows(make_batch()), max_steps=2))
    first.train()
    with pytest.raises(RuntimeError, match=r"add `prepare_trainer\(trainer\)`"):
        trainer(model, tmp_path, split_into_rows(make_batch()), max_steps=2).train()
    first.train()


@pytest.mark.parametrize("prepare", [prepare_trainer, lambda run: run])
def test_a_step_with_no_label_leaves_the_weights_as_the_original_model_does(prepare, tmp_path):
    original, model = build_small_model(), build_swapped_model(takagi=None, balance_weight=0.01, z_weight=0.01)
    unlabelled = split_into_rows(make_batch() | {"labels": torch.full((2, 7), -100)})
    trainer(original, tmp_path, unlabelled).train()
    prepare(trainer(model, tmp_path, unlabelled)).train()
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ["mixtral", "deepseek_v3"])
def test_a_resumed_run_ends_where_an_uninterrupted_one_does(model_type, tmp_path):
    model, restarted = build_small_model(model_type), build_small_model(model_type)
    for each in (model, restarted):
        swap_routers(
            each, fisher=FisherRao(neutral_basis(EXPERTS, 6), learn=True), takagi=make_takagi(), bias_rate=0.01
        )
    dataset = split_into_rows(*(make_batch(seed=seed) for seed in range(4)))
    prepare_trainer(trainer(model, tmp_path, dataset, max_steps=4, save_strategy="steps", save_steps=2)).train()

    halfway = tmp_path / "checkpoint-2"
    resumed = from_pretrained(AutoModelForCausalLM, halfway)
    assert resumed.model.layers[0].mlp.gate.takagi.steps == 2
    prepare_trainer(trainer(resumed, tmp_path, dataset, max_steps=4)).train(resume_from_checkpoint=str(halfway))
    assert resumed.model.layers[0].mlp.gate.takagi.steps == 4
    torch.testing.assert_close(resumed.state_dict(), model.state_dict())

    prepare_trainer(trainer(restarted, tmp_path, dataset, max_steps=4)).train(resume_from_checkpoint=str(halfway))
    torch.testing.assert_close(restarted.state_dict(), model.state_dict())


def test_a_resume_gives_blocks_that_are_kept_in_fp32_their_saved_bits(tmp_path):
    def start(**changes):
        model = build_swapped_model("mixtral", takagi=None).bfloat16()
        for layer in model.model.layers:
            layer.mlp.float()
            layer.mlp.register_forward_pre_hook(lambda _, args: args[0].float())
            layer.mlp.register_forward_hook(lambda _, args, output: output.bfloat16())
        return model, prepare_trainer(
            trainer(model, tmp_path, split_into_rows(make_batch()), learning_rate=1e-5, **changes)
        )

    (trained, first), (resumed, second) = start(save_strategy="steps", save_steps=1), start()
    first.train()
    second._load_from_checkpoint(str(tmp_path / "checkpoint-1"))
    experts = trained.model.layers[0].mlp.experts.down_proj
    assert not torch.equal(experts, experts.bfloat16().float())
    torch.testing.assert_close(resumed.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_a_prepared_trainer_loads_the_best_model_completely(tmp_path):
    swap_routers(model := build_small_model("mixtral"), takagi=make_takagi(), bias_rate=0.01)
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}  # the first
    every_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    prepare_trainer(trainer(model, tmp_path, split_into_rows(make_batch()), max_steps=2, **best, **every_step)).train()
    expected = from_pretrained(AutoModelForCausalLM, tmp_path / "checkpoint-1").state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("model_type", ["mixtral", "phimoe"])  # PhiMoE's router cannot be swapped
def test_a_model_with_only_the_fused_experts_trains_evaluates_and_resumes(model_type, tmp_path):
    def train_model(checkpoint=None, **changes):
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, **COMMON | LOCAL | {"num_experts_per_tok": 2})
        model = AutoModelForCausalLM.from_config(config, experts_implementation="moe_fused")
        run = prepare_trainer(trainer(model, tmp_path, split_into_rows(make_batch()), max_steps=2, **changes))
        run.train(resume_from_checkpoint=checkpoint)
        assert not [name for name in run.evaluate() if "router" in name or "task_loss" in name]
        return model.state_dict()

    expected = train_model(save_strategy="steps", save_steps=1)
    torch.testing.assert_close(train_model(str(tmp_path / "checkpoint-1")), expected)


def test_fused_experts_do_not_hide_settings_whose_routers_are_missing(tmp_path):
    build_swapped_model().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moe_fused")
    with pytest.raises(ValueError, match=r"huggingface\.from_pretrained"):
        prepare_trainer(trainer(model, tmp_path, split_into_rows(make_batch())))
