"""`route`: the full job, the plain job, and the jobs that real models train with."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_fused import Groups, dispatch_plan, route
from moe_fused.benchmark import baselines
from moe_fused.types import Backend

from . import peers
from .case import Case, Goal, Setup
from .implementations import (
    PYTORCH_GOALS,
    Workload,
    add_logits_baselines,
    build_call,
    make_builders,
    make_pytorch_builders,
    make_scaling_case,
    set_flags,
)
from .peers import SGLANG, TRANSFORMER_ENGINE
from .shapes import (
    BALANCE_WEIGHT,
    BF16,
    DECODING,
    FP32,
    MILLION,
    MIXTRAL,
    MODEL_SHAPES,
    QWEN3,
    SMALL_BATCHES,
    STANDARD_SHAPES,
    TOKENS,
    TRAINING,
    UNALIGNED_SHAPES,
    UNALIGNED_TOKENS,
    V3,
    Shape,
)

SCALE = 2.5
SEQUENCE_LENGTH = 4096
PLAIN_GOALS = (Goal("triton_kernels", "device", 3), *PYTORCH_GOALS)
DECODING_GOALS = (Goal(SGLANG, "device", 1), *PYTORCH_GOALS)


class Distribution(NamedTuple):
    """The kernels take slower branches where scores nearly tie, so their speed depends on the values."""

    suffix: str = ""  # of the case's name
    logit_std: float = 1.0
    bias_mean: float = 0.0
    bias_std: float = 0.05

    def make_logits(self, shape: Shape, setup: Setup, grad: bool = True) -> Tensor:
        return (self.logit_std * setup.randn(setup.tokens, shape.experts)).requires_grad_(grad)

    def make_bias(self, shape: Shape, setup: Setup) -> Tensor:
        """Flipped, because `randn` would give it the values of the first token's logits."""
        return self.bias_mean + self.bias_std * setup.randn(shape.experts, dtype=FP32).flip(0)


NORMAL = Distribution()
SHARP = Distribution(", sharp logits", logit_std=8.0)  # most probabilities are near 0, and most sigmoids near 0 or 1
LARGE_BIAS = Distribution(", large bias", bias_mean=5.0, bias_std=0.02)  # selection scores share their leading bits


def _make_route_workload(logits: Tensor, top_k: int, setup: Setup, **options: Any) -> Workload:
    def run(logits: Tensor) -> tuple[Tensor, ...]:
        out = route(logits, top_k, backend=setup.backend, **options)
        return out.weights, out.indices, out.counts if out.stats is None else out.aux_loss

    return Workload(run, [logits])


def make_full_case(shape: Shape, tokens: int, dtype: torch.dtype, distribution: Distribution = NORMAL) -> Case:
    """Projection, top-k, the balance loss and the Takagi loss."""

    def fused(setup: Setup) -> Workload:
        methods = {"fisher": shape.make_fisher(setup), "takagi": shape.make_takagi(setup)}
        return _make_route_workload(
            distribution.make_logits(shape, setup), shape.top_k, setup, balance_weight=BALANCE_WEIGHT, **methods
        )

    def baseline(setup: Setup, one_hot: bool = False) -> Workload:
        arguments = shape.top_k, shape.make_fisher(setup).basis, shape.make_tree_tables(setup), BALANCE_WEIGHT
        return Workload(
            lambda x: baselines.route_with_losses(x, *arguments, one_hot=one_hot),
            [distribution.make_logits(shape, setup)],
        )

    builders = make_builders(fused, baseline) | make_pytorch_builders(partial(baseline, one_hot=True), "one-hot")
    if tokens == TOKENS and shape in STANDARD_SHAPES:
        builders["reference"] = lambda setup: build_call(fused, False, setup._replace(backend="reference"))
    speedups = Goal("compiled", "device", 12 if 64 <= shape.experts <= 256 else 10), Goal("compiled", "wall", 3)
    name, goals = shape.full_name + distribution.suffix, speedups if tokens >= TRAINING[0] else PYTORCH_GOALS
    return add_logits_baselines(
        Case("full", name, tokens, dtype, builders, goals, cold=tokens == TOKENS), shape.experts
    )


def make_plain_case(
    shape: Shape, tokens: int, dtype: torch.dtype, distribution: Distribution = NORMAL, training: bool = True
) -> Case:
    """Softmax top-k. Ours also counts each expert's tokens."""
    make_logits = partial(distribution.make_logits, shape, grad=training)
    builders = make_builders(
        lambda setup: _make_route_workload(make_logits(setup), shape.top_k, setup),
        lambda setup: Workload(lambda x: baselines.route_softmax(x, shape.top_k), [make_logits(setup)]),
    )
    builders["triton_kernels"] = lambda setup: peers.build_triton_kernels_topk(
        make_logits(setup), shape.top_k, sort=False
    )
    if not training:
        builders[SGLANG] = lambda setup: peers.build_sglang_router(make_logits(setup), shape.top_k)
    job, goals = ("plain", PLAIN_GOALS) if training else ("plain, decoding", DECODING_GOALS)
    name = shape.plain_name + distribution.suffix
    return add_logits_baselines(Case(job, name, tokens, dtype, builders, goals, cold=tokens == TOKENS), shape.experts)


def make_plain_with_plan_case(shape: Shape, tokens: int, dtype: torch.dtype) -> Case:
    """Softmax top-k, and the slots sorted by expert: what newer releases of `triton_kernels` do in one call."""

    def fused(logits: Tensor, backend: Backend) -> tuple[Tensor, ...]:
        out = route(logits, shape.top_k, backend=backend)
        plan = dispatch_plan(out.indices, shape.experts, backend=backend)
        return out.weights, plan.order, plan.offsets

    def baseline(logits: Tensor) -> tuple[Tensor, ...]:
        weights, indices = baselines.route_softmax(logits, shape.top_k)
        return weights, *baselines.sort_by_expert(indices, shape.experts)

    make_logits = partial(NORMAL.make_logits, shape)
    builders = make_builders(
        lambda setup: Workload(lambda x: fused(x, setup.backend), [make_logits(setup)]),
        lambda setup: Workload(baseline, [make_logits(setup)]),
    )
    builders["triton_kernels"] = lambda setup: peers.build_triton_kernels_topk(
        make_logits(setup), shape.top_k, sort=True
    )
    case = Case("plain with dispatch_plan", shape.plain_name, tokens, dtype, builders, PLAIN_GOALS)
    return add_logits_baselines(case, shape.experts)


def make_balance_case(shape: Shape, tokens: int, dtype: torch.dtype) -> Case:
    """Softmax top-k with the balance loss."""
    make_logits = partial(NORMAL.make_logits, shape)
    builders = make_builders(
        lambda setup: _make_route_workload(make_logits(setup), shape.top_k, setup, balance_weight=BALANCE_WEIGHT),
        lambda setup: Workload(
            lambda x: baselines.route_with_losses(x, shape.top_k, None, None, BALANCE_WEIGHT), [make_logits(setup)]
        ),
    )
    return add_logits_baselines(
        Case("softmax and balance", shape.plain_name, tokens, dtype, builders, PYTORCH_GOALS), shape.experts
    )


def make_deepseek_v2_case(tokens: int, dtype: torch.dtype) -> Case:
    """Softmax scores, and the 3 of 8 groups with the highest maximum."""
    shape, groups = MODEL_SHAPES["DeepSeek V2"], Groups(8, 3, top=1)
    make_logits = partial(NORMAL.make_logits, shape)
    builders = make_builders(
        lambda setup: _make_route_workload(make_logits(setup), shape.top_k, setup, normalize=False, groups=groups),
        lambda setup: Workload(lambda x: baselines.route_grouped_softmax(x, shape.top_k, groups), [make_logits(setup)]),
    )
    return add_logits_baselines(
        Case("softmax and groups", shape.plain_name, tokens, dtype, builders, PYTORCH_GOALS), shape.experts
    )


def _make_v3_options(shape: Shape, distribution: Distribution, setup: Setup) -> dict[str, Any]:
    return {"bias": distribution.make_bias(shape, setup), "groups": Groups(8, shape.top_k // 2), "scale": SCALE}


def make_deepseek_v3_case(shape: Shape, tokens: int, dtype: torch.dtype, distribution: Distribution = NORMAL) -> Case:
    """Sigmoid scores, a bias, and k / 2 of 8 groups."""
    make_logits, make_options = partial(distribution.make_logits, shape), partial(_make_v3_options, shape, distribution)

    def baseline(setup: Setup) -> Workload:
        fixed = make_options(setup)
        return Workload(lambda x: baselines.route_grouped_sigmoid(x, shape.top_k, **fixed), [make_logits(setup)])

    builders = make_builders(
        lambda setup: _make_route_workload(
            make_logits(setup), shape.top_k, setup, score="sigmoid", **make_options(setup)
        ),
        baseline,
    )
    builders[TRANSFORMER_ENGINE] = lambda setup: peers.build_te_router(
        make_logits(setup), shape.top_k, **make_options(setup)
    )
    name, goals = shape.plain_name + distribution.suffix, (Goal(TRANSFORMER_ENGINE, "device", 6), *PYTORCH_GOALS)
    return add_logits_baselines(Case("sigmoid, bias and groups", name, tokens, dtype, builders, goals), shape.experts)


def make_biased_decoding_case(shape: Shape, tokens: int) -> Case:
    """The forward pass of DeepSeek-V3's router at its shape, and at others of Kimi's, which has no groups."""
    make_logits = partial(NORMAL.make_logits, shape, grad=False)

    def make_options(setup: Setup) -> dict[str, Any]:
        return _make_v3_options(shape, NORMAL, setup) | ({} if shape == V3 else {"groups": None})

    def baseline(setup: Setup) -> Workload:
        return Workload(
            partial(baselines.route_grouped_sigmoid, top_k=shape.top_k, **make_options(setup)), [make_logits(setup)]
        )

    builders = make_builders(
        lambda setup: _make_route_workload(
            make_logits(setup), shape.top_k, setup, score="sigmoid", **make_options(setup)
        ),
        baseline,
    )
    builders[SGLANG] = lambda setup: peers.build_sglang_router(make_logits(setup), shape.top_k, **make_options(setup))
    job = "sigmoid, bias and groups, decoding" if shape == V3 else "sigmoid and bias, decoding"
    return add_logits_baselines(Case(job, shape.plain_name, tokens, FP32, builders, DECODING_GOALS), shape.experts)


def make_deepseek_v3_balance_case(tokens: int, dtype: torch.dtype) -> Case:
    """DeepSeek-V3's router with a balance loss for each sequence."""

    def build(fused: bool, setup: Setup) -> Workload:
        length = min(SEQUENCE_LENGTH, setup.tokens // 2)
        logits = NORMAL.make_logits(V3, setup, grad=False).unflatten(0, (-1, length)).requires_grad_()
        options = _make_v3_options(V3, NORMAL, setup) | {"balance_weight": BALANCE_WEIGHT}
        if fused:
            return _make_route_workload(logits, V3.top_k, setup, score="sigmoid", balance_scope="sequence", **options)
        return Workload(lambda x: baselines.route_grouped_sigmoid_with_loss(x, V3.top_k, **options), [logits])

    job, builders = "sigmoid, bias, groups and balance", make_builders(partial(build, True), partial(build, False))
    return add_logits_baselines(Case(job, V3.plain_name, tokens, dtype, builders, PYTORCH_GOALS), V3.experts)


def _generate_training_cases(tokens: int, dtype: torch.dtype) -> Iterator[Case]:
    """Yield the settings that training runs use. The projection's rank is ¾ E, as the docs recommend."""
    yield from (make_full_case(shape._replace(rank=3 * shape.experts // 4), tokens, dtype) for shape in (QWEN3, V3))
    yield make_deepseek_v3_case(V3, tokens, dtype)
    yield make_deepseek_v3_balance_case(tokens, dtype)
    yield make_deepseek_v2_case(tokens, dtype)
    yield from (make_balance_case(shape, tokens, dtype) for shape in (QWEN3, MODEL_SHAPES["Qwen3-Next"]))


def _generate_short_cases() -> Iterator[Case]:
    yield from (make_full_case(shape, TOKENS, BF16) for shape in STANDARD_SHAPES)
    yield make_full_case(V3, TOKENS, FP32)
    yield make_full_case(V3, TOKENS, BF16, SHARP)
    yield from _generate_training_cases(TOKENS, FP32)  # a gate gives fp32 logits
    yield from (make_plain_case(shape, TOKENS, BF16) for shape in STANDARD_SHAPES)
    yield make_plain_case(V3, TOKENS, FP32, SHARP)
    yield make_plain_with_plan_case(V3, TOKENS, BF16)
    yield make_deepseek_v3_case(V3, TOKENS, BF16)
    yield from (make_deepseek_v3_case(V3, TOKENS, FP32, distribution) for distribution in (SHARP, LARGE_BIAS))
    yield from (make_plain_case(V3, tokens, BF16, training=False) for tokens in DECODING)
    yield from (make_biased_decoding_case(shape, 1) for shape in (V3, MODEL_SHAPES["Kimi"]))
    yield make_scaling_case(make_full_case(V3, MILLION // 10, BF16))


def _generate_goal_cases() -> Iterator[Case]:
    """Cases with similar compile times are adjacent, since a batch waits for its slowest case."""
    yield from (make_full_case(shape, tokens, BF16) for tokens in TRAINING for shape in MODEL_SHAPES.values())
    yield from (
        job(shape, TOKENS, BF16)
        for job in (make_plain_case, make_plain_with_plan_case)
        for shape in MODEL_SHAPES.values()
    )
    yield from (
        make_plain_case(shape, tokens, BF16, training=False) for tokens in DECODING for shape in MODEL_SHAPES.values()
    )
    for tokens in (MILLION // 100, MILLION // 10):
        yield from (
            make_scaling_case(job(shape, tokens, BF16))
            for job in (make_full_case, make_plain_case)
            for shape in (MIXTRAL, V3)
        )


def _generate_other_cases() -> Iterator[Case]:
    for job in (make_full_case, make_plain_case):
        yield from (job(shape, TOKENS, FP32) for shape in [*STANDARD_SHAPES, *MODEL_SHAPES.values()])
        yield from (
            job(shape, *size) for shape in UNALIGNED_SHAPES for size in ((TOKENS, BF16), (UNALIGNED_TOKENS, FP32))
        )
        yield from (job(shape, tokens, BF16) for shape in (MIXTRAL, V3) for tokens in (*DECODING, MILLION))
    yield from (make_plain_case(shape, tokens, BF16) for tokens in TRAINING for shape in MODEL_SHAPES.values())
    yield from (make_plain_case(V3, tokens, FP32, training=False) for tokens in DECODING)
    for tokens in SMALL_BATCHES:
        yield from (make_plain_case(shape, tokens, BF16, training=False) for shape in (MIXTRAL, QWEN3, V3))
        yield from (
            make_biased_decoding_case(shape, tokens) for shape in (V3, MODEL_SHAPES["Kimi K2"], MODEL_SHAPES["Kimi"])
        )
    for shape in (MODEL_SHAPES["OLMoE"], QWEN3, MODEL_SHAPES["DeepSeek V2"], V3, Shape(512, 8)):
        yield from (make_deepseek_v3_case(shape, TOKENS, dtype) for dtype in (BF16, FP32))
    for dtype in (BF16, FP32):
        yield from (
            job(shape, TOKENS, dtype, SHARP) for job in (make_full_case, make_plain_case) for shape in STANDARD_SHAPES
        )
        yield from (make_deepseek_v3_case(V3, TOKENS, dtype, distribution) for distribution in (SHARP, LARGE_BIAS))
        yield from (case for tokens in TRAINING for case in _generate_training_cases(tokens, dtype))


CASES = [
    *set_flags(*_generate_short_cases(), short=True),
    *set_flags(*_generate_goal_cases(), headline=True),
    *_generate_other_cases(),
]
