"""The per-layer sums behind `compute_load_metrics`, the trainer's logs and the command's report."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from moe_fused.types import Stats

PREFIX = "router/"
STATISTICS = ("balance", "z", "entropy", "takagi")  # the scalar fields of `Stats`


class LoadTotals:
    """One layer's expert counts and scalar values, summed over batches. No method synchronizes with the host.

    Args:
        num_experts: E.
        names: the scalar values to average, such as "aux_loss" and those in `STATISTICS`.
        device: of the sums.

    Attributes:
        sums: float64. The total weight, each value's weighted sum, and then the `[E]` counts. It is additive, so it
            can be all-reduced.
    """

    def __init__(self, num_experts: int, names: Iterable[str], device: torch.device | str = "cpu") -> None:
        self.names = tuple(names)
        self.sums = torch.zeros(1 + len(self.names) + num_experts, dtype=torch.float64, device=device)

    @torch.no_grad()
    def add(self, counts: Tensor, values: Mapping[str, Tensor | None], weight: int | None = None) -> None:
        """Add a batch. Its `values` have the given `weight`, by default `counts.sum()`. A missing value is 0."""
        one = counts.new_ones((), dtype=torch.float64)
        scalars = torch.stack(
            [one, *(0 * one if (x := values.get(name)) is None else x.double() for name in self.names)]
        )
        self.sums += torch.cat([scalars * (counts.sum() if weight is None else weight), counts]).to(self.sums.device)

    @property
    def counts(self) -> Tensor:
        """`[E]` float64: the number of slots that selected each expert."""
        return self.sums[1 + len(self.names) :]

    @property
    def relative_load(self) -> Tensor:
        """`[E]`: each expert's count divided by the mean count."""
        return self.counts / self.counts.mean()

    def compute_metrics(self) -> dict[str, Tensor]:
        """Return the weighted mean of each value, "peak_load" and "idle_experts", as float64 scalars."""
        means = dict(zip(self.names, self.sums[1 : 1 + len(self.names)] / self.sums[0], strict=True))
        return means | {"peak_load": self.relative_load.max(), "idle_experts": (self.counts == 0).sum().double()}


def get_statistics(stats: Stats | None) -> dict[str, Tensor]:
    """Return the fields of `stats` that are in `STATISTICS` and are not None."""
    return {name: value for name in STATISTICS if (value := getattr(stats, name, None)) is not None}


def summarize_layers(layers: Sequence[LoadTotals]) -> dict[str, Tensor]:
    """Return the `router/…` metrics as fp32 scalars. Each covers the layers that have that value and a token."""
    columns: dict[str, list[Tensor]] = {}
    for layer in layers:
        has_tokens = layer.counts.any()
        for name, value in layer.compute_metrics().items():
            columns.setdefault(name, []).append(torch.stack([value, has_tokens]).to(layers[0].sums.device))

    metrics = {}
    for name, rows in columns.items():
        values, has_tokens = torch.stack(rows).float().unbind(1)
        is_empty, total = has_tokens == 0, values.masked_fill(has_tokens == 0, 0).sum()
        if name == "aux_loss":
            metrics[name] = total
            continue
        mean = total / has_tokens.sum().clamp(min=1)
        if name == "churn":
            metrics[name] = mean
            continue
        values = torch.where(is_empty, mean, values)  # the mean changes neither extreme
        metrics |= {f"{name}_mean": mean, f"{name}_max": values.max()}
        if name == "entropy":  # it can be too low as well as too high
            metrics["entropy_min"] = values.min()
    return {PREFIX + name: value for name, value in metrics.items()}
