"""Attaches copies of a `FisherRao`, a `Takagi` and a balancer to a router: `Router`, or a framework's own."""

import copy
from collections.abc import Mapping

import torch
from torch import nn

from moe_fused.balancer import Balancer
from moe_fused.checks import format_module_error
from moe_fused.fisher import FisherRao
from moe_fused.takagi import Takagi


def attach_modules(
    owner: nn.Module,
    num_experts: int,
    *,
    fisher: FisherRao | None = None,
    takagi: Takagi | None = None,
    balancer: Balancer | None = None,
) -> None:
    """Sets `owner.fisher`, `owner.takagi` and `owner.balancer`, each to a copy of the argument or to None.

    The copies take the device and dtype of the gate, `owner.weight`, and the owner's training mode.
    An invalid argument raises before `owner` is modified.
    """
    modules = {"fisher": fisher, "takagi": takagi, "balancer": balancer}
    check_attachable(num_experts, modules)
    gate = owner.weight if hasattr(owner, "weight") else next(owner.parameters())  # the gate may be a submodule
    assert isinstance(gate, torch.Tensor)
    for name, module in modules.items():
        setattr(owner, name, None if module is None else _copy_to_gate_device(module, gate).train(owner.training))


def check_attachable(num_experts: int, modules: Mapping[str, object]) -> None:
    """Validates the entries "fisher", "takagi" and "balancer" of `modules`, where present."""
    for name, module_type in {"fisher": FisherRao, "takagi": Takagi, "balancer": Balancer}.items():
        if (module := modules.get(name)) is None:
            continue
        if not isinstance(module, module_type):
            names = "BiasBalancer, a QuantileBalancer" if module_type is Balancer else module_type.__name__
            raise TypeError(format_module_error(name, module, f"a {names}", num_experts))
        if (size := module.num_experts) not in (None, num_experts):  # type: ignore[attr-defined]
            raise ValueError(f"{name} must be made for the router's {num_experts} experts, got {size}")


def _copy_to_gate_device(module: FisherRao | Takagi | Balancer, gate: torch.Tensor) -> nn.Module:
    module = copy.deepcopy(module)
    if any(buffer.is_meta for buffer in module.buffers()):
        module.to_empty(device=gate.device)
    return module.to(gate.device, gate.dtype)
