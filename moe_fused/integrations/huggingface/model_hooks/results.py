"""`aux_loss` and `router_stats`: the routers' results in the latest forward pass."""

import torch
from torch import Tensor, nn

from moe_fused.integrations.huggingface.model_hooks.install import LOAD_HINT, find_stacks
from moe_fused.integrations.huggingface.model_hooks.router_stack import RouterStack
from moe_fused.integrations.huggingface.routers.forward_context import LayerStats, sum_losses


def aux_loss(model: nn.Module) -> Tensor:
    """Return the routers' weighted losses in the latest forward pass, summed over layers.

    Add it to a loss that is computed outside the model; `output.loss` already includes it. If the model runs again
    under `no_grad` before the backward pass, as for DPO's reference, this is still the loss that has a gradient.

    Args:
        model: a swapped model, or a wrapper of one.

    Returns:
        A differentiable fp32 scalar.
    """
    stacks = _get_stacks(model)
    results = [stack.get_undifferentiated_result() for stack in stacks] if torch.is_grad_enabled() else []
    if not any(results):
        results = [stack.latest for stack in stacks]
    losses = [result.get_loss_proxy("aux_loss") for result in results if result is not None]
    if all(router.is_plain for stack in stacks for router in stack.routers):
        raise ValueError(
            "model must have been swapped with a method, a loss weight or a balancer, got one with none of them. "
            "Pass one to swap_routers, such as balance_weight=0.01"
        )
    if not losses:
        raise RuntimeError("aux_loss needs a forward pass of the model first; `generate` computes no loss")
    return sum_losses(losses, losses[0].device)


def router_stats(model: nn.Module) -> dict[str, LayerStats]:
    """Return each router's statistics in the latest forward pass on this rank. `generate` computes none.

    Args:
        model: a swapped model, or a wrapper of one.

    Returns:
        By router name, its `Stats` and its `[E]` int64 counts.
    """
    stacks = _get_stacks(model)
    stats = {name: layer for stack in stacks for name, layer in stack.get_stats().items()}
    if not stats and all(router.is_plain for stack in stacks for router in stack.routers):
        raise RuntimeError(
            "after a plain swap, router_stats needs a forward pass that is not compiled and is given no cache. "
            "To measure those too, use prepare_trainer, or pass a balance_weight to swap_routers"
        )
    return stats


def _get_stacks(model: nn.Module) -> list[RouterStack]:
    if not (stacks := find_stacks(model)):
        raise ValueError(
            f"model must have been through swap_routers, got a {type(model).__name__} that has not. {LOAD_HINT}"
        )
    return list(stacks.values())
