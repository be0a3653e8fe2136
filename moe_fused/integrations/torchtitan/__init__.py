"""Overrides for torchtitan: `--override moe_fused.integrations.torchtitan.fused_router`, and so on.

torchtitan finds an override by the module that defines it, so they are all defined here.
"""

from typing import Unpack

from torchtitan.components.optim import OptimizersContainer
from torchtitan.config import Configurable, derive, override
from torchtitan.models.common.moe.token_dispatcher import (
    AllToAllTokenDispatcher,
    LocalTokenDispatcher,
    TorchAOTokenDispatcher,
)

from moe_fused.integrations.torchtitan.dispatcher import FusedTokenDispatcher
from moe_fused.integrations.torchtitan.export import RouterOrExport, is_export, prepare_export
from moe_fused.integrations.torchtitan.optimizers import TrackingOptimizers
from moe_fused.integrations.torchtitan.router import FUSED_CONFIGS, FusedRouter, FusedRouterOptions
from moe_fused.types import Backend

__all__ = ["FusedRouter", "FusedTokenDispatcher", "fused_dispatch", "fused_router", "track_state"]


@override(target=RouterOrExport, description="moe_fused's router")
def fused_router(config: Configurable.Config, **options: Unpack[FusedRouterOptions]) -> Configurable.Config:
    """Replaces a router with its fused subclass.

    Args:
        config: a router's config, or a checkpointer's that exports to Hugging Face.
        **options: `fisher` and `takagi`, each a dictionary of that module's arguments, and `backend`, as in `route`.

    Returns:
        The fused router's config, or that of a checkpointer that can export the model.
    """
    if is_export(config):
        has_fisher, has_takagi = options.get("fisher") is not None, options.get("takagi") is not None
        return prepare_export(config, has_fisher=has_fisher, has_takagi=has_takagi)
    _check_config_type("fused_router", config, list(FUSED_CONFIGS))
    return derive(config, FUSED_CONFIGS[type(config)], **options)


@override(target=LocalTokenDispatcher.Config, description="moe_fused's token dispatch")
def fused_dispatch(config: LocalTokenDispatcher.Config, backend: Backend = "auto") -> FusedTokenDispatcher.Config:
    """Replaces a token dispatcher with `FusedTokenDispatcher`.

    Args:
        config: the config of a local, all-to-all or torchao dispatcher.
        backend: as in `dispatch_plan`.

    Returns:
        The fused dispatcher's config.
    """
    classes = LocalTokenDispatcher, AllToAllTokenDispatcher, TorchAOTokenDispatcher
    _check_config_type("fused_dispatch", config, [cls.Config for cls in classes])
    return derive(config, FusedTokenDispatcher.Config, backend=backend)


@override(target=OptimizersContainer.Config, description="moe_fused.track for the model's optimizers")
def track_state(config: OptimizersContainer.Config) -> TrackingOptimizers.Config:
    """Makes the optimizer step update each `Takagi`'s state, as `moe_fused.track` does.

    Args:
        config: the config of torchtitan's optimizers.

    Returns:
        The config of a subclass that tracks every model part.
    """
    _check_config_type("track_state", config, [OptimizersContainer.Config])
    return derive(config, TrackingOptimizers.Config)


def _check_config_type(name: str, config: object, supported_types: list[type]) -> None:
    """An override also receives subclasses of its target, and replacing one would discard its own behaviour."""
    if type(config) not in supported_types:
        expected = ", ".join(cls.__qualname__ for cls in supported_types)
        raise ValueError(f"{name} replaces only {expected}, got {type(config).__qualname__}. Remove this override")
