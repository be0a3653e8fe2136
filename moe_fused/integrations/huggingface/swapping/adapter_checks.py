"""Checks that a PEFT adapter, together with the base checkpoint that it names, contains the whole trained model."""

import torch
from torch import nn
from transformers import PreTrainedModel

from moe_fused.integrations.huggingface.model_hooks.router_stack import find_cache
from moe_fused.integrations.huggingface.models.types import ModelInputs
from moe_fused.integrations.huggingface.routers.swapped_router import SwappedRouter, find_swapped_routers
from moe_fused.integrations.huggingface.swapping.saved_config import PACKAGE


def install_adapter_check(model: PreTrainedModel) -> None:
    """An adapter can be added at any time after the swap, so the model checks for one in each training pass."""
    if "moe_fused_watches_for_adapters" not in vars(model):
        vars(model)["moe_fused_watches_for_adapters"] = True
        model.register_forward_pre_hook(check_adapter_is_complete, with_kwargs=True, prepend=True)


def has_adapter_layers(model: nn.Module) -> bool:
    return any(hasattr(type(module), "adapter_layer_names") for module in model.modules())


def _has_learned_prompt(model: nn.Module, inputs: ModelInputs) -> bool:
    """PEFT adds no module for one. It freezes the model, and passes the prompt as embeddings or as a cache."""
    embeddings = inputs.get("inputs_embeds")
    has_prompt = (embeddings is not None and embeddings.requires_grad) or find_cache(inputs) is not None
    return has_prompt and not any(weight.requires_grad for weight in model.parameters())


def check_adapter_is_complete(model: nn.Module, args: tuple, kwargs: ModelInputs) -> None:
    is_training = model.training and torch.is_grad_enabled()
    if not (is_training and (has_adapter_layers(model) or _has_learned_prompt(model, kwargs))):
        return
    routers = find_swapped_routers(model)
    saved_paths = {router.path for name, router in routers.items() if _is_saved_with_adapter(model, name)}
    for name, router in routers.items():
        if router.has_unsaved_routing and ".modules_to_save." not in name:
            raise RuntimeError(
                f"{router.path} routes differently from the checkpoint that it came from, and an adapter would not "
                "store that. Before you add the adapter, save and reload the base: model.save_pretrained(path), "
                f"and then model = {PACKAGE}.from_pretrained(AutoModelForCausalLM, path)"
            )
        if router.path not in saved_paths and (trained := _find_trained_state(router)) is not None:
            state_name, remedy = trained
            raise RuntimeError(
                f"training updates the {state_name} of {router.path}, which would not be saved with the adapter. Pass "
                f'modules_to_save=["{router.path.rpartition(".")[2]}"] to PEFT, or {remedy}'
            )


def _is_saved_with_adapter(model: nn.Module, name: str) -> bool:
    """Whether the router `name` is in a copy that PEFT has made for an active adapter's `modules_to_save`."""
    wrapper, separator, suffix = name.partition(".modules_to_save.")
    return bool(separator) and suffix.partition(".")[0] in model.get_submodule(wrapper).active_adapters  # type: ignore[operator]


def _find_trained_state(router: SwappedRouter) -> tuple[str, str] | None:
    """Return the name of added state that training changes, and how to freeze it."""
    if router.balancer is not None and router.balancer.training and getattr(router.balancer, "rate", None) != 0:
        return "bias", "freeze it with swap_routers(model, bias_rate=0.0)"
    if router.takagi is not None and router.takagi.training:
        return "moving average", "remove it with swap_routers(model, takagi=None)"
    if router.fisher is not None and router.fisher.learn and router.fisher.turn.requires_grad:
        return "basis", "freeze its parameter `turn`"
    return None
