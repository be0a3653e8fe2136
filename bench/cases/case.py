"""The types that describe a benchmark case."""

import weakref
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from moe_fused.types import Backend

OURS = "ours"  # the denominator of every ratio. The names of its variants start with this prefix
COPY, CUBLAS = "copy", "cuBLAS"
LIMITS = (COPY, CUBLAS)  # these do only part of a job, and show what the hardware allows
SMOKE_TOKENS = 4

_shared_tensors: "weakref.WeakValueDictionary[tuple, nn.Parameter]" = weakref.WeakValueDictionary()


class UnavailableError(Exception):
    """Raised while building an implementation that is not installed, or does not support this shape."""


class Setup(NamedTuple):
    """The size, dtype and device that an implementation is built for."""

    tokens: int
    dtype: torch.dtype
    device: torch.device
    smoke: bool  # a check on the CPU that the code runs: shrink whatever else is large, such as hidden sizes
    backend: Backend = "triton"

    def randn(self, *shape: int, dtype: torch.dtype | None = None, grad: bool = False) -> torch.Tensor:
        """Return seeded normal values, so that every implementation gets the same input."""
        generator = torch.Generator(self.device).manual_seed(0)
        return torch.randn(shape, generator=generator, device=self.device).to(dtype or self.dtype).requires_grad_(grad)

    def get_shared(self, name: str, *shape: int, std: float = 1.0, grad: bool = False) -> nn.Parameter:
        """Return a cached random tensor that a case's implementations share, to save GPU memory."""
        key = self, name, shape, std, grad
        if (tensor := _shared_tensors.get(key)) is None:
            generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
            values = torch.empty(shape, dtype=self.dtype, device=self.device).normal_(0, std, generator=generator)
            tensor = _shared_tensors[key] = nn.Parameter(values, requires_grad=grad)
        return tensor

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compile `function` as one graph with static shapes. A smoke run skips code generation."""
        return torch.compile(function, fullgraph=True, dynamic=False, backend="aot_eager" if self.smoke else "inductor")


# A builder allocates its inputs and returns the call to time. A call that synchronizes with the host cannot be
# captured in a CUDA graph; that is detected, and it gets a wall time only. To time a backward pass, use
# `torch.autograd.grad`, as `.backward()` would add an accumulation to every call but the first.
Call = Callable[[], Any]
CallBuilder = Callable[[Setup], Call]


def get_base_name(implementation: str) -> str:
    """Strip the variant from an implementation's name: "eager (one-hot)" gives "eager"."""
    return implementation.partition(" (")[0]


class Goal(NamedTuple):
    """A lower bound (upper with `at_most`) on `measure` of the best variant of `against`, divided by ours."""

    against: str
    measure: Literal["device", "wall", "memory"]
    ratio: float
    at_most: bool = False


@dataclass(frozen=True)
class Case:
    """One job at one size, with a builder for each implementation."""

    job: str  # names a table of the report: "full", "swapped router, training"
    shape: str  # names a row: "E=256 k=8", "Mixtral"
    tokens: int
    dtype: torch.dtype
    builders: Mapping[str, CallBuilder]  # OURS first
    goals: tuple[Goal, ...] = ()
    short: bool = False  # part of the short form
    headline: bool = False  # part of `--goals`
    memory: int = 0  # estimated peak bytes on the GPU, which limits the cases that run concurrently
    cold: bool = False  # runs in a new process with empty caches, so that its first call's time is reported
    flops: int = 0  # of one call's GEMMs, where TFLOP/s is reported
    weight_bytes: int = 0  # that one call must read, where the bandwidth is reported

    @property
    def name(self) -> str:
        return f"{self.job}/{self.shape}/{self.tokens}/{format_dtype(self.dtype)}"

    def make_setup(self, smoke: bool) -> Setup:
        if smoke:
            return Setup(min(self.tokens, SMOKE_TOKENS), self.dtype, torch.device("cpu"), smoke)
        return Setup(self.tokens, self.dtype, torch.device("cuda"), smoke)


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.").replace("bfloat", "bf").replace("float", "fp")
