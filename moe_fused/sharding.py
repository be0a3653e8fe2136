"""`shard_moe`: FSDP2 for a layer with expert parallelism."""

from typing import TYPE_CHECKING, TypedDict, Unpack

from moe_fused.layer import MoE

if TYPE_CHECKING:
    from torch import nn
    from torch.distributed import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy


class FsdpOptions(TypedDict, total=False):
    reshard_after_forward: bool
    mp_policy: "MixedPrecisionPolicy"
    offload_policy: "OffloadPolicy"
    ignored_params: "set[nn.Parameter]"


def shard_moe(layer: MoE, mesh: "DeviceMesh", **options: Unpack[FsdpOptions]) -> MoE:
    """Apply `fully_shard` to `layer`, so that every weight's gradient is the mean over the ranks of `mesh`.

    Call it on every rank, before creating the optimizer and before `fully_shard` on a parent module.

    Args:
        layer: an `MoE` with a `group`. Its router and shared expert are sharded on `mesh`, and its experts over the
            ranks that have the same experts.
        mesh: the data-parallel ranks. Either 2-D, with named dimensions such as `("replica", "expert")` of which one
            is `group`, or 1-D if `group` has all ranks.
        **options: passed to `fully_shard`. `mp_policy` and `offload_policy` need a 2-D `mesh`.

    Returns:
        `layer`, modified in place.
    """
    if not isinstance(layer, MoE):
        raise TypeError(f"layer must be an MoE, got {type(layer).__name__}. Call shard_moe on each MoE of a model")
    if layer.mesh is None:
        raise ValueError("layer must have a group, got group=None. Use fully_shard for a layer without one")
    from torch.distributed.fsdp import FSDPModule, fully_shard  # slow to import

    from moe_fused.experts.parallel import MESH_HINT, move_to_mesh, split_mesh

    if hasattr(layer.router.weight, "device_mesh") or any(isinstance(each, FSDPModule) for each in layer.modules()):
        raise ValueError("layer is already sharded by FSDP. Call shard_moe once, before fully_shard on a parent module")
    replica_mesh, expert_mesh = split_mesh(mesh, layer.mesh)
    if replica_mesh is None and (policies := sorted(options.keys() & {"mp_policy", "offload_policy"})):
        raise ValueError(f"{policies[0]} applies to the experts only on a 2-D mesh, got {mesh}. {MESH_HINT}")
    layer.mesh, experts = expert_mesh, {layer.gate_up, layer.down}
    for weight in experts:
        move_to_mesh(weight, expert_mesh)
    for child in layer.children():
        fully_shard(child, mesh=mesh, **options)
    if replica_mesh is None:  # no gradient is left to average. This call makes a parent's FSDP skip the experts
        options["ignored_params"] = set(layer.parameters())
    fully_shard(layer, mesh=replica_mesh or mesh, **options)
    return layer
