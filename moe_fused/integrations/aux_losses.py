"""Passes `route`'s losses to a framework that logs and backpropagates each separately: Megatron or torchtitan."""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from moe_fused.types import FrameworkRouting


def get_unweighted_losses(routing: FrameworkRouting, names: list[str], first_weight: float = 1.0) -> dict[str, Tensor]:
    """Returns the fields `names` of `routing.stats`, as scalar tensors by name.

    The kernels differentiate only the weighted sum, `routing.aux_loss`. So the first value carries the gradient of that
    sum, and the others carry none. The framework multiplies the first value by `first_weight`.
    """
    values = {name: getattr(routing.stats, name) for name in names}
    for name in names[:1]:
        total = routing.aux_loss if first_weight == 1 else routing.aux_loss / first_weight
        values[name] = _RedirectGradient.apply(values[name], total)
    return values


class _RedirectGradient(torch.autograd.Function):
    """`value + (source - source.detach())`, with no kernel launch."""

    @staticmethod
    def forward(ctx: FunctionCtx, value: Tensor, source: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad
