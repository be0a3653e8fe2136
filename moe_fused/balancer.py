"""Auxiliary-loss-free load balancing: a per-expert bias on the top-k selection, updated from the load."""

from collections.abc import Hashable, Sequence
from typing import Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_fused.checks import check_float, check_int
from moe_fused.inputs import BalancerInputs
from moe_fused.limits import MARGIN_LOG_RANGE, MARGIN_RESOLUTION, MAX_BINS, MAX_EXPERTS
from moe_fused.state.buffers import get_local_tensor
from moe_fused.state.stateful import Stateful


class Balancer(Stateful):
    """The base class of the two balancers. `bias` is `[E]` fp32 and starts at 0."""

    state_name = "bias"
    bias: Tensor  # [E]

    def __init__(self, num_experts: int, pending_size: int, state_group: ProcessGroup | None) -> None:
        super().__init__(pending_size, state_group)
        self.num_experts = num_experts
        self.register_buffer("bias", torch.zeros(num_experts, dtype=torch.float32))
        self._restore_buffers()

    def reset_parameters(self) -> None:
        """Sets the bias to 0."""
        self._discard_pending()
        self.bias.zero_()

    def get_balancer_inputs(self) -> BalancerInputs:
        """Returns the bias and the accumulator for one call of `route`."""
        pending = self._get_accumulator()
        return BalancerInputs(get_local_tensor(self._get_state_buffer()), pending)


class BiasBalancer(Balancer):
    """Pass it as `bias=`. Each optimizer step adds `rate·sign(mean(c) − c)` to `bias`, where c are that step's counts.

    Args:
        num_experts: E, the number of experts.
        rate: the change in each expert's bias per step; 0 freezes it.
        state_group: the ranks that share the state. By default `track` infers them.
    """

    def __init__(self, num_experts: int, rate: float = 1e-3, *, state_group: ProcessGroup | None = None) -> None:
        check_int("num_experts", num_experts, 2, MAX_EXPERTS)
        check_float("rate", rate, low=0.0)
        super().__init__(num_experts, num_experts, state_group)
        self.rate = float(rate)

    def _get_commit_key(self) -> Hashable:
        return self.num_experts, self.rate

    @classmethod
    def _update_buffers(cls, modules: Sequence[Self], totals: Tensor) -> None:
        """A row is the counts c. Σc − E·c has the sign of mean(c) − c, and is exact: the mean itself gives 0."""
        deficit = torch.empty_like(totals, dtype=torch.float32)
        torch.sub(totals.sum(1, keepdim=True), totals, alpha=totals.shape[1], out=deficit)
        biases = [get_local_tensor(module._get_state_buffer()) for module in modules]
        torch._foreach_add_(biases, deficit.sign_().unbind(), alpha=modules[0].rate)

    def extra_repr(self) -> str:
        return f"{self.num_experts}, rate={self.rate}"


class QuantileBalancer(Balancer):
    """Pass it as `bias=`. Each optimizer step sets each expert's bias to the value that gives it an even load.

    A token's cutoff is midway between its k-th and (k + 1)-th largest s + b. It selects an expert whose bias exceeds
    the margin, cutoff − s. So the k/E quantile of an expert's margins is the bias at which k/E of the tokens select it.
    With the cutoff at the (k + 1)-th score instead, the load oscillates when the softmax has low entropy.

    Args:
        num_experts: E, the number of experts.
        bins: the size of each expert's histogram of margins. The bins are logarithmic around the current bias.
        state_group: the ranks that share the state. By default `track` infers them.
    """

    pending_dtype = torch.int64

    def __init__(self, num_experts: int, bins: int = 1000, *, state_group: ProcessGroup | None = None) -> None:
        check_int("num_experts", num_experts, 2, MAX_EXPERTS)
        check_int("bins", bins, 2, MAX_BINS)
        super().__init__(num_experts, num_experts * bins + 1, state_group)
        self._bins = bins

    @property
    def bins(self) -> int:
        """Fixed, since it determines the accumulator's size."""
        return self._bins

    def get_balancer_inputs(self) -> BalancerInputs:
        """Returns the bias and the accumulator for one call of `route`."""
        pending = self._get_accumulator()
        return BalancerInputs(get_local_tensor(self._get_state_buffer()), pending, self._bins)

    def _get_commit_key(self) -> Hashable:
        return self.num_experts, self.bins

    @classmethod
    def _update_buffers(cls, modules: Sequence[Self], totals: Tensor) -> None:
        """A row is the `[E, bins]` histogram, and then the number of selections: k for each token."""
        experts, bins = modules[0].num_experts, modules[0].bins
        histogram, selection_count = totals[:, :-1].unflatten(1, (experts, bins)), totals[:, -1, None, None]
        target_count = (selection_count.double() / experts).expand(-1, experts, 1)
        cumulative = histogram.cumsum(2)
        # Any bias between two consecutive margins gives the same load. Find both ends of the target's interval.
        ranks = torch.cat([target_count.ceil(), target_count.floor() + 1], 2).long()
        bin_index = torch.searchsorted(cumulative, ranks).clamp_(max=bins - 1)
        excess = (cumulative.gather(2, bin_index) - target_count) / histogram.gather(2, bin_index).clamp(min=1)
        lower, upper = ((bin_index + 1 - excess) * (2 / bins) - 1).unbind(2)  # in [-1, 1]; 0 is the current bias
        distance = torch.zeros_like(lower).clamp(lower, upper)
        change = distance.sign() * ((distance.abs() * MARGIN_LOG_RANGE).exp2() - 1) * MARGIN_RESOLUTION

        biases = [get_local_tensor(module._get_state_buffer()) for module in modules]
        old = torch.stack(biases)
        new = old + change
        new = (new - new.mean(1, keepdim=True)).float()
        torch._foreach_copy_(biases, torch.where(selection_count[:, 0] > 0, new, old).unbind())

    def extra_repr(self) -> str:
        return f"{self.num_experts}, bins={self.bins}"
