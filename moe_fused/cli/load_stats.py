"""One layer's load and losses, accumulated over any number of batches in constant memory."""

import math

import torch

from moe_fused.cli.batch import Batch
from moe_fused.cli.errors import UsageError
from moe_fused.layer import compute_capacity
from moe_fused.metrics.totals import LoadTotals, get_statistics
from moe_fused.reference.losses import compute_balance_loss
from moe_fused.types import Routing


def check_ranks(ranks: int | None, num_experts: int) -> None:
    if ranks is not None and num_experts % ranks:
        raise UsageError(f"--ranks must divide the {num_experts} experts, got {ranks}")


class LayerLoad(LoadTotals):
    """Adds what only the command reports: the weights' sums, the token counts and an exact balance loss."""

    def __init__(self, num_experts: int, has_takagi: bool = False) -> None:
        super().__init__(num_experts, ["entropy", "z", *["takagi"] * has_takagi])
        self.weight_sums = torch.zeros(num_experts, dtype=torch.float64)
        self.tokens = 0  # the active ones
        self.masked = 0
        self._prob_sums = torch.zeros(num_experts, dtype=torch.float64)

    def add_batch(self, batch: Batch, routing: Routing) -> None:
        assert routing.stats is not None
        tokens = batch.active_token_count
        self.add(routing.counts, get_statistics(routing.stats), tokens)
        self.tokens += tokens
        self.masked += len(batch.logits) - tokens
        active = slice(None) if batch.mask is None else batch.mask.cpu()
        indices, weights = routing.indices.cpu()[active], routing.weights.cpu()[active]
        self.weight_sums.index_add_(0, indices.flatten(), weights.flatten().double())
        self._prob_sums += tokens * routing.stats.occupancy.cpu().double()

    def compute_rank_loads(self, ranks: int) -> torch.Tensor:
        """Return each rank's token count divided by the mean, with the experts sharded contiguously."""
        return self.relative_load.view(ranks, -1).mean(1)

    def count_dropped(self, capacity_factor: float) -> int:
        """Return the number of slots beyond each expert's capacity: `capacity_factor` times the mean, rounded up."""
        capacity = compute_capacity(capacity_factor, int(self.counts.sum()), len(self.counts))
        return int((self.counts - capacity).clamp_min(0).sum())

    @property
    def variation(self) -> float:
        return self.relative_load.std(correction=0).item()

    @property
    def random_variation(self) -> float:
        """The variation if each token sampled its experts uniformly, which makes each count binomial."""
        mean = self.counts.mean().item()
        return math.sqrt((1 - mean / self.tokens) / mean)

    @property
    def idle(self) -> int:
        return int(self.compute_metrics()["idle_experts"])

    @property
    def statistics(self) -> dict[str, float]:
        """The entropy and the unweighted losses. Takagi's is a mean over the batches; the others are exact."""
        means = {name: value.item() for name, value in self.compute_metrics().items() if name in self.names}
        balance_loss = compute_balance_loss(self.counts, self._prob_sums, torch.tensor(self.tokens))
        return {"entropy": means.pop("entropy"), "balance": balance_loss.item(), **means}
