"""Gradient descent for parameters that are distributions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from moe_fused import checks, geometry
from moe_fused.geometry.basis import check_basis, check_distributions


class FisherRaoSGD(torch.optim.Optimizer):
    """Steps along Fisher–Rao geodesics, then projects, so that each row stays a distribution with no zero.

    Args:
        params: fp32 or float64 tensors `[..., E]` of probabilities, not logits, or parameter groups of them. A group
            can override the other three arguments.
        lr: the learning rate, at least 0.
        momentum: from 0 to 1.
        basis: `[E, r]` with orthonormal columns, which constrains the rows to its subsphere.
    """

    def __init__(self, params: ParamsT, lr: float, momentum: float = 0, basis: Tensor | None = None) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "basis": basis})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # with the defaults filled in; it is added back only if it is valid
        _check_group(group)
        self.param_groups.append(group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient.

        Args:
            closure: recomputes the gradients and returns the loss.

        Returns:
            The result of `closure`, or None.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self._update_parameter(param, param.grad.to_dense(), group)
        return loss

    def _update_parameter(self, param: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state, basis = self.state[param], group["basis"]
        x = geometry.to_sphere(param)
        velocity = -geometry.compute_sphere_gradient(x, grad)
        if group["momentum"] and "velocity" in state:
            velocity += group["momentum"] * geometry.project_to_tangent(x, state["velocity"])
        end, end_velocity = geometry.follow_geodesic(x, velocity, group["lr"])
        # The floored projection is not idempotent, so a row that takes no step must skip it.
        is_updated = (group["lr"] * velocity != 0).any(-1, keepdim=True)
        if group["momentum"]:
            # Squaring reflects a coordinate that crossed 0, so its velocity must be reflected too.
            state["velocity"] = torch.where(end < 0, -end_velocity, end_velocity) * velocity.any(-1, keepdim=True)
        projected = geometry.project(geometry.from_sphere(end), None if basis is None else basis.to(param.device))
        param.copy_(torch.where(is_updated, projected, param))


def _check_group(group: dict[str, Any]) -> None:
    checks.check_float("lr", group["lr"])
    checks.check_float("momentum", group["momentum"], 0, 1)
    basis = group["basis"]
    if basis is not None:
        check_basis(basis)
    for index, param in enumerate(group["params"]):
        name = f"params[{index}]"
        checks.check_dtype(name, param, (torch.float32, torch.float64))  # small steps would be lost in 16 bits
        checks.check_rows(name, param)
        check_distributions(name, param)
        if basis is not None and len(basis) != param.shape[-1]:
            raise ValueError(
                f"basis must have a row for each of the {param.shape[-1]} entries of {name}, got {len(basis)}"
            )
