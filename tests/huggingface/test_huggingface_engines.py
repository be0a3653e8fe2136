"""`Trainer` on two ranks under FSDP2 and DeepSpeed trains and resumes as it does in one process."""

import functools
import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from huggingface_models import build_small_model, make_batch, make_takagi
from integration_helpers import run_on_two_ranks
from swapped_models import make_fisher
from trainer_runs import build_sequential_trainer, extract_router_logs, split_into_rows

from moe_fused.integrations.huggingface import prepare_trainer, swap_routers

# GLM-4 has a bias of its own, and Qwen3 gets one.
RUNS = [("fsdp2", "qwen3_moe"), ("fsdp2", "glm4_moe"), ("zero2", "glm4_moe"), ("zero3", "qwen3_moe")]

pytestmark = pytest.mark.needs("accelerate")


def get_engine_settings(engine):
    if engine is None:
        return {"gradient_accumulation_steps": 2}
    if engine == "fsdp2":
        return {"fsdp": True, "fsdp_config": {"version": 2}}
    zero = {"stage": int(engine[-1]), "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    zero |= {"allgather_bucket_size": 1000, "stage3_gather_16bit_weights_on_model_save": True}
    config = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": 0.0, "zero_optimization": zero}
    return {"deepspeed": config}


def run_training(model_type, engine, directory, resume_from=None):
    """Three steps of two batches. Returns the routers' buffers, and the loss and the load of the last step."""
    swap_routers(model := build_small_model(model_type), fisher=make_fisher(), takagi=make_takagi(), bias_rate=0.01)
    dataset = split_into_rows(*(make_batch(lengths=(7, 2 + seed % 5), seed=seed) for seed in range(6)))
    settings = {"max_steps": 3, "optim": "adamw_torch", "save_strategy": "steps", "save_steps": 2, "logging_steps": 1}
    settings |= {"use_cpu": engine is None, "adam_epsilon": 1e-2} | get_engine_settings(engine)
    trainer = prepare_trainer(build_sequential_trainer(model, directory, dataset, **settings))
    trainer.train(resume_from_checkpoint=resume_from)
    assert (trainer.is_fsdp_enabled, trainer.is_deepspeed_enabled) == (engine == "fsdp2", engine in ("zero2", "zero3"))
    assert hasattr(model.model.layers[0].mlp.gate.weight, "device_mesh") == (engine == "fsdp2")
    last = trainer.state.log_history[-2]
    state = {name: buffer.clone() for name, buffer in model.named_buffers() if ".gate." in name}
    return state, extract_router_logs(last) | {"loss": last["loss"]}


def run_rank(rank, directory):
    from accelerate import DistributedType, PartialState

    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(DS_ACCELERATOR="cpu", ACCELERATE_TORCH_DEVICE="cpu")
    results = {}
    for engine, model_type in RUNS:
        if engine != "fsdp2":
            if not importlib.util.find_spec("deepspeed"):
                continue
            import deepspeed

            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # keeps to gloo, and compiles no C++
        # accelerate offers its engines only where it sees an accelerator, and notes its choice in the environment.
        kind = DistributedType.MULTI_GPU if engine == "fsdp2" else DistributedType.MULTI_CPU
        with (
            mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", kind)),
            mock.patch.dict(os.environ),
        ):
            run = directory / engine / model_type
            uninterrupted = run_training(model_type, engine, run)
            results[engine, model_type] = (
                uninterrupted,
                run_training(model_type, engine, run, str(run / "checkpoint-2")),
            )
    torch.save(results, directory / f"rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    assert run_on_two_ranks(__file__, directory) == [0, 0]
    return [torch.load(directory / f"rank{rank}.pt", weights_only=True) for rank in range(2)]


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return functools.cache(lambda model_type: run_training(model_type, None, tmp_path_factory.mktemp(model_type)))


@pytest.mark.parametrize(("engine", "model_type"), RUNS)
def test_two_ranks_train_as_one_process_and_resume_with_the_same_bits(engine, model_type, ranks, one_process):
    if (engine, model_type) not in ranks[0]:
        pytest.skip("needs deepspeed")
    (uninterrupted, resumed), second = (results[engine, model_type] for results in ranks)
    assert uninterrupted[0]["model.layers.0.mlp.gate.takagi.steps"] == 3
    torch.testing.assert_close(uninterrupted, one_process(model_type), rtol=1e-4, atol=1e-6)
    torch.testing.assert_close((resumed, *second), (uninterrupted,) * 3, rtol=0, atol=0)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
