"""What `swap_routers` adds to a router, how a later call changes it, and its JSON form in `config.moe_fused`."""

from typing import Any, NamedTuple

import torch

from moe_fused.balancer import Balancer, BiasBalancer, QuantileBalancer
from moe_fused.fisher import FisherRao
from moe_fused.integrations.huggingface.models.types import RouteSettings
from moe_fused.routing.config import get_default_balance_weight
from moe_fused.takagi import Takagi
from moe_fused.types import Backend

SwapArguments = dict[str, Any]  # the keyword arguments of one `swap_routers` call
SavedSettings = dict[str, Any]  # JSON: `config.moe_fused`, or a part of it

TAKAGI_FIELDS = ("num_experts", "weight", "depth", "penalty", "ema_decay", "warmup_steps")
# These take a router back to the plain swap: one with no method, balancer or loss weight.
DEFAULT_ARGUMENTS: SwapArguments = {"z_weight": 0.0, "entropy_weight": 0.0, "balance_scope": "batch"}
DEFAULT_ARGUMENTS |= dict.fromkeys(("fisher", "takagi", "balancer", "balance_weight"))


class SwapOptions(NamedTuple):
    losses: RouteSettings  # without a `balance_weight`, the original balance loss stays enabled
    fisher: FisherRao | None = None
    takagi: Takagi | None = None
    balancer: Balancer | None = None
    backend: Backend = "auto"

    @property
    def has_loss(self) -> bool:
        return self.takagi is not None or any(value for name, value in self.losses.items() if name.endswith("_weight"))

    @property
    def is_plain(self) -> bool:
        return not self.has_loss and self.balancer is None and "balance_weight" not in self.losses

    def get_default_balance_weight(self) -> float | None:
        if self.fisher is None and self.takagi is None:
            return None
        return get_default_balance_weight(self.takagi, self.balancer is not None)

    def apply_changes(self, changes: SwapArguments) -> "SwapOptions":
        """Return the options after a `swap_routers` call. A default `balance_weight` follows the new default."""
        losses = self.losses | {name: value for name, value in changes.items() if name not in self._fields}
        options = self._replace(losses=losses, **{name: changes[name] for name in self._fields if name in changes})
        weight = losses.pop("balance_weight", None)
        if weight is None or ("balance_weight" not in changes and weight == self.get_default_balance_weight()):
            weight = options.get_default_balance_weight()
        if weight is not None:
            losses["balance_weight"] = weight
        return options


def serialize_options(routers: list[SwapOptions]) -> SavedSettings | None:
    """Return the routers' settings as JSON, or None if they are plain or differ in more than their projections.

    "fisher" describes all the projections, or is a list with one for each router. The tensors are saved as weights.
    """
    described = [_describe_options(options) for options in routers]
    if not routers or routers[0].is_plain or any(other != described[0] for other in described):
        return None
    fishers = [describe_fisher(options.fisher) for options in routers]
    return {"fisher": fishers[0] if all(other == fishers[0] for other in fishers) else fishers} | described[0]


def deserialize_options(saved: SavedSettings, router_index: int, num_experts: int) -> SwapArguments:
    """Return the `swap_routers` arguments of one router, with placeholder modules for a checkpoint to fill."""
    fisher = saved["fisher"][router_index] if isinstance(saved["fisher"], list) else saved["fisher"]
    takagi = None if saved["takagi"] is None else Takagi(**saved["takagi"])
    arguments = saved | {"fisher": None if fisher is None else _build_placeholder_fisher(fisher), "takagi": takagi}
    if arguments.pop("quantile_bins", None) is not None:
        arguments["balancer"] = QuantileBalancer(num_experts, saved["quantile_bins"])
    return arguments


def _describe_options(options: SwapOptions) -> SavedSettings:
    takagi = options.takagi and {name: getattr(options.takagi, name) for name in TAKAGI_FIELDS}
    losses = {name: value for name, value in options.losses.items() if name != "loss_group"}
    balancer = options.balancer
    if isinstance(balancer, QuantileBalancer):
        return {"takagi": takagi, "balance_weight": None, "quantile_bins": balancer.bins} | losses
    bias_rate = balancer.rate if isinstance(balancer, BiasBalancer) else None
    return {"takagi": takagi, "balance_weight": None, "bias_rate": bias_rate} | losses


def describe_fisher(fisher: FisherRao | None) -> SavedSettings | None:
    if fisher is None:
        return None
    basis = fisher.start_basis if fisher.learn else fisher.basis
    shape = None if basis is None else list(basis.shape)
    return {"basis_shape": shape, "learn": fisher.learn, "eps": fisher.eps, "floor": fisher.floor}


def _build_placeholder_fisher(saved: SavedSettings) -> FisherRao:
    settings = dict(saved)
    shape = settings.pop("basis_shape")
    return FisherRao(None if shape is None else torch.eye(*shape, dtype=torch.float32), **settings)
