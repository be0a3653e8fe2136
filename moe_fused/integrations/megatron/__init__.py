"""A fused router for Megatron-Core's `MoELayer`."""

from moe_fused.integrations.megatron.router import FusedTopKRouter

__all__ = ["FusedTopKRouter"]
