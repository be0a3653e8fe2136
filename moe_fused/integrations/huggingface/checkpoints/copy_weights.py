"""`copy_moe_weights`: between an `MoE` and a transformers MoE block."""

import torch
from torch import Tensor, nn

from moe_fused.initialization import distribute_like
from moe_fused.integrations.huggingface.checkpoints.block_validation import check_same_function
from moe_fused.integrations.huggingface.checkpoints.block_weights import (
    SELECTION_BIAS,
    check_is_loaded,
    get_weight_views,
    is_bias,
    read_weights,
    write_weights,
)
from moe_fused.layer import MoE

BALANCER_BIAS = "router.balancer.bias"
LAYER_KEYS = {"router.weight", "router.bias", "gate_up", "down", "shared.gate_up.weight", "shared.down.weight"}


@torch.no_grad()
def copy_moe_weights(source: nn.Module, destination: nn.Module) -> None:
    """Copy the gate, the biases, the experts and the shared expert, so that `destination` computes what `source` does.

    A bias that only `destination` has is set to 0. `destination` keeps its dtypes, its device and its settings.
    The `MoE` may be sharded; then call this on every rank.

    Args:
        source: an `MoE`, or an MoE block of transformers such as `model.model.layers[0].mlp`.
        destination: the other of the two, with the same sizes and routing settings.

    Raises:
        ValueError: if the two would differ in `eval()`. It names the difference, and `destination` is unchanged.
    """
    layer, block = (source, destination) if isinstance(source, MoE) else (destination, source)
    if not isinstance(layer, MoE) or isinstance(block, MoE) or not isinstance(block, nn.Module):
        raise TypeError(
            "one of source and destination must be an MoE and the other an MoE block of transformers, got "
            f"{type(source).__name__} and {type(destination).__name__}"
        )
    views, state = get_weight_views(block), _get_layer_tensors(layer, is_source=layer is source)
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.inference_mode(False), torch.no_grad():
        check_same_function(layer, block)

    if layer is source:
        weights = {key: getattr(tensor, "full_tensor", tensor.detach)() for key, tensor in state.items()}
        if (basis := layer.router.gate_basis) is not None:
            for key in weights.keys() & {"router.weight", "router.bias"}:
                weights[key] = basis.double() @ weights[key].double()
        write_weights(views, _match_biases(weights, {key: parts[0] for key, parts in views.items()}))
    else:
        weights = _match_biases(read_weights(views), state)
        weights = {key: distribute_like(weights[key], tensor) for key, tensor in state.items()}
        if layer.router.balancer is not None:
            weights[BALANCER_BIAS] = weights.pop(SELECTION_BIAS)
        layer.load_state_dict(weights, strict=False)


def _get_layer_tensors(layer: MoE, is_source: bool) -> dict[str, Tensor]:
    """Return the tensors that determine the output of `layer`, with a balancer's bias under `SELECTION_BIAS`."""
    if layer.router.fisher is not None:
        raise ValueError("MoE has a `fisher` projection, which no block of transformers has. Use swap_routers for it")
    if layer.router.gate_basis is not None and not is_source:
        raise ValueError("destination has a low-rank gate, which cannot store a full one. Build it without gate_basis")
    tensors = {}
    for key, tensor in layer.state_dict().items():
        if not key.startswith(("router.takagi.", "router.gate_basis")):
            key = SELECTION_BIAS if key == BALANCER_BIAS else key
            if key not in {*LAYER_KEYS, SELECTION_BIAS}:
                raise ValueError(f"MoE has {key}, which cannot be copied. Merge its adapters and remove its wrappers")
            check_is_loaded(f"MoE.{key}", tensor)
            tensors[key] = tensor
    return tensors


def _match_biases(weights: dict[str, Tensor], targets: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `weights` with zeros for the biases that only `targets` has. Raise if a bias would be lost or rounded."""
    for key in weights.keys() - targets.keys():
        if weights[key].any():
            name = "selection bias" if key == SELECTION_BIAS else key
            raise ValueError(
                f"source has a non-zero {name}, and destination has no such bias. An MoE has a selection bias with "
                "`bias=`, a gate bias with `gate_bias=True`, and no other"
            )
    if SELECTION_BIAS in weights and SELECTION_BIAS in targets:
        bias, dtype = weights[SELECTION_BIAS], targets[SELECTION_BIAS].dtype
        if not torch.equal(bias.to(dtype).to(bias.dtype), bias):
            raise ValueError(
                f"destination stores its selection bias in {dtype}, and that rounding would change the routing. "
                "Keep that tensor in float32"
            )
    return {key: torch.zeros(target.shape) for key, target in targets.items() if is_bias(key)} | weights
