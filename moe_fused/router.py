"""A gate and `route` in one module."""

from collections.abc import Callable
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moe_fused.attach import attach_modules
from moe_fused.balancer import Balancer
from moe_fused.checks import check_choice, check_flag, check_int, format_module_error
from moe_fused.fisher import FisherRao
from moe_fused.gate import compute_gate_logits
from moe_fused.geometry.basis import check_basis
from moe_fused.initialization import init_linear_weight
from moe_fused.limits import MAX_EXPERTS
from moe_fused.routing.api import route
from moe_fused.routing.config import RouteOptions, check_settings, get_default_balance_weight
from moe_fused.state.buffers import Fp32Buffers, detach_version_counter, make_master_copy
from moe_fused.state.process_groups import deserialize_group, serialize_group
from moe_fused.takagi import Takagi
from moe_fused.types import Backend, Routing


class RouterSettings(RouteOptions, total=False):
    """The keyword arguments of `route` that do not depend on the batch."""

    fisher: FisherRao | None
    takagi: Takagi | None
    bias: Tensor | Balancer | None
    loss_group: ProcessGroup | None
    backend: Backend


class RouterOptions(RouterSettings, total=False):
    """The keyword arguments of `Router` other than `device` and `dtype`, for a module that builds one."""

    gate_bias: bool
    gate_basis: Tensor | None


class Router(Fp32Buffers):
    """Routes hidden states `[..., hidden_size]`: a linear gate with fp32 logits, then `route`.

    Args:
        hidden_size, num_experts, top_k: the input width, E, and the experts per token.
        gate_bias: add a trainable `bias` to the gate, as in `nn.Linear`.
        gate_basis: an orthonormal U `[E, r]`. The gate then has r outputs h, and the logits are U h.
        device, dtype: of the gate's parameters.
        **settings: as in `route`. `balance_weight` defaults to the larger of 0.01 and Takagi's weight, or to 0
            where `bias` is a balancer.

    The router stores its own copy of each module argument, as `fisher`, `takagi` and `balancer`, and of a
    tensor `bias`, as the buffer `choice_bias`. The other settings are in the dictionary `settings`.
    """

    fisher: FisherRao | None
    takagi: Takagi | None
    balancer: Balancer | None
    gate_basis: Tensor | None
    choice_bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        gate_bias: bool = False,
        gate_basis: Tensor | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        **settings: Unpack[RouterSettings],
    ) -> None:
        super().__init__()
        fisher, takagi, bias = settings.pop("fisher", None), settings.pop("takagi", None), settings.pop("bias", None)
        balancer, choice_bias = (bias, None) if isinstance(bias, Balancer) else (None, bias)
        check_int("hidden_size", hidden_size, 1, 2**31 - 1)
        check_int("num_experts", num_experts, 2, MAX_EXPERTS)
        check_flag("gate_bias", gate_bias)
        check_choice("dtype", dtype, (None, torch.float16, torch.bfloat16, torch.float32, torch.float64))
        _check_tensors(num_experts, gate_basis, choice_bias)
        self.settings: dict[str, Any] = dict(settings)
        check_settings(num_experts, top_k, bias=balancer, **self.settings)
        self.hidden_size, self.num_experts, self.top_k = hidden_size, num_experts, top_k

        out_features = num_experts if gate_basis is None else gate_basis.shape[1]
        self.weight = nn.Parameter(torch.empty(out_features, hidden_size, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(out_features)) if gate_bias else None
        self._masters = {}
        for name, tensor in (("gate_basis", gate_basis), ("choice_bias", choice_bias)):
            self.register_buffer(name, None)
            if tensor is not None:
                self._masters[name] = make_master_copy(tensor)
                setattr(self, name, self.weight.new_empty(tensor.shape, dtype=torch.float32))
        self._reset_gate()
        attach_modules(self, num_experts, fisher=fisher, takagi=takagi, balancer=balancer)
        self.settings.setdefault("balance_weight", get_default_balance_weight(takagi, balancer is not None))

    def reset_parameters(self) -> None:
        """Initialize the gate again, and reset `fisher`, `takagi` and `balancer`."""
        self._reset_gate()
        for module in (self.fisher, self.takagi, self.balancer):
            if module is not None:
                module.reset_parameters()

    def _reset_gate(self) -> None:
        init_linear_weight(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)  # a random bias would favour some experts from the start
        self._initialize_empty_buffers()

    def _initialize_empty_buffers(self) -> None:
        self._restore_buffers()
        for name, master in self._masters.items():
            self.get_buffer(name).copy_(master)

    def forward(
        self, hidden: Tensor, mask: Tensor | None = None, leaves: Tensor | None = None, indices: Tensor | None = None
    ) -> Routing:
        """Compute the gate's logits, and route them.

        Args:
            hidden: `[..., hidden_size]`, of any float dtype.
            mask, leaves, indices: `[...]`, `[...]` and `[..., top_k]`, as in `route`.

        Returns:
            The `Routing` of `route`, with `weights` and `indices` of shape `[..., top_k]`.
        """
        self._check_buffers()
        logits = compute_gate_logits(hidden, self.weight, self.bias, padded=mask is not None)
        if self.gate_basis is not None:
            logits = compute_gate_logits(logits, detach_version_counter(self.gate_basis).to(logits.dtype))
        return route(
            logits,
            self.top_k,
            fisher=self.fisher,
            takagi=self.takagi,
            bias=self.choice_bias if self.balancer is None else self.balancer,
            mask=mask,
            leaves=leaves,
            indices=indices,
            **(self.settings if self.training else {**self.settings, "loss_group": None}),
        )

    def __getstate__(self) -> dict[str, Any]:
        return _convert_loss_group(super().__getstate__(), serialize_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_convert_loss_group(state, lambda saved: deserialize_group("loss_group", saved)))

    def extra_repr(self) -> str:
        settings = "".join(f", {name}={value!r}" for name, value in self.settings.items())
        return f"{self.hidden_size}, {self.num_experts}, top_k={self.top_k}{settings}"


def _convert_loss_group(state: dict[str, Any], convert: Callable[..., object]) -> dict[str, Any]:
    settings = state["settings"]
    if "loss_group" not in settings:
        return state
    return state | {"settings": settings | {"loss_group": convert(settings["loss_group"])}}


def _check_tensors(num_experts: int, gate_basis: Tensor | None, bias: object) -> None:
    if gate_basis is not None:
        check_basis(gate_basis, name="gate_basis")
        if gate_basis.shape[0] != num_experts:
            raise ValueError(f"gate_basis must have shape [{num_experts}, r], got {list(gate_basis.shape)}")
    if bias is None:
        return
    if not isinstance(bias, Tensor) or not bias.is_floating_point():
        actual = str(bias.dtype) if isinstance(bias, Tensor) else bias
        allowed = "a floating-point tensor, a balancer"
        raise TypeError(f"{format_module_error('bias', actual, allowed, num_experts)}; for the gate's, gate_bias=True")
    if bias.shape != (num_experts,) or bias.is_meta:
        raise ValueError(f"bias must have data of shape [{num_experts}], got {list(bias.shape)} on {bias.device}")
