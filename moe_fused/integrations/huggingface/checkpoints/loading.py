"""`from_pretrained`: transformers' loader, with the routers swapped between building the model and filling it."""

import copy
import os
import warnings
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from moe_fused.integrations.huggingface.models.accessors import get_num_experts
from moe_fused.integrations.huggingface.models.discovery import check_router_is_called, find_ancestors, find_routers
from moe_fused.integrations.huggingface.routers.options import DEFAULT_ARGUMENTS, SwapArguments, deserialize_options
from moe_fused.integrations.huggingface.routers.swapped_router import find_swapped_routers
from moe_fused.integrations.huggingface.swapping.saved_config import (
    get_saved_settings,
    remove_load_guards,
    walk_configs,
)
from moe_fused.integrations.huggingface.swapping.swap import apply_swap, swap_routers
from moe_fused.state.buffers import make_master_copy
from moe_fused.types import Backend

ADDED_MODULES = ("fisher", "takagi", "balancer")


def from_pretrained(model_class: type, path: str | os.PathLike, *, backend: Backend = "auto", **kwargs: Any) -> Any:
    """Call `model_class.from_pretrained(path, **kwargs)`, with the routers swapped as they were when it was saved.

    A checkpoint with no saved settings gets the plain swap. Remote code is never run, as its routers cannot be swapped.

    Args:
        model_class: a model's class, or an Auto class.
        path: the checkpoint's directory, or its name on the Hub.
        backend: as in `route`.
        kwargs: passed to transformers. `moe_fused=None` drops the saved settings and the routers' state.

    Returns:
        The model, or `(model, loading_info)` with `output_loading_info=True`.
    """
    loaded = load_as_saved(model_class, path, **kwargs)
    swap_routers(loaded[0] if kwargs.get("output_loading_info") else loaded, backend=backend)
    return loaded


def load_as_saved(model_class: type, path: str | os.PathLike, **kwargs: Any) -> Any:
    """`from_pretrained`, but a checkpoint with no saved settings keeps its original routers."""
    if not _is_model_class(model_class):
        raise TypeError(f"model_class must be a class such as AutoModelForCausalLM, got {model_class!r}")
    if kwargs.get("trust_remote_code"):
        raise ValueError("trust_remote_code must be omitted: the routers of remote code cannot be swapped")
    if drops_settings := kwargs.get("moe_fused", True) is None:
        del kwargs["moe_fused"]
    build_loader = _build_model_loader if issubclass(model_class, PreTrainedModel) else _build_auto_loader
    overrides = {"trust_remote_code": False, "output_loading_info": True}
    model, loading_info = build_loader(model_class, drops_settings).from_pretrained(path, **kwargs | overrides)
    if not drops_settings:
        _check_state_is_loaded(path, model, loading_info)
    for name, router in find_swapped_routers(model).items():
        check_router_is_called(model, name)  # quantizers and hub kernels act after the swap
        router.has_unsaved_routing &= drops_settings
        router.share_bias()
        if router.fisher is not None and router.fisher.num_experts is not None:
            router.fisher._master = make_master_copy(next(router.fisher.buffers()))  # for its reset_parameters
    return (model, loading_info) if kwargs.get("output_loading_info") else model


def _is_model_class(cls: object) -> bool:
    return isinstance(cls, type) and (issubclass(cls, PreTrainedModel) or hasattr(cls, "_model_mapping"))


def _build_auto_loader(auto_class: Any, drops_settings: bool) -> Any:
    """Return an Auto class that resolves to `_build_model_loader(cls)` wherever `auto_class` resolves to `cls`."""

    class LoaderMapping(dict):
        def __contains__(self, config_class: object) -> bool:
            return config_class in auto_class._model_mapping

        def __missing__(self, config_class: type) -> type:
            return _build_model_loader(auto_class._model_mapping[config_class], drops_settings)

    return type(auto_class.__name__, (auto_class,), {"_model_mapping": LoaderMapping()})


def _build_model_loader(model_class: Any, drops_settings: bool) -> Any:
    """Return a subclass for one `from_pretrained` call. It instantiates `model_class` itself, with swapped routers."""

    def read_config(*args: object, **kwargs: object) -> tuple[PreTrainedConfig, dict[str, object]]:
        config, unused = model_class.config_class.from_pretrained(*args, **kwargs)
        return remove_load_guards(config), unused

    def load_model(cls: Any, path: str | os.PathLike, config: object = None, **kwargs: object) -> object:
        cls.config_class = SimpleNamespace(from_pretrained=read_config)
        if isinstance(config, PreTrainedConfig):
            config = remove_load_guards(copy.deepcopy(config))
        return super(cls, cls).from_pretrained(path, config=config, **kwargs)

    def build_model(cls: type, config: PreTrainedConfig, *args: object, **kwargs: object) -> PreTrainedModel:
        model = model_class(config, *args, **kwargs)
        if any(getattr(sub_config, "moe_fused", None) for sub_config in walk_configs(config)):
            with torch.device("cpu"):  # the loader builds on the meta device, where a basis cannot be validated
                _swap_as_saved(model, drops_settings)
        return model

    members = {"__module__": model_class.__module__, "__new__": build_model, "from_pretrained": classmethod(load_model)}
    return type(model_class.__name__, (model_class,), members)


def _swap_as_saved(model: PreTrainedModel, drops_settings: bool) -> None:
    routers = find_routers(model)
    apply_swap(model, {name: _read_saved_arguments(model, name, router) for name, router in routers.items()})
    if not drops_settings:
        return
    if any(router.differs_from_original for router in routers.values()):
        warnings.warn(
            "moe_fused=None drops a projection or a bias that this model was trained with, so its tokens will go to "
            "other experts. To keep the routing with the original routers, load it with its settings and call to_stock",
            stacklevel=2,
        )
    apply_swap(model, dict.fromkeys(routers, DEFAULT_ARGUMENTS))


def _read_saved_arguments(model: PreTrainedModel, name: str, router: nn.Module) -> SwapArguments:
    """Read the innermost config that describes the router, since submodels can be swapped separately."""
    parents = [parent for parent in find_ancestors(model, name, PreTrainedModel) if get_saved_settings(parent)]
    if not parents:
        return {}
    settings = parents[-1].config.moe_fused
    owner = next(parent for parent in parents if get_saved_settings(parent) == settings)  # a submodel may share it
    return deserialize_options(settings, list(find_routers(owner).values()).index(router), get_num_experts(router))


def _check_state_is_loaded(
    path: str | os.PathLike, model: PreTrainedModel, loading_info: Mapping[str, Iterable[str]]
) -> None:
    """transformers only logs a missing or unexpected tensor, and the model would then route differently."""
    routers = find_swapped_routers(model)
    prefixes = tuple(f"{name}.{module}." for name in routers for module in ADDED_MODULES)
    if missing := sorted(key for key in loading_info["missing_keys"] if key.startswith(prefixes)):
        raise ValueError(
            f"{path} must contain the routers' state that its config.moe_fused describes, but lacks {missing[0]} and "
            f"{len(missing) - 1} more. Load it with moe_fused=None and call swap_routers to reset that state"
        )
    absent = [name for name in ADDED_MODULES if not any(getattr(router, name) for router in routers.values())]
    if dropped := sorted(key for key in loading_info["unexpected_keys"] if any(f".{name}." in key for name in absent)):
        raise ValueError(
            f"config.moe_fused must describe the routers' state in {path}, but omits {dropped[0]} and "
            f"{len(dropped) - 1} more. Use the config that was saved with them, or pass moe_fused=None to drop them"
        )
