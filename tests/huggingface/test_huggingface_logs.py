"""A prepared trainer logs the routers' load."""

import pytest
import torch
from huggingface_models import build_small_model, make_batch, make_takagi
from torch.utils._python_dispatch import TorchDispatchMode
from trainer_runs import LOSSES, StepRecorder, build_trainer, compute_reference_logs, extract_router_logs

from moe_fused.integrations.huggingface import prepare_trainer, swap_routers

pytestmark = [pytest.mark.needs("trl"), pytest.mark.filterwarnings("ignore::FutureWarning")]


def build_prepared_trainer(kind, directory, options, **changes):
    swap_routers(model := build_small_model(), **options)
    return prepare_trainer(build_trainer(kind, model, directory, learning_rate=0.0, **changes))


@pytest.mark.needs("tensorboard")
@pytest.mark.parametrize(("kind", "options"), [("Trainer", {}), ("SFT", LOSSES)], ids=["plain swap", "losses"])
def test_each_log_covers_the_micro_batches_since_the_last_and_evaluation_apart(kind, options, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    schedule = {"max_steps": 3, "logging_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    trainer = build_prepared_trainer(
        kind, tmp_path, options, checkpointing="reentrant", report_to="tensorboard", **schedule
    )
    step_recorder = StepRecorder(trainer)
    trainer.train()
    history = trainer.state.log_history
    training = [logs for entry in history if (logs := extract_router_logs(entry))]
    expected = [
        compute_reference_logs(passes, bool(options)) for passes in (step_recorder.passes[:4], step_recorder.passes[4:])
    ]
    assert training == [pytest.approx(logs, rel=1e-4) for logs in expected]  # the second is in the closing summary
    evaluation = [logs for entry in history if (logs := extract_router_logs(entry, "eval_"))]
    batches = [{name: each[name] for name in ("input_ids", "attention_mask")} for each in trainer.get_eval_dataloader()]
    assert evaluation == [pytest.approx(compute_reference_logs(batches, bool(options)), rel=1e-4)] * 3
    assert extract_router_logs(trainer.predict(trainer.eval_dataset).metrics, "test_") == pytest.approx(evaluation[0])

    (events,) = {file.parent for file in tmp_path.rglob("events.*")}
    board = EventAccumulator(str(events)).Reload()
    for prefix, logs in (("train", training[0]), ("eval", evaluation[0])):
        assert {name: board.Scalars(f"{prefix}/router/{name}")[0].value for name in logs} == pytest.approx(logs)


def test_logging_changes_nothing_in_a_plain_swaps_training(tmp_path):
    original, swapped = build_trainer("SFT", build_small_model(), tmp_path), build_prepared_trainer("SFT", tmp_path, {})
    assert swapped.aux_loss_enabled
    step_recorders = StepRecorder(original), StepRecorder(swapped)
    assert swapped.train().training_loss == pytest.approx(original.train().training_loss)
    torch.testing.assert_close(*(step_recorder.gradients for step_recorder in step_recorders))


def test_takagis_loss_is_logged(tmp_path):
    logs = extract_router_logs(
        build_prepared_trainer("Trainer", tmp_path, {"takagi": make_takagi(), "balance_weight": 0.0}).evaluate(),
        "eval_",
    )
    assert logs["aux_loss"] == pytest.approx(make_takagi().weight * 2 * logs["takagi_mean"], rel=1e-5)
    assert logs["takagi_max"] > logs["takagi_mean"] > 0


class SyncCounter(TorchDispatchMode):
    """Counts the operations whose result, or its shape, a GPU would have to send to the host."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags))
        return function(*args, **kwargs or {})


def test_a_step_that_is_not_logged_does_not_synchronize(tmp_path):
    def count_syncs(prepare):
        swap_routers(model := build_small_model(), **LOSSES)
        trainer = prepare(build_trainer("Trainer", model, tmp_path))
        trainer.current_gradient_accumulation_steps = 1
        with SyncCounter() as mode:
            trainer.training_step(model, make_batch())
        return mode.count

    assert count_syncs(prepare_trainer) == count_syncs(lambda trainer: trainer)


def test_the_task_loss_is_the_original_models_loss_in_every_log(tmp_path):
    """8 rows make steps of three micro-batches and of one, and a last evaluation batch of 2 rows."""
    schedule = {"max_steps": 5, "logging_steps": 2, "gradient_accumulation_steps": 3, "per_device_eval_batch_size": 3}
    trainer = build_prepared_trainer("Trainer", tmp_path, {"takagi": make_takagi()}, **schedule)
    original = build_trainer("Trainer", build_small_model(), tmp_path, learning_rate=0.0, **schedule)
    for each in (trainer, original):
        each.train()
        each.evaluate()
    prefixes = ["", "", "train_", "eval_"]
    for prefix, actual, expected in zip(prefixes, trainer.state.log_history, original.state.log_history, strict=True):
        assert actual[f"{prefix}task_loss"] == pytest.approx(expected[f"{prefix}loss"], rel=1e-5)
        assert actual[f"{prefix}loss"] > actual[f"{prefix}task_loss"] + 1


def test_a_micro_batch_with_a_nan_loss_is_left_out_of_the_task_loss(tmp_path):
    trainer, inputs = build_prepared_trainer("Trainer", tmp_path, LOSSES), make_batch()
    trainer.current_gradient_accumulation_steps = 1
    trainer.training_step(trainer.model, inputs)
    assert trainer.training_step(trainer.model, inputs | {"labels": torch.full((2, 7), -100)}).isnan()
    trainer.log(logs := {"loss": 0.0})
    assert logs["task_loss"] == pytest.approx(build_small_model()(**inputs).loss.item(), rel=1e-5)
