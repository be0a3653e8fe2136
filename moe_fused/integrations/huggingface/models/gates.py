"""How the original routers compute their logits. Each `apply_*` function takes a router and its `[T, width]` input.

Where the original router calls a submodule, so does its function here, which keeps that module's hooks and adapters.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_fused.gate import compute_gate_logits
from moe_fused.integrations.huggingface.models.types import RouterAttributes


def apply_linear(router: RouterAttributes, hidden: Tensor) -> Tensor:
    return F.linear(hidden, router.weight)


def apply_linear_with_bias(router: RouterAttributes, hidden: Tensor) -> Tensor:
    return F.linear(hidden, router.weight, router.bias)


def apply_in_weight_dtype(router: RouterAttributes, hidden: Tensor) -> Tensor:
    return F.linear(hidden.to(router.weight.dtype), router.weight)


def apply_fp32(router: RouterAttributes, hidden: Tensor) -> Tensor:
    return compute_gate_logits(hidden, router.weight)


def apply_fp32_with_bias(router: RouterAttributes, hidden: Tensor) -> Tensor:
    return compute_gate_logits(hidden, router.weight, router.bias)


def apply_hunyuan(router: RouterAttributes, hidden: Tensor) -> Tensor:
    return router.wg(hidden.float() if router.wg.weight.dtype == torch.float32 else hidden)


def apply_longcat(router: RouterAttributes, hidden: Tensor) -> Tensor:
    return compute_gate_logits(hidden, router.classifier.weight)  # the original also ignores `classifier.bias`


def apply_laguna(router: RouterAttributes, hidden: Tensor) -> Tensor:
    logits, cap = apply_linear(router, hidden), router.router_logit_softcapping
    return cap * (logits.float() / cap).tanh() if cap > 0 else logits


def apply_muse_spark(router: RouterAttributes, hidden: Tensor) -> Tensor:
    return router.output_multiplier * apply_fp32(router, hidden)


# Steps before the gate. Each takes a router, the unflattened hidden states, and the router's second argument.


def keep_input(router: RouterAttributes, hidden_states: Tensor, argument: Tensor | None) -> Tensor:
    return hidden_states


def prepare_gemma_input(router: RouterAttributes, hidden_states: Tensor, argument: Tensor | None) -> Tensor:
    return router.norm(hidden_states) * router.scale * router.scalar_root_size


def prepare_zaya_input(router: RouterAttributes, hidden_states: Tensor, previous: Tensor | None) -> Tensor:
    """Zaya adds `previous`, the gate input of the previous layer."""
    projected = router.down_proj(hidden_states)
    return projected + previous * router.router_states_scale if router.use_eda and previous is not None else projected
