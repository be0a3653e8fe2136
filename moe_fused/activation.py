"""The activation between an expert's two GEMMs, as a value that both backends read."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_fused import checks

ActivationKind = Literal["swiglu", "geglu", "relu2"]
ActivationSettings = tuple[ActivationKind, float, float | None, bool, float, float | None, float | None, bool]


@dataclass(frozen=True)
class Activation:
    """An activation of a row's gate half g and up half u. The defaults give the standard function of each kind.

    Args:
        kind: "swiglu" is silu(g) · u, and "geglu" is gelu(g) · u, in GELU's tanh form. "relu2" is relu(x)², and has
            no gate and no settings.
        alpha: silu(g) becomes g · sigmoid(alpha · g).
        limit: clamps g to at most this, and u to ± this. At the limit and beyond it the gradient is 0.
        limit_after: clamp silu(g) or gelu(g) instead of g.
        up_offset: is added to u, last.
        gate_softcap: a, such that silu(g) becomes a · tanh(g / a) · sigmoid(g).
        up_softcap: b, such that u becomes b · tanh(u / b).
        interleaved: a row is g, u, g, u, …, and not all of g and then all of u.
    """

    kind: ActivationKind = "swiglu"
    _: KW_ONLY
    alpha: float = 1.0
    limit: float | None = None
    limit_after: bool = False
    up_offset: float = 0.0
    gate_softcap: float | None = None
    up_softcap: float | None = None
    interleaved: bool = False

    def __post_init__(self) -> None:
        checks.check_choice("activation", self.kind, get_args(ActivationKind))
        checks.check_float("alpha", self.alpha, above=True)
        checks.check_float("up_offset", self.up_offset, -checks.FLOAT_MAX)
        checks.check_flag("limit_after", self.limit_after)
        checks.check_flag("interleaved", self.interleaved)
        bounds = {"limit": self.limit, "gate_softcap": self.gate_softcap, "up_softcap": self.up_softcap}
        for name, bound in bounds.items():
            if bound is not None:
                checks.check_float(name, bound, above=True)
        if self.limit_after and self.limit is None:
            raise ValueError("limit_after says where the limit applies, so it needs `limit`, got limit=None")
        if self.kind != "swiglu" and (self.alpha != 1 or self.gate_softcap is not None):
            raise ValueError(f"alpha and gate_softcap change silu, so they need the kind 'swiglu', got {self.kind!r}")
        if not self.gated and (self.up_offset or self.interleaved or self.limit or self.up_softcap):
            raise ValueError(f"'relu2' has no gate, and takes no settings, got {self}")

    @staticmethod
    def from_value(activation: "ActivationKind | Activation") -> "Activation":
        """Return the default `Activation` of a kind's name, or `activation` itself if it is an `Activation`."""
        if isinstance(activation, str):
            return DEFAULT_ACTIVATIONS.get(activation) or Activation(activation)
        if not isinstance(activation, Activation):
            raise TypeError(f"activation must be a name or an Activation, got {activation!r}")
        return activation

    @property
    def gated(self) -> bool:
        """Whether a row has two halves, so that the result is half as wide."""
        return self.kind != "relu2"

    @property
    def settings(self) -> ActivationSettings:
        """The fields in order, as the operators take them."""
        return (
            self.kind, self.alpha, self.limit, self.limit_after, self.up_offset, self.gate_softcap, self.up_softcap,
            self.interleaved,
        )  # fmt: skip

    def __call__(self, rows: Tensor) -> Tensor:
        """Evaluate the formula with PyTorch operators.

        Args:
            rows: `[..., 2 · width]` floats, or `[..., width]` without a gate.

        Returns:
            `[..., width]` in the dtype of `rows`.
        """
        if not self.gated:
            return F.relu(rows).square()
        gate, up = (rows[..., ::2], rows[..., 1::2]) if self.interleaved else rows.chunk(2, -1)
        if not self.limit_after:
            gate = _clamp_max(gate, self.limit)
        if self.kind == "geglu":
            gate = F.gelu(gate, approximate="tanh")
        elif self.alpha == 1 and self.gate_softcap is None:
            gate = F.silu(gate)
        else:
            gate = _apply_softcap(gate, self.gate_softcap) * torch.sigmoid(self.alpha * gate)
        if self.limit_after:
            gate = _clamp_max(gate, self.limit)
        if self.limit is not None:
            up = _clamp_max(up, self.limit).masked_fill(up <= -self.limit, -self.limit)
        up = _apply_softcap(up, self.up_softcap)
        return gate * (up + self.up_offset if self.up_offset else up)


DEFAULT_ACTIVATIONS = {kind: Activation(kind) for kind in get_args(ActivationKind)}


def _clamp_max(values: Tensor, limit: float | None) -> Tensor:
    """Avoids `clamp`, whose gradient exactly at `limit` depends on the PyTorch version."""
    return values if limit is None else values.masked_fill(values >= limit, limit)


def _apply_softcap(values: Tensor, cap: float | None) -> Tensor:
    return values if cap is None else cap * torch.tanh(values / cap)
