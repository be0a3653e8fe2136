"""Finds the process groups that share a layer's state, and serializes a reference to a process group."""

import warnings
from collections.abc import Sequence

import torch.distributed as dist
from torch import nn

SavedGroup = tuple[str, list[int]]  # a process group's name and ranks


def check_group(name: str, group: object) -> None:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{name} must be None or a ProcessGroup that this rank belongs to, got {group!r}")


def serialize_group(group: dist.ProcessGroup | None) -> SavedGroup | None:
    """A process group can be neither copied nor pickled, so a copy of a module looks it up by name and ranks."""
    return None if group is None else (group.group_name, dist.get_process_group_ranks(group))


def deserialize_group(name: str, saved: SavedGroup | None) -> dist.ProcessGroup | None:
    """Returns the process group that `saved` describes. `name` is the parameter to name in the warning."""
    if saved is None:
        return None
    for group, group_name in dist.distributed_c10d._world.pg_names.items():
        if (group_name, dist.get_process_group_ranks(group)) == saved:
            return group
    _, ranks = saved
    warnings.warn(f"{name} was saved with ranks {ranks}, and this process has no such group; using None", stacklevel=2)
    return None


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def infer_groups(ancestors: Sequence[nn.Module]) -> list[dist.ProcessGroup]:
    """Returns the groups to all-reduce over in turn, from the innermost wrapper or the gate's mesh, if any."""
    owner = next((ancestor for ancestor in ancestors if any(True for _ in ancestor.parameters())), ancestors[0])
    return next(filter(None, map(_get_wrapper_groups, ancestors)), None) or _get_mesh_groups(owner)


def _get_wrapper_groups(module: nn.Module) -> list[dist.ProcessGroup]:
    """No attribute is read with a default: if a library renames one, this raises instead of skipping an all-reduce."""
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    if isinstance(module, FullyShardedDataParallel):
        if module.sharding_strategy in (ShardingStrategy.HYBRID_SHARD, ShardingStrategy._HYBRID_SHARD_ZERO2):
            return [module.process_group, module._inter_node_pg]  # type: ignore[list-item]
        return [module.process_group]  # type: ignore[list-item]
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return [module.process_group]
    if any(base.__name__ == "DeepSpeedEngine" for base in type(module).__mro__):
        return [module.seq_data_parallel_group]  # type: ignore[list-item]
    return []


def _get_mesh_groups(owner: nn.Module) -> list[dist.ProcessGroup]:
    """A router's gate is its `weight`. In another module any parameter may be the gate, so all must share ranks."""
    from torch.distributed.tensor import DTensor

    parameters = dict(owner.named_parameters())
    gates = [parameters["weight"]] if "weight" in parameters else parameters.values()
    meshes = [gate.device_mesh for gate in gates if isinstance(gate, DTensor)]
    if len(meshes) < len(gates) or len({frozenset(mesh.mesh.flatten().tolist()) for mesh in meshes}) != 1:
        return []
    if meshes[0].size() == dist.get_world_size():
        return [dist.group.WORLD]  # type: ignore[list-item]
    return meshes[0].get_all_groups()  # creating one flat group would need the ranks outside the mesh to take part
