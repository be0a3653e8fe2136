"""Registers the operators of `torch.ops.moe_fused`. Exported programs store their names and schemas, so keep both."""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_fused.runtime.autograd import LaunchFunction, OptionalTensors

# A kernel can read these directly. A subclass, such as a fake tensor or the result of an asynchronous collective, may
# have no storage of its own, and must go through the dispatcher.
BASE_TENSOR_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))

_LIBRARY = torch.library.Library("moe_fused", "FRAGMENT")
_import_function = functools.cache(pkgutil.resolve_name)


def define_op(
    name: str,
    schema: str,
    implementation: Callable[..., object],
    fake: Callable[..., object],
    *,
    backward: Callable[..., object] | None = None,
    setup_context: Callable[..., None] | None = None,
    tags: tuple[torch.Tag, ...] = (),
) -> Callable[..., Any]:
    """Register the operator `moe_fused::name`.

    Args:
        name: the operator's name, without the namespace.
        schema: its signature, such as "(Tensor hidden, Tensor weight) -> Tensor".
        implementation: computes the outputs, on any device.
        fake: allocates the outputs, for tracing.
        backward, setup_context: as in `torch.library.register_autograd`, if the operator is differentiable.
        tags: in addition to `pt2_compliant_tag`.

    Returns:
        `torch.ops.moe_fused.<name>.default`.
    """
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moe_fused::{name}", fake, lib=_LIBRARY)
    if backward is not None:
        torch.library.register_autograd(f"moe_fused::{name}", backward, setup_context=setup_context, lib=_LIBRARY)
    return getattr(torch.ops.moe_fused, name).default


def define_launch_op(
    name: str, schema: str, launch: str, allocate: str, function: type[LaunchFunction] | None = None
) -> Callable[..., Sequence[Any]]:
    """Register a launch with `define_op`, without importing Triton.

    Args:
        name, schema: as in `define_op`. The schema lists all tensors before the other parameters, the settings.
        launch: "module:function", imported on first use. It takes `(tensors, *settings)` and returns a tuple.
        allocate: the same for a function that only allocates the outputs.
        function: the derivative, if there is one.

    Returns:
        A function with the signature of `launch`. It calls the operator under `torch.compile` and for a tensor
        subclass. Otherwise it calls `launch` directly, because the dispatcher takes as much host time as a launch.
    """
    parameters, results = schema.split(" -> ")
    tensor_count, has_single_output = parameters.count("Tensor"), results == "Tensor"

    def call_flat(target: str, *arguments: object) -> object:
        outputs = _import_function(target)(arguments[:tensor_count], *arguments[tensor_count:])
        return outputs[0] if has_single_output else outputs

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        assert function is not None
        intermediates = () if has_single_output else output[1:]
        ctx.mark_non_differentiable(*[tensor for tensor in intermediates if tensor is not None])
        ctx.set_materialize_grads(False)  # autograd would fill a gradient with zeros for each intermediate
        function.save(ctx, (*inputs[:tensor_count], *intermediates), inputs[tensor_count:])

    def backward(ctx: Any, grad: Tensor | None, *_: None) -> OptionalTensors:
        assert function is not None
        return (None,) * len(ctx.needs_input_grad) if grad is None else function.backward(ctx, grad)

    operator = define_op(
        name,
        schema,
        lambda *arguments: call_flat(launch, *arguments),
        lambda *arguments: call_flat(allocate, *arguments),
        backward=None if function is None else backward,
        setup_context=setup_context,
    )

    def call_launch(tensors: OptionalTensors, *settings: object) -> Sequence[Any]:
        if not torch.compiler.is_compiling() and BASE_TENSOR_TYPES.issuperset(map(type, tensors)):
            return _import_function(launch)(tensors, *settings)
        outputs = operator(*tensors, *settings)
        return (outputs,) if has_single_output else outputs

    return call_launch
