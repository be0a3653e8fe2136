"""Derives the mask of active (non-padding) tokens from a forward pass's inputs."""

import torch
from torch import Tensor
from transformers import Cache

from moe_fused.integrations.huggingface.models.types import ModelInputs

IGNORED_LABEL = -100
MASKED_SCORE = -1e3  # an additive mask at or below this hides a token: masks use -1e4, -1e9 or the dtype's minimum


def compute_token_mask(
    inputs: ModelInputs, shape: tuple[int, ...], cache: Cache | None, pad_token_id: object
) -> Tensor | None:
    """Return a `[batch, tokens]` bool mask of the active tokens, or None if all are. Cached tokens may come first.

    `shape` is the `[batch, tokens]` of this pass's tokens, without the cached ones.
    """
    if (mask := inputs.get("router_mask")) is not None:
        if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.is_floating_point():
            actual = f"{mask.dtype} of shape {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
            raise ValueError(f"router_mask must be a bool or integer tensor of shape [batch, tokens], got {actual}")
        return mask.bool()
    mask = inputs.get("attention_mask")
    if isinstance(mask, dict):  # one for each layer type
        mask = next((value for value in mask.values() if isinstance(value, Tensor)), None)
    if isinstance(mask, Tensor) and mask.dim() == 2:
        return mask.bool()
    label_mask = _infer_mask_from_labels(inputs, shape, pad_token_id)
    if isinstance(mask, Tensor) and mask.dim() == 4:
        attends_to_self = _read_mask_diagonal(mask, shape, cache)
        return attends_to_self if label_mask is None else attends_to_self & label_mask.to(attends_to_self.device)
    return label_mask


def _read_mask_diagonal(mask: Tensor, shape: tuple[int, ...], cache: Cache | None) -> Tensor:
    """`mask` is `[batch, heads, queries, keys]`, and its first three dimensions may be broadcast."""
    batch_size, length = shape
    cached_length: int | Tensor = mask.shape[-1] - length
    if cache is not None:  # a static cache has empty keys after the new ones
        cached_length = torch.as_tensor(cache.get_seq_length(), device=mask.device).clamp(max=mask.shape[-1] - length)
    queries = torch.arange(length, device=mask.device)
    diagonal = mask[:, 0].expand(batch_size, length, -1)[:, queries, queries + cached_length]
    return diagonal > MASKED_SCORE if diagonal.is_floating_point() else diagonal.bool()


def _infer_mask_from_labels(inputs: ModelInputs, shape: tuple[int, ...], pad_token_id: object) -> Tensor | None:
    """A packed batch has no mask. Its padding follows the row's last label, as pad tokens or as a separate sequence.

    A missing label does not imply padding: a prompt has none, nor has the end of a chat template.
    """
    labels, positions, ids = (_get_input(inputs, name, shape) for name in ("labels", "position_ids", "input_ids"))
    if labels is None:
        return None
    after_last_label = (labels != IGNORED_LABEL).flip(1).cumsum(1).flip(1) == 0
    padding = torch.zeros_like(after_last_label)
    if positions is not None:
        padding = (after_last_label & (positions.to(labels.device) == 0)).cumsum(1) > 0
    if ids is not None and isinstance(pad_token_id, int):
        padding = padding | (after_last_label & (ids.to(labels.device) == pad_token_id))
    return ~padding


def _get_input(inputs: ModelInputs, name: str, shape: tuple[int, ...]) -> Tensor | None:
    value = inputs.get(name)
    return value if isinstance(value, Tensor) and tuple(value.shape) == shape else None
