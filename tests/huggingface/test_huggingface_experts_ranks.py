"""The fused experts on two ranks, under FSDP2 and transformers' expert parallelism, match the original on one."""

import datetime
import sys

import torch
import torch.distributed as dist
from huggingface_models import assert_same_gradients, collect_gradients, make_batch
from integration_helpers import run_on_two_ranks
from more_models import build_any_model, nan_in_unwritten_rows
from original_routers import skip_on_older_transformers
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from moe_fused.integrations.huggingface import swap_routers

BATCHES = [make_batch(), make_batch(lengths=(3, 6), seed=1)]
LAYOUTS = [
    {"fsdp_size": 2, "ep_size": 2, "ep_implementation": "all_to_all"},  # each rank has a batch of its own
    {"tp_size": 2, "tp_plan": {}, "ep_size": 2, "ep_implementation": "all_to_all"},
    {"tp_size": 2, "tp_plan": {}, "ep_size": 2, "ep_implementation": "all_reduce"},  # sends ids past the last expert
]


def compute_full_gradients(model, batches):
    for inputs in batches:
        (model(**inputs).loss / len(batches)).backward()
    return {name: getattr(grad, "full_tensor", grad.clone)() for name, grad in collect_gradients(model).items()}


def check_fsdp2(model_type, rank):
    model = build_any_model(model_type, experts_implementation="moe_fused")
    for module in (*model.model.layers, model):
        fully_shard(module)
    swap_routers(model)  # of sharded routers
    expected = compute_full_gradients(build_any_model(model_type, experts_implementation="eager"), BATCHES)
    assert_same_gradients(compute_full_gradients(model, [BATCHES[rank]]), expected)


def check_expert_parallelism(model_type, layout, swap, rank, directory):
    original = build_any_model(model_type, experts_implementation="eager").eval()
    settings = {"experts_implementation": "moe_fused", "distributed_config": DistributedConfig(**layout)}
    model = AutoModelForCausalLM.from_pretrained(f"{directory}/{model_type}", **settings)
    experts = model.model.layers[0].mlp.experts
    assert (experts.num_experts, experts._is_expert_parallel) == (6, True)
    if swap:
        swap_routers(model)
    own = [BATCHES[rank]] if "fsdp_size" in layout else BATCHES
    with nan_in_unwritten_rows():
        assert_same_gradients(compute_full_gradients(model, own), compute_full_gradients(original, BATCHES))
        prompt = {"input_ids": own[0]["input_ids"][:1, :3], "max_new_tokens": 2}
        assert torch.equal(model.generate(**prompt), original.generate(**prompt))


def run_worker(rank, directory):
    timeout = datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", f"file://{directory}/store", timeout, rank=rank, world_size=2)
    for model_type in ("qwen3_moe", "gpt_oss"):
        check_fsdp2(model_type, rank)
        for layout in LAYOUTS:
            check_expert_parallelism(model_type, layout, model_type == "qwen3_moe", rank, directory)
    dist.barrier()
    dist.destroy_process_group()


def test_fsdp2_and_expert_parallelism_give_the_original_gradients_and_tokens(tmp_path):
    if not hasattr(DistributedConfig, "ep_implementation"):
        skip_on_older_transformers("DistributedConfig.ep_implementation")
    for model_type in ("qwen3_moe", "gpt_oss"):
        build_any_model(model_type).save_pretrained(tmp_path / model_type)
    assert run_on_two_ranks(__file__, tmp_path) == [0, 0]


if __name__ == "__main__":
    run_worker(int(sys.argv[1]), sys.argv[2])
