"""The validated inputs of one `route` call, as the modules supply them and as both backends and the kernels read them.

The field names of `RouteConfig` and `RouteInputs` are also the parameter names of the operator `moe_fused::route`.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from moe_fused.types import Groups


class RouteConfig(NamedTuple):
    """Every argument of a call that is not a tensor. routing/config.py builds it from `RouteOptions`."""

    top_k: int  # 0 selects no expert, for `fisher(logits)`

    # From `RouteOptions`, with their defaults.
    score: str = "softmax"  # "given" for `takagi(probs)`, whose input is q itself
    normalize: bool = False  # the option defaults to top_k > 1
    scale: float = 1.0
    groups: Groups | None = None
    balance_weight: float = 0.0
    z_weight: float = 0.0
    entropy_weight: float = 0.0
    balance_scope: str = "batch"  # "interleaved" for `route_for_framework(interleaved_sequences=…)`
    index_dtype: torch.dtype = torch.int64
    return_probs: bool = False
    return_stats: bool = False  # also set by any loss

    # From a `FisherRao`.
    fisher: bool = False
    eps: float = 0.0
    floor: float = 0.0

    # From a `Takagi`.
    takagi_weight: float = 0.0
    depth: int = 0  # 0 disables the Takagi loss
    squared: bool = False
    ema_decay: float = 0.0
    warmup_steps: int = 0

    # The tokens that the losses reduce over.
    sequence_length: int = 0  # 0 computes the balance loss over the batch
    loss_group: str = ""  # the process group's name
    ranks: int = 1  # its size

    return_counts: bool = True  # False omits `counts` and `aux_loss`, and the launch that computes them
    output_dtype: torch.dtype = torch.float32  # the option `weights_dtype`

    # The arguments of `route_for_framework`.
    dense_weights: bool = False
    return_map: bool = False
    count_plain: bool = False
    return_sums: bool = False
    return_loss_map: bool = False
    mask_is_padding: bool = False

    # For quantile balancing.
    bins: int = 0  # of each expert's histogram; 0 disables it
    has_balancer: bool = False  # whether the histogram belongs to a balancer, and not to a framework

    @property
    def has_loss(self) -> bool:
        return self.depth > 0 or any(getattr(self, name) != 0 for name in LOSS_WEIGHTS)


LOSS_WEIGHTS = tuple(name for name in RouteConfig._fields if name.endswith("_weight") and name != "takagi_weight")


class RouteInputs(NamedTuple):
    """The tensors of a call, with the token dimensions flattened to T."""

    logits: Tensor  # [T, E]
    basis: Tensor | None = None  # [E, r]
    bias: Tensor | None = None  # [E]
    mask: Tensor | None = None  # [T]
    leaves: Tensor | None = None  # [T]
    replay: Tensor | None = None  # [T, k]: the argument `indices`
    ema: Tensor | None = None  # [3^depth, E]
    steps: Tensor | None = None  # []
    frame: Tensor | None = None  # `Projection.frame`
    bounds: Tensor | None = None  # `Histogram.bounds`


class Accumulators(NamedTuple):
    """The tensors that the backward pass adds the batch's statistics to."""

    leaf_sums: Tensor | None = None  # `Tree.accumulator`
    counts: Tensor | None = None  # `BalancerInputs.accumulator`, without `bins`
    histogram: Tensor | None = None  # `BalancerInputs.accumulator` with `bins`, or `Histogram.counts`


class Projection(NamedTuple):
    """A `FisherRao`'s inputs to one call."""

    basis: Tensor | None  # [E, r]; may require a gradient
    eps: float
    floor: float
    # [E, E + COMPLETED_BASIS_PADDING]: the completed orthogonal basis, `basis` as last seen and then its complement.
    # The kernels update it when `basis` changes.
    frame: Tensor | None = None


class Tree(NamedTuple):
    """A `Takagi`'s inputs to one call."""

    weight: float
    depth: int
    squared: bool
    ema_decay: float
    warmup_steps: int
    ema: Tensor  # [3^depth, E] fp32
    steps: Tensor  # [] int64
    # [3^depth · E + 1] float64, or None in eval(). The backward pass adds each leaf's Σ q over its active tokens
    # (row-major, not normalized), and the number of active tokens to the last element.
    accumulator: Tensor | None


class BalancerInputs(NamedTuple):
    """A balancer's inputs to one call."""

    bias: Tensor  # [E] fp32
    # None in eval(). Without `bins` it is [E] float64, and the backward pass adds the counts. With `bins` it is
    # [E · bins + 1] int64: each expert's histogram of margins, then k for each active token. `QuantileBalancer`
    # defines the margins and their bins. A batch with an invalid token adds nothing.
    accumulator: Tensor | None
    bins: int = 0


class Histogram(NamedTuple):
    """A framework's histogram of margins, which the backward pass adds to."""

    counts: Tensor  # [E, bins] int32 or int64
    bounds: Tensor | None = None  # [2] fp32: the range of the bins. The default is min(bias) - 1 to max(bias) + 1


class ProjectionSource(Protocol):
    def get_fisher_inputs(self) -> Projection: ...


class TreeSource(Protocol):
    weight: float

    def get_takagi_inputs(self) -> Tree: ...


class BalancerSource(Protocol):
    def get_balancer_inputs(self) -> BalancerInputs: ...
