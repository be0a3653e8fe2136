"""Connects launches to autograd, and raises for the derivatives that the kernels do not have."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.func import debug_unwrap

OptionalTensors = tuple[Tensor | None, ...]

_LEAF = torch.empty(0, device="cpu", requires_grad=True)


def check_no_transform(*tensors: Tensor | None) -> None:
    """Raise for a tensor that a kernel would misread: one with a tangent, or one that `torch.func` has wrapped.

    Under `torch.compile` the operator rejects wrapped tensors itself, but it would drop a tangent.
    """
    is_eager, is_forward_mode = not torch.compiler.is_compiling(), forward_ad._current_level >= 0
    for tensor in tensors:
        if tensor is not None:
            if is_eager and debug_unwrap(tensor, recurse=False) is not tensor:
                raise RuntimeError("moe_fused's kernels do not support torch.func transforms; use backend='reference'")
            if is_forward_mode and forward_ad.unpack_dual(tensor).tangent is not None:
                raise RuntimeError("moe_fused's kernels have no forward-mode derivative; use backend='reference'")


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError("moe_fused's kernels have no second derivative; use backend='reference'")


def forbid_double_backward(gradients: OptionalTensors, *sources: Tensor | None) -> OptionalTensors:
    """Under `create_graph`, make `gradients` raise when differentiated. They would count as constants of `sources`."""
    if not torch.is_grad_enabled():
        return gradients
    return tuple(None if grad is None else _NoSecondDerivative.apply(grad.detach(), *sources) for grad in gradients)


class LaunchFunction(torch.autograd.Function):
    """The derivative of a launch's first output. A subclass adds `backward`, and may override `save`.

    Further outputs are intermediate results for the backward pass. `save` receives them after the input tensors.

    An eager call goes through this class, which takes less host time than the operator. A compiled call goes through
    the operator, which registers the same `save` and `backward`.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        """`inputs` are the differentiable tensors, then one tuple of everything else, which autograd does not scan."""
        launch, save, tensors, settings = inputs[-1]
        outputs = launch(tensors, *settings)
        save(ctx, tensors + outputs[1:], settings)
        return outputs[0]

    @staticmethod
    def save(ctx: Any, tensors: OptionalTensors, settings: tuple[object, ...]) -> None:
        ctx.save_for_backward(*tensors)
        ctx.settings = settings


def apply_launch(
    function: type[LaunchFunction],
    launch: Callable[..., Sequence[Any]],
    floats: OptionalTensors,
    indices: tuple[Tensor, ...],
    settings: tuple[object, ...],
) -> Tensor:
    """Call `launch(floats + indices, *settings)`, through `function` if one of `floats` needs a gradient."""
    check_no_transform(*floats, indices[0])
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        for tensor in floats:
            if tensor is not None and tensor.requires_grad:
                return function.apply(*floats, (launch, function.save, floats + indices, settings))
    return launch(floats + indices, *settings)[0]


def finish_backward(ctx: Any, gradients: OptionalTensors, *sources: Tensor | None) -> OptionalTensors:
    """Return the result of a `backward`: `gradients`, which depend on `sources`, then None for each other input."""
    return forbid_double_backward(gradients, *sources) + (None,) * (len(ctx.needs_input_grad) - len(gradients))


def require_grad(logits: Tensor) -> Tensor:
    """Attach `logits` to the graph even if the gate is frozen, because the backward pass accumulates the statistics."""
    return logits if logits.requires_grad else _AttachToGraph.apply(logits, _LEAF)


class _AttachToGraph(torch.autograd.Function):
    """`logits.requires_grad_()` would store a gradient, and cannot be compiled."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, leaf: Tensor) -> Tensor:
        return logits.view_as(logits)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, torch.zeros(0, device="cpu")
