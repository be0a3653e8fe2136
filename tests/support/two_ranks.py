"""The worker script of test_distributed.py. Each of two ranks records its results, and the tests assert on them."""

import copy
import datetime
import pickle
import sys
from pathlib import Path

import engines
import torch
import torch.distributed as dist
from small_moe import EXPERTS, Model, backward, batch, make_router, sgd, state_of, train
from torch.distributed.checkpoint import state_dict as checkpoints
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, distribute_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from moe_fused import BiasBalancer, QuantileBalancer, Takagi, route, step, track

BACKENDS = ("reference", "triton")
SCOPES = ("batch", "sequence")


def get_local_shard(tensor):
    """Return this rank's shard of five sequences: two for rank 0 and three for rank 1."""
    return tensor.split([2, 3])[dist.get_rank()]


def make_sequences(seed):
    """Five sequences of up to six tokens, one of them all padding."""
    return batch(seed, 5, 6), torch.arange(6) < torch.tensor([6, 2, 0, 5, 6])[:, None]


def gather_tensors(tensors):
    return {name: (x.full_tensor() if isinstance(x, DTensor) else x).detach().clone() for name, x in tensors.items()}


def shard_model(model, mesh=None, **options):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh or init_device_mesh("cpu", (2,)), **options)
    return model


class AuxOnly(Model):
    """The task's loss is a mean over each rank's own tokens, so only the auxiliary losses can match one process."""

    def forward(self, inputs, mask):
        hidden, loss = self.embed(inputs), 0
        for block in self.blocks:
            hidden, aux_loss = block(hidden, mask)
            loss = loss + aux_loss
        return loss + 0 * hidden.sum()


def train_with_loss_group(model, wrapped, select):
    optimizer, losses = sgd(wrapped, 0.5), []
    for seed in range(3):
        optimizer.zero_grad()
        losses.append(wrapped(*map(select, make_sequences(seed))))
        losses[-1].backward()
        optimizer.step()
    grads = {name: param.grad for name, param in model.named_parameters()}
    return torch.stack(losses).detach(), gather_tensors(grads), gather_tensors(model.state_dict())


def run_with_loss_group(engine, scope, backend):
    settings = {"learn": True, "z_weight": 0.01, "balance_scope": scope, "backend": backend}
    model = AuxOnly(layers=2 if backend == "reference" else 1, loss_group=dist.group.WORLD, **settings)
    return train_with_loss_group(
        model, DistributedDataParallel(model) if engine == "ddp" else shard_model(model), get_local_shard
    )


def run_one_rank_without_tokens(backend):
    router = make_router(state_group=dist.group.WORLD, loss_group=dist.group.WORLD, backend=backend)
    out = router(batch(0)[: 24 * dist.get_rank()])
    out.aux_loss.backward()
    step(router)
    return out.aux_loss.detach(), router.weight.grad, state_of(router)


def run_micro_batches(engine, backend="reference"):
    """The learning rate is 0, so only the state changes between steps."""
    model = Model(layers=1, reentrant=False if "checkpointed" in engine else None, backend=backend)
    if "frozen" in engine:
        model.blocks[0].router.requires_grad_(False)
    if "compiled" in engine:
        model.blocks[0].compile(backend="aot_eager", fullgraph=True)
    if "fsdp" in engine:
        wrapped = shard_model(
            model, init_device_mesh("cpu", (2, 1), mesh_dim_names=("a", "b")) if "2d" in engine else None
        )
    else:
        wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD([param for param in model.parameters() if param.requires_grad], 0.0)
    track(wrapped, optimizer)
    optimizer.step()  # as distributed checkpointing does before it loads
    for seed in (0, 2):
        parts = [map(get_local_shard, make_sequences(seed + offset)) for offset in (0, 1)]
        if "forward first" in engine:
            sum(wrapped(*part) for part in parts).backward()
        else:
            for part in parts:
                wrapped(*part).backward()
        optimizer.step()
    return state_of(model)


ENGINES = (
    "ddp",
    "ddp, forward first",
    "ddp, frozen gate",
    "ddp, compiled, frozen gate",
    "fsdp",
    "fsdp, 2d mesh",
    "fsdp, checkpointed",
    "fsdp, compiled",
)


def run_rank_skipping_layer():
    router = make_router(state_group=dist.group.WORLD)
    if dist.get_rank() == 1:
        backward(router, batch(0))
    sgd(router, 0.0).step()
    return state_of(router)


def run_modules_without_gate():
    """The layer has no gate, so the mesh of its other weights identifies the ranks."""
    layer = torch.nn.ModuleDict({"takagi": Takagi(EXPERTS, 1.0)})
    logits = get_local_shard(torch.randn(5, EXPERTS))
    layer["gate"] = fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
    optimizer = sgd(layer)
    route(logits, 2, takagi=layer["takagi"]).aux_loss.backward()
    optimizer.step()
    return state_of(layer["takagi"])


def run_replicated_buffers():
    takagi = distribute_module(Takagi(EXPERTS, 1.0, state_group=dist.group.WORLD), init_device_mesh("cpu", (2,)))
    route(get_local_shard(torch.randn(5, EXPERTS)).requires_grad_(), 2, takagi=takagi).aux_loss.backward()
    step(takagi)
    return gather_tensors(state_of(takagi))


def run_zero_redundancy():
    model = Model()
    wrapped = DistributedDataParallel(model)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.5)
    track(wrapped, optimizer)
    wrapped(*map(get_local_shard, make_sequences(0))).backward()
    optimizer.step()
    return state_of(model)


def run_mixed_precision():
    """Initialize from the meta device, train, and round-trip through a distributed state dict."""

    def build_model():
        with torch.device("meta"):
            model = Model(learn=True)
        shard_model(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)).to_empty(device="cpu")
        for block in model.blocks:
            torch.nn.init.normal_(block.experts, std=0.3)
            block.router.reset_parameters()
        model.embed.reset_parameters()
        return model

    model, other = build_model(), build_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    track(model, optimizer)
    for seed in range(2):
        optimizer.zero_grad()
        model(*map(get_local_shard, make_sequences(seed))).backward()
        optimizer.step()
    checkpoints.set_model_state_dict(other, checkpoints.get_model_state_dict(model))
    return (
        gather_tensors(model.state_dict()),
        gather_tensors(other.state_dict()),
        model.blocks[0].router.fisher.basis.detach(),
    )


def run_unknown_ranks(variant):
    """Pipeline stages, initialized from one seed, without a `state_group`."""
    model = torch.nn.Linear(1, 1) if variant == "a stage with no router" and dist.get_rank() else Model(layers=1)
    try:
        if variant == "step":
            model(batch(dist.get_rank())).backward()
            step(model)
        else:
            sgd(model).step()
    except ValueError as error:
        return str(error), state_of(model), model.blocks[0].router.takagi.get_takagi_inputs().accumulator[-1]


def run_pipeline(variant):
    """Each rank has a different pipeline stage, initialized from the same seed."""
    stage = init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))["dp"]
    model = wrapped = Model(layers=1, state_group=stage.get_group() if variant == "state_group" else None)
    if variant == "mesh":
        shard_model(model, stage)
    elif variant == "wrapper":
        wrapped = DistributedDataParallel(model, process_group=stage.get_group())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    track(wrapped, optimizer, state_group=stage.get_group() if variant == "given to track" else None)
    if variant == "given to track":  # a trainer tracks again, with a wrapper over all the ranks
        track(DistributedDataParallel(model, init_sync=False))
    wrapped(batch(dist.get_rank())).backward()
    optimizer.step()
    wrapped(batch(2 + dist.get_rank())).backward()
    if variant == "mesh":
        model.blocks[0].unshard()
    step(model)
    return state_of(model)


PIPELINES = ("state_group", "given to track", "wrapper", "mesh")


class EvenStage(torch.nn.Module):
    """Forwards rows that each select one expert. Its shape-inference pass gets half of them, or empty memory."""

    def __init__(self, group):
        super().__init__()
        self.scale, self.balancer = torch.nn.Parameter(torch.ones(())), BiasBalancer(4, 0.5, state_group=group)

    def forward(self, rows):
        return rows + 0 * route(rows * self.scale, 1, bias=self.balancer).weights


def run_pipeline_stage():
    stage_group = init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))["dp"].get_group()
    model = EvenStage(stage_group)
    optimizer, stage = sgd(model), PipelineStage(model, dist.get_rank(), 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, torch.nn.functional.mse_loss)
    if stage.is_first:
        schedule.step(torch.eye(4).requires_grad_())
    else:
        schedule.step(target=torch.zeros(4, 4))
    counts = model.balancer.get_balancer_inputs().accumulator.clone()
    optimizer.step()
    return counts, model.balancer.bias


def run_quantile_balancer():
    router = make_router(bias=QuantileBalancer(EXPERTS), takagi=None, score="sigmoid")
    wrapped = DistributedDataParallel(router)
    optimizer = sgd(wrapped, 0.0)
    for seed in range(2):
        backward(wrapped, *map(get_local_shard, make_sequences(seed)))
        optimizer.step()
    return router.balancer.bias


def run_extra_work_on_one_rank(variant):
    """Only rank 0 runs a copy and steps an unrelated optimizer, so any collective in those would hang."""
    router = make_router(state_group=dist.group.WORLD, loss_group=dist.group.WORLD)
    if variant == "compiled":
        router.compile(backend="aot_eager", fullgraph=True)
    optimizer = sgd(router, 0.0)
    for seed in range(2):
        out = router(get_local_shard(batch(seed, 5)))
        if dist.get_rank() == 0:
            backward(copy.deepcopy(router).eval(), batch(7))
            torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))]).step()
        out.aux_loss.backward()
        optimizer.step()
    return router.takagi.steps


def run_uneven_inputs():
    """Rank 0 has two batches and rank 1 has three."""
    model = Model(layers=1)
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
    try:
        with wrapped.join(throw_on_early_termination=True):
            train(wrapped, optimizer, range(2 + dist.get_rank()))
    except RuntimeError as error:
        return str(error), state_of(model)


def run_replaced_optimizer(engine):
    """Accumulate six passes, then replace the tracked optimizer. Return the change count and the error."""
    model = Model(layers=1)
    if "frozen" in engine:
        model.blocks[0].router.requires_grad_(False)
    wrapped = shard_model(model) if "fsdp" in engine else DistributedDataParallel(model)
    tracked_optimizer = sgd(wrapped, 0.1)
    for seed in range(6):
        if "fsdp" in engine:  # the weights alternate between their sharded and unsharded forms
            model.set_reshard_after_backward(seed % 2 == 1)
        wrapped(*map(get_local_shard, make_sequences(seed))).backward()
    change_count = model.blocks[0].router.takagi._weight_monitor.change_count
    tracked_optimizer.step()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    try:
        for seed in range(40):
            optimizer.zero_grad()
            wrapped(*map(get_local_shard, make_sequences(seed))).backward()
            optimizer.step()
    except RuntimeError as error:
        return change_count, str(error)


REPLACED_OPTIMIZER_ENGINES = ("ddp", "fsdp", "fsdp, frozen")


def run_fisher_sharded_alone():
    router = make_router(learn=True, takagi=None, bias=None)
    fully_shard(router.fisher, mesh=init_device_mesh("cpu", (2,)))
    try:
        router(batch(0))
    except RuntimeError as error:
        return str(error)


def run_router_copies():
    group = dist.new_group([0, 1])
    router = make_router(state_group=group, loss_group=group)
    copies = copy.deepcopy(router), pickle.loads(pickle.dumps(router))
    is_same = [each.takagi.state_group is each.settings["loss_group"] is group for each in (router, *copies)]
    (Path(sys.argv[1]) / f"router{dist.get_rank()}.pickle").write_bytes(pickle.dumps(router))
    return is_same


def record_step_operations():
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(str(func))
            return func(*args, **(kwargs or {}))

    names, model = [], torch.nn.ModuleList(make_router(fisher=None) for _ in range(60))
    optimizer = torch.optim.SGD(model.parameters())
    track(model, optimizer, state_group=dist.group.WORLD)
    with Record():
        optimizer.step()
    return names


RUNS = [
    *((run_with_loss_group, "ddp", scope, backend) for scope in SCOPES for backend in BACKENDS),
    *((run_with_loss_group, "fsdp", "batch", backend) for backend in BACKENDS),
    *((run_one_rank_without_tokens, backend) for backend in BACKENDS),
    *((run_micro_batches, engine) for engine in ENGINES),
    (run_micro_batches, "ddp, forward first", "triton"),
    *((run_pipeline, variant) for variant in PIPELINES),
    *((run_unknown_ranks, variant) for variant in ("track", "step", "a stage with no router")),
    (run_pipeline_stage,),
    (run_quantile_balancer,),
    (run_rank_skipping_layer,),
    (run_modules_without_gate,),
    (run_replicated_buffers,),
    (run_zero_redundancy,),
    (run_mixed_precision,),
    *((run_extra_work_on_one_rank, variant) for variant in ("eager", "compiled")),
    (run_uneven_inputs,),
    *((run_replaced_optimizer, engine) for engine in REPLACED_OPTIMIZER_ENGINES),
    (run_fisher_sharded_alone,),
    (run_router_copies,),
    (record_step_operations,),
    *engines.INSTALLED_RUNS,
]

if __name__ == "__main__":
    output_directory, rank = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{output_directory}/store", timeout, world_size=2, rank=rank)
    results = {}
    for run, *arguments in RUNS:
        print(run.__name__, *arguments, flush=True)
        torch.manual_seed(0)
        results[run.__name__, *arguments] = run(*arguments)
    torch.save(results, output_directory / f"rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
