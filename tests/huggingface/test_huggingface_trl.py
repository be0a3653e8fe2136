"""`prepare_trainer` gives every trainer the routers' losses, and its reference model the policy's routing."""

import pytest
import torch
from huggingface_models import EXPERTS, assert_same_gradients, build_small_model, make_batch
from swapped_models import load_model
from trainer_runs import (
    LOSSES,
    StepRecorder,
    add_lora,
    build_trainer,
    compute_active_logits,
    compute_expected_step,
    compute_reference_loss,
    compute_token_fractions,
    get_backbone,
    load_saved_model,
    make_lora_config,
)
from transformers import Trainer, TrainerCallback

from moe_fused import FisherRao, neutral_basis, track
from moe_fused.integrations.huggingface import aux_loss, load_adapter, prepare_trainer, swap_routers

pytestmark = [pytest.mark.needs("trl"), pytest.mark.filterwarnings("ignore::FutureWarning")]

VARIANTS = ["Trainer", "SFT", "DPO", "KTO", "GRPO"]
PACKING = {"packing": True, "max_length": 14, "pad_to_multiple_of": 32}


def build_run(kind, directory, swap, with_lora=False, **changes):
    model = load_saved_model(directory, router_aux_loss_coef=0.0)
    if swap:
        swap_routers(model, **LOSSES)
    if with_lora:
        model = add_lora(model)
    trainer = build_trainer(kind, model, directory, **changes)
    return prepare_trainer(trainer) if swap else trainer


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {"checkpointing": "plain"}) for kind in VARIANTS),
        *((kind, {"with_lora": True, "checkpointing": "reentrant"}) for kind in VARIANTS),
        ("SFT", PACKING),
        ("SFT", PACKING | {"with_lora": True, "checkpointing": "plain"}),
        ("SFT", PACKING | {"label_smoothing_factor": 0.1}),  # the model is not given the labels
        ("SFT", {"gradient_accumulation_steps": 7}),  # the data end after four
        ("Trainer", {"label_smoothing_factor": 0.1}),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value),
)
def test_the_gates_gradient_is_the_original_one_plus_the_losses(kind, settings, tmp_path):
    step_recorder = StepRecorder(trainer := build_run(kind, tmp_path, True, **settings))
    loss = trainer.train().training_loss
    uses_output_loss = kind == "Trainer" and "label_smoothing_factor" not in settings
    shares = compute_token_fractions(step_recorder.passes) if uses_output_loss else None
    expected_loss, expected = compute_expected_step(
        original := build_run(kind, tmp_path, False, **settings), step_recorder.passes, shares
    )
    assert len(step_recorder.passes) > 1
    assert_same_gradients(step_recorder.gradients, expected)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert trainer.state.log_history[0]["task_loss"] == pytest.approx(original.state.log_history[0]["loss"], abs=1e-5)


@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize("kind", VARIANTS)
def test_evaluation_includes_the_loss_of_the_policys_scored_pass(kind, with_lora, tmp_path):
    def evaluate(swap):
        trainer = build_run(kind, tmp_path, swap, with_lora, per_device_eval_batch_size=16)
        if with_lora:  # so that the reference's passes give another loss
            for layer in get_backbone(trainer.model).layers:
                layer.mlp.gate.original_module.weight.data *= 2
        captured = []
        get_backbone(trainer.model).register_forward_pre_hook(lambda *call: captured.append(call[2]), with_kwargs=True)
        return trainer.evaluate(), captured

    (actual, _), (original, captured) = evaluate(True), evaluate(False)
    scored = captured[{"KTO": 1, "GRPO": -1}.get(kind, 0)]
    expected = compute_reference_loss(
        compute_active_logits(build_small_model(), {name: scored[name] for name in ("input_ids", "attention_mask")})
    )
    assert actual["eval_router/aux_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert actual["eval_task_loss"] == pytest.approx(original["eval_loss"], abs=1e-6)
    assert actual["eval_loss"] == pytest.approx(original["eval_loss"] + expected.item(), rel=1e-5)


@pytest.mark.parametrize("adds", [True, False])
def test_a_compute_loss_that_adds_or_only_reads_aux_loss_gets_it_once(adds, tmp_path):
    class Custom(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            task = model(**inputs, num_items_in_batch=num_items_in_batch).loss
            return task + (aux_loss(model) / 2 if adds else 0 * aux_loss(model).detach())

    model = load_saved_model(tmp_path, router_aux_loss_coef=0.0)
    swap_routers(model, **LOSSES)
    trainer = build_trainer("Trainer", model, tmp_path)
    trainer.__class__ = Custom
    step_recorder = StepRecorder(prepare_trainer(prepare_trainer(trainer)))
    trainer.train()
    original = build_run("Trainer", tmp_path, False)
    expected_loss, expected_gradients = compute_expected_step(original, step_recorder.passes)
    assert_same_gradients(step_recorder.gradients, expected_gradients)
    logs, task_loss = trainer.state.log_history[0], original.state.log_history[0]["loss"]
    assert (logs["loss"], logs["task_loss"]) == pytest.approx((expected_loss, task_loss), rel=1e-5)


def test_the_error_for_a_forgotten_loss_names_prepare_trainer(tmp_path):
    swap_routers(model := load_saved_model(tmp_path), **LOSSES)
    with pytest.raises(RuntimeError, match=r"prepare_trainer\(trainer\)"):
        build_trainer("SFT", model, tmp_path).train()


def test_routers_swapped_after_the_trainer_was_built_replace_its_original_loss(tmp_path):
    trainer = build_trainer("SFT", load_saved_model(tmp_path / "late", router_aux_loss_coef=1.0), tmp_path)
    swap_routers(trainer.model, **LOSSES)
    assert prepare_trainer(trainer).train().training_loss == build_run("SFT", tmp_path, True).train().training_loss


def test_what_cannot_be_prepared_is_rejected(tmp_path):
    with pytest.raises(TypeError, match="trainer must be a Trainer"):
        prepare_trainer(build_small_model())
    with pytest.raises(ValueError, match="has been through swap_routers"):
        prepare_trainer(build_trainer("Trainer", build_small_model(), tmp_path))
    with pytest.raises(ValueError, match=r"router_aux_loss_coef=0\.1 enables the original balance loss"):
        build_run("SFT", tmp_path, True, router_aux_loss_coef=0.1)


def build_rerouted_model(directory, method):
    """It routes differently from the checkpoint that it came from."""
    model = load_saved_model(directory)
    if method == "projection":
        swap_routers(model, fisher=FisherRao(neutral_basis(EXPERTS, 4), learn=True))
    else:
        swap_routers(model, bias_rate=0.01)
    for layer in model.model.layers:
        gate = layer.mlp.gate
        (gate.balancer.bias if gate.fisher is None else gate.fisher.turn).data.normal_(std=0.1)
    return model


def save_rerouted_base(directory, method):
    """An adapter needs a base that is on disk."""
    build_rerouted_model(directory, method).save_pretrained(directory / "base")
    return load_model(directory / "base")


def measure_first_divergence(trainer):
    """How far the policy is from the reference in the first step: DPO's rewards, or GRPO's KL."""
    trainer.train()
    logs = trainer.state.log_history[0]
    return abs(logs["kl"]) if "kl" in logs else abs(logs["rewards/chosen"]) + abs(logs["rewards/rejected"])


@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize("method", ["bias", "projection"])
@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_the_first_step_has_no_reward_and_no_kl(kind, method, with_lora, tmp_path):
    if with_lora:
        policy, settings = (
            save_rerouted_base(tmp_path, method),
            {"trainer_options": {"peft_config": make_lora_config(modules_to_save=["gate"])}},
        )
    else:
        policy, settings = build_rerouted_model(tmp_path, method), {"sync_ref_model": True, "ref_model_sync_steps": 1}
    assert measure_first_divergence(prepare_trainer(build_trainer(kind, policy, tmp_path, **settings))) < 1e-7


def test_without_prepare_trainer_the_reference_lacks_the_bias(tmp_path):
    track(policy := build_rerouted_model(tmp_path, "bias"))
    assert measure_first_divergence(build_trainer("DPO", policy, tmp_path)) > 1e-3


def test_the_reference_of_a_trained_adapter_has_that_adapters_bias(tmp_path):
    trained = add_lora(save_rerouted_base(tmp_path, "bias"))
    prepare_trainer(build_trainer("SFT", trained, tmp_path, max_steps=4)).train()
    trained.save_pretrained(tmp_path / "adapter")
    policy = load_adapter(load_model(tmp_path / "base"), tmp_path / "adapter", is_trainable=True)
    assert measure_first_divergence(prepare_trainer(build_trainer("DPO", policy, tmp_path))) < 1e-7


def test_a_reference_with_routing_of_its_own_keeps_it(tmp_path):
    reference = build_rerouted_model(tmp_path / "other", "bias").eval()
    expected = reference(**make_batch()).logits
    prepare_trainer(
        build_trainer(
            "DPO", build_rerouted_model(tmp_path, "projection"), tmp_path, trainer_options={"ref_model": reference}
        )
    )
    assert torch.equal(reference(**make_batch()).logits, expected)


def test_log_probabilities_precomputed_without_the_policys_routing_are_rejected(tmp_path):
    policy, options = build_rerouted_model(tmp_path, "bias"), {"ref_model": load_saved_model(tmp_path)}
    with pytest.raises(ValueError, match="precomputed by a model without the policy's projection or bias"):
        prepare_trainer(build_trainer("DPO", policy, tmp_path, trainer_options=options, precompute_ref_log_probs=True))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "glm4_moe"])  # an added bias, and the model's own
@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_sync_ref_model_mixes_the_policys_bias_into_the_reference(kind, model_type, tmp_path):
    name = swap_routers(policy := load_saved_model(tmp_path, model_type), bias_rate=0.001)[0]
    key = f"{name}.{'balancer.bias' if model_type == 'qwen3_moe' else 'e_score_correction_bias'}"
    biases = [policy.state_dict()[key].clone()]

    class RecordBias(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            biases.append(policy.state_dict()[key].clone())

    sync = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.25}
    trainer = prepare_trainer(build_trainer(kind, policy, tmp_path, max_steps=3, **sync))
    trainer.add_callback(RecordBias())
    trainer.train()
    assert not torch.equal(biases[0], biases[2])
    torch.testing.assert_close(trainer.ref_model.state_dict()[key], 0.75 * biases[0] + 0.25 * biases[2])


def test_sync_ref_model_is_rejected_for_a_reference_with_routing_of_its_own(tmp_path):
    options = {"ref_model": build_rerouted_model(tmp_path / "other", "bias")}
    policy = build_rerouted_model(tmp_path, "bias")
    with pytest.raises(ValueError, match="sync_ref_model=True cannot synchronize"):
        prepare_trainer(build_trainer("DPO", policy, tmp_path, trainer_options=options, sync_ref_model=True))
