"""A swapped model on two ranks trains as it does in one process."""

import copy
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from huggingface_models import (
    CHECKPOINTING,
    assert_same_gradients,
    build_small_model,
    collect_gradients,
    make_batch,
    make_takagi,
)
from integration_helpers import run_on_two_ranks
from swapped_models import build_swapped_model, drop_labels, enable_checkpointing, make_fisher
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from trainer_runs import (
    LOSSES,
    StepRecorder,
    build_trainer,
    compute_expected_step,
    compute_reference_logs,
    compute_token_fractions,
    extract_router_logs,
    load_saved_model,
    make_lora_config,
)

from moe_fused import track
from moe_fused.integrations.huggingface import aux_loss, calibrated_fisher, prepare_trainer, swap_routers


def shard_model(model):
    for module in (*model.model.layers, model):
        fully_shard(module)
    return model


def train_and_get_state(model_type, wrap, batches, reentrant=False):
    model = build_small_model(model_type)
    swap_routers(model, takagi=make_takagi(), bias_rate=0.01)
    getattr(model, f"{CHECKPOINTING}_enable")({"use_reentrant": reentrant})
    wrapped = wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    track(wrapped, optimizer)
    for _ in range(2):
        for inputs in batches:
            (wrapped(**inputs).loss / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: getattr(value, "full_tensor", value.clone)() for name, value in model.state_dict().items()}


def check_loss_group(rank):
    """Pooled, two ranks' batches give the loss and gradient of one batch that holds both."""
    batches = [make_batch(), make_batch(lengths=(3, 6), seed=1)]
    standalone, model = build_small_model(), build_small_model()
    swap_routers(standalone, **LOSSES)
    swap_routers(model, **LOSSES, loss_group=dist.group.WORLD)
    model = DistributedDataParallel(enable_checkpointing(copy.deepcopy(model), "plain"))
    if rank == 0:
        with torch.no_grad():  # a pass that the other rank does not take
            model.module(**make_batch())
    both = {name: torch.cat([each[name] for each in batches]) for name in batches[0]}
    losses = [
        0 * each(**drop_labels(inputs)).logits.sum() + aux_loss(each)
        for each, inputs in ((standalone, both), (model, batches[rank]))
    ]
    torch.testing.assert_close(*losses)
    torch.autograd.backward(losses)
    assert_same_gradients(collect_gradients(model.module), collect_gradients(standalone))
    assert "loss_group" not in model.module.config.moe_fused


def check_calibration(rank):
    """Every rank gets the bases that one process fits to both ranks' batches, also if its own are too few."""
    model, own_group = build_small_model(), dist.new_subgroups(1)[0]
    first, second = make_batch(), make_batch(lengths=(3,), seed=1)
    for shards in ([first], [second]), ([first], []):
        actual = calibrated_fisher(model, shards[rank], 5)
        expected = calibrated_fisher(model, shards[0] + shards[1], 5, group=own_group)
        for name, fisher in expected.items():
            torch.testing.assert_close(actual[name].basis @ actual[name].basis.T, fisher.basis @ fisher.basis.T)
    with pytest.raises(ValueError, match="span 3 dimensions"):
        calibrated_fisher(model, [second], 5)
    model.model.layers[rank] = torch.nn.Identity()
    with pytest.raises(ValueError, match="Pass the data-parallel process group"):
        calibrated_fisher(model, [], 5)


def check_sharded_reference(directory):
    """Under FSDP, TRL has sharded its reference before `prepare_trainer` sees it."""
    policy = build_swapped_model(fisher=make_fisher(), bias_rate=0.1)
    policy.model.layers[0].mlp.gate.balancer.bias.normal_()
    trainer = build_trainer("Trainer", policy, directory, ddp_backend="gloo")
    trainer.ref_model = shard_model(build_small_model().requires_grad_(False).eval())
    prepare_trainer(trainer)
    with torch.no_grad():
        assert torch.equal(trainer.ref_model(**make_batch()).logits, policy(**make_batch()).logits)


def check_trainer(kind, with_lora, directory):
    def trainer(swap):
        model = load_saved_model(directory, router_aux_loss_coef=0.0)
        if swap:
            swap_routers(model, **LOSSES)
        options = {"peft_config": make_lora_config(modules_to_save=["gate"])} if with_lora else {}
        settings = {"ddp_backend": "gloo", "ddp_find_unused_parameters": False, "checkpointing": "plain"}
        return build_trainer(kind, model, directory, trainer_options=options, **settings)

    step_recorder = StepRecorder(prepared := prepare_trainer(trainer(swap=True)))
    loss = prepared.train().training_loss
    assert prepared.accelerator.num_processes == 2
    dist.all_gather_object(by_rank := [None, None], step_recorder.passes)
    passes = [inputs for each in by_rank for inputs in each]
    shares = compute_token_fractions(passes) if kind == "Trainer" else None
    expected_loss, expected = compute_expected_step(original := trainer(swap=False), passes, shares)
    assert_same_gradients(step_recorder.gradients, expected)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert prepared.state.log_history[0]["task_loss"] == pytest.approx(original.state.log_history[0]["loss"], abs=1e-5)
    if kind == "Trainer":  # 8 rows in two batches of 3 per rank, so the last ones are padded with duplicates
        original.model.load_state_dict(prepared.model.state_dict())
        for each in (prepared, original):
            each.args.per_device_eval_batch_size = 3
        assert prepared.evaluate()["eval_task_loss"] == pytest.approx(original.evaluate()["eval_loss"], rel=1e-5)
    assert extract_router_logs(prepared.state.log_history[0]) == pytest.approx(
        compute_reference_logs(passes, True), rel=1e-4
    )


def run_rank(rank, directory):
    batches = [make_batch(), make_batch(lengths=(3, 6), seed=1)]
    standalone = {name: train_and_get_state(name, lambda model: model, batches) for name in ("qwen3_moe", "glm4_moe")}
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    for name, expected in standalone.items():
        assert expected["model.layers.0.mlp.gate.takagi.steps"] == 2
        torch.testing.assert_close(train_and_get_state(name, DistributedDataParallel, [batches[rank]]), expected)
        torch.testing.assert_close(train_and_get_state(name, shard_model, [batches[rank]], reentrant=True), expected)
    check_loss_group(rank)
    check_calibration(rank)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")  # for accelerate
    check_sharded_reference(directory)
    for kind, with_lora in [("Trainer", False), ("SFT", False), ("DPO", True), ("KTO", False), ("GRPO", True)]:
        check_trainer(kind, with_lora, Path(directory))
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.needs("trl", "peft")
def test_ddp_fsdp2_and_the_trainers_give_the_weights_state_and_logs_of_one_process(tmp_path):
    load_saved_model(tmp_path, router_aux_loss_coef=0.0)
    assert run_on_two_ranks(__file__, tmp_path) == [0, 0]


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
