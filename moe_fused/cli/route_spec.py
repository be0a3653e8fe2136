"""The arguments of `route` for one layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_fused import checks
from moe_fused.fisher import FisherRao
from moe_fused.geometry.basis import neutral_basis
from moe_fused.limits import MAX_DEPTH, MAX_RANK, MAX_TOP_K
from moe_fused.routing.api import route
from moe_fused.takagi import Takagi
from moe_fused.types import Routing

BALANCE_WEIGHT = 0.01


class RouteSpec(NamedTuple):
    """A call of `route` with the balance loss enabled. `options` are its other keyword arguments."""

    top_k: int
    options: dict[str, Any]

    @classmethod
    def build(
        cls, num_experts: int, top_k: int, rank: int, depth: int | None, device: torch.device, **options: Any
    ) -> "RouteSpec":
        """Validate the options. A `rank` or `depth` of 0 disables that method, and None selects a default."""
        context = f"for {num_experts} experts"
        checks.check_int(f"--top-k {context}", top_k, 1, min(num_experts, MAX_TOP_K))
        options = {name: value for name, value in options.items() if value is not None}
        if rank != 0:
            checks.check_int(f"--rank {context}, if not 0,", rank, min(3, num_experts), min(num_experts, MAX_RANK))
            options["fisher"] = FisherRao(neutral_basis(num_experts, rank)).to(device)
        if depth is not None:
            checks.check_int(f"--depth {context}", depth, 0, sum(3**level < num_experts for level in range(MAX_DEPTH)))
        if depth != 0:
            options["takagi"] = Takagi(num_experts, 1.0, depth=depth, warmup_steps=0).to(device).eval()
        spec = cls(top_k, options)
        spec.route(torch.zeros(0, num_experts, device=device), backend="reference")  # checks the options
        return spec

    def with_options(self, **options: object) -> "RouteSpec":
        return RouteSpec(self.top_k, self.options | options)

    def truncate_experts(self, num_experts: int, device: torch.device) -> "RouteSpec":
        """Return the same settings for the first `num_experts` experts."""
        rank, depth = 0 if self.basis is None else self.basis.shape[1], 0 if self.takagi is None else self.takagi.depth
        bias = None if self.bias is None else self.bias[:num_experts]
        return RouteSpec.build(num_experts, self.top_k, rank, depth, device, **self.with_options(bias=bias).options)

    @property
    def basis(self) -> Tensor | None:
        return getattr(self.options.get("fisher"), "basis", None)

    @property
    def takagi(self) -> Takagi | None:
        return self.options.get("takagi")

    @property
    def bias(self) -> Tensor | None:
        return self.options.get("bias")

    @property
    def score(self) -> str:
        return self.options.get("score", "softmax")

    @property
    def scale(self) -> float:
        return self.options.get("scale", 1.0)

    @property
    def settings(self) -> dict[str, Any]:
        return {"balance_weight": BALANCE_WEIGHT} | self.options

    def route(self, logits: Tensor, **options: Any) -> Routing:
        return route(logits, self.top_k, **self.settings | options)

    def __str__(self) -> str:
        parts = [f"{self.score} top-{self.top_k}"]
        if self.bias is not None:
            parts.append("a bias")
        if (groups := self.options.get("groups")) is not None:
            parts.append(f"{groups.kept} of {groups.count} groups")
        if self.scale != 1:
            parts.append(f"scale {self.scale:g}")
        if self.basis is not None:
            parts.append(f"Fisher-Rao rank {self.basis.shape[1]}")
        if self.takagi is not None:
            parts.append(f"Takagi depth {self.takagi.depth}")
        return ", ".join(parts)
