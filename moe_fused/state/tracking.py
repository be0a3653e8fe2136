"""`track` and `step`: when the accumulators are committed."""

import inspect

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from moe_fused.state.commit import commit_modules
from moe_fused.state.process_groups import check_group, has_other_ranks, infer_groups
from moe_fused.state.stateful import Stateful
from moe_fused.state.usage_checks import Trackers


def track(model: nn.Module, optimizer: object = None, *, state_group: ProcessGroup | None = None) -> None:
    """Updates the state of `model`'s `Takagi`s and balancers, by running `step(model)` after each optimizer step.

    Args:
        model: any module that is or contains them. On several ranks, pass the DDP, FSDP or DeepSpeed wrapper.
        optimizer: a `torch.optim.Optimizer`, or a wrapper that stores one as `optimizer`, as accelerate's does.
            Without one, call `step(model)` yourself.
        state_group: the ranks that share the state, for modules whose own `state_group` is None.
    """
    check_group("state_group", state_group)
    modules = _find_stateful_modules(model)
    inner_optimizer = None if optimizer is None else _unwrap_optimizer(optimizer)
    if state_group is not None:
        for module in modules:
            module._tracked_group = state_group
    register_tracker(inner_optimizer, model)
    if inner_optimizer is not None:
        inner_optimizer.register_step_pre_hook(lambda stepped, *_: Trackers.stepping_ids.add(id(stepped)))
        inner_optimizer.register_step_post_hook(lambda stepped, *_: commit_for_tracker(stepped, model))


def step(model: nn.Module) -> None:
    """Updates the state of `model`'s `Takagi`s and balancers from the backward passes since the last step.

    Call it after each optimizer step, on every rank, unless the optimizer was passed to `track`.
    It changes nothing if no statistics have been accumulated.

    Args:
        model: any module that is or contains them.
    """
    commit_for_tracker(None, model)


def register_tracker(tracker: object, model: nn.Module) -> None:
    """Marks `model` as tracked until `tracker` is freed or unregistered, or permanently if `tracker` is None."""
    modules = _find_stateful_modules(model)
    _store_inferred_groups(model, modules)
    if tracker is not None:
        for module in modules:
            module._get_reduction_groups()  # raises now, and not after the first batch, if the groups are unknown
    for module, ancestors in _find_ancestors(model, modules).items():
        module._trackers.add_tracker(tracker)
        module._monitor_weights(ancestors)


def commit_for_tracker(tracker: object, model: nn.Module) -> None:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(commit_for_tracker)(tracker, model)
    Trackers.stepping_ids.discard(id(tracker))
    modules = _find_stateful_modules(model)
    _store_inferred_groups(model, [module for module in modules if module._inferred_groups is None])
    commit_modules(modules)
    for module in modules:
        module._trackers.add_tracker(tracker)
    unmonitored = [module for module in modules if not module._weight_monitor.ancestors]
    for module, ancestors in _find_ancestors(model, unmonitored).items():
        module._monitor_weights(ancestors)


def unregister_tracker(tracker: object, model: nn.Module) -> None:
    for module in _find_stateful_modules(model):
        module._trackers.remove_tracker(id(tracker))


def _find_stateful_modules(model: nn.Module) -> list[Stateful]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    return [module for module in model.modules() if isinstance(module, Stateful)]


def _find_ancestors(model: nn.Module, modules: list[Stateful]) -> dict[Stateful, list[nn.Module]]:
    """Maps each module to itself and the modules of `model` that contain it, innermost first."""
    parents = {child: parent for parent in model.modules() for child in parent.children()} if modules else {}
    chains: dict[Stateful, list[nn.Module]] = {module: [module] for module in modules}
    for chain in chains.values():
        while chain[-1] in parents:
            chain.append(parents[chain[-1]])
    return chains


def _store_inferred_groups(model: nn.Module, modules: list[Stateful]) -> None:
    """The modules store the groups, because a later `step` may receive the model without its wrapper."""
    if has_other_ranks():
        modules = [module for module in modules if module.state_group is None and module._tracked_group is None]
        for module, ancestors in _find_ancestors(model, modules).items():
            module._inferred_groups = infer_groups(ancestors) or module._inferred_groups


def _unwrap_optimizer(optimizer: object) -> Optimizer:
    """Returns the innermost optimizer. Wrappers run none of their own hooks, even those that are an `Optimizer`."""
    if (inner := getattr(optimizer, "optimizer", None)) is not None:
        return _unwrap_optimizer(inner)
    # An optimizer that updates in the backward pass, such as LOMO, has only the base class's unused `step`.
    if not isinstance(optimizer, Optimizer) or inspect.unwrap(type(optimizer).step) is inspect.unwrap(Optimizer.step):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer that implements step, got {type(optimizer).__name__}. "
            "Call moe_fused.track(model) without it, and moe_fused.step(model) after each update of the weights"
        )
    return optimizer
