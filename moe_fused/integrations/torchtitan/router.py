"""torchtitan's top-k routers, implemented with `route_for_framework`.

Each router class has its own fused subclass, which keeps its buffers and is found by torchtitan's `isinstance` checks.
"""

from dataclasses import dataclass
from typing import Any, TypedDict

import torch
import torch_remat as remat
from torch import Tensor
from torchtitan.distributed.batch_invariant import is_in_batch_invariant_mode
from torchtitan.models.common.activation import Sigmoid, Softmax, SqrtSoftplus
from torchtitan.models.common.moe import (
    QuantileBalancedTopKRouter,
    RoundRobinTokenChoiceTopKRouter,
    TokenChoiceTopKRouter,
)
from torchtitan.models.deepseek_v3.moe import DeepSeekV3Router
from torchtitan.models.deepseek_v4.moe import DeepSeekV4Router

from moe_fused import checks
from moe_fused.attach import attach_modules
from moe_fused.inputs import Histogram
from moe_fused.integrations.batch_invariance import check_batch_invariant
from moe_fused.integrations.torchtitan.losses import TakagiLoss, TitanLosses
from moe_fused.integrations.torchtitan.methods import build_fisher, build_takagi
from moe_fused.limits import MAX_BINS
from moe_fused.routing.api import route_for_framework
from moe_fused.routing.config import check_settings
from moe_fused.types import Backend, Groups

SCORES: dict[type, str] = {Softmax: "softmax", Sigmoid: "sigmoid", SqrtSoftplus: "sqrtsoftplus"}
# sigmoid(logit_multiplier · logit). Matched by name, since importing it imports torchtitan's data loaders.
MUSE_SPARK_SIGMOID = "torchtitan.models.muse_spark.moe", "MuseSparkRouterSigmoid"
NEGLIGIBLE_EPSILON = 1e-12  # `route` adds no epsilon to the sum by which it normalizes a token's weights


class FusedRouterOptions(TypedDict, total=False):
    """The keyword arguments of `fused_router`, which become fields of the router's config."""

    fisher: dict[str, Any] | None
    takagi: dict[str, Any] | None
    backend: Backend


@dataclass(kw_only=True)
class _FusedConfigFields:
    """The fields that each fused router adds to torchtitan's config."""

    __slots__ = ()  # each subclass declares its own
    fisher: dict[str, Any] | None = None  # `FisherRao`'s arguments, or `rank` instead of `basis`
    takagi: dict[str, Any] | None = None  # `Takagi`'s arguments except `num_experts`
    backend: Backend = "auto"
    # torchtitan passes `aux_loss_denominator` to routers only if it finds an `AuxLoss` in the model's config.
    takagi_loss: TakagiLoss.Config | None = None

    def __post_init__(self) -> None:
        self.takagi_loss = None if self.takagi is None else TakagiLoss.Config()  # type: ignore[misc]


class _FusedRouterBase(TokenChoiceTopKRouter):
    """The forward pass of every fused router. The optional modules are `gate.fisher` and `gate.takagi`."""

    def __init__(self, config: _FusedConfigFields) -> None:
        super().__init__(config)
        self.backend = config.backend
        options = self._get_route_options()
        check_settings(self.num_experts, self.top_k, **options)
        if is_in_batch_invariant_mode():
            check_batch_invariant("debug.batch_invariant", options, has_fisher=config.fisher is not None)
        self.takagi_loss = config.takagi_loss and config.takagi_loss.build()
        attach_modules(
            self.gate,
            self.num_experts,
            fisher=None if config.fisher is None else build_fisher(self.num_experts, config.fisher),
            takagi=None if config.takagi is None else build_takagi(self.num_experts, config.takagi),
        )

    def forward(
        self,
        x_TD: Tensor,
        expert_bias_E: Tensor | None = None,
        *,
        padding_mask_T: Tensor | None = None,
        aux_loss_denominator: Tensor | None = None,
        **router_kwargs: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Selects the experts, and attaches the auxiliary losses to the weights.

        Args:
            x_TD: the tokens `[T, D]`.
            expert_bias_E: `[E]` floats, added to the scores for the selection only.
            padding_mask_T: `[T]` bool, True for padding.
            aux_loss_denominator: the step's token count `[]`. Required in training if there is an auxiliary loss.
            **router_kwargs: `input_ids_T`, `[T]` integers, for a hash layer.

        Returns:
            The weights `[T, k]` fp32, the indices `[T, k]` int64, and the routing map `[T, E]` bool.
        """
        if padding_mask_T is not None:
            checks.check_tensor("padding_mask_T", padding_mask_T, (torch.bool,), x_TD.shape[:-1], x_TD.device)
        if self.training and (self.aux_loss or self.takagi_loss) and aux_loss_denominator is None:
            raise ValueError("aux_loss_denominator must be the step's token count to train an auxiliary loss, got None")
        # As in torchtitan's router, the selection is saved: recomputing it could count twice or select differently.
        route_once = remat.region(self._route_logits, "routing_decision", recompute=False)
        outputs = route_once(self.gate(x_TD), expert_bias_E, padding_mask_T, aux_loss_denominator, **router_kwargs)
        remat.recompute_needs_tensor(*outputs)
        return outputs

    def _route_logits(
        self,
        logits: Tensor,
        bias: Tensor | None,
        padding: Tensor | None,
        denominator: Tensor | None,
        **kwargs: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        if (multiplier := getattr(self.score_func, "logit_multiplier", 1)) != 1:
            logits = logits * multiplier
        losses, options = TitanLosses(self, has_bias=bias is not None), self._get_route_options()
        selection = self._get_selection_arguments(logits, bias, **kwargs)
        if is_in_batch_invariant_mode():  # the layer owns the bias, so it is unknown at construction
            check_batch_invariant("debug.batch_invariant", options, has_bias=selection.get("bias") is not None)
        routing = route_for_framework(
            logits,
            self.top_k,
            fisher=self.gate.fisher,
            padding=padding,
            return_map=True,
            **selection,
            **options,
            **losses.route_arguments,
        )
        weights = routing.weights
        if self.route_norm and not options["normalize"]:
            # scale · s / (Σ s + epsilon), from the weights scale · s
            weights = weights / (weights.sum(-1, keepdim=True) / self.route_scale + self.route_norm_epsilon)
        if self.training:
            self.tokens_per_expert_E.add_(routing.counts)
        assert routing.routing_map is not None
        return losses.attach_losses(weights, routing, padding, denominator), routing.indices, routing.routing_map

    def _get_selection_arguments(
        self, logits: Tensor, bias: Tensor | None, **router_kwargs: Tensor | None
    ) -> dict[str, Any]:
        """Returns the arguments of `route_for_framework` that determine how this router class selects experts."""
        return {"bias": bias}

    def _get_route_options(self) -> dict[str, Any]:
        """Called on every forward pass, since torchtitan's router also rereads these attributes."""
        score_type, num_groups = type(self.score_func), getattr(self, "num_expert_groups", None)
        score = (
            "sigmoid" if (score_type.__module__, score_type.__name__) == MUSE_SPARK_SIGMOID else SCORES.get(score_type)
        )
        if score is None or getattr(self.score_func, "dim", -1) not in (-1, 1):
            raise ValueError(
                "score_func must be Sigmoid, MuseSparkRouterSigmoid, SqrtSoftplus or Softmax over the experts, "
                f"got {self.score_func!r}"
            )
        return {
            "score": score,
            "normalize": self.route_norm and self.route_norm_epsilon <= NEGLIGIBLE_EPSILON,
            "scale": self.route_scale,
            "groups": None if num_groups is None else Groups(num_groups, self.num_limited_groups or 0, top=2),
            "backend": self.backend,
        }


class FusedRouter(_FusedRouterBase, DeepSeekV3Router):
    """torchtitan's default router, with or without DeepSeek V3's groups."""

    @dataclass(kw_only=True, slots=True)
    class Config(_FusedConfigFields, DeepSeekV3Router.Config):
        pass


class FusedQuantileRouter(_FusedRouterBase, QuantileBalancedTopKRouter):
    """Kimi K3's router. torchtitan owns the histogram, and solves for the bias at each step."""

    @dataclass(kw_only=True, slots=True)
    class Config(_FusedConfigFields, QuantileBalancedTopKRouter.Config):
        pass

    def __init__(self, config: Config) -> None:
        checks.check_int("num_bins", config.num_bins, 2, MAX_BINS)
        super().__init__(config)

    def _get_selection_arguments(
        self, logits: Tensor, bias: Tensor | None, **router_kwargs: Tensor | None
    ) -> dict[str, Any]:
        if bias is None:
            raise ValueError("expert_bias_E must be an [E] tensor for quantile balancing, got None")
        counts = self.quantile_balancer.required_bias_histogram_EB
        return {"bias": bias, "histogram": Histogram(counts) if self.training else None}


class FusedHashRouter(_FusedRouterBase, DeepSeekV4Router):
    """DeepSeek V4's router, whose first layers take their experts from a table of token IDs."""

    @dataclass(kw_only=True, slots=True)
    class Config(_FusedConfigFields, DeepSeekV4Router.Config):
        pass

    def _get_selection_arguments(
        self, logits: Tensor, bias: Tensor | None, **router_kwargs: Tensor | None
    ) -> dict[str, Any]:
        return {"indices": self._select_experts(logits, **router_kwargs)} if self.hash else {"bias": bias}


class FusedRoundRobinRouter(_FusedRouterBase, RoundRobinTokenChoiceTopKRouter):
    """The forced load balancing of torchtitan's throughput recipes."""

    @dataclass(kw_only=True, slots=True)
    class Config(_FusedConfigFields, RoundRobinTokenChoiceTopKRouter.Config):
        pass

    def _get_selection_arguments(
        self, logits: Tensor, bias: Tensor | None, **router_kwargs: Tensor | None
    ) -> dict[str, Any]:
        return {"indices": self._select_experts(logits)}


FUSED_CONFIGS: dict[type, type] = {
    TokenChoiceTopKRouter.Config: FusedRouter.Config,
    DeepSeekV3Router.Config: FusedRouter.Config,
    QuantileBalancedTopKRouter.Config: FusedQuantileRouter.Config,
    DeepSeekV4Router.Config: FusedHashRouter.Config,
    RoundRobinTokenChoiceTopKRouter.Config: FusedRoundRobinRouter.Config,
}
