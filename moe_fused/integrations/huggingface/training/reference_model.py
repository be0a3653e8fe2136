"""Makes the reference model of a preference or RL trainer route as the policy does."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState

from moe_fused.integrations.huggingface.models.accessors import get_num_experts, get_original_class
from moe_fused.integrations.huggingface.models.discovery import list_routers
from moe_fused.integrations.huggingface.routers.options import SwapArguments
from moe_fused.integrations.huggingface.routers.swapped_router import (
    SwappedRouter,
    find_swapped_routers,
    list_distinct_routers,
)
from moe_fused.integrations.huggingface.swapping.swap import apply_swap

REFERENCE_ADAPTER = "ref"  # TRL's name for its frozen copy of a previously trained adapter


def match_reference(trainer: Trainer) -> None:
    """If the reference is the policy with its adapter disabled, it uses the base's routers and needs no change."""
    policy: Any = trainer.model
    if (reference := getattr(trainer, "ref_model", None)) is not None:
        is_synced = getattr(trainer.args, "sync_ref_model", False)
        _match_model(policy, reference, getattr(trainer, "precompute_ref_logps", False), is_synced)
        if is_synced:
            trainer.add_callback(SyncBiasCallback(policy, reference))
    elif REFERENCE_ADAPTER in getattr(policy, "peft_config", ()) and not trainer.state.global_step:
        _match_adapter(policy)


class SyncBiasCallback(TrainerCallback):
    """TRL's `sync_ref_model` mixes the policy's parameters into the reference. This does the same for the bias."""

    def __init__(self, policy: nn.Module, reference: nn.Module) -> None:
        self.policy, self.reference = policy, reference

    @torch.no_grad()
    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        if state.global_step % args.ref_model_sync_steps:
            return
        for source, target in zip(*map(list_distinct_routers, (self.policy, self.reference)), strict=True):
            if source.balancer is not None:
                source.restore_bias()
                target.restore_bias()
                bias = target.get_buffer("balancer.bias")
                bias.lerp_(source.balancer.bias.to(bias.device), args.ref_model_mixup_alpha)


def _match_model(policy: PreTrainedModel, reference: PreTrainedModel, is_precomputed: bool, is_synced: bool) -> None:
    """TRL loads its reference from the policy's checkpoint, which lacks whatever was swapped in after loading."""
    sources, targets = list_distinct_routers(policy), list_routers(reference)
    if list(map(_get_signature, sources)) != list(map(_get_signature, targets.values())):
        return  # another architecture
    has_own_routing = any(router.differs_from_original for router in find_swapped_routers(reference).values())
    if has_own_routing and (is_precomputed or reference.config.name_or_path != policy.config.name_or_path):
        if is_synced:
            raise ValueError(
                f"sync_ref_model=True cannot synchronize the projection or bias of {reference.config.name_or_path!r} "
                "with the policy's. Load ref_model from the policy's checkpoint, or set sync_ref_model=False"
            )
        return
    if is_precomputed and any(router.differs_from_original for router in sources):
        raise ValueError(
            "the reference log-probabilities were precomputed by a model without the policy's projection or bias. "
            "Save the swapped model and load the policy from there, or set precompute_ref_log_probs=False"
        )
    arguments = (_get_selection_arguments(router, is_synced) for router in sources)
    apply_swap(reference, dict(zip(targets, arguments, strict=True)))
    for source, target in zip(sources, targets.values(), strict=True):
        if source.fisher is not None:
            target.get_submodule("fisher").requires_grad_(False).load_state_dict(source.fisher.state_dict())
        if source.has_added_bias:
            target.get_submodule("balancer").load_state_dict(source.get_submodule("balancer").state_dict())


def _get_signature(router: nn.Module) -> tuple[type, int]:
    return get_original_class(router), get_num_experts(router)


def _get_selection_arguments(router: SwappedRouter, is_synced: bool) -> SwapArguments:
    """Return the options that determine `router`'s selection, without its losses."""
    balancer = router.balancer if router.has_added_bias or is_synced else None  # it keeps a synchronized bias in fp32
    return {"fisher": router.fisher, "takagi": None, "balancer": balancer, "backend": router.backend}


@torch.no_grad()
def _match_adapter(model: nn.Module) -> None:
    """TRL copies the adapter's parameters and not its buffers, such as the bias of a router in `modules_to_save`."""
    for name, router in find_swapped_routers(model).items():
        source = name.replace(f".modules_to_save.{REFERENCE_ADAPTER}", f".modules_to_save.{model.active_adapter}")
        if source != name:
            router.load_state_dict(model.get_submodule(source).state_dict())
