"""`experts_implementation="moe_fused"`: run transformers' experts through the forward pass of `MoE`.

Importing this module registers the implementation.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moe_fused.activation import Activation
from moe_fused.dispatch.api import dispatch_plan
from moe_fused.experts.forward import Experts, RowFunction, apply_experts, get_row_expert_ids
from moe_fused.integrations.huggingface.experts.cache import call_once, get_cache_key
from moe_fused.integrations.huggingface.experts.validation import ExpertsModule, apply_model_activation, check_experts
from moe_fused.types import Backend


def experts_forward(
    experts: ExpertsModule,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """Compute the weighted sum of each token's experts.

    Args:
        experts: a module whose class `use_experts_implementation` decorates.
        hidden_states: `[T, hidden_size]` floats.
        top_k_index: `[T, k]` integers. An id past the last expert marks another rank's slot, and contributes 0.
        top_k_weights: `[T, k]` floats.
        backend: as in `dispatch_plan`.

    Returns:
        `[T, hidden_size]`, in the dtype of `hidden_states`.
    """
    fields = call_once(_find_activation_fields, experts, get_cache_key(experts))
    activation = Activation(**dict(fields)) if fields else None
    return _run_experts(experts, activation, hidden_states, top_k_index, top_k_weights, backend)


def _find_activation_fields(experts: ExpertsModule) -> tuple[tuple[str, Any], ...]:
    """Validate `experts`, and return the fields of its `Activation`, or `()` if no fused activation matches."""
    activation = check_experts(experts, _run_experts)
    return () if activation is None else tuple(vars(activation).items())


def _run_experts(
    module: ExpertsModule,
    activation: Activation | None,
    hidden: Tensor,
    indices: Tensor,
    weights: Tensor,
    backend: Backend,
) -> Tensor:
    plan = dispatch_plan(indices, module.num_experts, backend=backend)
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    up, down = (getattr(module, name) if module.is_transposed else getattr(module, name).mT for name in names)
    up_bias, down_bias = (getattr(module, f"{name}_bias") if module.has_bias else None for name in names)
    has_norm = getattr(module, "has_post_expert_norm", False)

    def wrap_model_code(function: Callable[[Tensor, Tensor], Tensor], bias: Tensor | None) -> RowFunction:
        def apply_to_rows(rows: Tensor) -> Tensor:
            expert_ids = get_row_expert_ids(rows.shape[0], plan.offsets)
            rows = rows if bias is None else rows + bias[expert_ids]
            if not getattr(module, "_is_expert_parallel", True):
                return function(rows, expert_ids)
            # The GEMMs leave the rows of other ranks' slots uninitialized, in both passes. The fused kernels skip those
            # rows, but the model's code would propagate their NaNs into the gradients of its parameters.
            unused = ~plan.kept.flatten()[plan.order].unsqueeze(1)
            return function(rows.masked_fill(unused, 0), expert_ids).masked_fill(unused, 0)

        return apply_to_rows

    activation_step = activation or wrap_model_code(lambda rows, _: apply_model_activation(module, rows), up_bias)
    norm = wrap_model_code(module._apply_post_expert_norm, down_bias) if has_norm else None
    experts = Experts(up, down, activation_step, up_bias, down_bias, norm)
    # Autocast is ignored, as in transformers' grouped experts: it would save a second copy of all the weights.
    return apply_experts(experts, hidden, plan, weights, up.dtype, backend).to(hidden.dtype)


def fp8_experts_forward(experts: nn.Module, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Run transformers' default FP8 experts. It looks up `experts_implementation` in a separate table for them."""
    if not torch.compiler.is_compiling():
        warnings.warn("moe_fused has no FP8 GEMMs, so FP8 experts use transformers' default", stacklevel=1)
    default = "auto" if "auto" in ALL_FP8_EXPERTS_FUNCTIONS else "grouped_mm"  # "auto" is newer than 5.17
    return ALL_FP8_EXPERTS_FUNCTIONS[default](experts, *args, **kwargs)


ALL_EXPERTS_FUNCTIONS.register("moe_fused", experts_forward)
ALL_FP8_EXPERTS_FUNCTIONS.register("moe_fused", fp8_experts_forward)
