"""`swap_routers`: finds the routers, validates everything, and only then changes the model."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from moe_fused import checks
from moe_fused.attach import attach_modules, check_attachable
from moe_fused.balancer import Balancer, BiasBalancer
from moe_fused.fisher import FisherRao
from moe_fused.integrations.huggingface.model_hooks.install import install_hooks
from moe_fused.integrations.huggingface.model_hooks.original_loss import install_coefficient_hooks
from moe_fused.integrations.huggingface.models.accessors import (
    get_gate_weight,
    get_num_experts,
    get_original_class,
    get_route_settings,
    get_router_family,
)
from moe_fused.integrations.huggingface.models.discovery import (
    PEFT_NAME_PARTS,
    check_can_swap,
    find_ancestors,
    find_routers,
)
from moe_fused.integrations.huggingface.routers.added_bias import (
    check_can_transfer_bias,
    get_model_bias,
    stores_total_bias,
)
from moe_fused.integrations.huggingface.routers.options import SwapArguments, SwapOptions
from moe_fused.integrations.huggingface.routers.swapped_router import (
    SwappedRouter,
    build_fused_class,
    find_swapped_routers,
)
from moe_fused.integrations.huggingface.swapping.adapter_checks import install_adapter_check
from moe_fused.integrations.huggingface.swapping.saved_config import (
    find_parent_models,
    get_saved_settings,
    update_configs,
)
from moe_fused.routing.config import check_settings
from moe_fused.state.stateful import Stateful
from moe_fused.takagi import Takagi
from moe_fused.types import Backend, BalanceScope

UNCHANGED: Any = ...


def swap_routers(
    model: nn.Module,
    *,
    fisher: FisherRao | Mapping[str, FisherRao] | None = UNCHANGED,
    takagi: Takagi | None = UNCHANGED,
    balancer: Balancer | None = UNCHANGED,
    bias_rate: float | None = UNCHANGED,
    balance_weight: float | None = UNCHANGED,
    z_weight: float = UNCHANGED,
    entropy_weight: float = UNCHANGED,
    balance_scope: BalanceScope = UNCHANGED,
    loss_group: ProcessGroup | None = UNCHANGED,
    backend: Backend = UNCHANGED,
) -> list[str]:
    """Replace `model`'s routers by fused ones, in place.

    With no keyword but `backend` (a plain swap), the model's outputs and checkpoints are unchanged. Call it again to
    change settings: omitted ones are kept, and so is the state, unless None removes its module.

    Args:
        model: a transformers model, or any module that contains its routers.
        fisher: the projection, or one for each router by name, as `calibrated_fisher` returns them.
        takagi: the tree loss. Each router gets its own copy of this, of `fisher` and of `balancer`.
        balancer: a `BiasBalancer` or a `QuantileBalancer`. It starts from the router's expert bias, if there is one.
        bias_rate: shorthand for a `BiasBalancer` with this rate.
        balance_weight: weight of each layer's balance loss, which replaces the original one. With `fisher` or `takagi`
            it defaults to the larger of 0.01 and Takagi's weight, or to 0 with a balancer. None selects the default.
        z_weight, entropy_weight, balance_scope, loss_group, backend: as in `route`. A sequence is a row of the batch.

    Returns:
        The routers' module names.
    """
    changes = {name: value for name, value in locals().items() if name != "model" and value is not UNCHANGED}
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    names = list(find_routers(model))
    changes_by_name = dict.fromkeys(names, changes)
    if isinstance(fisher, Mapping):
        if mismatched := sorted(fisher.keys() ^ set(names), key=str):
            problem = f"{'lacks' if mismatched[0] in names else 'has'} {mismatched[0]}"
            raise ValueError(f"fisher's keys must be the routers' names, such as {names[0]}, but it {problem}")
        changes_by_name = {name: changes | {"fisher": fisher[name]} for name in names}
    if any(get_saved_settings(each) and not find_swapped_routers(each) for each in find_parent_models(model, names)):
        raise ValueError(
            "model.config.moe_fused has settings that the model's routers lack. To keep them and their state, load it "
            "with moe_fused.integrations.huggingface.from_pretrained(AutoModelForCausalLM, path). To discard them, "
            "call to_stock(model) first"
        )
    was_exportable = _find_unexportable_feature(model) is None
    apply_swap(model, changes_by_name, is_from_user=True)
    if was_exportable and (feature := _find_unexportable_feature(model)):
        warnings.warn(
            f"this model now has {feature}. Only moe_fused can run it: to_stock will reject it, and no serving engine "
            "will load it",
            stacklevel=2,
        )
    return names


def apply_swap(model: nn.Module, changes: dict[str, SwapArguments], is_from_user: bool = False) -> None:
    """Swap the routers that `changes` names.

    A user's arguments raise if they would have no effect. Those of a checkpoint or a policy are accepted as they are.
    """
    routers: dict[str, Any] = {name: model.get_submodule(name) for name in changes}
    check_can_swap(model, routers)
    options = {name: _resolve_options(model, name, changes[name]) for name in routers}
    if is_from_user:
        for name in routers:
            _check_takes_effect(model, name, options[name], changes[name])
            _check_can_guard(model, name, options[name])
    for name, router in routers.items():
        if not isinstance(router, SwappedRouter):
            change_class(router, build_fused_class(get_original_class(router)))
            router.path, router.calls = PEFT_NAME_PARTS.sub("", name), []
            router.fisher = router.takagi = router.balancer = None
        _set_options(router, options[name], get_model_bias(model, name))
        if not router.is_plain:
            install_adapter_check(find_ancestors(model, name, PreTrainedModel)[0])
    if not (parents := find_parent_models(model, routers)):
        return
    install_hooks(model)
    update_configs(model, parents)
    for parent in parents:
        install_coefficient_hooks(parent)


def _resolve_options(model: nn.Module, name: str, changes: SwapArguments) -> SwapOptions:
    """Return the validated options of the router `name` after `changes`."""
    router = model.get_submodule(name)
    num_experts = get_num_experts(router)
    check_attachable(num_experts, changes)
    previous = router.get_options() if isinstance(router, SwappedRouter) else SwapOptions({})
    options = previous.apply_changes(_expand_bias_rate(changes, previous, num_experts))
    settings = get_route_settings(router)
    top_k = settings.pop("top_k")
    settings["bias"] = options.balancer
    check_settings(num_experts, top_k, backend=options.backend, **options.losses, **settings)
    if not options.is_plain and not find_ancestors(model, name, PreTrainedModel):
        raise TypeError(f"model must be a PreTrainedModel to take methods or losses, got {type(model).__name__}")
    _check_state_is_kept(name, previous, options)
    return options


def _expand_bias_rate(changes: SwapArguments, previous: SwapOptions, num_experts: int) -> SwapArguments:
    """Return `changes` with a `balancer` instead of a `bias_rate`."""
    if "bias_rate" not in changes:
        return changes
    if "balancer" in changes:
        raise ValueError("bias_rate is shorthand for balancer=BiasBalancer(…), so pass only one of the two")
    changes = changes | {"balancer": None}
    if (rate := changes.pop("bias_rate")) is not None:
        checks.check_float("bias_rate", rate)
        state_group = getattr(previous.balancer or changes.get("takagi", previous.takagi), "state_group", None)
        changes["balancer"] = BiasBalancer(num_experts, rate, state_group=state_group)
    return changes


def _check_takes_effect(model: nn.Module, name: str, options: SwapOptions, changes: SwapArguments) -> None:
    if changes.get("balance_scope") == "sequence" and not options.losses.get("balance_weight"):
        raise ValueError('balance_scope="sequence" applies only to the fused balance loss, so pass a balance_weight')
    if changes.get("loss_group") is not None and not options.has_loss:
        raise ValueError("loss_group applies only to the fused losses, so pass a loss weight or takagi")
    if (balancer := changes.get("balancer")) is not None and not balancer.bias.is_meta and balancer.bias.any():
        raise ValueError("balancer must be a new one, with a bias of 0: each router starts from its current bias")
    check_can_transfer_bias(model, name, options.balancer)


def _check_can_guard(model: nn.Module, name: str, options: SwapOptions) -> None:
    """A model with no head may be part of a larger one, whose checkpoint only its sub-config could guard."""
    family = get_router_family(model.get_submodule(name))
    needs_guard = options.fisher is not None or (options.balancer is not None and family.rounds_bias)
    if needs_guard and family.ignores_activation_name:
        parent = find_ancestors(model, name, PreTrainedModel)[0]
        if parent.base_model is parent and parent.config.get_text_config() is parent.config:
            raise ValueError(
                f"model must be the outermost model, got its text backbone {type(parent).__name__}: transformers would "
                "load the outer model's checkpoint without the projection or the trained bias. Swap that model instead"
            )


def _find_unexportable_feature(model: nn.Module) -> str | None:
    for name, router in find_swapped_routers(model).items():
        if router.fisher is not None:
            return "a projection, which no original router computes"
        if router.balancer is not None and get_model_bias(model, name) is None:
            return "a bias, which its original router lacks (balance_weight balances the load without one)"
    return None


def _check_state_is_kept(name: str, previous: SwapOptions, options: SwapOptions) -> None:
    if previous.takagi and options.takagi and previous.takagi.depth != options.takagi.depth:
        raise ValueError(
            f"{name} has a moving average of depth {previous.takagi.depth}, which a takagi of depth "
            f"{options.takagi.depth} would lose. To reset it, swap with takagi=None first"
        )
    old, new = previous.fisher, options.fisher
    if old is None or new is None or new is old or not old.learn:
        return
    if not (new.learn and torch.equal(old.start_basis.cpu(), new.start_basis.cpu())):
        raise ValueError(
            f"{name} has a learned basis, which a fisher with another start_basis, or with learn=False, would lose. "
            "To reset it, swap with fisher=None first"
        )


def change_class(router: nn.Module, cls: type[nn.Module]) -> None:
    router.__class__ = cls
    if hasattr(router, "_hf_hook"):  # under a device_map, accelerate calls the method that it found at load time
        router._old_forward = cls.forward.__get__(router)
    else:
        vars(router).pop("forward", None)


def _set_options(router: SwappedRouter, options: SwapOptions, model_bias: Tensor | None) -> None:
    router.backend, router.losses = options.backend, options.losses
    router.has_loss, router.is_plain = options.has_loss, options.is_plain
    old: dict[str, Any] = {"fisher": router.fisher, "takagi": router.takagi, "balancer": router.balancer}
    new = {name: getattr(options, name) for name in old if getattr(options, name) is not old[name]}
    if not new:
        return
    router.restore_bias()
    had_added_bias = router.has_added_bias
    attach_modules(router, get_num_experts(router), **new)
    for name, module in old.items():
        if name not in new:
            setattr(router, name, module)
        elif new[name] is not None:
            _transfer_state(router, getattr(router, name), module)
    is_bias_converted = "balancer" in new and _transfer_bias(router, old["balancer"], model_bias)
    # An adapter must save a balancer that trains. A new, frozen one may carry a bias that the old one has trained.
    is_bias_trained = "balancer" in new and _has_been_trained(old["balancer"])
    if "fisher" in new or router.has_added_bias != had_added_bias or is_bias_converted or is_bias_trained:
        router.has_unsaved_routing = True


def _has_been_trained(balancer: Balancer | None) -> bool:
    is_frozen = getattr(balancer, "rate", None) == 0
    return balancer is not None and balancer._usage_monitor.is_backward_verified and not is_frozen


def _transfer_state(router: SwappedRouter, new: nn.Module, old: nn.Module | None) -> None:
    """Initialize a router's `new` module with what training has made of the `old` one."""
    if get_gate_weight(router).is_meta and (hook := getattr(router, "_hf_hook", None)) is not None:
        new.to_empty(device=hook.execution_device)  # where accelerate loads an offloaded router for each call
    if isinstance(old, Stateful) and isinstance(new, Stateful):
        new._copy_tracking_from(old)
    if isinstance(old, Takagi):
        new.load_state_dict(old.state_dict())
    elif isinstance(old, FisherRao) and old.learn:
        new.turn = old.turn


@torch.no_grad()
def _transfer_bias(router: SwappedRouter, old: Balancer | None, model_bias: Tensor | None) -> bool:
    """Make the new balancer select as `old` did. Return whether that converted the bias between offset and total."""
    if router.balancer is None:
        return False
    if not router.has_added_bias:
        router.upcast_bias()
        return False
    bias = router.balancer.bias
    if old is not None:
        bias.copy_(old.bias)
    if model_bias is None or not (sign := stores_total_bias(router.balancer) - stores_total_bias(old)):
        return False
    bias.add_(model_bias.flatten().to(bias.device), alpha=sign)
    return True
