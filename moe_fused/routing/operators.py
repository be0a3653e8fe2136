"""The operators `moe_fused::route` and `moe_fused::route_backward`, for `torch.compile` and for tensor subclasses.

A schema takes only tensors and primitive values. So the named tuples are passed flattened, and an absent output is
returned as an empty uint8 tensor.
"""

import inspect
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_fused.inputs import Accumulators, RouteConfig, RouteInputs
from moe_fused.kernels import buffers as buffer_layouts
from moe_fused.kernels.tuning import matmul
from moe_fused.routing import buffers, kernel_config
from moe_fused.routing.buffers import Gradients, Outputs, Saved, needs_invalid_flag, unflatten_records
from moe_fused.routing.launch import InputFlags, launch_backward, launch_forward
from moe_fused.runtime.autograd import OptionalTensors
from moe_fused.runtime.custom_op import define_op
from moe_fused.types import Groups


def compute_revision() -> str:
    """Return a checksum of the code that sizes the outputs.

    Inductor caches compiled graphs on disk with those sizes in them, and keys them on an operator's arguments.
    Without this argument, a new release would load the graphs of an old one.
    """
    source = "".join(map(inspect.getsource, (buffers, kernel_config, buffer_layouts, matmul)))
    return f"{zlib.crc32(source.encode()):x}"


REVISION = compute_revision()


def trace_route(inputs: RouteInputs, config: RouteConfig, accumulators: Accumulators) -> Outputs:
    return Outputs(*restore_none(TracedRoute.apply(*inputs, *accumulators, *config)))


class TracedRoute(torch.autograd.Function):
    """Dynamo traces this, so that the accumulators are not inputs of the forward operator. The compiled graph would
    check their versions, and reject a second micro-batch that is in flight during the first one's backward pass."""

    @staticmethod
    def forward(ctx: Any, *arguments: object) -> tuple[Tensor, ...]:
        inputs, accumulators, config = unflatten_records(arguments, RouteInputs, Accumulators, RouteConfig)
        outputs = call_forward_op(inputs, config, needs_invalid_flag(config, accumulators))
        _save_op_context(ctx, inputs, config, accumulators, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> OptionalTensors:
        return _compute_gradients(ctx, *grads)


def save_context(ctx: Any, inputs: RouteInputs, config: RouteConfig, accumulators: Accumulators, out: Outputs) -> None:
    """Save the fields of `Saved`. The caller gets none of these outputs, so it may modify its results in place."""
    counts = out.counts if needs_invalid_flag(config, accumulators) else None
    for_losses = out.loss_grads, out.sequence_grads, out.leaf_totals, counts, out.cutoffs
    ctx.save_for_backward(inputs.logits, inputs.basis, out.prepared, out.saved, *for_losses)
    ctx.config = config
    ctx.input_flags = inputs.bias is not None, inputs.replay is not None, inputs.frame is not None
    # Not saved tensors: other micro-batches modify them before this backward pass.
    ctx.leaf_accumulator, ctx.count_accumulator, ctx.margin_accumulator = accumulators


def _save_op_context(
    ctx: Any, inputs: RouteInputs, config: RouteConfig, accumulators: Accumulators, outputs: tuple[Tensor, ...]
) -> None:
    save_context(ctx, inputs, config, accumulators, Outputs(*restore_none(outputs)))
    ctx.mark_non_differentiable(*outputs[len(Gradients._fields) :])


def _setup_context(ctx: Any, inputs: tuple[object, ...], output: tuple[Tensor, ...]) -> None:
    """For a graph that calls the operator directly, as those of `torch.export` do. It has no accumulators."""
    route_inputs, config, *_ = unflatten_records(inputs, RouteInputs, RouteConfig)
    _save_op_context(ctx, route_inputs, config, Accumulators(), output)


def _compute_gradients(ctx: Any, *grad_outputs: Tensor) -> OptionalTensors:
    config = ctx.config
    is_returned = (True, config.return_counts, config.return_probs, config.return_sums)  # by field of `Gradients`
    grads = [grad if exists else None for grad, exists in zip(grad_outputs, is_returned, strict=False)]
    tensors = (*ctx.saved_tensors, *grads, ctx.leaf_accumulator, ctx.count_accumulator, ctx.margin_accumulator)
    grad_logits, grad_basis = call_backward_op(tensors, config, ctx.input_flags, ctx.needs_input_grad[1])
    return grad_logits, grad_basis, *[None] * (len(ctx.needs_input_grad) - 2)


def call_forward_op(inputs: RouteInputs, config: RouteConfig, has_invalid_flag: bool) -> tuple[Tensor, ...]:
    return FORWARD_OP(*inputs, *_flatten_config(config), has_invalid_flag, REVISION)


def call_backward_op(
    tensors: OptionalTensors, config: RouteConfig, input_flags: InputFlags, needs_basis_grad: bool
) -> tuple[Tensor, Tensor | None]:
    grad_logits, grad_basis = BACKWARD_OP(*tensors, *_flatten_config(config), *input_flags, needs_basis_grad)
    return grad_logits, grad_basis if needs_basis_grad else None


def _flatten_config(config: RouteConfig) -> list[object]:
    return [list(value) if isinstance(value, Groups) else value for value in config]


def _replace_none(outputs: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0, dtype=torch.uint8) if output is None else output for output in outputs)


def restore_none(outputs: tuple[Tensor, ...]) -> list[Any]:
    return [None if output.dtype == torch.uint8 else output for output in outputs]


def _run_forward(*arguments: object) -> tuple[Tensor, ...]:
    inputs, config, has_invalid_flag, _revision = unflatten_records(arguments, RouteInputs, RouteConfig)
    return _replace_none(launch_forward(inputs, config, has_invalid_flag), inputs.logits)


def _allocate_forward(*arguments: object) -> tuple[Tensor, ...]:
    inputs, config, has_invalid_flag, _revision = unflatten_records(arguments, RouteInputs, RouteConfig)
    rank, _, _ = kernel_config.get_basis_columns(inputs.basis, inputs.frame)
    ranking = kernel_config.choose_ranking(config, rank, inputs.bias is not None, inputs.replay is not None)
    width = buffer_layouts.SavedLayout.from_sizes(rank, config.top_k, kernel_config.needs_total(config, ranking)).width
    return _replace_none(buffers.allocate_outputs(inputs.logits, config, width, rank, has_invalid_flag), inputs.logits)


def _run_backward(*arguments: object) -> tuple[Tensor, ...]:
    records = unflatten_records(arguments, Saved, Gradients, Accumulators, RouteConfig)
    saved, grads, accumulators, config, *input_flags, needs_basis_grad = records
    gradients = launch_backward((*saved, *grads, *accumulators), config, tuple(input_flags), needs_basis_grad)
    return _replace_none(gradients, saved.logits)


def _allocate_backward(*arguments: object) -> tuple[Tensor, ...]:
    saved, *_, needs_basis_grad = unflatten_records(arguments, Saved)
    grad_basis = saved.basis.new_empty(saved.basis.shape, dtype=torch.float32) if needs_basis_grad else None
    return _replace_none((saved.logits.new_empty(saved.logits.shape), grad_basis), saved.logits)


def _format_tensors(names: tuple[str, ...], prefix: str = "") -> str:
    return ", ".join(f"Tensor? {prefix}{name}" for name in names)


SCHEMA_TYPES = {
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    Groups | None: "int[]?",
}
CONFIG_SCHEMA = ", ".join(f"{SCHEMA_TYPES[hint]} {name}" for name, hint in RouteConfig.__annotations__.items())

FORWARD_OP = define_op(
    "route",
    f"({_format_tensors(RouteInputs._fields)}, {CONFIG_SCHEMA}, bool has_pending_counts, str revision)"
    f" -> ({', '.join(['Tensor'] * len(Outputs._fields))})",
    _run_forward,
    _allocate_forward,
    backward=_compute_gradients,
    setup_context=_setup_context,
)
BACKWARD_OP = define_op(
    "route_backward",
    f"({_format_tensors(Saved._fields)}, {_format_tensors(Gradients._fields, 'grad_')},"
    f" Tensor(a!)? pending_leaf_sums, Tensor(b!)? pending_counts, Tensor(c!)? histogram, {CONFIG_SCHEMA},"
    " bool has_bias, bool has_replay, bool has_frame, bool learn) -> (Tensor, Tensor)",
    _run_backward,
    _allocate_backward,
)
