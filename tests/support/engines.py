"""Training in bf16 under the engines that step copies of the weights, for two_ranks.py to run on two CPU ranks.

Each run takes steps of two micro-batches, beside a second model under the same engine whose optimizer never steps.
"""

import contextlib
import copy
import importlib.util
import os
from unittest import mock

import torch
import torch.distributed as dist
from small_moe import EXPERTS, HIDDEN, batch, make_router
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from moe_fused import BiasBalancer, Router, route, track

STEPS, RATE = 2, 2**-10


class Layer(nn.Module):
    """The three modules, used with `route`."""

    def __init__(self, router):
        super().__init__()
        self.gate = nn.Linear(HIDDEN, EXPERTS)
        self.fisher, self.takagi, self.balancer = copy.deepcopy([router.fisher, router.takagi, router.balancer])

    def forward(self, hidden):
        logits = self.gate(hidden).float()
        return route(logits, 2, fisher=self.fisher, takagi=self.takagi, bias=self.balancer, return_probs=True)


class Model(nn.Module):
    def __init__(self, router):
        super().__init__()
        self.embed, self.router, self.layer = nn.Linear(HIDDEN, HIDDEN), router, Layer(router)
        self.passes = {"router": [], "layer": []}

    def forward(self, inputs):
        hidden, loss = self.embed(inputs), 0
        for name, passes in self.passes.items():
            out = getattr(self, name)(hidden)
            passes.append((out.indices, out.probs.detach()))
            loss = loss + out.weights.square().mean() + out.aux_loss
        return loss


def make_model():
    """In bf16 a bias of 5 ± 0.02 would be all but constant."""
    torch.manual_seed(0)
    router = make_router(bias=BiasBalancer(EXPERTS, RATE), return_probs=True)
    router.balancer.bias.uniform_(4.98, 5.02)
    router.takagi.ema.uniform_(0, 2 / EXPERTS**2)
    router.takagi.steps += 1001
    return Model(router)


def state_of(model):
    layers = {"router": model.router, "layer": model.layer}
    return {
        name: {key.split(".")[-1]: buffer.clone() for key, buffer in layer.named_buffers() if buffer.numel()}
        for name, layer in layers.items()
    }


def micro_batch(number):
    return batch(2 * number + dist.get_rank(), 10 + 3 * dist.get_rank()).bfloat16()


def train(prepare):
    """`prepare(model)` gives the engine's forward pass, backward pass and step."""
    model, bystander = make_model(), make_model()
    (forward, backward, step), (other_forward, other_backward, _) = prepare(model), prepare(bystander)
    other_backward(other_forward(micro_batch(0)))
    for number in range(2 * STEPS):
        backward(forward(micro_batch(number)))
        step(number % 2 == 1)
    passes, state = copy.deepcopy(model.passes), state_of(model)
    forward(micro_batch(0))
    moved = not torch.allclose(model.passes["router"][-1][1], passes["router"][0][1], atol=1e-2)
    return {"state": state, "bystander": state_of(bystander), "passes": passes, "weights moved": moved}


def stepping(optimizer, zero_grad):
    def step(is_due):
        if is_due:
            optimizer.step()
            zero_grad()

    return step


def fsdp1(how):
    def prepare(model):
        if "compiled" in how:
            model.router.compile(backend="aot_eager", fullgraph=True)
        wrapped = FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([Router, nn.Linear]) if "nested" in how else None,
            mixed_precision=MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16),  # as accelerate sets it
            use_orig_params="original" in how,
            device_id=torch.device("cpu"),
        )
        if "saved first" in how:
            wrapped.load_state_dict(wrapped.state_dict())
        optimizer = torch.optim.AdamW(wrapped.parameters(), 0.05)
        track(wrapped, optimizer)
        return wrapped, torch.Tensor.backward, stepping(optimizer, optimizer.zero_grad)

    return train(prepare)


def deepspeed_zero(stage):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # keeps to gloo, and compiles no C++

    def prepare(model):
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 2,
            "bf16": {"enabled": True},
            "data_types": {"buffer_dtype": "bf16"},
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
        }
        config["zero_optimization"] |= {"stage3_param_persistence_threshold": 0, "sub_group_size": 50}
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        track(engine, optimizer)
        return engine, engine.backward, lambda is_due: engine.step()

    return train(prepare)


@contextlib.contextmanager
def cpu_in_place_of_cuda():
    """Megatron's optimizers ask for CUDA by name, though nothing that they do here needs it."""
    type_of = torch.Tensor.type

    def on_cpu(make):
        return lambda *args, **kwargs: make(*args, **kwargs | {"device": "cpu"})

    def cuda_type(tensor, *dtype):
        return type_of(tensor, *dtype) if dtype else type_of(tensor).replace("torch.", "torch.cuda.")

    with (
        mock.patch("torch.cuda.current_device", lambda: "cpu"),
        mock.patch("torch.cuda.current_stream", torch.cpu.current_stream),
        mock.patch("torch.tensor", on_cpu(torch.tensor)),
        mock.patch("torch.zeros", on_cpu(torch.zeros)),
        mock.patch("torch.Tensor.type", cuda_type),
    ):
        yield


def megatron(how):
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron_routers import make_config

    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel()
    sharded = {"use_distributed_optimizer": how == "distributed"}

    def prepare(model):
        wrapped = DistributedDataParallel(make_config(), DistributedDataParallelConfig(**sharded), model.bfloat16())
        config = OptimizerConfig(lr=0.05, bf16=True, params_dtype=torch.bfloat16, clip_grad=0.0, **sharded)
        optimizer = get_megatron_optimizer(config, [wrapped])
        track(wrapped, optimizer, state_group=parallel_state.get_data_parallel_group())

        def step(is_due):
            if is_due:
                wrapped.finish_grad_sync()
                optimizer.step()
                wrapped.zero_grad_buffer()

        return wrapped, torch.Tensor.backward, step

    with cpu_in_place_of_cuda():
        return train(prepare)


RUNS = [
    *((fsdp1, how) for how in ("flat", "flat, nested, saved first", "original, nested", "original, compiled")),
    *((megatron, how) for how in ("whole", "distributed")),
    *((deepspeed_zero, stage) for stage in (2, 3)),
]
NEEDS = {megatron: ["megatron"], deepspeed_zero: ["deepspeed"], fsdp1: []}
INSTALLED_RUNS = [run for run in RUNS if all(map(importlib.util.find_spec, NEEDS[run[0]]))]
