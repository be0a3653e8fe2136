"""The generated batch: its shape, the limits on it, and its logits."""

import argparse
from typing import NamedTuple

import torch
from torch import Tensor

from moe_fused.cli.errors import UsageError

DEFAULT_EXPERTS, DEFAULT_TOKENS, DEFAULT_RANK = 27, 16_384, 9
MAX_LOGITS = 2**28
MAX_WIDTH = 2**16
MAX_LAYER_WEIGHTS, MAX_LAYER_ROW_VALUES = 2**34, 2**33  # Kimi K2's layer fits, on 65,536 tokens


class Shape(NamedTuple):
    tokens: int
    experts: int
    hidden: int | None  # with `inner`, the sizes of the layer to benchmark
    inner: int | None

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> "Shape":
        return cls(args.tokens or DEFAULT_TOKENS, args.experts or DEFAULT_EXPERTS, args.hidden, args.inner)

    def check_limits(self, top_k: int, device: torch.device) -> None:
        """Reject a shape that is too large, before anything is allocated."""
        _check_at_most("--tokens times --experts", self.tokens * self.experts, MAX_LOGITS)
        if self.hidden is None or self.inner is None:
            return
        _check_at_most("--hidden", self.hidden, MAX_WIDTH)
        _check_at_most("--inner", self.inner, MAX_WIDTH)
        weights = 3 * self.experts * self.hidden * self.inner
        row_values = self.tokens * top_k * (self.hidden + 2 * self.inner)
        _check_at_most("the layer's weights, 3 * experts * hidden * inner,", weights, MAX_LAYER_WEIGHTS)
        _check_at_most("the layer's rows, tokens * top-k * (hidden + 2 * inner),", row_values, MAX_LAYER_ROW_VALUES)
        if device.type == "cuda":
            required_bytes = torch.bfloat16.itemsize * (2 * weights + row_values)  # the weights have gradients
            if required_bytes > (free_bytes := torch.cuda.mem_get_info(device)[0]):
                raise UsageError(
                    f"the layer needs over {required_bytes / 2**30:.1f} GiB, "
                    f"and the GPU has {free_bytes / 2**30:.1f} free"
                )

    def generate_logits(self) -> Tensor:
        """Return seeded standard normal logits in bf16."""
        return torch.randn(self.tokens, self.experts, generator=torch.Generator().manual_seed(0)).bfloat16()


def _check_at_most(name: str, value: int, limit: int) -> None:
    if value > limit:
        raise UsageError(f"{name} must be at most {limit:,}, got {value:,}")
