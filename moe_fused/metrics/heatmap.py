"""The heatmap of the load. matplotlib is an extra, so it is imported only to plot."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch.nn.utils.rnn import pad_sequence

from moe_fused.metrics.totals import LoadTotals

if TYPE_CHECKING:
    from matplotlib.colors import Colormap
    from matplotlib.figure import Figure

# The scale is log2(load / mean). Blue to red is 1/8 to 8 in every plot, so that plots can be compared.
# Further colors extend it to the least and the most loaded expert.
SHARED_LOG2_RANGE = 3
LOW_COLORS, HIGH_COLORS = ("#f0f921", "#7ad151", "#1f9e89"), ("#9c179e", "#ff9bf0")
MAX_TICKS = 12
MAX_LABELS = 32


def plot_heatmap(title: str, layers: Sequence[tuple[str, LoadTotals]]) -> "Figure":
    """Plot layers by experts: white is the mean load, red is above it and blue below. A cross marks an idle expert."""
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    rows = [totals.relative_load.cpu() for _, totals in layers]
    relative_load = pad_sequence(rows, batch_first=True, padding_value=math.nan)
    if relative_load.isnan().all():
        raise ValueError("cannot plot the load: no layer has routed a token")
    num_layers, num_experts = relative_load.shape
    width, height = min(16, max(8, num_experts / 16)), min(10, max(3, 1.4 + num_layers / 6))
    figure = Figure(figsize=(width, height), dpi=120, layout="constrained")
    axes = figure.add_subplot()

    values = relative_load.masked_fill(relative_load == 0, math.nan).numpy()  # log(0) is undefined
    low = min(-SHARED_LOG2_RANGE, math.floor(math.log2(np.nanmin(values))))
    high = max(SHARED_LOG2_RANGE, math.ceil(math.log2(np.nanmax(values))))
    norm = LogNorm(2.0**low, 2.0**high)
    image = axes.imshow(values, cmap=_build_colormap(low, high), norm=norm, aspect="auto", interpolation="nearest")
    bar = figure.colorbar(image, label="an expert's tokens over its layer's mean")
    powers = [power for power in range(low, high + 1) if power % math.ceil((high - low) / MAX_TICKS) == 0]
    bar.set_ticks([2.0**x for x in powers], labels=[f"{2**x}×" if x >= 0 else f"1/{2**-x}" for x in powers])
    bar.minorticks_off()

    idle_layers, idle_experts = (relative_load == 0).nonzero().T.numpy()
    cell_points = 72 * min(width / num_experts, height / num_layers)
    axes.scatter(idle_experts, idle_layers, s=min(6, cell_points / 2) ** 2, c="black", marker="x", linewidths=0.8)

    step = math.ceil(num_layers / MAX_LABELS)
    axes.set_yticks(range(0, num_layers, step), [name for name, _ in layers][::step], parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 4, 8, 10]))
    axes.set(xlabel="expert" + " (× is idle)" * bool(len(idle_layers)), ylabel="layer")
    axes.set_title(title, parse_math=False, fontsize="medium")
    return figure


def _build_colormap(low: int, high: int) -> "Colormap":
    """Return the colormap for a logarithmic scale from 2^low to 2^high."""
    from matplotlib import colormaps
    from matplotlib.colors import LinearSegmentedColormap

    shared = np.linspace(-SHARED_LOG2_RANGE, SHARED_LOG2_RANGE, 11)
    stops = list(zip(shared, colormaps["RdBu_r"](np.linspace(0, 1, len(shared))), strict=True))
    if low < -SHARED_LOG2_RANGE:
        stops[:0] = zip(np.linspace(low, -SHARED_LOG2_RANGE, len(LOW_COLORS), endpoint=False), LOW_COLORS, strict=True)
    if high > SHARED_LOG2_RANGE:
        stops += zip(np.linspace(SHARED_LOG2_RANGE, high, len(HIGH_COLORS) + 1)[1:], HIGH_COLORS, strict=True)
    scale = LinearSegmentedColormap.from_list("load", [((x - low) / (high - low), y) for x, y in stops], N=1024)
    return scale.with_extremes(bad="darkgrey")
