"""The command on a model and a text."""

import argparse

import torch
from transformers import PreTrainedConfig

from moe_fused.cli import accuracy, benchmark, csv_export, output, report
from moe_fused.cli.errors import UsageError, is_installed
from moe_fused.cli.load_stats import check_ranks
from moe_fused.cli.model import compare, loading
from moe_fused.cli.model.load_hooks import record_loads
from moe_fused.cli.model.text import DEFAULT_WINDOW, TextSource
from moe_fused.cli.terminal import print_lines
from moe_fused.integrations.huggingface import swap_routers
from moe_fused.integrations.huggingface.routers.swapped_router import find_swapped_routers


def run_on_model(args: argparse.Namespace, device: torch.device) -> bool:
    """Return whether the check passed. Validation that does not need the weights runs before they load."""
    config, expert_counts = loading.load_config(args.model)
    for num_experts in expert_counts:
        check_ranks(args.ranks, num_experts)
    tokenizer = loading.load_tokenizer(args.model)
    text = TextSource(args.text, args.encoding, tokenizer, _choose_window(args.window, config), args.max_tokens)
    tokens = sum(map(len, text.iter_windows()))
    if tokens == 0:
        raise UsageError(f"{args.text}: contains no token")
    model = loading.load_model(args.model, config, device)
    print_lines(f"Model: {args.model}, {type(model).__name__} in {model.dtype}")
    print_lines(f"Text: {args.text}, {tokens:,} tokens in windows of {min(tokens, text.window):,}")

    records = record_loads(model, text.iter_windows(), tokens, device)
    if not any(layer.batch.active_token_count for layer in records.values()):
        raise UsageError(f"{args.model}: the text reached no router, or gave each only NaN or infinite logits")
    pattern, names = report.shorten_names(records)
    layers = dict(zip(names, records.values(), strict=True))
    loads = {name: layer.load for name, layer in layers.items()}
    descriptions = "; ".join(dict.fromkeys(f"{len(x.load.counts)} experts, {x.spec}" for x in layers.values()))
    has_methods = bool(find_swapped_routers(model))  # saved with moe_fused settings, so no original router equals it
    print_lines(f"Routers: {pattern}", f"  {len(layers)} layer{'s' * (len(layers) > 1)} of {descriptions}")
    print_lines(f"Load: every token, as the {'swapped' if has_methods else 'original'} routers selected")
    print_lines(*report.format_load_report(loads, args.ranks))

    if not has_methods and is_installed("triton"):
        swap_routers(model, backend="triton")
    samples = {name: (layer.spec, layer.batch) for name, layer in layers.items()}
    compare_layer = None if has_methods else lambda name, count: compare.compare_with_original(layers[name], count)
    if not accuracy.check_layers(samples, device, compare_layer):
        return False
    if args.out is not None:
        csv_export.save_load(args.out, loads)
    if args.plot is not None:
        output.save_heatmap(args.plot, f"{args.model} on {tokens:,} tokens of {args.text.name}", loads)
    if benchmark.can_measure(device):
        timed = max(layers.values(), key=lambda layer: layer.batch.active_token_count)
        if has_methods:
            benchmark.benchmark_route(timed.spec, timed.batch, device)
        else:
            compare.benchmark_router(timed)
    return True


def _choose_window(requested: int | None, config: PreTrainedConfig) -> int:
    max_positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if requested is None:
        return min(DEFAULT_WINDOW, max_positions or DEFAULT_WINDOW)
    if max_positions is not None and requested > max_positions:
        raise UsageError(f"--window must be at most the model's {max_positions:,} positions, got {requested:,}")
    return requested
