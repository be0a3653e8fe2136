"""The Takagi tree loss: its settings and its moving average."""

from collections.abc import Hashable, Sequence
from typing import Literal, Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_fused.checks import check_choice, check_float, check_int, check_rows
from moe_fused.inputs import Tree
from moe_fused.limits import MAX_DEPTH, MAX_EXPERTS
from moe_fused.routing.api import compute_tree_loss
from moe_fused.state.buffers import get_local_tensor
from moe_fused.state.stateful import Stateful
from moe_fused.types import Backend


class Takagi(Stateful):
    """Penalises experts whose variation over a ternary tree of the tokens is below the Takagi profile of their load.

    Args:
        num_experts: E, the number of experts.
        weight: the loss's weight, which is required. Start from 0.1, with a `balance_weight` at least as large.
        depth: the tree has 3^depth leaves. The default is ⌊log₃ E⌋, clamped to [1, 3].
        penalty: "hinge" penalises only a variation below the profile, "squared" both sides.
        ema_decay: the weight of the moving average in the leaf sums; 0 uses only the current batch.
        warmup_steps: for this many optimizer steps no gradient flows through the load inside the profile.
        state_group: the ranks that share the state. By default `track` infers them.
    """

    state_name = "ema"
    ema: Tensor  # [3^depth, E]
    steps: Tensor  # []

    def __init__(
        self,
        num_experts: int,
        weight: float | None = None,
        *,
        depth: int | None = None,
        penalty: Literal["hinge", "squared"] = "hinge",
        ema_decay: float = 0.9,
        warmup_steps: int = 100,
        state_group: ProcessGroup | None = None,
    ) -> None:
        check_int("num_experts", num_experts, 2, MAX_EXPERTS)
        if weight is None:  # a parameter without a default would give Python's error, which suggests no value
            raise TypeError(f"weight is required, got weight=None. Start from Takagi({num_experts}, weight=0.1)")
        if depth is None:
            depth = 3 if num_experts >= 27 else 2 if num_experts >= 9 else 1
        check_int("depth", depth, 1, MAX_DEPTH)
        check_float("weight", weight, low=0.0)
        check_choice("penalty", penalty, ("hinge", "squared"))
        check_float("ema_decay", ema_decay, low=0.0, high=1.0)
        if ema_decay == 1:
            raise ValueError("ema_decay must be at least 0 and below 1, got 1: the average would never be updated")
        check_int("warmup_steps", warmup_steps, 0, 2**31 - 1)
        super().__init__(3**depth * num_experts + 1, state_group)
        self.num_experts = num_experts
        self.weight = float(weight)
        self.depth = depth
        self.penalty = penalty
        self.ema_decay = float(ema_decay)
        self.warmup_steps = warmup_steps
        self.register_buffer("ema", torch.zeros(3**depth, num_experts, dtype=torch.float32))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self._restore_buffers()

    def reset_parameters(self) -> None:
        """Zeroes the moving average and restarts the warm-up."""
        self._discard_pending()
        self.ema.zero_()
        self.steps.zero_()

    def forward(
        self, probs: Tensor, *, leaves: Tensor | None = None, mask: Tensor | None = None, backend: Backend = "auto"
    ) -> Tensor:
        """Computes the loss for any router's probabilities.

        Args:
            probs: `[..., E]` floating point, in [0, 1].
            leaves: `[...]` integer, each token's leaf. By default it follows from the token's most probable expert.
            mask: `[...]` bool or integer, nonzero for an active token.
            backend: as in `route`.

        Returns:
            `weight·R`, a differentiable scalar in fp32, or in float64 for float64 `probs`.
        """
        check_rows("probs", probs)
        return compute_tree_loss(self.monitor_logits(probs), self.get_takagi_inputs(), leaves, mask, backend)

    def get_takagi_inputs(self) -> Tree:
        """Returns the settings, the buffers and the accumulator for one call of `route`."""
        pending = self._get_accumulator()
        squared = self.penalty == "squared"
        return Tree(
            self.weight, self.depth, squared, self.ema_decay, self.warmup_steps, *self._get_local_buffers(), pending
        )

    def _get_local_buffers(self) -> tuple[Tensor, Tensor]:
        return get_local_tensor(self._get_state_buffer()), get_local_tensor(self._buffers["steps"])  # type: ignore[arg-type]

    def _get_commit_key(self) -> Hashable:
        return self.depth, self.num_experts, self.ema_decay

    @classmethod
    def _update_buffers(cls, modules: Sequence[Self], totals: Tensor) -> None:
        """A row is the leaf sums and then the number of tokens. Each `out=` saves the launch of a cast."""
        emas, steps = zip(*(module._get_local_buffers() for module in modules), strict=True)
        shape = (len(emas), *emas[0].shape)
        sums, tokens = totals[:, :-1].view(shape), totals[:, -1]
        means, batch_weights = emas[0].new_empty(2, *shape)
        torch.div(sums, tokens.clamp(min=1)[:, None, None], out=means)
        # The batch's weight is 0 with no token, else 1 at the first step and 1 − decay after.
        has_tokens = torch.gt(tokens, 0, out=steps[0].new_empty(len(emas)))
        has_average = torch.gt(torch.stack(steps), 0, out=totals.new_empty(len(emas)))
        full_weight = has_tokens[:, None, None].expand(shape)
        torch.addcmul(
            full_weight, full_weight, has_average[:, None, None], value=-modules[0].ema_decay, out=batch_weights
        )
        torch._foreach_lerp_(emas, means.unbind(), batch_weights.unbind())
        torch._foreach_add_(steps, has_tokens.unbind())

    def extra_repr(self) -> str:
        return (
            f"{self.num_experts}, weight={self.weight}, depth={self.depth}, penalty={self.penalty!r}, "
            f"ema_decay={self.ema_decay}, warmup_steps={self.warmup_steps}"
        )
