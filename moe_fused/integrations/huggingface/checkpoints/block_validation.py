"""Checks that an `MoE` and a transformers block compute the same function of the same weights.

Both run as fp32 CPU clones with random weights. Trained weights could hide a difference, such as a limit that they do
not reach on this batch, and 16-bit rounding would change which experts are selected.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe_fused.integrations.huggingface.checkpoints.block_weights import (
    SELECTION_BIAS,
    TRAINING_STATE,
    get_router,
    get_shared_expert,
    get_weight_views,
    is_bias,
    read_weights,
)
from moe_fused.integrations.huggingface.experts.validation import find_activation, get_matmul_tolerance, sample_tensor
from moe_fused.integrations.huggingface.models.accessors import get_original_class, get_route_settings
from moe_fused.integrations.huggingface.models.cloning import clone_on_cpu
from moe_fused.integrations.huggingface.models.registry import find_family
from moe_fused.layer import MoE
from moe_fused.types import Groups

NUM_TOKENS = 128
MAX_NEAR_TIES = 1  # tokens for which rounding may select another expert
# Steps that `MoE` lacks and that no tensor reveals, by a prefix of the block's class name.
UNSUPPORTED_STEPS = {
    "Llama4": "multiplies the experts' inputs, not their outputs, by the routing weights",
    "Phimoe": "selects experts with sparsemixer",
    "Kolibri": "adds its bias to the logits, not to the scores",
}
# Attributes of a block or its router, with the value at which `MoE` can express them.
NEUTRAL_ATTRIBUTES = {"router_logit_softcapping": 0, "zero_expert_num": 0, "shared_expert_combination_strategy": "sum"}


def check_same_function(layer: MoE, block: nn.Module) -> None:
    """Raise a ValueError that names the difference, unless `layer` and `block` agree on a random batch."""
    generator = torch.Generator().manual_seed(0)
    block_clone, layer_clone = _clone_block(block, generator), _clone_layer(layer)
    views, state = get_weight_views(block_clone), layer_clone.state_dict()
    for key in views.keys() - state.keys():
        views[key][0].zero_()
    weights = read_weights(views)
    differences = list(_describe_shape_differences(state, weights))
    if not differences:
        # The gate ignores the second half of the hidden state. That half ranges up to 1,000 to reach the activations'
        # limits, while the scores stay unsaturated.
        gate_width = (layer.router.hidden_size + 1) // 2
        hidden = torch.randn(NUM_TOKENS, layer.router.hidden_size, generator=generator, dtype=torch.float32)
        hidden[:, gate_width:] *= torch.logspace(-1, 3, NUM_TOKENS).unsqueeze(1)
        weights["router.weight"].mul_(2)[:, gate_width:] = 0
        zeros = {key: torch.zeros(tensor.shape, dtype=torch.float32) for key, tensor in state.items() if is_bias(key)}
        layer_clone.load_state_dict({key: (zeros | weights)[key] for key in state}, assign=True)
        expected = layer_clone(hidden)[0]
        if _groups_match(layer_clone, block_clone) and _outputs_match(block_clone(hidden.unsqueeze(0)), expected):
            return
        shared, block_shared = layer_clone.shared, get_shared_expert(block_clone)
        if shared and block_shared and not _outputs_match(block_shared(hidden), shared(hidden)):
            differences.append("the shared experts' activations differ, and MoE's is that of its routed experts")
    differences += _describe_setting_differences(layer_clone, block_clone, generator)
    reason = "; ".join(differences) or "their outputs differ on a random batch"
    raise ValueError(f"Cannot copy between MoE and {type(block).__name__}: {reason}")


def _clone_block(block: nn.Module, generator: torch.Generator) -> nn.Module:
    def sample_weight(shape: Sequence[int], _: torch.dtype) -> Tensor:
        if len(shape) == 3:
            return sample_tensor(shape, generator)
        return torch.randn(*shape, generator=generator, dtype=torch.float32) / math.sqrt(max(shape[-1], 1))

    clone = clone_on_cpu(block, sample_weight)
    router = get_router(clone)
    router.__class__ = get_original_class(router)
    for name in TRAINING_STATE:
        router._modules.pop(name, None)
    experts: Any = getattr(clone, "experts", None)
    if hasattr(experts, "config"):
        experts.config = copy.deepcopy(experts.config)
        experts.config._experts_implementation = "eager"
    return clone.eval()


def _clone_layer(layer: MoE) -> MoE:
    """Return a meta-device layer with the settings that determine the output of `layer.eval()`."""
    router = layer.router
    settings: dict[str, Any] = {
        name: value for name, value in router.settings.items() if name in ("score", "normalize", "scale", "groups")
    }
    if router.balancer is not None or router.choice_bias is not None:
        settings["bias"] = torch.zeros(router.num_experts)
    shared_size = 0 if layer.shared is None else layer.shared.down.weight.shape[1]
    sizes = (router.hidden_size, layer.down.shape[1], router.num_experts, router.top_k)
    return MoE(
        *sizes, layer.activation, shared_size, device="meta", gate_bias=router.bias is not None, **settings
    ).eval()


def _groups_match(layer: MoE, block: nn.Module) -> bool:
    """Compare the settings, since a group limit may change too few tokens' selections for the random batch to show."""

    def get_effective_groups(groups: Groups | None) -> Groups | None:
        if groups is None or groups.kept == groups.count or (groups.top == 1 and groups.kept >= top_k):
            return None  # the kept groups always contain the top_k best experts
        return groups

    router, top_k = get_router(block), layer.router.top_k
    if find_family(type(router)) is None:
        return True
    layer_groups, block_groups = layer.router.settings.get("groups"), get_route_settings(router).get("groups")
    return get_effective_groups(layer_groups) == get_effective_groups(block_groups)


def _outputs_match(output: Tensor | tuple[Tensor, ...], expected: Tensor) -> bool:
    actual = (output[0] if isinstance(output, tuple) else output).reshape(expected.shape)
    is_close = (actual - expected).norm(dim=1) <= get_matmul_tolerance() * expected.norm(dim=1)
    return int((~is_close).sum()) <= MAX_NEAR_TIES


def _describe_shape_differences(state: dict[str, Tensor], block_weights: dict[str, Tensor]) -> Iterator[str]:
    for key in state | block_weights:
        layer_shape, block_shape = (list(each[key].shape) if key in each else None for each in (state, block_weights))
        if layer_shape != block_shape and not (is_bias(key) and None in (layer_shape, block_shape)):
            name = "the selection bias" if key == SELECTION_BIAS else key
            yield f"{name} is {layer_shape or 'missing'} in MoE and {block_shape or 'missing'} in the block"


def _describe_setting_differences(layer: MoE, block: nn.Module, generator: torch.Generator) -> Iterator[str]:
    router = get_router(block)
    for prefix, step in UNSUPPORTED_STEPS.items():
        if type(block).__name__.startswith(prefix):
            yield f"the block {step}"
    for name, neutral in NEUTRAL_ATTRIBUTES.items():
        if (value := getattr(block, name, getattr(router, name, neutral))) != neutral:
            yield f"the block has {name}={value!r}, which MoE cannot express"

    top_k = layer.router.top_k
    defaults = {"top_k": top_k, "score": "softmax", "normalize": top_k > 1, "scale": 1.0, "groups": None}
    layer_settings = {**defaults, **layer.router.settings, "activation": layer.activation}
    block_settings: dict[str, Any] = {"top_k": getattr(block, "top_k", getattr(router, "top_k", top_k))}
    if find_family(type(router)) is not None:
        block_settings = {**defaults, **get_route_settings(router)}
        block_settings["scale"] *= getattr(block, "routed_scaling_factor", 1.0)
    experts: Any = getattr(block, "experts", None)
    if hasattr(experts, "has_gate"):
        with torch.enable_grad():
            block_settings["activation"] = find_activation(experts, generator) or "one that Activation cannot express"
    for name in (*defaults, "activation"):
        if name in block_settings and layer_settings[name] != block_settings[name]:
            yield f"{name} is {layer_settings[name]!r} in MoE and {block_settings[name]!r} in the block"
