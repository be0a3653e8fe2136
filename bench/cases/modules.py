"""`Router`, the modules called alone, and `step`."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_fused import BiasBalancer, FisherRao, Router, step, track
from moe_fused.benchmark import baselines

from .case import OURS, Call, Case, Setup
from .implementations import (
    PYTORCH_GOALS,
    Workload,
    add_logits_baselines,
    build_call,
    make_builders,
    make_hidden_states,
    make_pytorch_builders,
    make_scaling_case,
    set_flags,
)
from .shapes import (
    BALANCE_WEIGHT,
    BF16,
    DECODING,
    FP32,
    MILLION,
    MIXTRAL,
    MODEL_SHAPES,
    QWEN3,
    TERNARY,
    TOKENS,
    UNALIGNED_SHAPES,
    UNALIGNED_TOKENS,
    V3,
    Shape,
)

LAYERS = 60


def make_router_case(shape: Shape, tokens: int, dtype: torch.dtype, training: bool = True) -> Case:
    """The gate with fp32 logits, then the full job and both of the gate's gradients. Decoding has the plain job."""

    def make_inputs(setup: Setup) -> tuple[Tensor, Tensor]:
        width = shape.get_hidden_size(setup)
        return make_hidden_states(setup, width, training), setup.randn(shape.experts, width) / width**0.5

    def fused(setup: Setup) -> Workload:
        hidden, weight = make_inputs(setup)
        options = {"fisher": shape.make_fisher(setup), "takagi": shape.make_takagi(setup)} if training else {}
        options["balance_weight"] = BALANCE_WEIGHT if training else 0
        module = Router(
            *weight.T.shape, shape.top_k, device=setup.device, dtype=dtype, backend=setup.backend, **options
        )
        module.train(training).requires_grad_(training).weight.detach().copy_(weight)
        track(module)

        def run(hidden: Tensor) -> tuple[Tensor, ...]:
            out = module(hidden)
            return (out.weights, out.indices, out.aux_loss) if training else out[:2]

        return Workload(run, [hidden], [module.weight])

    def baseline(gate_dtype: torch.dtype, setup: Setup, one_hot: bool = False) -> Workload:
        hidden, weight = make_inputs(setup)
        basis, tables = shape.make_fisher(setup).basis, shape.make_tree_tables(setup)

        def run(hidden: Tensor) -> tuple[Tensor, ...]:
            logits = F.linear(hidden.to(gate_dtype), weight.to(gate_dtype))
            if training:
                return baselines.route_with_losses(logits, shape.top_k, basis, tables, BALANCE_WEIGHT, one_hot=one_hot)
            return baselines.route_softmax(logits, shape.top_k)

        return Workload(run, [hidden], [weight.requires_grad_(training)])

    builders = make_builders(fused, partial(baseline, FP32))
    if training:
        builders |= make_pytorch_builders(partial(baseline, FP32, one_hot=True), "one-hot")
    if dtype == BF16:  # cheaper, but its rounded logits send some tokens to other experts
        builders["compiled, bf16 logits"] = partial(build_call, partial(baseline, BF16, one_hot=True), True)
    job, name = ("Router", shape.full_name) if training else ("Router, decoding", shape.plain_name)
    return Case(
        job,
        f"{name} hidden={shape.hidden}",
        tokens,
        dtype,
        builders,
        PYTORCH_GOALS,
        memory=32 * tokens * shape.hidden,
    )


def make_fisher_case(columns: int, rank: int | None, tokens: int, dtype: torch.dtype) -> Case:
    """`fisher(logits)`. With no rank, the rows model attention scores."""

    def build(fused: bool, setup: Setup) -> Workload:
        module = FisherRao() if rank is None else Shape(columns, 1, rank).make_fisher(setup)
        logits, basis = setup.randn(setup.tokens, columns, grad=True), module.basis
        if fused:
            return Workload(lambda x: (module(x, backend=setup.backend),), [logits])
        return Workload(lambda x: (baselines.compute_projected_softmax(x, basis).to(dtype),), [logits])

    name = f"{columns} columns, no basis" if rank is None else f"E={columns} rank={rank}"
    builders = make_builders(partial(build, True), partial(build, False))
    return add_logits_baselines(Case("FisherRao alone", name, tokens, dtype, builders, PYTORCH_GOALS), columns)


def make_takagi_case(shape: Shape, tokens: int, dtype: torch.dtype) -> Case:
    def build(fused: bool, setup: Setup, one_hot: bool = False) -> Workload:
        probs = setup.randn(setup.tokens, shape.experts).softmax(-1).requires_grad_()
        module, tables = shape.make_takagi(setup), shape.make_tree_tables(setup)
        if fused:
            return Workload(lambda q: (module(q, backend=setup.backend),), [probs])
        return Workload(
            lambda q: (baselines.compute_tree_loss(q.float(), q.argmax(-1), tables, one_hot=one_hot),), [probs]
        )

    name, builders = (
        f"E={shape.experts} depth={shape.depth}",
        make_builders(partial(build, True), partial(build, False)),
    )
    builders |= make_pytorch_builders(partial(build, False, one_hot=True), "one-hot")
    return add_logits_baselines(Case("Takagi alone", name, tokens, dtype, builders, PYTORCH_GOALS), shape.experts)


def _build_step_call(name: str, setup: Setup) -> Call:
    """The operations do not depend on the accumulators' values, so one backward pass beforehand is enough."""
    methods = {"takagi": V3.make_takagi(setup), "bias": BiasBalancer(V3.experts), "backend": setup.backend}
    width, count = 16, 2 if setup.smoke else LAYERS
    layers = nn.ModuleList(Router(width, V3.experts, V3.top_k, device=setup.device, **methods) for _ in range(count))
    for layer in layers:
        layer.weight.detach().copy_(setup.randn(V3.experts, width))
        layer(make_hidden_states(setup, width, False)).aux_loss.backward()
    state = tuple(tensor for layer in layers for tensor in (layer.takagi.ema, layer.balancer.bias))
    parts = [
        (layer.takagi.get_takagi_inputs(), layer.balancer.get_balancer_inputs(), layer.balancer.rate)
        for layer in layers
    ]

    def update_each_layer() -> None:
        for tree, steering, rate in parts:
            means = (tree.accumulator[:-1] / tree.accumulator[-1].clamp_min(1)).view_as(tree.ema).float()
            tree.ema.lerp_(means, torch.where(tree.steps > 0, 1 - tree.ema_decay, 1.0))
            tree.steps.add_(1)
            steering.bias.add_((steering.accumulator.mean() - steering.accumulator).sign(), alpha=rate)
            tree.accumulator.zero_()
            steering.accumulator.zero_()

    commit = {OURS: partial(step, layers), "eager": update_each_layer, "compiled": setup.compile(update_each_layer)}[
        name
    ]

    def call() -> tuple[Tensor, ...]:
        commit()
        return state

    return call


def _generate_short_cases() -> Iterator[Case]:
    yield make_router_case(V3, TOKENS, BF16)
    yield make_router_case(QWEN3, 1, BF16, training=False)
    yield make_fisher_case(V3.experts, V3.rank, TOKENS, BF16)
    yield make_takagi_case(V3, TOKENS, FP32)
    builders = {name: partial(_build_step_call, name) for name in (OURS, "eager", "compiled")}
    yield Case("step", f"{LAYERS} layers, E=256 depth=3", 64, FP32, builders, PYTORCH_GOALS)


def _generate_other_cases() -> Iterator[Case]:
    sized = [(shape, TOKENS, BF16) for shape in MODEL_SHAPES.values()]
    sized += [(shape, TOKENS, FP32) for shape in (MIXTRAL, TERNARY, V3)]
    sized += [(shape, UNALIGNED_TOKENS, BF16) for shape in UNALIGNED_SHAPES[:3]]
    sized += [(QWEN3, tokens, BF16) for tokens in (1, 4096, MILLION)]
    for shape, tokens, dtype in sized:
        yield make_router_case(shape, tokens, dtype)
        yield make_fisher_case(shape.experts, shape.rank, tokens, dtype)
        yield make_takagi_case(shape, tokens, dtype)
    for dtype in (BF16, FP32):
        yield from (
            make_router_case(shape, tokens, dtype, training=False) for shape in (QWEN3, V3) for tokens in DECODING
        )
    yield from (make_fisher_case(columns, None, TOKENS, BF16) for columns in (197, 2048))
    tokens = MILLION // 10
    yield from map(
        make_scaling_case, (make_fisher_case(V3.experts, V3.rank, tokens, BF16), make_takagi_case(V3, tokens, FP32))
    )


CASES = [*set_flags(*_generate_short_cases(), short=True), *_generate_other_cases()]
