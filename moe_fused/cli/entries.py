"""Selects the layers' logits or biases from a file's tensors, which are named by their dotted paths."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from moe_fused.cli.errors import UsageError
from moe_fused.cli.files import read_entries

MAX_LISTED = 6
MASK_KEYS = ("attention_mask", "mask")
NUMBER = re.compile(r"(?P<layer_prefix>(layer|block)s?[._ ]?)?\d+", re.IGNORECASE)


def read_logits(
    path: Path, key: str | None = None, layer_dim: int | None = None, batches: bool = False
) -> dict[str, Tensor]:
    """Return each layer's logits `[..., E]` by name, in layer order."""
    try:
        entries = read_entries(path)
        tensors = _select_entries(entries, key, "logits")
        tensors = {name: _mask_padding(name, x, entries, layer_dim) for name, x in tensors.items()}
        if batches:
            tensors = _concat_batches(tensors, layer_dim)
        _check_unambiguous(tensors, key, "--key")
        return tensors if batches or layer_dim is None else _unstack_layers(tensors, layer_dim)
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from error


def read_biases(path: Path, key: str | None, num_layers: int, num_experts: int) -> list[Tensor]:
    """Return each layer's bias `[E]`. The file contains one for all layers, or one for each."""
    try:
        tensors = _select_entries(read_entries(path), key, "biases")
        _check_unambiguous(tensors, key, "--bias-key")
        biases = torch.cat([_flatten_tokens(bias) for bias in tensors.values()]).float()
        if biases.shape not in ((1, num_experts), (num_layers, num_experts)):
            alternative = f", or one for each of the {num_layers} layers" * (num_layers > 1)
            raise ValueError(f"needs one bias [{num_experts}]{alternative}, but contains {_format_entries(tensors)}")
        if not biases.isfinite().all():
            raise ValueError("contains NaN or an infinity")
    except ValueError as error:
        raise UsageError(f"--bias {path}: {error}") from error
    return list(biases.expand(num_layers, -1))


def concat_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Stack tensors of equal shape along a new first dimension. Otherwise concatenate their flattened tokens."""
    if len({x.shape for x in tensors}) == 1:
        return torch.stack(list(tensors))
    return torch.cat([_flatten_tokens(x) for x in tensors])


def _flatten_tokens(tensor: Tensor) -> Tensor:
    return torch.atleast_2d(tensor).flatten(0, -2)


def _select_entries(entries: Mapping[str, Tensor], key: str | None, description: str) -> dict[str, Tensor]:
    names = sorted((name for name in entries if key is None or _matches_key(name, key)), key=_get_natural_sort_key)
    selected = {name: entries[name] for name in names}
    if key is not None and not selected:
        raise ValueError(f"has no entry {key!r}; it contains {_format_entries(entries)}")
    floats = {name: x for name, x in selected.items() if x.is_floating_point() and x.dim() > 0}
    if not floats:
        raise ValueError(f"needs floating-point {description} [..., experts], but contains {_format_entries(selected)}")
    if any(x.layout != torch.strided or x.is_meta or x.is_nested for x in floats.values()):
        raise ValueError(f"contains a sparse, nested or meta tensor; save dense {description}")
    if any(x.dtype == torch.float4_e2m1fn_x2 for x in floats.values()):
        raise ValueError(
            f"contains packed fp4 values, which torch cannot convert; save {description} of 8 bits or more"
        )
    return floats


def _mask_padding(name: str, logits: Tensor, entries: Mapping[str, Tensor], layer_dim: int | None) -> Tensor:
    """Set the logits of padding to -inf, by the mask in the innermost container of the entry `name` that has one."""
    path = name.split(".")
    candidates = (".".join([*path[:depth], key]) for depth in reversed(range(len(path))) for key in MASK_KEYS)
    mask_name = next((each for each in candidates if each in entries and each != name), None)
    if mask_name is None:
        return logits
    mask, token_shape = entries[mask_name], list(logits.shape[:-1])
    if layer_dim is not None:
        _check_layer_dim(logits, layer_dim)
        token_shape[layer_dim % logits.dim()] = 1  # broadcast over the layers
    if mask.numel() != math.prod(token_shape) or not ((mask == 0) | (mask == 1)).all():
        tensors = _format_entries({mask_name: mask, name: logits})
        raise ValueError(f"a mask must have one value for each token, 1 or 0 for padding, got {tensors}")
    logits = logits.float() if logits.element_size() == 1 else logits  # most fp8 formats have no -inf
    return logits.masked_fill(mask.reshape(*token_shape, 1) == 0, -math.inf)


def _check_unambiguous(tensors: Mapping[str, Tensor], key: str | None, option: str) -> None:
    """Accept several tensors only if they are a list of layers, or if `key` contains a wildcard."""
    if len(tensors) > 1 and "*" not in (key or "") and not _are_layers(tensors):
        raise ValueError(
            f"contains several tensors, so select one with {option}: {_format_entries(tensors)}. "
            "A * in it selects all that match"
        )
    _check_compatible(tensors)


def _matches_key(name: str, key: str) -> bool:
    """Return whether `key` is the path of the entry or of a container of it. A * matches any text."""
    return re.match(re.escape(f"{key}.").replace(r"\*", ".*"), f"{name}.", re.DOTALL) is not None


def _get_natural_sort_key(name: str) -> list[str | int]:
    """Sort layer 2 before layer 10. A safetensors file lists them lexicographically."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _are_layers(tensors: Mapping[str, Tensor]) -> bool:
    """Return whether `tensors` are the numbered items of one container, all of one shape, as `router_logits` are."""
    signatures = {(name.rpartition(".")[0], x.shape, x.dtype) for name, x in tensors.items()}
    return len(signatures) == 1 and all(name.rpartition(".")[2].isdigit() for name in tensors)


def _check_compatible(tensors: Mapping[str, Tensor]) -> None:
    if len({(x.shape[-1], x.dtype) for x in tensors.values()}) > 1:
        raise ValueError(f"the entries must have one dtype and number of experts, got {_format_entries(tensors)}")


def _concat_batches(tensors: Mapping[str, Tensor], layer_dim: int | None) -> dict[str, Tensor]:
    """Merge '0.3' and '1.3' into the layer '*.3'. `layer_dim` is a dimension of each batch."""
    layers: dict[str, dict[str, Tensor]] = {}
    for name, x in tensors.items():
        batch = next((number for number in NUMBER.finditer(name) if not number["layer_prefix"]), None)
        layer = name if batch is None else f"{name[: batch.start()]}*{name[batch.end() :]}"
        for index, part in ({"": x} if layer_dim is None else _unstack_layers({name: x}, layer_dim)).items():
            layers.setdefault(".".join(filter(None, (layer, index))), {})[name] = part
    for batches in layers.values():
        _check_compatible(batches)
    return {name: concat_tensors(list(batches.values())) for name, batches in layers.items()}


def _unstack_layers(tensors: Mapping[str, Tensor], dim: int) -> dict[str, Tensor]:
    stacked, *others = tensors.values()
    if others:
        raise ValueError(f"--layer-dim is for one stacked tensor, got {_format_entries(tensors)}")
    _check_layer_dim(stacked, dim)
    return {str(index): layer for index, layer in enumerate(stacked.unbind(dim))}


def _check_layer_dim(stacked: Tensor, dim: int) -> None:
    if not (0 <= dim < stacked.dim() - 1 or -stacked.dim() <= dim < -1) or stacked.shape[dim] == 0:
        raise ValueError(f"--layer-dim must be a dimension of {list(stacked.shape)} before the experts, got {dim}")


def _format_entries(tensors: Mapping[str, Tensor]) -> str:
    items = [f"{name!r} " * bool(name) + f"{x.dtype} {list(x.shape)}" for name, x in tensors.items()]
    more = f" and {len(items) - MAX_LISTED} more" if len(items) > MAX_LISTED else ""
    return ", ".join(items[:MAX_LISTED]) + more if items else "no numeric tensor"
