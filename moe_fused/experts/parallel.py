"""Expert parallelism. Each rank stores an equal, contiguous range of the experts as its shard of a DTensor."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from moe_fused.dispatch.api import DispatchPlan, combine_tokens, dispatch_plan, dispatch_tokens
from moe_fused.experts.forward import Experts, apply_experts, get_compute_dtype
from moe_fused.state.buffers import get_local_tensor
from moe_fused.types import Backend

MESH_HINT = 'Use mesh_dim_names=("replica", "expert") and group=mesh["expert"]; "replica" may have size 1'
CHECKPOINT_HINT = (
    "torch.save stores only the experts of the rank that calls it. Save and load with torch.distributed.checkpoint"
)


def get_expert_mesh(group: dist.ProcessGroup | DeviceMesh, num_experts: int, device: torch.device) -> DeviceMesh:
    """Validate `group` and return it as a 1-D mesh. `device` is the device that the layer is constructed on."""
    if isinstance(group, dist.ProcessGroup):
        device_type = device.type
        if device_type in ("cpu", "meta"):  # the layer may move to a GPU later; a mesh's device type is fixed
            accelerator = None if dist.get_backend(group) == "gloo" else torch.accelerator.current_accelerator(True)
            device_type = "cpu" if accelerator is None else accelerator.type
        group = DeviceMesh.from_group(group, device_type)
    if not isinstance(group, DeviceMesh):
        raise TypeError(
            f"group must be a process group or a DeviceMesh that contains this rank, or None, got {group!r}"
        )
    if group.ndim != 1:
        raise ValueError(f'group must be a mesh of one dimension, such as mesh["expert"], got the shape {group.shape}')
    if num_experts % group.size():
        raise ValueError(
            f"num_experts must be a multiple of the group's {group.size()} ranks, since the shards are equal, "
            f"got {num_experts}"
        )
    return group


def allocate_shards(template: Tensor, shape: tuple[int, int, int], mesh: DeviceMesh) -> Tensor:
    return DTensor.from_local(template.new_empty(shape[0] // mesh.size(), *shape[1:]), mesh, [Shard(0)])


def split_mesh(mesh: DeviceMesh, expert_mesh: DeviceMesh) -> tuple[DeviceMesh | None, DeviceMesh]:
    """Return the slice of `mesh` over this rank's expert replicas, if any, and its slice with `expert_mesh`'s ranks."""
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {mesh!r}. Create one with init_device_mesh")
    names, expert_ranks = mesh.mesh_dim_names or (), expert_mesh.mesh.tolist()
    if mesh.mesh.tolist() == expert_ranks and mesh.size() == dist.get_world_size():
        return None, mesh
    if len(names) == 2:
        for replica_name, expert_name in (names, names[::-1]):
            if mesh[expert_name].mesh.tolist() == expert_ranks:
                return mesh[replica_name], mesh[expert_name]
    raise ValueError(
        f"mesh must be 1-D over all ranks, or 2-D with names, and one dimension must be the layer's group of ranks "
        f"{expert_ranks}, got {mesh}. {MESH_HINT}"
    )


def move_to_mesh(weight: Tensor, mesh: DeviceMesh) -> None:
    """Relabel the shards of `weight` with `mesh`, which has the same ranks. FSDP combines only slices of one mesh."""
    shard = get_local_tensor(weight.detach())
    torch.utils.swap_tensors(weight, nn.Parameter(DTensor.from_local(shard, mesh, [Shard(0)]), weight.requires_grad))


def is_foreign_shard(tensor: object) -> bool:
    """Whether `tensor` is a DTensor that another rank pickled. Its mesh keeps that rank's coordinate."""
    if not isinstance(tensor, DTensor):
        return False
    mesh = tensor.device_mesh
    return mesh.mesh[tuple(mesh.get_coordinate() or ())].tolist() != dist.get_rank()


def check_shards_are_local(key: str, saved: object, weight: Tensor) -> None:
    """Raise on every rank of `weight`'s mesh if any of them is about to load another rank's shard."""
    if not (isinstance(saved, DTensor) and isinstance(weight, DTensor)):
        return
    foreign_count = torch.tensor(int(is_foreign_shard(saved)), device=weight.device_mesh.device_type)
    for group in weight.device_mesh.get_all_groups():
        dist.all_reduce(foreign_count, group=group)
    if foreign_count:
        raise RuntimeError(f"On {foreign_count.item()} rank(s), {key} is another rank's shard. {CHECKPOINT_HINT}")


def apply_sharded_experts(
    experts: Experts, hidden: Tensor, plan: DispatchPlan, weights: Tensor, mesh: DeviceMesh, backend: Backend
) -> Tensor:
    """Run `apply_experts` with DTensor weights and a `plan` over the experts of all ranks.

    Rows sorted by expert are also sorted by destination rank, so they go into the all-to-all unchanged. They arrive
    sorted by source rank, and a second plan sorts them by local expert.
    """
    num_ranks, group = mesh.size(), mesh.get_group()
    up, down = (_AverageGradient.apply(weight.to_local(), num_ranks) for weight in (experts.up, experts.down))  # type: ignore[attr-defined]
    experts, num_local, dtype = experts._replace(up=up, down=down), len(up), get_compute_dtype(up)
    if num_ranks == 1:
        return apply_experts(experts, hidden, plan, weights, dtype, backend)

    send_counts = plan.counts
    receive_counts = all_to_all_single(send_counts, None, None, group)
    send_sizes, receive_sizes = (
        torch.stack([send_counts, receive_counts]).view(2, num_ranks, num_local).sum(2).tolist()
    )  # synchronizes
    rows = dispatch_tokens(hidden.to(dtype), plan, backend=backend)
    num_rows, num_sent = rows.shape[0], sum(send_sizes)
    for size in (*send_sizes, *receive_sizes, num_rows - num_sent):
        torch._check(size >= 0)  # torch.compile cannot infer this
    has_unused = torch.compiler.is_compiling() or num_sent < num_rows
    rows = all_to_all_single(rows[:num_sent] if has_unused else rows, receive_sizes, send_sizes, group)

    expert_ids = (
        torch.arange(num_local, device=rows.device)
        .repeat(num_ranks)
        .repeat_interleave(receive_counts, output_size=rows.shape[0])
    )
    rows = apply_experts(
        experts, rows, dispatch_plan(expert_ids[:, None], num_local, backend=backend), None, dtype, backend
    )

    rows = all_to_all_single(rows, send_sizes, receive_sizes, group)
    rows = F.pad(rows, (0, 0, 0, num_rows - num_sent)) if has_unused else rows
    return combine_tokens(rows, plan, weights, backend=backend)


class _AverageGradient(torch.autograd.Function):
    """An expert's gradient sums over the tokens of all ranks. Divide it by their number, since FSDP takes means."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, num_ranks: int) -> Tensor:
        ctx.num_ranks = num_ranks
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.num_ranks, None
