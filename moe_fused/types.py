"""The argument and result types of `route` and `dispatch_plan`. E is the number of experts, and k is `top_k`."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Backend = Literal["auto", "triton", "reference"]
Score = Literal["softmax", "sigmoid", "sqrtsoftplus"]
BalanceScope = Literal["batch", "sequence"]


class Groups(NamedTuple):
    """Splits the experts into `count` equal contiguous groups, and selects only from the `kept` best.

    A group's score is the sum of its `top` largest biased scores.
    """

    count: int  # type: ignore[assignment]  # shadows tuple.count
    kept: int
    top: int = 2


class Stats(NamedTuple):
    """Detached, unweighted fp32 statistics of the active tokens. The last three are None without `takagi`."""

    balance: Tensor  # []
    z: Tensor  # []
    entropy: Tensor  # []
    occupancy: Tensor  # [E]
    takagi: Tensor | None = None  # [], R
    variation: Tensor | None = None  # [E], B
    profile: Tensor | None = None  # [E], T


class Routing(NamedTuple):
    """The result of `route`: each token's experts and weights, the load, and the auxiliary loss."""

    weights: Tensor  # [..., k] in `weights_dtype`, differentiable
    indices: Tensor  # [..., k] in `index_dtype`, best first
    counts: Tensor  # [E] int64: the active tokens on this rank that selected each expert
    aux_loss: Tensor  # [] fp32: the weighted sum of the losses, differentiable
    stats: Stats | None
    probs: Tensor | None  # [..., E] in `weights_dtype`, differentiable

    @property
    def dropped(self) -> Tensor | None:
        """[] int64: the slots of active tokens that `MoE`'s capacity dropped. None if no capacity was applied."""
        return None


class CapacityRouting(Routing):
    """A `Routing` with a value for `dropped`. That is not a seventh field, so that the tuple unpacks as usual."""

    dropped: Tensor | None = None


class FrameworkRouting(NamedTuple):
    """The fields of `Routing`, then the additional outputs of `route_for_framework`."""

    weights: Tensor  # [T, k], or [T, E] with `dense_weights`
    indices: Tensor
    counts: Tensor
    aux_loss: Tensor
    stats: Stats | None
    probs: Tensor | None
    routing_map: Tensor | None = None  # [T, E] bool: the selected experts, of padding tokens too
    prob_sums: Tensor | None = None  # [E]: Σ q over this rank's active tokens, differentiable
    loss_counts: Tensor | None = None  # [E] int64: this rank's counts in the balance loss
    loss_map: Tensor | None = None  # [T, E] bool: the entries that `loss_counts` sums


class DispatchPlan(NamedTuple):
    """Maps each slot to a row, so that each expert's rows form one contiguous segment.

    Slot s is `indices.flatten()[s]`: selection `s % k` of token `s // k`.
    """

    order: Tensor  # [rows] int64: each row's slot, or -1 for padding. Kept slots by expert, then the dropped ones
    inverse: Tensor  # [T·k] int64: each slot's row
    offsets: Tensor  # [E] int32: the end of each expert's segment, including its padding
    kept: Tensor  # [..., k] bool

    @property
    def counts(self) -> Tensor:
        """[E] int32: each expert's kept slots, without padding. Computed on access, with no host synchronization."""
        ends = F.pad(self.offsets, (1, 0))
        if self.order.shape[0] != self.inverse.shape[0]:
            ends = F.pad((self.order >= 0).cumsum(0, dtype=torch.int32), (1, 0))[ends]
        return ends.diff()
