"""Records the experts that a model selects for its tokens, and replays them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NoReturn

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import Cache

from moe_fused.integrations.huggingface.model_hooks.install import install_hooks
from moe_fused.integrations.huggingface.model_hooks.router_stack import RouterStack, bind_inputs, find_cache
from moe_fused.integrations.huggingface.models.accessors import get_num_experts, get_route_settings
from moe_fused.integrations.huggingface.models.types import ModelInputs
from moe_fused.integrations.huggingface.routers.forward_context import ForwardResult

NO_RECORD = -1
INDEX_DTYPE = torch.int16


class RecordedRouting:
    """The result of `record_routing`."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths
        self._pieces: list[tuple[int, Tensor]] = []  # each pass's first position, and its indices
        self._tokens: Tensor | None = None  # of the latest pass, like `_cache`
        self._cache: Cache | None = None
        self._was_read = False

    @property
    def indices(self) -> Tensor:
        """`[batch, tokens, layers, k]` int16, best first. It is −1 for a token or a layer that did not run."""
        if not self._pieces:
            raise RuntimeError("nothing was recorded: call the model, or its `generate`, inside `record_routing`")
        self._drop_rejected_drafts()
        self._was_read = True
        last_start, last = self._pieces[-1]
        indices = last.new_full((len(last), last_start + last.shape[1], *last.shape[2:]), NO_RECORD)
        for start, piece in self._pieces:  # in order, since assisted decoding rolls tokens back and runs them again
            target = indices[:, start : start + piece.shape[1]]
            target.copy_(piece[:, : target.shape[1]])
        return indices

    def _drop_rejected_drafts(self) -> None:
        """Assisted decoding runs drafted tokens, and then crops those that it rejects from the cache."""
        if self._pieces and self._cache is not None:
            start, last = self._pieces[-1]
            if (kept_count := int(self._cache.get_seq_length()) - start) > 0:
                self._pieces[-1] = start, last[:, :kept_count]

    def _stop_recording(self) -> None:
        self._drop_rejected_drafts()
        self._tokens = self._cache = None

    def _begin_pass(self, tokens: Tensor, cache: Cache | None) -> None:
        """A pass continues the previous one if it extends its cache or, with no cache, its tokens."""
        if cache is not None and cache.get_seq_length() > 0:
            continues = self._cache is None or cache is self._cache
        elif cache is None and self._cache is None and (previous := self._tokens) is not None:
            continues = tokens.shape[1] > previous.shape[1] and torch.equal(tokens[:, : previous.shape[1]], previous)
        else:
            continues = False
        if self._pieces and not continues:
            if not self._was_read:
                raise RuntimeError(
                    "record_routing records one batch, but the model was given other sequences, as generate does with "
                    "guidance_scale. Record each batch in its own `with` block, or a forward pass of generate's result"
                )
            self._pieces.clear()
        self._tokens, self._cache, self._was_read = tokens.detach(), cache, False

    @torch.compiler.disable
    def _add_result(self, result: ForwardResult) -> None:
        if any(len(calls) > 1 for calls in result.calls.values()):
            raise NotImplementedError("a model that calls a router several times in a pass cannot be recorded")
        selected = {path: calls[0].indices for path, calls in result.calls.items() if calls[0].indices is not None}
        if not selected:
            return
        first = next(iter(selected.values()))
        layers = [selected[path] if path in selected else torch.full_like(first, NO_RECORD) for path in self._paths]
        piece = torch.stack([layer.to(first.device) for layer in layers], 1).to(INDEX_DTYPE)
        piece, start = piece.unflatten(0, (result.context.batch_size, -1)), result.context.cache_length
        if start == 0 or (self._pieces and len(piece) != len(self._pieces[-1][1])):
            self._pieces.clear()
        self._pieces.append((start, piece))


@contextlib.contextmanager
def record_routing(model: nn.Module) -> Iterator[RecordedRouting]:
    """Record each token's experts in every layer that has a swapped router, over a forward pass or a `generate`.

    A pass that continues the cache extends the record. One on other sequences raises, unless the record has been read.

    Args:
        model: a swapped model with one stack of layers.

    Returns:
        A context manager that yields a `RecordedRouting`, whose `indices` are `[batch, tokens, layers, k]` int16.
    """
    backbone, stack = _get_single_stack(model)
    recorded = RecordedRouting(stack.paths)
    with contextlib.ExitStack() as cleanup:

        def begin_pass(tokens: Tensor, cache: Cache | None) -> None:
            recorded._begin_pass(tokens, cache)
            if cache is not None and "reorder_cache" not in vars(cache):
                vars(cache)["reorder_cache"] = _reject_beam_search
                cleanup.callback(delattr, cache, "reorder_cache")

        cleanup.callback(recorded._stop_recording)
        cleanup.enter_context(_register_pass_callback(backbone, begin_pass))
        stack.recorders.append(recorded._add_result)
        cleanup.callback(stack.recorders.remove, recorded._add_result)
        yield recorded


def _register_pass_callback(backbone: nn.Module, callback: Callable[[Tensor, Cache | None], None]) -> RemovableHandle:
    """Call `callback` before each pass with its tokens, as ids or as embeddings, and its cache."""

    def run_callback(module: nn.Module, args: tuple, kwargs: ModelInputs) -> None:
        inputs = bind_inputs(module, args, kwargs)
        if (tokens := inputs.get("input_ids", inputs.get("inputs_embeds"))) is not None:
            callback(tokens, find_cache(inputs))

    return backbone.register_forward_pre_hook(torch.compiler.disable(run_callback), with_kwargs=True, prepend=True)


def _reject_beam_search(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        "record_routing does not support beam search, which reorders its sequences; record a forward pass of its result"
    )


@contextlib.contextmanager
def replay_routing(model: nn.Module, indices: Tensor | ArrayLike) -> Iterator[None]:
    """Route the tokens to the experts in `indices`, with weights, losses and counts from the current logits.

    A checkpoint recomputes a pass with the same experts, also if the backward pass runs after the `with` block.

    Args:
        model: a swapped model with one stack of layers.
        indices: `[batch, tokens, layers, k]` integers. A token past their end, or with a −1, is routed normally.

    Returns:
        A context manager.
    """
    backbone, stack = _get_single_stack(model)
    replayed = _validate_indices(indices, stack)

    def check_length(tokens: Tensor, cache: Cache | None) -> None:
        is_generating = cache is not None and not torch.is_grad_enabled()  # later passes bring the remaining tokens
        length = tokens.shape[1] + (0 if cache is None else int(cache.get_seq_length()))
        if stack.replayed is replayed and replayed.shape[1] > length and not is_generating:
            raise ValueError(
                f"indices must cover no more than the batch's {length} tokens, got {replayed.shape[1]}. "
                "Remove the columns that were removed from the batch"
            )

    previous = stack.replayed, stack.replay_has_gaps
    stack.replayed, stack.replay_has_gaps = replayed, bool((replayed == NO_RECORD).any())
    try:
        with _register_pass_callback(backbone, check_length):
            yield
    finally:
        stack.replayed, stack.replay_has_gaps = previous


def _validate_indices(indices: Tensor | ArrayLike, stack: RouterStack) -> Tensor:
    """Return a copy, since a backward pass may read it after the caller has modified `indices`."""
    indices = indices.detach() if isinstance(indices, Tensor) else torch.tensor(indices)
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise TypeError(f"indices must contain integers, got {indices.dtype}")
    num_layers, top_k = len(stack.paths), get_route_settings(stack.routers[0])["top_k"]
    if indices.shape[2:] != (num_layers, top_k):
        raise ValueError(
            f"indices must have shape [batch, tokens, {num_layers}, {top_k}], with only the layers that have a router, "
            f"got {list(indices.shape)}"
        )
    last_expert = max(map(get_num_experts, stack.routers)) - 1
    low, high = map(int, indices.long().aminmax()) if indices.numel() else (0, 0)
    if low < NO_RECORD or high > last_expert:
        raise ValueError(f"indices must be −1, or experts from 0 to {last_expert}, got values from {low} to {high}")
    indices = indices.to(INDEX_DTYPE, copy=True)
    for slot in range(1, top_k):
        expert = indices[..., slot, None]
        if ((indices[..., :slot] == expert) & (expert != NO_RECORD)).any():
            raise ValueError(
                "indices must not repeat an expert for a token. Pad with −1, and only after a cast to int16: "
                "in uint8, −1 is expert 255"
            )
    return indices


def _get_single_stack(model: nn.Module) -> tuple[nn.Module, RouterStack]:
    stacks = install_hooks(model)
    if len(stacks) > 1:
        names = ", ".join(type(backbone).__name__ for backbone in stacks)
        raise ValueError(f"model must have one stack of layers with routers, got {names}; pass one of those")
    ((backbone, stack),) = stacks.items()
    if len(top_ks := {get_route_settings(router)["top_k"] for router in stack.routers}) > 1:
        raise ValueError(f"model's routers must have one top_k, since their indices form one tensor, got {top_ks}")
    return backbone, stack
