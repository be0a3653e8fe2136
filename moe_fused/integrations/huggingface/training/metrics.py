"""Accumulates the routers' statistics over many forward passes, on the device, for a trainer's logs."""

from collections.abc import Callable

import torch
from torch import Tensor

from moe_fused.integrations.huggingface.model_hooks.router_stack import RouterStack
from moe_fused.integrations.huggingface.models.accessors import get_num_experts
from moe_fused.integrations.huggingface.routers.forward_context import ForwardResult
from moe_fused.metrics.totals import STATISTICS, LoadTotals, get_statistics, summarize_layers


class RouterTotals:
    """The `LoadTotals` of each layer. Every layer has every value, so that all ranks have the same layout."""

    def __init__(self, stacks: list[RouterStack], device: torch.device) -> None:
        self.stacks = stacks
        self.layers: dict[tuple[RouterStack, str], LoadTotals] = {}
        for stack in stacks:
            sizes = {router.path: get_num_experts(router) for router in stack.routers}
            for path in stack.paths:
                self.layers[stack, path] = LoadTotals(sizes[path], ("aux_loss", *STATISTICS), device)

    def add_result(self, stack: RouterStack, result: ForwardResult) -> None:
        """Add one forward pass, without synchronizing with the host."""
        for path, calls in result.calls.items():
            for call in calls:
                assert call.stats is not None
                values = {"aux_loss": call.loss, **get_statistics(call.stats.stats)}
                self.layers[stack, path].add(call.stats.counts, values)

    def clear_sums(self) -> None:
        for layer in self.layers.values():
            layer.sums.zero_()

    def pop_metrics(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> dict[str, float]:
        """Return the metrics since the last call, and clear them. Every rank must call it, even with nothing added."""
        if not self.layers:
            return {}
        sums = [layer.sums for layer in self.layers.values()]
        rows = sum_over_ranks(torch.cat(sums)).cpu().split([len(row) for row in sums])
        layers = [LoadTotals(len(layer.counts), layer.names) for layer in self.layers.values()]
        for layer, row in zip(layers, rows, strict=True):
            layer.sums.copy_(row)
        self.clear_sums()
        metrics = summarize_layers([layer for layer in layers if layer.counts.any()])
        routers = [router for stack in self.stacks for router in stack.routers]
        if not any(router.has_loss for router in routers):
            metrics.pop("router/aux_loss", None)
        has_takagi = any(router.takagi is not None for router in routers)
        return {name: value.item() for name, value in metrics.items() if has_takagi or "takagi" not in name}


class RunningMean:
    """A weighted mean that stays on the device until it is read."""

    def __init__(self, device: torch.device, skips_non_finite: bool) -> None:
        self.sums = torch.zeros(2, dtype=torch.float64, device=device)  # of the weighted values, and of the weights
        self.skips_non_finite = skips_non_finite

    def add_values(self, values: Tensor, weight: float = 1.0) -> None:
        values = values.detach().to(self.sums)
        is_kept = values.isfinite() if self.skips_non_finite else torch.ones_like(values, dtype=torch.bool)
        self.sums += weight * torch.stack([values.where(is_kept, 0).sum(), is_kept.sum(dtype=torch.float64)])

    def pop_metric(self, name: str, sum_over_ranks: Callable[[Tensor], Tensor]) -> dict[str, float]:
        """Return the mean since the last call under `name`, if there is one. Every rank must call it."""
        total, weight = sum_over_ranks(self.sums).tolist()
        self.sums.zero_()
        return {name: total / weight} if weight else {}
