"""Finds the routers in a model, and rejects those that a fused router cannot replace."""

import re
from collections.abc import Mapping

from torch import nn

from moe_fused.integrations.huggingface.models.accessors import get_original_class
from moe_fused.integrations.huggingface.models.registry import FAMILIES, find_family
from moe_fused.integrations.huggingface.models.router_validation import check_matches_original
from moe_fused.integrations.huggingface.models.types import ModelInputs

# What PEFT adds to the name of a router that it wraps or copies.
PEFT_NAME_PARTS = re.compile(r"\.(original_module|modules_to_save\.[^.]+|base_layer)(?=\.|$)")


def list_routers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the supported routers by name, swapped or not, in module order."""
    return {name: module for name, module in model.named_modules() if find_family(get_original_class(module))}


def find_routers(model: nn.Module) -> dict[str, nn.Module]:
    """Return `list_routers(model)`, and raise if it is empty."""
    if not (routers := list_routers(model)):
        raise ValueError(
            f"model must contain a transformers router from one of the families {', '.join(FAMILIES)}, "
            f"got a {type(model).__name__} with none"
        )
    return routers


def find_ancestors[Parent: nn.Module](model: nn.Module, name: str, parent_type: type[Parent]) -> list[Parent]:
    """Return the modules of `parent_type` that contain the submodule `name`, outermost first."""
    parts = name.split(".")
    parents = (model.get_submodule(".".join(parts[:length])) for length in range(len(parts)))
    return [module for module in parents if isinstance(module, parent_type)]


def check_can_swap(model: nn.Module, routers: Mapping[str, nn.Module]) -> None:
    """Raise unless swapping `routers`, from `find_routers`, preserves what the model computes."""
    for name in routers:
        check_router_is_called(model, name)
    check_matches_original(model, routers)


def check_router_is_called(model: nn.Module, name: str) -> None:
    """Quantizers and hub kernels can replace a block, or its `forward`, by one that only reads the router's weight."""
    block = model.get_submodule(name.rpartition(".")[0])
    forward = getattr(block, "_old_forward", block.forward)  # accelerate's name for the method that its hook wraps
    is_replaced = getattr(forward, "__func__", None) is not type(block).forward
    if "." in name and (is_replaced or type(block).__name__ == "Mxfp4GptOssMLP"):
        raise ValueError(
            f"the parent of {name} must run its original forward pass, got a {type(block).__name__} that can "
            "bypass the router. Load the model with use_kernels=False, and MXFP4 weights with dequantize=True"
        )


def check_routers_see_every_token(inputs: ModelInputs) -> None:
    """A mask or a routing record has an entry per token, and cannot be aligned with a router that gets a subset."""
    is_image = inputs.get("moe_mm_token_type_ids")
    if is_image is not None and is_image.any():
        raise ValueError(
            "moe_mm_token_type_ids marks image tokens, and ERNIE 4.5 VL splits such a batch between two routers in "
            "each layer, so its tokens cannot be masked, measured or recorded. Use swap_routers(model) with no "
            "options, and no prepare_trainer, record_routing or replay_routing"
        )
