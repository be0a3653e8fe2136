"""`MoE` with its experts sharded over gloo ranks matches one process on the tokens of all ranks."""

import copy
import datetime
import io
import sys

import pytest
import torch
import torch.distributed as dist
from integration_helpers import run_on_two_ranks
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeConfig, Glm4MoeMoE

from moe_fused import (
    BiasBalancer,
    MoE,
    Takagi,
    combine_tokens,
    dispatch_plan,
    dispatch_tokens,
    shard_moe,
    track,
    weighted_swiglu,
)
from moe_fused.integrations.huggingface import copy_moe_weights

EXPERTS, WIDTH = 6, 16
BATCHES = {  # the tokens of even and of odd ranks, and the experts that they select from
    "uneven, with an empty expert": ((9, 5), [0, 1, 2, 3, 5]),
    "a rank receives nothing": ((4, 6), [3, 4, 5]),
    "a rank has no tokens": ((7, 0), [0, 2, 4]),
    "no rank has tokens": ((0, 0), [0, 2, 4]),
}


def build_layer(**options):
    torch.manual_seed(0)
    return MoE(WIDTH, 40, EXPERTS, 2, **{"shared_size": 8, "balance_weight": 0} | options)


def build_sharded_layer(mesh, **options):
    return shard_moe(build_layer(group=mesh["expert"], **options), mesh)


class Parent(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *args, **kwargs):
        return self.layer(*args, **kwargs)


def gather_tensor(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_trains_as_one_process(layer, lengths, expert_ids, masked=True, tolerance=1e-5, requires_grad=True):
    """Each rank's loss is a sum over its tokens, so the one process takes the mean of those sums."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    baseline, lengths = build_layer(), lengths * (ranks // 2)
    tokens = sum(lengths)  # every rank samples the full batch
    indices = torch.tensor(expert_ids)[torch.rand(tokens, len(expert_ids)).argsort()[:, :2]]
    mask = torch.arange(tokens) % 4 >= masked
    hidden, upstream = torch.randn(tokens, WIDTH).masked_fill(~mask[:, None], torch.nan), torch.randn(tokens, WIDTH)

    def get_local_rows(tensor):
        return tensor.split(lengths)[rank]

    expected = baseline(hidden.requires_grad_(), mask, indices=indices)[0]
    expected.backward(upstream / ranks)
    layer.zero_grad()
    inputs = get_local_rows(hidden.detach()).clone().requires_grad_(requires_grad)
    output = layer(inputs, get_local_rows(mask) if masked else None, indices=get_local_rows(indices))[0]
    (output * get_local_rows(upstream)).sum().backward()

    pairs = [(output, get_local_rows(expected))]
    if requires_grad:
        pairs.append((inputs.grad, get_local_rows(hidden.grad) * ranks))
    for weight, baseline_weight in zip(layer.parameters(), baseline.parameters(), strict=True):
        pairs.append((gather_tensor(weight.grad), baseline_weight.grad))
    for actual, reference in pairs:
        assert actual.shape == reference.shape and (actual - reference).norm() <= tolerance * reference.norm()
    return baseline


def assert_clips_as_one_process(layer):
    baseline = assert_trains_as_one_process(layer, *BATCHES["uneven, with an empty expert"])
    norms = [gather_tensor(torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1)) for each in (layer, baseline)]
    torch.testing.assert_close(*norms)
    torch.testing.assert_close(
        *([gather_tensor(weight.grad) for weight in each.parameters()] for each in (layer, baseline))
    )
    assert_trains_as_one_process(layer, *BATCHES["a rank has no tokens"])


def check_any_batch(mesh):
    assert build_layer(group=dist.group.WORLD).down.to_local().shape == (3, 40, WIDTH)
    for backend in ("reference", "triton"):
        layer = build_sharded_layer(mesh, backend=backend)
        for batch in BATCHES.values():
            assert_trains_as_one_process(layer, *batch)
        duplicate = shard_moe(copy.deepcopy(build_layer(group=mesh["expert"], backend=backend)), mesh)
        assert_trains_as_one_process(duplicate, *BATCHES["a rank receives nothing"], masked=False)


def check_compiled(mesh):
    """FSDP's hooks break a graph, so they go on a parent of the compiled layer."""
    layer = build_layer(group=mesh["expert"], backend="triton")
    layer.compile(fullgraph=True, backend="aot_eager")
    parent = fully_shard(Parent(layer), ignored_params={layer.gate_up, layer.down})
    assert_trains_as_one_process(parent, (4, 6), [0, 1, 2, 3, 5])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_as_one_process(parent, *BATCHES["a rank receives nothing"])
    for batch in ("uneven, with an empty expert", "a rank has no tokens"):
        assert_trains_as_one_process(parent, *BATCHES[batch], requires_grad=dist.get_rank() == 0)


def check_capacity_is_each_senders(mesh):
    layers = build_sharded_layer(mesh, capacity_factor=0.5), build_layer(capacity_factor=0.5)
    hidden = torch.randn(2, 12, WIDTH)[dist.get_rank() % 2]
    (output, routing), (expected, expected_routing) = (layer(hidden) for layer in layers)
    torch.testing.assert_close(output, expected)
    assert routing.dropped == expected_routing.dropped > 0


def check_inference_mode(mesh):
    layers = build_layer(group=mesh["expert"]), build_layer()
    hidden = torch.randn(2, 12, WIDTH)[dist.get_rank() % 2]
    with torch.inference_mode():
        torch.testing.assert_close(*(layer(hidden)[0] for layer in layers))


def check_fully_shard(_):
    assert_clips_as_one_process(fully_shard(build_layer()))
    layer = build_layer(group=dist.group.WORLD)
    assert_clips_as_one_process(fully_shard(layer, ignored_params={layer.gate_up, layer.down}))


def check_a_residual_added_in_place(_):
    hidden, layers = torch.randn(2, 5, WIDTH), [build_layer(shared_size=0), build_layer(shared_size=0)]
    for layer, add in zip(layers, (torch.Tensor.add, torch.Tensor.add_), strict=True):
        add(fully_shard(layer, reshard_after_forward=True)(hidden)[0], hidden).square().sum().backward()
    torch.testing.assert_close(*(layer.down.grad.to_local() for layer in layers))


def shard_by_hand(layer, mesh, **options):
    for child in layer.children():
        fully_shard(child, mesh=mesh, **options)
    return fully_shard(layer, mesh=mesh["replica"], **options)


def assert_same_weights(layer, baseline):
    weights = {name: gather_tensor(weight) for name, weight in layer.state_dict().items()}
    torch.testing.assert_close(weights, baseline.state_dict(), rtol=0, atol=0)


def check_meta_device(mesh):
    layer = build_sharded_layer(mesh, device="meta").to_empty(device="cpu")
    torch.manual_seed(0)
    layer.reset_parameters()
    assert_same_weights(layer, build_layer())


def check_replicas(mesh):
    assert_clips_as_one_process(build_sharded_layer(mesh))
    layer = shard_by_hand(build_layer(group=mesh["expert"]), mesh)
    assert_trains_as_one_process(layer, *BATCHES["a rank has no tokens"])

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    layer = shard_moe(build_layer(group=mesh["expert"]), mesh, mp_policy=policy)
    assert_trains_as_one_process(layer, (9, 5), range(EXPERTS), tolerance=2 * torch.finfo(torch.bfloat16).eps)


def check_one_dimensional_mesh(_):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for group in (mesh, dist.group.WORLD):
        layer = shard_moe(build_layer(group=group), mesh)
        assert_clips_as_one_process(fully_shard(Parent(layer), mesh=mesh))
        assert {weight.device_mesh for weight in layer.parameters()} == {mesh}  # as clipping a whole model needs
    with pytest.raises(ValueError, match="mp_policy applies to the experts only on a 2-D mesh"):
        shard_moe(build_layer(group=mesh), mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))


def check_input_without_gradient_on_one_rank(mesh):
    layer = build_sharded_layer(mesh)
    for batch in ("uneven, with an empty expert", "a rank has no tokens"):
        assert_trains_as_one_process(layer, *BATCHES[batch], requires_grad=dist.get_rank() == 0)


def check_sharding_twice(mesh):
    """The second call raises before it modifies a weight, so the layer still trains."""
    layer = build_layer(group=mesh["expert"])
    parent = fully_shard(Parent(layer), ignored_params={layer.gate_up, layer.down})
    for module in (parent, Parent(build_sharded_layer(mesh))):
        with pytest.raises(ValueError, match="already sharded by FSDP"):
            shard_moe(module.layer, mesh)
        assert_trains_as_one_process(module, *BATCHES["uneven, with an empty expert"])


def check_plain_wrappers_raise_on_every_rank(mesh):
    """These errors are PyTorch's. docs/layer.md quotes them."""
    with pytest.raises(TypeError, match="Invariant encountered"):
        fully_shard(build_layer(group=mesh["expert"]))
    with pytest.raises(RuntimeError, match="overlapping meshes"):
        fully_shard(build_layer(group=mesh["expert"]), mesh=mesh)
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        torch.nn.parallel.DistributedDataParallel(build_layer(group=mesh["expert"]))


def check_unaveraged_router(mesh):
    """With a "replica" dimension of size 1, FSDP over that dimension averages nothing."""
    layers = [build_layer(group=mesh["expert"]) for _ in range(4)]
    bare, on_submesh, under_parent, without_shared = layers
    fully_shard(on_submesh, mesh=mesh["replica"])
    experts = {under_parent.gate_up, under_parent.down}
    parent = fully_shard(torch.nn.Sequential(under_parent), mesh=mesh["replica"], ignored_params=experts)
    fully_shard(without_shared.router, mesh=mesh)
    shared_names = "shared.gate_up.weight, shared.down.weight"
    for module in (bare, on_submesh, parent):
        with pytest.raises(RuntimeError, match=f"gradients of router.weight, {shared_names} over .*shard_moe"):
            module(torch.randn(3, WIDTH))
    with pytest.raises(RuntimeError, match=f"gradients of {shared_names} over"):
        without_shared(torch.randn(3, WIDTH))
    without_shared.shared.requires_grad_(False)
    without_shared(torch.randn(3, WIDTH))[0].sum().backward()


def check_unaveraged_experts(_):
    """Each rank is a group of its own, so each has a replica of all the experts."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("replica", "expert"))
    for ignored in (["gate_up", "down"], ["down"]):
        layer = build_layer(group=mesh["expert"])
        fully_shard(layer, mesh=mesh["replica"], ignored_params={getattr(layer, name) for name in ignored})
        with torch.no_grad():
            layer(torch.randn(3, WIDTH))
        with pytest.raises(RuntimeError, match=f"gradients of {', '.join(ignored)} over"):
            layer(torch.randn(3, WIDTH))

    assert_trains_as_one_process(build_sharded_layer(mesh), *BATCHES["uneven, with an empty expert"])
    block = fully_shard(torch.nn.Sequential(build_layer(group=mesh["expert"])), mesh=mesh["replica"])
    block(torch.randn(3, WIDTH))[0].sum().backward()  # FSDP may also manage the experts from a parent module


def save_on_each_rank(value):
    """Return each rank's `torch.save` of `value`. They are this test's own data, so they are safe to unpickle."""
    buffer, files = io.BytesIO(), [None] * dist.get_world_size()
    torch.save(value, buffer)
    dist.all_gather_object(files, buffer.getvalue())
    return [io.BytesIO(file) for file in files]


def check_loading_another_ranks_shard(mesh):
    for layer in (build_layer(group=mesh["expert"]), build_sharded_layer(mesh)):
        files = save_on_each_rank(layer.state_dict())
        with pytest.raises(RuntimeError, match=r"gate_up is another rank's shard.*torch\.distributed\.checkpoint"):
            layer.load_state_dict(torch.load(copy.copy(files[0]), weights_only=False))
        assert_same_weights(layer, build_layer())
        layer.reset_parameters()
        layer.load_state_dict(torch.load(files[dist.get_rank()], weights_only=False))
        assert_same_weights(layer, build_layer())

    files = save_on_each_rank(build_layer(group=mesh["expert"]))
    with pytest.raises(RuntimeError, match="pickled by another rank"):
        torch.load(files[dist.get_rank() ^ 1], weights_only=False)
    assert_same_weights(torch.load(files[dist.get_rank()], weights_only=False), build_layer())


def check_copying_a_sharded_layer(mesh):
    sizes = {"hidden_size": WIDTH, "moe_intermediate_size": 40, "n_routed_experts": EXPERTS, "num_experts_per_tok": 2}
    options = {"score": "sigmoid", "shared_size": 40, "bias": BiasBalancer(EXPERTS)}
    block, layer = Glm4MoeMoE(Glm4MoeConfig(**sizes)), build_sharded_layer(mesh, **options)
    copy_moe_weights(layer, block)
    assert torch.equal(block.experts.down_proj.mT, build_layer(**options).down)
    layer.reset_parameters()
    copy_moe_weights(block, layer)
    assert_same_weights(layer, build_layer(**options))


def check_state(mesh):
    """The balancer and Takagi count the tokens of all ranks, and none of the padding."""
    state = {"bias": BiasBalancer(EXPERTS, 0.1), "takagi": Takagi(EXPERTS, 0.1)}
    baseline, layer = build_layer(**state), build_sharded_layer(mesh, **state)
    mask = torch.rand(dist.get_world_size(), 20) < 0.7
    hidden = torch.randn(*mask.shape, WIDTH).masked_fill(~mask[..., None], torch.nan)
    local_group, _ = dist.new_subgroups(1)
    for each, part, group in [(baseline, slice(None), local_group), (layer, dist.get_rank(), None)]:
        optimizer = torch.optim.SGD(each.parameters(), 0.0)
        track(each, optimizer, state_group=group)
        output, routing = each(hidden[part], mask[part])
        (output.sum() + routing.aux_loss).backward()
        optimizer.step()
    assert baseline.router.balancer.bias.any()
    torch.testing.assert_close(dict(layer.named_buffers()), dict(baseline.named_buffers()))


def check_errors(mesh):
    with pytest.raises(ValueError, match="layer must have a group"):
        shard_moe(build_layer(), mesh)
    with pytest.raises(TypeError, match="layer must be an MoE"):
        shard_moe(torch.nn.Linear(2, 2), mesh)
    with pytest.raises(ValueError, match=r"one dimension must be the layer's group of ranks \[\d, \d\]"):
        shard_moe(build_layer(group=mesh["expert"]), mesh["replica"])
    with pytest.raises(ValueError, match=r"num_experts must be a multiple of the group's 2 ranks.* got 5"):
        MoE(8, 8, 5, 2, group=mesh["expert"])
    with pytest.raises(ValueError, match="one dimension"):
        build_layer(group=mesh)


def check_subclasses(mesh):
    mesh, indices, rows = mesh["expert"], torch.tensor([[1], [0]]), torch.arange(8.0).view(2, 4)
    plan = dispatch_plan(indices, 2)
    with pytest.raises(TypeError, match="DTensor"):
        dispatch_plan(DTensor.from_local(indices, mesh), 2)
    for function in (dispatch_tokens, weighted_swiglu, combine_tokens):
        with pytest.raises(TypeError, match="DTensor"):
            function(DTensor.from_local(rows, mesh), plan)

        sharded = DTensor.from_local(rows.chunk(2)[mesh.get_local_rank()], mesh, [Shard(0)])
        for backend in ("reference", "triton"):
            in_flight = sharded.redistribute(placements=[Replicate()], async_op=True).to_local()
            assert type(in_flight) is not torch.Tensor  # it has no memory of its own, and its collective may still run
            assert torch.equal(function(in_flight, plan, backend=backend), function(rows, plan, backend=backend))


def run_worker(rank, directory, ranks=2):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{directory}/store", timeout, rank=rank, world_size=ranks)
    torch.use_deterministic_algorithms(True)  # fills new memory with NaN
    mesh = init_device_mesh("cpu", (ranks // 2, 2), mesh_dim_names=("replica", "expert"))
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            print(name, flush=True)
            check(mesh)
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks_equal_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # the ranks run on the CPU
    assert run_on_two_ranks(__file__, tmp_path) == [0, 0]


if __name__ == "__main__":
    run_worker(int(sys.argv[1]), sys.argv[2])
