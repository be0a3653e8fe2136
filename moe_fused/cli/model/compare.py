"""Compares and times a swapped router against its original forward pass, on the model's own hidden states."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from moe_fused.accuracy import topk
from moe_fused.accuracy.comparison import Finding
from moe_fused.benchmark import timing
from moe_fused.cli import benchmark
from moe_fused.cli.model.load_hooks import CallArguments, RouterRecord, read_call
from moe_fused.integrations.huggingface.models import accessors
from moe_fused.integrations.huggingface.models.router_validation import RELATIVE_TOLERANCE

DECODING_TOKENS, TRAINING_TOKENS = 1, 16_384

Forward = Callable[..., tuple[Tensor, ...]]


def get_forward_functions(router: nn.Module) -> dict[str, Forward]:
    """Return the fused and the original `forward` of a swapped router."""
    classes: dict[str, Any] = {benchmark.FUSED: type(router), "original": accessors.get_original_class(router)}
    return {name: cls.forward for name, cls in classes.items()}


@torch.no_grad()
def compare_with_original(layer: RouterRecord, token_count: int) -> list[Finding]:
    """Check that both select the best experts up to rounding, and have equal weights where the selections agree."""
    router, mask = layer.router, layer.batch.mask
    active_rows = torch.arange(len(layer.batch.logits)) if mask is None else mask.nonzero()[:, 0]
    call = layer.call.select_tokens(active_rows[:token_count])
    spec, batch = read_call(router, call)
    with align_module_device(router):
        outputs = [forward(router, *call.args, **call.kwargs) for forward in get_forward_functions(router).values()]
    (weights, indices), (original_weights, original_indices) = (_sort_by_expert(router, output) for output in outputs)

    # An original router may compute its scores in 16 bits, and round its weights to the hidden states' dtype.
    scores, groups = topk.compute_selection_scores(batch.logits, spec.options), spec.options.get("groups")
    tolerance = topk.compute_tolerance_scale(scores) * max(topk.TIE_TOLERANCE, torch.finfo(batch.logits.dtype).eps)
    best_first = (x.gather(1, topk.sort_by_score(scores, x)) for x in (indices, original_indices))
    group_tolerance = 2 * tolerance * topk.count_score_terms(groups)  # each term of two groups' scores is rounded
    gap = max(topk.compute_score_gap(scores, x, groups, tolerance, group_tolerance).max().item() for x in best_first)
    rounding = max(torch.finfo(x.dtype).eps for x in (batch.logits, original_weights, _get_hidden_states(call)))
    is_same = (indices == original_indices).all(1, keepdim=True)
    error = ((weights.double() - original_weights.double()) * is_same).abs().max().item()
    allowed = (RELATIVE_TOLERANCE + 2 * rounding) * original_weights.abs().max().item()
    return [Finding("the original's selection", gap, tolerance), Finding("the original's weights", error, allowed)]


def _sort_by_expert(router: nn.Module, outputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    weights, indices = accessors.unpack_selection(router, outputs)
    indices, order = indices.long().sort()
    return weights.gather(1, order), indices


def _get_hidden_states(call: CallArguments) -> Tensor:
    return call.args[0] if call.args else call.kwargs["hidden_states"]


def benchmark_router(layer: RouterRecord) -> None:
    """Time the router with its gate, in decoding and in training. The first window's tokens repeat as needed."""
    router, window = layer.router, len(layer.batch.logits)
    decoding = layer.call.select_tokens(torch.arange(DECODING_TOKENS) % window)
    training = layer.call.select_tokens(torch.arange(TRAINING_TOKENS) % window)
    hidden_states = _get_hidden_states(training).requires_grad_()

    def build_decoding_call(forward: Forward) -> timing.Call:
        return torch.no_grad()(lambda: forward(router, *decoding.args, **decoding.kwargs))

    def build_training_call(forward: Forward) -> timing.Call:
        return timing.build_training_call(lambda _: forward(router, *training.args, **training.kwargs), hidden_states)

    titles = f"forward, on {DECODING_TOKENS} token", f"forward and backward, on {TRAINING_TOKENS:,} tokens"
    with align_module_device(router), torch.accelerator.device_index(hidden_states.device.index):
        for title, build in zip(titles, (build_decoding_call, build_training_call), strict=True):
            calls = {name: build(forward) for name, forward in get_forward_functions(router).items()}
            benchmark.print_times(f"one router with its gate, {title}", calls)
