"""Formats the load report: a line for each layer, and then the worst layers."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping

from torch import Tensor

from moe_fused.cli.load_stats import LayerLoad
from moe_fused.cli.terminal import escape_unprintable

MAX_EXPERTS_LISTED = 64
EXPERTS_PER_LINE = 8
MAX_LAYERS_LISTED = 3
CAPACITY_FACTORS = (1, 1.25, 2)


def shorten_names(names: Collection[str]) -> tuple[str, list[str]]:
    """Return the names' common pattern and their varying parts, such as 'layers.*.gate' and ['0', '1']."""
    if len(names) == 1:
        return next(iter(names)), [next(iter(names)) or "0"]
    paths = [name.split(".") for name in names]
    prefix = _find_common_prefix(paths)
    suffix = _find_common_prefix([path[len(prefix) :][::-1] for path in paths])[::-1]
    return ".".join([*prefix, "*", *suffix]), [".".join(path[len(prefix) : len(path) - len(suffix)]) for path in paths]


def _find_common_prefix(paths: list[list[str]]) -> list[str]:
    """The prefix never includes a path's last component."""
    columns = zip(*(path[:-1] for path in paths), strict=False)
    return [parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, columns)]


def format_load_report(loads: Mapping[str, LayerLoad], ranks: int | None) -> Iterator[str]:
    """Yield the report's lines. At least one layer must have routed a token."""
    routed = {name: load for name, load in loads.items() if load.tokens}
    first = next(iter(routed.values()))
    header = [
        "layer",
        "variation",
        "busiest",
        "expert",
        "idle",
        *["rank_load", "rank"] * bool(ranks),
        *first.statistics,
    ]
    rows = {name: _format_cells(load, ranks) for name, load in routed.items()}
    yield from _format_table(
        [header, *([escape_unprintable(name), *rows.get(name, ["-"] * len(header[1:]))] for name in loads)]
    )
    yield "  variation: the standard deviation of the experts' tokens over their mean"
    yield f"             (0 is even; {first.tokens:,} tokens routed at random would give {first.random_variation:.3f})"
    yield "  busiest:   that expert's tokens over the mean"
    if ranks:
        yield f"  rank_load: the tokens of the busiest of {ranks} ranks over the mean (experts sharded contiguously)"
    yield f"  entropy:   of a token's probabilities, in nats ({math.log(len(first.counts)):.2f} if they are flat)"
    if masked := {name: load.masked for name, load in loads.items() if load.masked}:
        where = f", in {_format_layer_list(f'{name} ({count:,})' for name, count in masked.items())}" * (len(loads) > 1)
        yield f"  masked {sum(masked.values()):,} tokens: padding, or with NaN, +inf or only masked logits{where}"
    yield _format_capacity_line(routed.values())
    yield from (
        _format_worst_layers(routed, ranks) if len(loads) > 1 else _format_expert_counts(first.counts.long().tolist())
    )


def _format_cells(load: LayerLoad, ranks: int | None) -> list[str]:
    cells = [f"{load.variation:.3f}", *_format_busiest(load.relative_load), f"{load.idle}"]
    cells += _format_busiest(load.compute_rank_loads(ranks)) if ranks else []
    return cells + [f"{value:#.4g}" for value in load.statistics.values()]


def _format_busiest(relative_load: Tensor) -> list[str]:
    peak, index = relative_load.max(0)
    return [f"{peak:.2f}x", f"{index}"]


def _format_capacity_line(loads: Collection[LayerLoad]) -> str:
    slot_count = sum(int(load.counts.sum()) for load in loads)
    fractions = (f"{sum(load.count_dropped(x) for load in loads) / slot_count:.2%} at {x:g}" for x in CAPACITY_FACTORS)
    return f"Slots that a capacity factor would drop, with all tokens in one batch: {', '.join(fractions)}"


def _format_table(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "".join(f"  {cell:>{width}}" for cell, width in zip(row, widths, strict=True))


def _format_worst_layers(loads: Mapping[str, LayerLoad], ranks: int | None) -> Iterator[str]:
    uneven = sorted(loads, key=lambda name: -loads[name].variation)[:MAX_LAYERS_LISTED]
    idle = sorted((name for name in loads if loads[name].idle), key=lambda name: -loads[name].idle)
    yield "Worst layers:"
    yield f"  most uneven     {_format_layer_list(f'{name} ({loads[name].variation:.3f})' for name in uneven)}"
    yield f"  busiest expert  {_format_busiest_layers({name: load.relative_load for name, load in loads.items()})}"
    if ranks:
        by_rank = {name: load.compute_rank_loads(ranks) for name, load in loads.items()}
        yield f"  busiest rank    {_format_busiest_layers(by_rank)}"
    yield f"  idle experts    {_format_layer_list(f'{name} ({loads[name].idle})' for name in idle) if idle else 'none'}"


def _format_busiest_layers(relative_load: Mapping[str, Tensor]) -> str:
    worst = sorted(relative_load, key=lambda name: -relative_load[name].max().item())[:MAX_LAYERS_LISTED]
    return _format_layer_list(f"{name} ({relative_load[name].max():.2f}x)" for name in worst)


def _format_layer_list(descriptions: Iterable[str]) -> str:
    items = [f"layer {description}" for description in descriptions]
    return ", ".join(items[:MAX_LAYERS_LISTED]) + f" and {len(items) - MAX_LAYERS_LISTED} more" * (
        len(items) > MAX_LAYERS_LISTED
    )


def _format_expert_counts(counts: list[int]) -> Iterator[str]:
    def format_counts(experts: list[int] | range) -> str:
        expert_width, count_width = len(str(len(counts))), len(str(max(counts)))
        return "  ".join(f"{e:>{expert_width}}: {counts[e]:<{count_width}}" for e in experts).rstrip()

    yield "Tokens of each expert:"
    if len(counts) <= MAX_EXPERTS_LISTED:
        for first in range(0, len(counts), EXPERTS_PER_LINE):
            yield f"  {format_counts(range(len(counts))[first : first + EXPERTS_PER_LINE])}"
    else:
        by_load = sorted(range(len(counts)), key=lambda expert: -counts[expert])
        yield f"  busiest  {format_counts(by_load[:EXPERTS_PER_LINE])}"
        yield f"  idlest   {format_counts(by_load[::-1][:EXPERTS_PER_LINE])}"
