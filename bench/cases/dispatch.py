"""`dispatch_plan`."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from moe_fused import dispatch_plan
from moe_fused.benchmark import baselines

from .case import Case, Goal, Setup
from .implementations import EAGER_GOALS, Workload, build_call, make_builders, make_scaling_case, set_flags
from .shapes import (
    DECODING,
    FP32,
    MILLION,
    MIXTRAL,
    MODEL_SHAPES,
    SMALL_BATCHES,
    TOKENS,
    UNALIGNED_SHAPES,
    UNALIGNED_TOKENS,
    V3,
    Shape,
)


def sample_routing(shape: Shape, setup: Setup) -> tuple[Tensor, Tensor]:
    """Return the `[T, k]` weights and indices of a random routing."""
    top_logits, indices = setup.randn(setup.tokens, shape.experts, dtype=FP32).topk(shape.top_k)
    return top_logits.softmax(-1), indices


def _estimate_memory(shape: Shape, tokens: int) -> int:
    return tokens * (8 * shape.experts + 300 * shape.top_k)


def make_plan_case(shape: Shape, tokens: int) -> Case:
    """The baseline is a stable argsort and a histogram, which return no `inverse` and no `kept`."""

    def fused(setup: Setup) -> Workload:
        return Workload(
            lambda x: dispatch_plan(x, shape.experts, backend=setup.backend)[::2], sample_routing(shape, setup)[1:]
        )

    def baseline(key_dtype: torch.dtype, setup: Setup) -> Workload:
        return Workload(
            lambda x: baselines.sort_by_expert(x.to(key_dtype), shape.experts), sample_routing(shape, setup)[1:]
        )

    builders = make_builders(fused, partial(baseline, torch.int64))
    builders["eager, int16 keys"] = partial(build_call, partial(baseline, torch.int16), False)
    goals = (Goal("eager", "device", 3), Goal("eager, int16 keys", "device", 1), Goal("eager", "wall", 1))
    return Case(
        "dispatch_plan",
        shape.plain_name,
        tokens,
        torch.int64,
        builders,
        goals,
        memory=_estimate_memory(shape, tokens),
    )


def make_priority_case(shape: Shape, tokens: int, single_expert: bool = False) -> Case:
    """A capacity factor of 1, so that about half of the experts are full. The baseline is the reference's sorts."""

    def build(backend: str | None, setup: Setup) -> Workload:
        options = {"capacity": max(1, setup.tokens * shape.top_k // shape.experts), "backend": backend or setup.backend}
        weights, indices = sample_routing(shape, setup)
        inputs = weights, torch.zeros_like(indices) if single_expert else indices
        return Workload(lambda weights, x: dispatch_plan(x, shape.experts, priority=weights, **options), inputs)

    builders = make_builders(partial(build, None), partial(build, "reference"))
    name = shape.plain_name + ", all to one expert" * single_expert
    return Case(
        "dispatch_plan by priority",
        name,
        tokens,
        torch.int64,
        builders,
        EAGER_GOALS,
        memory=_estimate_memory(shape, tokens),
    )


def _generate_other_cases() -> Iterator[Case]:
    yield from (make_plan_case(shape, TOKENS) for shape in MODEL_SHAPES.values())
    yield from (make_plan_case(shape, UNALIGNED_TOKENS) for shape in UNALIGNED_SHAPES)
    for shape in (MIXTRAL, V3):
        yield from (make_plan_case(shape, tokens) for tokens in (*SMALL_BATCHES, MILLION))
        yield from (make_priority_case(shape, tokens) for tokens in (DECODING[1], TOKENS, MILLION))
        yield from (make_priority_case(shape, tokens, single_expert=True) for tokens in (TOKENS, MILLION))
        yield from (
            make_scaling_case(job(shape, MILLION // 10))
            for job in (make_plan_case, partial(make_priority_case, single_expert=True))
        )


SHORT = [*(make_plan_case(V3, tokens) for tokens in (TOKENS, *DECODING)), make_priority_case(MIXTRAL, TOKENS)]
CASES = [*set_flags(*SHORT, short=True), *_generate_other_cases()]
