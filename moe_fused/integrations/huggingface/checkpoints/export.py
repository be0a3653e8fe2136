"""`to_stock`: removes everything that this package added to a model, and preserves its outputs."""

import inspect

import torch
from torch import Tensor, nn

from moe_fused.integrations.huggingface.models.accessors import get_num_experts
from moe_fused.integrations.huggingface.models.discovery import find_routers
from moe_fused.integrations.huggingface.routers.added_bias import (
    check_bias_is_in_memory,
    get_model_bias,
    stores_total_bias,
)
from moe_fused.integrations.huggingface.routers.swapped_router import SwappedRouter, find_swapped_routers
from moe_fused.integrations.huggingface.swapping.adapter_checks import has_adapter_layers
from moe_fused.integrations.huggingface.swapping.saved_config import (
    PACKAGE,
    find_parent_models,
    unshare_configs,
    update_configs,
)
from moe_fused.integrations.huggingface.swapping.swap import change_class

# Half the spacing of bf16 values just below 1, the largest score. Rounding may change a bias by at most this.
MAX_BIAS_ERROR = 2**-9


def to_stock[Model: nn.Module](model: Model) -> Model:
    """Restore the original routers, in place, so that any engine can serve what `save_pretrained` then writes.

    A balancer's bias is merged into the model's own. The losses and Takagi's state, which do not affect the selection,
    are dropped. If the original routers would select other experts, it raises and changes nothing.

    Args:
        model: a swapped model with no adapter.

    Returns:
        `model`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if has_adapter_layers(model):
        raise ValueError(
            "model must have no adapter, whose base this would change. Use to_stock(model.merge_and_unload())"
        )
    parents, routers = find_parent_models(model, find_routers(model)), find_swapped_routers(model)
    updates = [update for name, router in routers.items() if (update := _compute_exported_bias(model, name, router))]
    for model_bias, value in updates:
        model_bias.data = value  # in fp32, as the swapped router added it
    for router in routers.values():
        for name in inspect.get_annotations(SwappedRouter):
            if name in vars(router) or name in router._modules:
                delattr(router, name)
        change_class(router, router.original_class)
    for module in model.modules():
        _remove_hooks(module)
    if not routers:  # it was built from a swapped model's config, which must not change
        unshare_configs(model)
    update_configs(model, parents)
    return model


def _compute_exported_bias(model: nn.Module, name: str, router: SwappedRouter) -> tuple[Tensor, Tensor] | None:
    """Return the model's own bias, and the value with which the original router selects as the swapped one does."""
    if router.fisher is not None:
        raise ValueError(
            f"Cannot export {name}: it has a projection, which no original router computes. Call "
            "swap_routers(model, fisher=None) to discard it; this changes the routing"
        )
    router.restore_bias()
    model_bias, num_experts = get_model_bias(model, name), get_num_experts(router)
    added_bias = router.balancer.bias if router.balancer is not None and router.has_added_bias else None
    if model_bias is None:
        if added_bias is not None and added_bias.any():
            raise ValueError(
                f"Cannot export {name}: it has a trained bias, and the original router has no expert bias. Call "
                "swap_routers(model, balancer=None) to discard it; this changes the routing"
            )
        return None
    model_dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())
    load_dtype = model_dtype if router.family.rounds_bias else torch.float32
    if added_bias is None and model_bias.itemsize <= load_dtype.itemsize:
        return None
    check_bias_is_in_memory(model_bias, name, num_experts)
    bias = model_bias.detach()
    if added_bias is not None:
        added_bias = added_bias.to(bias.device, copy=True).view_as(bias)
        bias = added_bias if stores_total_bias(router.balancer) else added_bias + bias
    if router.family.last_bias_value is not None:
        bias = bias - bias[-1] + router.family.last_bias_value  # a constant offset does not change the selection
    return model_bias, _fit_bias_to_dtype(name, bias, load_dtype)


def _fit_bias_to_dtype(name: str, bias: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a bias that selects as `bias` does, also after a loader has rounded it to `dtype`.

    Subtracting a constant does not change the selection. bf16 rounds 5.00 and 5.01 to one value, but not ∓0.005.
    """
    if torch.equal(bias.to(dtype).to(bias.dtype), bias):
        return bias
    low, high = bias.aminmax()
    if bias.abs().max() > (high - low).clamp(max=1):
        bias = bias - (low + high) / 2
    if (error := (bias.to(dtype) - bias).abs().max().item()) > MAX_BIAS_ERROR:
        raise ValueError(
            f"Cannot export {name}: transformers' loader would round its bias to {dtype}, by up to {error:.2g}, which "
            "changes the routing. Call model.float() first, or save the swapped model and load it with "
            f"{PACKAGE}.from_pretrained"
        )
    return bias


def _remove_hooks(module: nn.Module) -> None:
    """PyTorch removes a hook only through a handle, and the handles do not survive a pickle of the model."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if str(getattr(hook, "__module__", "")).startswith(PACKAGE)]:
            del hooks[key]
    for name in [name for name in vars(module) if name.startswith("moe_fused_")]:
        delattr(module, name)
