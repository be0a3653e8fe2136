"""A fused mixture-of-experts router for PyTorch."""

from moe_fused import geometry, optim
from moe_fused.activation import Activation
from moe_fused.balancer import BiasBalancer, QuantileBalancer
from moe_fused.dispatch.api import (
    DispatchPlan,
    combine_tokens,
    dispatch_plan,
    dispatch_tokens,
    weighted_activation,
    weighted_swiglu,
)
from moe_fused.fisher import FisherRao
from moe_fused.geometry.basis import neutral_basis, span_basis
from moe_fused.layer import MoE
from moe_fused.reference.tree import takagi_profile
from moe_fused.router import Router
from moe_fused.routing.api import route
from moe_fused.sharding import shard_moe
from moe_fused.state.tracking import step, track
from moe_fused.takagi import Takagi
from moe_fused.types import Groups, Routing, Stats

__all__ = [
    "Activation",
    "BiasBalancer",
    "DispatchPlan",
    "FisherRao",
    "Groups",
    "MoE",
    "QuantileBalancer",
    "Router",
    "Routing",
    "Stats",
    "Takagi",
    "combine_tokens",
    "dispatch_plan",
    "dispatch_tokens",
    "geometry",
    "neutral_basis",
    "optim",
    "route",
    "shard_moe",
    "span_basis",
    "step",
    "takagi_profile",
    "track",
    "weighted_activation",
    "weighted_swiglu",
]
