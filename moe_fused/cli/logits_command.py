"""The command on a file of logits, or on a generated batch."""

import argparse
from collections.abc import Iterator

import torch
from torch import Tensor

from moe_fused import checks
from moe_fused.cli import accuracy, benchmark, csv_export, entries, output, report, synthetic
from moe_fused.cli.batch import Batch
from moe_fused.cli.errors import UsageError
from moe_fused.cli.load_stats import LayerLoad, check_ranks
from moe_fused.cli.route_spec import RouteSpec
from moe_fused.cli.terminal import print_lines
from moe_fused.limits import MAX_EXPERTS

DEFAULT_TOP_K = 2
MAX_LOGITS_PER_CALL = {"cpu": 2**22, "cuda": 2**28}


def run_on_logits(args: argparse.Namespace, device: torch.device) -> bool:
    """Return whether the check passed."""
    source, shape = "generated" if args.file is None else str(args.file), synthetic.Shape.from_args(args)
    if args.file is None:
        specs = _build_specs(args, 1, shape.experts, device)
        shape.check_limits(specs[0].top_k, device)
        named_logits = {"": shape.generate_logits()}
    else:
        named_logits = entries.read_logits(args.file, args.key, args.layer_dim, bool(args.batches))
        specs = _build_specs(args, len(named_logits), next(iter(named_logits.values())).shape[-1], device)
    pattern, names = report.shorten_names(named_logits)
    logits, first = dict(zip(names, named_logits.values(), strict=True)), next(iter(named_logits.values()))
    layers = {name: (spec, Batch.from_logits(logits[name])) for name, spec in zip(names, specs, strict=True)}
    if not any(batch.active_token_count for _, batch in layers.values()):
        raise UsageError(f"{source}: no token to route in {list(first.shape)}; each is masked, or has NaN or +inf")
    if args.file is not None and any(_contains_probabilities(batch) for _, batch in layers.values()):
        raise UsageError(f"{source}: the rows are probabilities that sum to 1, not logits; save their logarithm")

    print_lines(f"Logits: {source}" + f", {pattern!r}" * (pattern not in ("", "*")))
    print_lines(*_format_header(args, first, layers))
    saves_routing = args.out is not None and not csv_export.is_csv_path(args.out)
    routed = {name: _route_layer(*layer, device, keep_routing=saves_routing) for name, layer in layers.items()}
    loads = {name: load for name, (load, _) in routed.items()}
    backend = "the kernels" if device.type == "cuda" else "the PyTorch reference"
    print_lines(f"Load: every token, routed by {backend}", *report.format_load_report(loads, args.ranks))
    if not accuracy.check_layers(layers, device):
        return False

    if saves_routing:
        output.write_routing(args.out, _assemble_routing(logits, routed))
        print_lines(f"Saved weights, indices, counts and mask to {args.out}.")
    elif args.out is not None:
        csv_export.save_load(args.out, loads)
    if args.plot is not None:
        title = f"{source if args.file is None else args.file.name}: {specs[0].with_options(takagi=None)}"
        output.save_heatmap(args.plot, title, loads)
    if benchmark.can_measure(device):
        spec, batch = max(layers.values(), key=lambda layer: layer[1].active_token_count)
        max_logits = synthetic.MAX_LOGITS if args.file is None else benchmark.MAX_TIMED_LOGITS
        benchmark.benchmark_route(spec, batch, device, max_logits)
        if shape.hidden is not None:
            benchmark.benchmark_layer(spec, shape, device)
    return True


def _build_specs(args: argparse.Namespace, num_layers: int, num_experts: int, device: torch.device) -> list[RouteSpec]:
    top_k = DEFAULT_TOP_K if args.top_k is None else args.top_k
    # With no file or --experts, both methods are on, to test the installation. A depth of None is Takagi's default.
    rank, depth = (0, None) if args.file is not None else (0, 0) if args.experts else (synthetic.DEFAULT_RANK, None)
    rank, depth = rank if args.rank is None else args.rank, depth if args.depth is None else args.depth
    options = {"score": args.score, "groups": args.groups, "scale": args.scale, "normalize": args.normalize}
    try:
        name = "--experts" if args.file is None else "the number of experts (the last dimension)"
        checks.check_int(name, num_experts, 2, MAX_EXPERTS)
        check_ranks(args.ranks, num_experts)
        spec = RouteSpec.build(num_experts, top_k, rank, depth, device, **options)
    except ValueError as error:
        raise UsageError(str(error) if args.file is None else f"{args.file}: {error}") from error
    if args.bias is None:
        return [spec] * num_layers
    biases = entries.read_biases(args.bias, args.bias_key, num_layers, num_experts)
    return [spec.with_options(bias=bias.to(device)) for bias in biases]


def _format_header(args: argparse.Namespace, first: Tensor, layers: accuracy.Layers) -> Iterator[str]:
    spec, batch = next(iter(layers.values()))
    lengths = [len(batch.logits) for _, batch in layers.values()]
    tokens = f"{min(lengths):,} to " * (min(lengths) < max(lengths)) + f"{max(lengths):,} tokens"
    yield f"  {f'{len(layers)} layers of ' * (len(layers) > 1)}{tokens}, {first.shape[-1]} experts, {first.dtype}"
    yield f"  {spec}" + " (pass the model's own --top-k)" * (args.file is not None and args.top_k is None)
    if first.dtype != batch.logits.dtype:
        yield f"  converted to {batch.logits.dtype} for the kernels"
    if len(layers) == 1 and sum(size > 1 for size in first.shape[bool(args.batches) : -1]) > 1:
        yield f"  {list(first.shape)} is read as one layer; if a dimension indexes the layers, name it with --layer-dim"


def _contains_probabilities(batch: Batch) -> bool:
    rows = batch.sample_rows(min(batch.active_token_count, 1024), torch.device("cpu")).logits.float()
    return bool(len(rows) and (rows >= 0).all() and ((rows.sum(-1) - 1).abs() < 0.01).all())


def _route_layer(
    spec: RouteSpec, batch: Batch, device: torch.device, keep_routing: bool
) -> tuple[LayerLoad, dict[str, Tensor]]:
    """Return a layer's load and, with `keep_routing`, its routing. Tokens are independent, so they run in chunks."""
    tokens, num_experts = batch.logits.shape
    load = LayerLoad(num_experts, spec.takagi is not None)
    chunk_size, saved = MAX_LOGITS_PER_CALL[device.type] // num_experts, {}
    if keep_routing:
        saved["weights"] = torch.empty(tokens, spec.top_k, dtype=torch.float32)
        saved["indices"] = torch.empty(tokens, spec.top_k, dtype=torch.int64)
        saved["mask"] = torch.ones(tokens, 1, dtype=torch.bool) if batch.mask is None else batch.mask[:, None]
    for start in range(0, tokens, chunk_size):
        rows = slice(start, start + chunk_size)
        chunk = batch.select_rows(rows, device)
        routing = spec.route(chunk.logits, mask=chunk.mask)
        load.add_batch(chunk, routing)
        if keep_routing:
            saved["weights"][rows], saved["indices"][rows] = routing.weights, routing.indices
    return load, saved


def _assemble_routing(
    logits: dict[str, Tensor], routed: dict[str, tuple[LayerLoad, dict[str, Tensor]]]
) -> dict[str, Tensor]:
    """Return the tensors for `--out`, in the logits' token shape. Layers are joined along the first dimension."""
    layers = []
    for name, (load, saved) in routed.items():
        unflattened = {field: x.view(*logits[name].shape[:-1], x.shape[-1]) for field, x in saved.items()}
        layers.append(unflattened | {"counts": load.counts.long()})
    merged = layers[0]
    if len(layers) > 1:
        merged = {field: entries.concat_tensors([layer[field] for layer in layers]) for field in merged}
    return merged | {"mask": merged["mask"].squeeze(-1)}
