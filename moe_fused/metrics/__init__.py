"""Load metrics and the load heatmap, for any model whose layers return a `Routing`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from moe_fused.metrics.heatmap import plot_heatmap
from moe_fused.metrics.totals import LoadTotals, get_statistics, summarize_layers
from moe_fused.types import Routing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["compute_load_metrics", "plot_load"]


@torch.no_grad()
def compute_load_metrics(
    routings: Sequence[Routing], previous: Sequence[Routing] | None = None, *, mask: Tensor | None = None
) -> dict[str, Tensor]:
    """Compute the `router/…` metrics of one batch on this rank, without synchronizing with the host.

    Args:
        routings: one `Routing` for each layer.
        previous: the routings of the same batch at an earlier step. Adds `router/churn`: the fraction of the slots
            whose expert the token had not selected then, averaged over the layers.
        mask: `[...]`, bool or integer: the mask that the batch was routed with. Only churn needs it, since `counts`
            and `stats` already exclude padding. Churn is NaN if the batch has uncounted slots and `mask` is None.

    Returns:
        fp32 scalars on the first layer's device. `*` is `mean` or `max` over the layers:
        - always, `router/peak_load_*` (the largest count over the mean count) and `router/idle_experts_*`;
        - where a layer has `stats`, `router/{balance,z,entropy,takagi}_*`, `router/entropy_min`, and the sum of the
          layers' losses, `router/aux_loss`;
        - where a capacity was applied, `router/dropped_fraction_*`, the fraction of the slots that it dropped.
    """
    _check_routings("routings", routings)
    if previous is not None:
        _check_routings("previous", previous)
        shapes, previous_shapes = ([list(x.indices.shape) for x in each] for each in (routings, previous))
        if shapes != previous_shapes:
            raise ValueError(
                f"previous must be the same batch: its indices have shapes {previous_shapes}, not {shapes}"
            )
    layers = []
    for index, routing in enumerate(routings):
        values = get_statistics(routing.stats)
        if routing.stats is not None:
            values["aux_loss"] = routing.aux_loss
        if routing.dropped is not None:
            values["dropped_fraction"] = routing.dropped / routing.counts.sum()
        if previous is not None:
            values["churn"] = _compute_churn(routing, previous[index], mask)
        layers.append(_build_totals(routing, values))
    return summarize_layers(layers)


def plot_load(routings: Sequence[Routing], title: str = "") -> "Figure":
    """Plot each expert's load relative to its layer's mean, as `python -m moe_fused --plot` does. Needs matplotlib.

    Args:
        routings: one `Routing` for each layer.
        title: the title of the plot.

    Returns:
        A heatmap of layers by experts, as a matplotlib `Figure`. Save it with `savefig`.
    """
    _check_routings("routings", routings)
    return plot_heatmap(title, [(str(index), _build_totals(routing, {})) for index, routing in enumerate(routings)])


def _build_totals(routing: Routing, values: dict[str, Tensor]) -> LoadTotals:
    totals = LoadTotals(len(routing.counts), values, routing.counts.device)
    totals.add(routing.counts, values)
    return totals


def _compute_churn(routing: Routing, previous: Routing, mask: Tensor | None) -> Tensor:
    indices = routing.indices
    is_new = (indices[..., None] != previous.indices.to(indices.device)[..., None, :]).all(-1)
    new_fraction = is_new.float().mean(-1).flatten()
    if mask is None:  # padding is routed like any other token, so it shows only in `counts`
        return torch.where(routing.counts.sum() == indices.numel(), new_fraction.mean(), torch.nan)
    if mask.numel() != len(new_fraction):
        raise ValueError(f"mask must have the tokens' shape {list(indices.shape[:-1])}, got {list(mask.shape)}")
    is_active = mask.flatten().to(indices.device) != 0
    return (new_fraction * is_active).sum() / is_active.sum()


def _check_routings(name: str, routings: Sequence[Routing]) -> None:
    if isinstance(routings, Routing) or not isinstance(routings, Sequence):
        raise TypeError(f"{name} must be a list with one Routing for each layer, got a {type(routings).__name__}")
    if not routings or not all(isinstance(item, Routing) for item in routings):
        raise TypeError(f"{name} must contain one Routing for each layer, got {[type(x).__name__ for x in routings]}")
