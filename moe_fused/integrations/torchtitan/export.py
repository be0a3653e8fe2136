"""Keeps torchtitan's Hugging Face export from losing the projection, or from failing after the last step.

Some exporters skip unknown keys, and others raise a KeyError. An override receives only the configs that are instances
of its target, so the target of `fused_router` also matches a checkpointer that is configured to export.
"""

from dataclasses import dataclass

from torch import Tensor
from torchtitan.components.checkpointer import BaseCheckpointManager, CheckpointManager
from torchtitan.config import Configurable, derive
from torchtitan.models.base.state_dict_adapter import BaseStateDictAdapter
from torchtitan.models.common.moe import TokenChoiceTopKRouter


def is_export(config: object) -> bool:
    return isinstance(config, BaseCheckpointManager.Config) and config.last_save_in_hf


class _RouterOrExportMeta(type):
    def __instancecheck__(cls, config: object) -> bool:
        return isinstance(config, TokenChoiceTopKRouter.Config) or is_export(config)


class RouterOrExport(Configurable.Config, metaclass=_RouterOrExportMeta):
    pass


class FilteringCheckpointManager(CheckpointManager):
    """torchtitan's checkpointer, which omits Takagi's state from a Hugging Face export."""

    @dataclass(kw_only=True, slots=True)
    class Config(CheckpointManager.Config):
        pass

    def __init__(self, config: Config, *, sd_adapter: BaseStateDictAdapter | None, **arguments: object) -> None:
        super().__init__(config, sd_adapter=sd_adapter and _FilteringAdapter(sd_adapter), **arguments)


class _FilteringAdapter:
    """A proxy for a model's state dict adapter. Takagi's state does not affect routing, so an export can omit it."""

    def __init__(self, adapter: BaseStateDictAdapter) -> None:
        self._adapter = adapter

    def __getattr__(self, name: str) -> object:
        return getattr(self._adapter, name)

    def to_hf(self, state_dict: dict[str, Tensor], **options: bool) -> dict[str, Tensor]:
        filtered = {key: tensor for key, tensor in state_dict.items() if ".gate.takagi." not in key}
        return self._adapter.to_hf(filtered, **options)


def prepare_export(config: Configurable.Config, *, has_fisher: bool, has_takagi: bool) -> Configurable.Config:
    """Returns the config of a checkpointer whose export will succeed and route like the model, or raises."""
    if has_fisher:
        raise ValueError(
            "checkpointer.last_save_in_hf must be off with fisher, got True: a Hugging Face export cannot store the "
            "projection, so it would route tokens to different experts"
        )
    if not has_takagi:
        return config
    if type(config) is not CheckpointManager.Config:
        raise ValueError(
            f"last_save_in_hf with takagi needs CheckpointManager.Config, got {type(config).__qualname__}. "
            "Use that checkpointer, or turn last_save_in_hf off"
        )
    return derive(config, FilteringCheckpointManager.Config)
