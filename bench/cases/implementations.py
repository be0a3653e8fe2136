"""Builders for the implementations that most jobs have, and functions that derive one case from another."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_fused.benchmark.timing import build_training_call

from .case import COPY, OURS, Call, CallBuilder, Case, Goal, Setup
from .shapes import BF16, FP32

BYTES_PER_LOGIT = 100  # eager PyTorch holds about twenty fp32 copies, and each implementation has its own input
EAGER_GOALS = (Goal("eager", "device", 1), Goal("eager", "wall", 1))
PYTORCH_GOALS = (Goal("eager", "device", 1), Goal("compiled", "device", 1), Goal("eager", "wall", 1))


class Workload(NamedTuple):
    """A function of tensors that returns a tuple.

    It is timed with its backward pass if an input needs a gradient. Otherwise it runs under `no_grad`, as in
    `generate`, since that is how a framework's router knows that it is decoding.
    """

    function: Callable[..., Any]
    inputs: Sequence[Tensor]
    parameters: Sequence[Tensor] = ()


def make_call(workload: Workload) -> Call:
    if any(tensor.requires_grad for tensor in workload.inputs):
        return build_training_call(workload.function, *workload.inputs, parameters=workload.parameters)
    return torch.no_grad()(lambda: workload.function(*workload.inputs))


def build_call(build: Callable[[Setup], Workload], compiled: bool, setup: Setup) -> Call:
    workload = build(setup)
    return make_call(workload._replace(function=setup.compile(workload.function)) if compiled else workload)


def make_pytorch_builders(build: Callable[[Setup], Workload], variant: str = "") -> dict[str, CallBuilder]:
    """Return PyTorch's eager and compiled builders. Ratios use the faster `variant` of each."""
    suffix = f" ({variant})" if variant else ""
    return {f"eager{suffix}": partial(build_call, build, False), f"compiled{suffix}": partial(build_call, build, True)}


def make_builders(fused: Callable[[Setup], Workload], baseline: Callable[[Setup], Workload]) -> dict[str, CallBuilder]:
    """Return builders for ours and for PyTorch's baseline, each eager and compiled."""
    ours = {OURS: partial(build_call, fused, False), f"{OURS} compiled": partial(build_call, fused, True)}
    return ours | make_pytorch_builders(baseline)


def make_eager_builders(build: Callable[[bool, Setup], Workload]) -> dict[str, CallBuilder]:
    """Return eager builders for ours, `build(True, setup)`, and for a framework's code, `build(False, setup)`."""
    return {name: partial(build_call, partial(build, name == OURS), False) for name in (OURS, "eager")}


def make_hidden_states(setup: Setup, width: int, grad: bool) -> Tensor:
    """Return `[tokens, width]` values, flipped so that the first tokens do not equal the gate's seeded rows."""
    return setup.randn(setup.tokens, width).flip(1).requires_grad_(grad)


def add_logits_baselines(case: Case, columns: int) -> Case:
    """Add a copy of the `[T, columns]` input as a baseline and, to a bf16 case, ours in fp32."""
    builders = {**case.builders, COPY: lambda setup: setup.randn(setup.tokens, columns).clone}
    goals, name = case.goals, f"{OURS} in fp32"
    if case.dtype == BF16:
        builders[name] = lambda setup: case.builders[OURS](setup._replace(dtype=FP32))
        goals += (Goal(name, "device", 2, at_most=True),)
    return replace(case, builders=builders, goals=goals, memory=BYTES_PER_LOGIT * case.tokens * columns)


def make_scaling_case(case: Case) -> Case:
    """Compare ours with itself on ten times the tokens. Without baselines, a million tokens run quickly."""
    ours, name = case.builders[OURS], f"{OURS} on 10× the tokens"
    builders = {OURS: ours, name: lambda setup: ours(setup._replace(tokens=10 * setup.tokens))}
    goals = (Goal(name, "device", 11, at_most=True), Goal(name, "memory", 11, at_most=True))
    shape = f"{case.job}, {case.shape}"
    return Case("scaling", shape, case.tokens, case.dtype, builders, goals, memory=3 * case.memory)


def set_flags(*cases: Case, **flags: bool) -> list[Case]:
    return [replace(case, **flags) for case in cases]
