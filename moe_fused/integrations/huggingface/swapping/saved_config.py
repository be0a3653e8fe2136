"""Keeps `config.moe_fused` in sync with the swapped routers, and guards a saved config that needs our loader.

Where the original routers would select other experts, two settings are saved with a message instead of their values,
so that transformers rejects them and quotes the message. `transformers_weights` is read only from the outermost config.
The activation's name is read from a sub-config too, and survives when the config is loaded and saved again.
"""

import copy
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, SupportsIndex

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from moe_fused.integrations.huggingface.model_hooks.router_stack import check_routers_are_present
from moe_fused.integrations.huggingface.models.accessors import get_original_class
from moe_fused.integrations.huggingface.models.cloning import create_instance
from moe_fused.integrations.huggingface.models.discovery import find_ancestors
from moe_fused.integrations.huggingface.routers.options import SavedSettings, serialize_options
from moe_fused.integrations.huggingface.routers.swapped_router import find_swapped_routers, list_distinct_routers

PACKAGE = "moe_fused.integrations.huggingface"  # every version's load guards contain it
LOAD_GUARD = f"load this model with {PACKAGE}.from_pretrained(AutoModelForCausalLM, path)"
ACTIVATIONS = ("hidden_act", "hidden_activation", "mlp_hidden_act")


def find_parent_models(model: nn.Module, names: Iterable[str]) -> list[PreTrainedModel]:
    """Return the transformers models that contain the routers `names`, outermost first."""
    return list(dict.fromkeys(parent for name in names for parent in find_ancestors(model, name, PreTrainedModel)))


def update_configs(model: nn.Module, parents: list[PreTrainedModel]) -> None:
    """Write the routers' settings to the configs of `parents`, which are from `find_parent_models`."""
    routers = {parent: list_distinct_routers(parent) for parent in parents}
    settings = {parent: serialize_options([router.get_options() for router in routers[parent]]) for parent in parents}
    if any(get_saved_settings(parent) != settings[parent] for parent in parents) and _is_top_level(parents[0]):
        unshare_configs(model)
    for parent in parents:
        _migrate_pickled_values(parent)
        vars(parent.config).pop("moe_fused", None)
        if settings[parent] is not None:
            parent.config.moe_fused = settings[parent]
        config_class = get_original_class(parent.config)
        if settings[parent] is not None:
            is_guarded = any(router.needs_load_guard for router in routers[parent])
            config_class = build_config_class(config_class, is_guarded)
        object.__setattr__(parent.config, "__class__", config_class)


def get_saved_settings(model: PreTrainedModel) -> SavedSettings | None:
    return getattr(model.config, "moe_fused", None)


def _is_top_level(model: PreTrainedModel) -> bool:
    """A model with no head, or with a config such as "llama4_text", may be part of one that will save that config."""
    config = model.config
    return model.base_model is not model and type(config).__module__.endswith(f"configuration_{config.model_type}")


def unshare_configs(model: nn.Module) -> None:
    """Models that were built from one config object share it, and a change to one must not reach the others."""
    copies: dict[int, Any] = {}
    for attributes in map(vars, model.modules()):
        configs = {name: value for name, value in attributes.items() if isinstance(value, PreTrainedConfig)}
        attributes.update({name: copy.deepcopy(config, copies) for name, config in configs.items()})


def _migrate_pickled_values(model: PreTrainedModel) -> None:
    """A model that 0.2.0 pickled has 0 for the original loss's coefficient, and the real value under this name."""
    for attributes in (vars(model), vars(model.config)):
        saved = attributes.pop("_moe_fused_saved_values", {})
        attributes.update({name: value for name, value in saved.items() if PACKAGE not in str(value)})


def walk_configs(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """Yield `config` and its sub-configs, recursively."""
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from walk_configs(value)


def remove_load_guards(config: PreTrainedConfig) -> PreTrainedConfig:
    """Restore the guarded settings of a config that was read from disk, in place."""
    for sub_config in walk_configs(config):
        for name, value in list(vars(sub_config).items()):
            if name in ACTIVATIONS and PACKAGE in str(value):
                setattr(sub_config, name, value.partition(": ")[0])
        if PACKAGE in str(getattr(sub_config, "transformers_weights", None)):
            del sub_config.transformers_weights
        if PACKAGE in str(sub_config._experts_implementation):  # where 0.2.0 put its second guard
            sub_config._experts_implementation = None
    return config


def _find_saving_model() -> PreTrainedModel | None:
    """Return the model whose `save_pretrained` is running.

    A model built by `from_config(swapped.config)` has none of our hooks. This config is the only code of ours that it
    calls, and transformers does not pass the model to its config, so the model is read from the call stack. Only
    transformers' own method counts: an override may also save the config of another model.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_qualname != "PreTrainedModel.save_pretrained":
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


class _SwappedConfig:
    """Mixed into the class of a config that has `moe_fused` settings."""

    original_class: type
    is_guarded: bool

    def __init_subclass__(cls) -> None:
        """transformers' own would make the class a dataclass again, without its validation."""

    def save_pretrained(self, *args: object, **kwargs: object) -> None:
        if (model := _find_saving_model()) is not None:
            check_routers_are_present(model)  # before any file is written
        super().save_pretrained(*args, **kwargs)  # type: ignore[misc]

    def to_dict(self) -> dict[str, Any]:
        """The guards are added here, since `save_pretrained` deletes a `transformers_weights` attribute."""
        saved = super().to_dict()  # type: ignore[misc]
        if (model := _find_saving_model()) is not None and not find_swapped_routers(model):
            saved.pop("moe_fused", None)  # a sub-config runs only once config.json is truncated, so it must not raise
        if "moe_fused" not in saved or not self.is_guarded:
            return saved
        if saved.get("output_gate_type", "") is None:  # Qwen4 would default to the activation's name, and validate it
            saved["output_gate_type"] = saved["hidden_act"]
        guards = {name: f"{saved[name]}: {LOAD_GUARD}" for name in ACTIVATIONS if isinstance(saved.get(name), str)}
        return saved | guards | {"transformers_weights": LOAD_GUARD}

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return create_instance, (build_config_class, self.original_class, self.is_guarded), vars(self)


@functools.cache
def build_config_class(original_class: type, is_guarded: bool = True) -> type:
    """It has the name of `original_class`, by which the Auto classes identify a config."""
    members = {"original_class": original_class, "is_guarded": is_guarded, "__module__": original_class.__module__}
    return type(original_class.__name__, (_SwappedConfig, original_class), members)
