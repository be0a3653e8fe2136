"""Maps the tensors of a transformers MoE block to the `state_dict` keys and the layout of `MoE`."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_fused.checks import FLOAT_DTYPES

SELECTION_BIAS = "router.choice_bias"
SELECTION_BIAS_NAMES = ("e_score_correction_bias", "expert_bias")
# A swapped router's training state. It does not change the output, unless `differs_from_original` is set.
TRAINING_STATE = {"takagi", "balancer"}

# Each key's views are concatenated along the gate/up dimension. Writing to a view writes to the block.
WeightViews = dict[str, list[Tensor]]


def get_router(block: nn.Module) -> nn.Module:
    router = _find_child(block, "gate", "router")
    if router is None:
        raise TypeError(
            "copy_moe_weights needs an MoE block of transformers, which has a `gate` or a `router`, got "
            f"{type(block).__name__}. Pass one layer's block, such as model.model.layers[0].mlp"
        )
    return router


def get_shared_expert(block: nn.Module) -> nn.Module | None:
    return _find_child(block, "shared_experts", "shared_expert", "shared_mlp")


def get_weight_views(block: nn.Module) -> WeightViews:
    """Return views of all tensors of `block`. A bias that `MoE` lacks keeps its key; any other such tensor raises."""
    router, block_name = get_router(block), type(block).__name__
    if getattr(router, "differs_from_original", False):
        raise ValueError(
            f"{block_name} has a swapped router with a projection or an added bias. Copy a block without them"
        )
    state = block.state_dict(keep_vars=True)
    unmapped = {name: tensor for name, tensor in state.items() if TRAINING_STATE.isdisjoint(name.split("."))}
    for name, tensor in unmapped.items():
        check_is_loaded(f"{block_name}.{name}", tensor)
        if hasattr(tensor, "to_local"):
            raise ValueError(f"{block_name}.{name} must be a full tensor, got a DTensor. Load the model unsharded")

    views: WeightViews = {}

    def take_tensors(*names: str) -> list[Tensor]:
        return [unmapped.pop(name).detach() for name in names if name in unmapped]

    prefixes = {child: name for name, child in block.named_children()}
    gate_names = [name for name in unmapped if name.startswith(f"{prefixes[router]}.") and name.endswith("weight")]
    views["router.weight"] = take_tensors(*gate_names) if len(gate_names) == 1 else []
    views["router.bias"] = take_tensors(f"{prefixes[router]}.bias")
    bias_names = [name for name in unmapped if name.endswith(SELECTION_BIAS_NAMES)]
    views[SELECTION_BIAS] = [bias.view(-1) for bias in take_tensors(*bias_names)]

    experts: Any = getattr(block, "experts", None)
    is_transposed = getattr(experts, "is_transposed", experts is not None)  # Llama 4's are, and JetMoE's are not
    gate_up = take_tensors("experts.gate_up_proj", "experts.up_proj", "input_linear.weight")  # the last is JetMoE's
    down = take_tensors("experts.down_proj", "output_linear.weight")
    for key, weights in (("gate_up", gate_up), ("down", down)):
        views[key] = [weight if is_transposed else weight.mT for weight in weights]
    if dbrx_weights := take_tensors("experts.mlp.w1", "experts.mlp.v1", "experts.mlp.w2"):
        w1, v1, w2 = (weight.unflatten(0, (experts.num_experts, -1)) for weight in dbrx_weights)
        views |= {"gate_up": [w1.mT, v1.mT], "down": [w2]}

    if (shared := get_shared_expert(block)) is not None:
        for key, names in (("gate_up", ("gate_up", "gate", "up")), ("down", ("down",))):
            weights = take_tensors(*(f"{prefixes[shared]}.{name}_proj.weight" for name in names))
            views[f"shared.{key}.weight"] = [weight for weight in weights if weight.numel()]

    if extra_names := [name for name in unmapped if not is_bias(name)]:
        raise ValueError(f"MoE cannot express {block_name}: it has no counterpart of {', '.join(extra_names)}")
    views |= {name: [bias.detach()] for name, bias in unmapped.items()}
    return {key: parts for key, parts in views.items() if parts}


def check_is_loaded(name: str, tensor: Tensor) -> None:
    if tensor.is_meta or tensor.dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"{name} must be a float tensor in memory, got {tensor.dtype} on {tensor.device}. Load the model without "
            "offloading or quantization"
        )


def read_weights(views: WeightViews) -> dict[str, Tensor]:
    return {key: torch.cat(parts, _get_split_dim(parts)) if parts[1:] else parts[0] for key, parts in views.items()}


def write_weights(views: WeightViews, weights: dict[str, Tensor]) -> None:
    for key, parts in views.items():
        for view, values in zip(parts, weights[key].chunk(len(parts), _get_split_dim(parts)), strict=True):
            view.copy_(values)


def is_bias(key: str) -> bool:
    """A missing bias is equivalent to zeros. No other tensor has such a default."""
    return key.endswith("bias")


def _get_split_dim(parts: list[Tensor]) -> int:
    """The gate/up dimension: the last of the routed experts' `[E, in, out]`, the first of a linear layer's weight."""
    return 2 if parts[0].dim() == 3 else 0


def _find_child(block: nn.Module, *names: str) -> nn.Module | None:
    return next((child for name, child in block.named_children() if name in names), None)
