"""`load_adapter`. An adapter's files do not describe the routers, so it checks the model against the adapter's base."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, cached_file

from moe_fused.integrations.huggingface.routers.options import SavedSettings, describe_fisher
from moe_fused.integrations.huggingface.routers.swapped_router import find_swapped_routers
from moe_fused.integrations.huggingface.swapping.saved_config import PACKAGE

if TYPE_CHECKING:
    from peft import PeftModel

HUB_ARGUMENTS = ("subfolder", "revision", "cache_dir", "token", "local_files_only")


def load_adapter(model: nn.Module, path: str | os.PathLike, **kwargs: Any) -> "PeftModel":
    """Call `PeftModel.from_pretrained(model, path, **kwargs)`, but raise unless `model` routes as the adapter's base.

    Args:
        model: the adapter's base, loaded with this package's `from_pretrained`.
        path: the adapter's directory, or its name on the Hub.
        kwargs: passed to PEFT.

    Returns:
        The `PeftModel`.
    """
    from peft import PeftConfig, PeftModel

    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be the adapter's base, a PreTrainedModel, got {type(model).__name__}")
    hub_arguments = {name: kwargs[name] for name in HUB_ARGUMENTS if kwargs.get(name) is not None}
    saved = json.loads(Path(str(cached_file(path, ADAPTER_CONFIG_NAME, **hub_arguments))).read_bytes())
    base, name = saved.get("base_model_name_or_path") or "", model.name_or_path
    routers = find_swapped_routers(model).values()
    is_other_base = base != name and not (base and name and Path(base).resolve() == Path(name).resolve())
    if (settings := saved.pop("moe_fused", None)) is not None:  # as 0.2.0 wrote it, whose base could be unsaved
        _check_router_settings(model, settings["routers"])
        kwargs.setdefault("config", PeftConfig.from_peft_type(**saved | {"task_type": settings["task_type"]}))
    elif any(router.has_unsaved_routing for router in routers):
        raise ValueError(
            f"model must route as the adapter's base {base!r}, but its routing has been changed. Load the base again"
        )
    has_custom_routing = settings is None and any(router.differs_from_original for router in routers)
    if is_other_base and (has_custom_routing or _has_load_guard(base)):
        raise ValueError(
            f"model must be the adapter's base, {base!r}, since a projection or a bias is part of that, got {name!r}. "
            f"If the base has moved, correct base_model_name_or_path in {ADAPTER_CONFIG_NAME}"
        )
    for router in routers:
        router.upcast_bias()  # the adapter may store a trained bias, which a 16-bit buffer would round
    return PeftModel.from_pretrained(model, path, **kwargs)


def _has_load_guard(directory: str) -> bool:
    file = Path(directory, CONFIG_NAME)
    return bool(directory) and file.is_file() and PACKAGE.encode() in file.read_bytes()


def _check_router_settings(model: nn.Module, expected: list[SavedSettings]) -> None:
    routers = find_swapped_routers(model).values()
    actual = [{"fisher": describe_fisher(router.fisher), "added_bias": router.has_added_bias} for router in routers]
    if expected != actual:
        mismatches = ((left, right) for left, right in zip(expected, actual, strict=False) if left != right)
        fallback = "another number of routers" if actual else "original routers"
        in_adapter, in_model = next(mismatches, (expected[0], fallback))
        raise ValueError(
            f"this adapter was trained on moe_fused routers with {in_adapter}, but the base model has {in_model}. Load "
            "it onto the model that it was trained on, or first call swap_routers with the same fisher and bias_rate"
        )
