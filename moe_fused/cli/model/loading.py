"""Loads a model and its tokenizer without running any code that comes with them."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
)

from moe_fused.cli.errors import UsageError, get_first_line
from moe_fused.integrations.huggingface.checkpoints.loading import load_as_saved
from moe_fused.integrations.huggingface.models import accessors
from moe_fused.integrations.huggingface.models.discovery import check_can_swap, find_routers
from moe_fused.integrations.huggingface.swapping.saved_config import remove_load_guards

# A config can name an attention kernel on the Hub, which is remote code too. None takes the built-in default.
BUILT_IN_CODE: dict[str, Any] = {"trust_remote_code": False, "attn_implementation": None}


def load_config(name: str) -> tuple[PreTrainedConfig, list[int]]:
    """Return the config and each router's number of experts. Rejects a model that has no supported router."""
    transformers.logging.set_verbosity_error()  # its warnings are either raised here as errors, or harmless
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or Path(name).exists()):
        raise UsageError(f"{name}: no such directory")  # transformers would report an invalid Hub name
    with _convert_loading_errors(name, "config"):
        config = remove_load_guards(AutoConfig.from_pretrained(name, **BUILT_IN_CODE))
        with torch.device("meta"):
            meta_model = _get_auto_class(config).from_config(config, **BUILT_IN_CODE)
    try:
        routers = find_routers(meta_model)
    except ValueError as error:
        class_name = type(meta_model).__name__
        raise UsageError(
            f"{name}: {class_name} is not a mixture of experts, or moe_fused does not know its router"
        ) from error
    return config, [accessors.get_num_experts(router) for router in routers.values()]


def load_tokenizer(name: str) -> Any:
    with _convert_loading_errors(name, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if set(tokenizer.encode("a text", add_special_tokens=False)) <= set(tokenizer.all_special_ids):
        raise UsageError(f"{name}: contains no tokenizer; save one in the model's directory")  # an empty default
    return tokenizer


def load_model(name: str, config: PreTrainedConfig, device: torch.device) -> Any:
    """Load the model in its saved dtype, distributed over the GPUs and then offloaded to the CPU as needed."""
    options = BUILT_IN_CODE | {"output_loading_info": True, "device_map": "auto" if device.type == "cuda" else None}
    with _convert_loading_errors(name, "weights"):
        model, report = load_as_saved(_get_auto_class(config), name, **options)
        check_can_swap(model, find_routers(model))
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("lm_head.")):  # never used
        others = f" and {len(missing) - 1} more weights" * (len(missing) > 1)
        raise UsageError(f"{name}: lacks {missing[0]}{others}, which would be random")
    return model


def _get_auto_class(config: PreTrainedConfig) -> Any:
    """Prefer the class with the head: transformers converts some checkpoints' keys correctly only for that class."""
    return AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModel


@contextlib.contextmanager
def _convert_loading_errors(name: str, part: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise UsageError(f"{name}: needs code of its own, which this command never runs") from error
        raise UsageError(f"{name}: cannot load the {part}: {get_first_line(error)}") from error
