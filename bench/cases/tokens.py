"""`dispatch_tokens`, `weighted_swiglu` and `combine_tokens`. They are memory-bound, so their goal is a copy's speed."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_fused import DispatchPlan, combine_tokens, dispatch_plan, dispatch_tokens, weighted_swiglu
from moe_fused.benchmark import baselines

from . import peers
from .case import COPY, CallBuilder, Case, Goal, Setup
from .dispatch import sample_routing
from .implementations import PYTORCH_GOALS, Workload, make_builders, make_pytorch_builders, set_flags
from .peers import TRANSFORMER_ENGINE
from .shapes import BF16, DECODING, FP32, QWEN3, TOKENS, TRAINING, V3, Shape

COPY_GOAL = Goal(COPY, "device", 0.9)


class Operands:
    """A random routing with its plan, and the tensors that the functions take."""

    def __init__(self, shape: Shape, training: bool, setup: Setup) -> None:
        self.shape, self.training, self.setup, self.backend = shape, training, setup, setup.backend
        weights, self.indices = sample_routing(shape, setup)
        self.weights = weights.requires_grad_(training)
        self.plan: DispatchPlan = dispatch_plan(self.indices, shape.experts, backend="reference")
        self.token_of_row = self.plan.order // shape.top_k

    def get_hidden(self) -> Tensor:
        return self.setup.get_shared(
            "hidden", self.setup.tokens, self.shape.get_hidden_size(self.setup), grad=self.training
        )

    def get_rows(self, width: int) -> Tensor:
        return self.setup.get_shared("rows", len(self.plan.order), width, grad=self.training)

    def gather_row_weights(self, weights: Tensor) -> Tensor:
        return weights.flatten().index_select(0, self.plan.order)


class CaseFactory:
    """Makes the case of one function at one size. Decoding has only the forward pass."""

    def __init__(self, shape: Shape, tokens: int, dtype: torch.dtype) -> None:
        self.shape, self.tokens, self.dtype, self.training = shape, tokens, dtype, tokens not in DECODING

    def bind_operands(self, build: Callable, **options: object) -> Callable:
        """Convert a function of `Operands` into a function of `Setup`."""
        return lambda setup: build(Operands(self.shape, self.training, setup), **options)

    def make_te_builders(self, build: Callable) -> dict[str, CallBuilder]:
        """Transformer Engine takes a routing as a dense map or as indices, with other kernels for each."""
        return {
            TRANSFORMER_ENGINE: self.bind_operands(build, dense=True),
            f"{TRANSFORMER_ENGINE} (indices)": self.bind_operands(build, dense=False),
        }

    def make_copy_builder(self, forward: int, backward: int, width: Callable[[Setup], int]) -> dict[str, CallBuilder]:
        """Return a copy with the job's minimum traffic: `forward` and `backward` rows moved for each token."""
        rows = forward + backward * self.training
        return {COPY: lambda setup: setup.get_shared("copy", setup.tokens * rows * width(setup) // 2).clone}

    def make_case(self, name: str, builders: dict[str, CallBuilder]) -> Case:
        shape = self.shape
        goals = [*PYTORCH_GOALS, *[Goal(TRANSFORMER_ENGINE, "device", 1)] * (TRANSFORMER_ENGINE in builders)]
        goals += [COPY_GOAL] * (COPY in builders and self.training)
        return Case(
            name if self.training else f"{name}, decoding",
            f"{shape.plain_name} hidden={shape.hidden} expert={shape.intermediate}",
            self.tokens,
            self.dtype,
            builders,
            tuple(goals),
            memory=10 * self.tokens * shape.top_k * shape.hidden * self.dtype.itemsize,
        )


def make_dispatch_case(factory: CaseFactory) -> Case:
    """From a given plan. The backward pass is `combine_tokens` without weights."""

    def fused(operands: Operands) -> Workload:
        return Workload(
            lambda x: (dispatch_tokens(x, operands.plan, backend=operands.backend),), [operands.get_hidden()]
        )

    def build_indexing(operands: Operands) -> Workload:
        return Workload(lambda x: (x[operands.token_of_row],), [operands.get_hidden()])

    def build_index_select(operands: Operands) -> Workload:
        return Workload(lambda x: (x.index_select(0, operands.token_of_row),), [operands.get_hidden()])

    rows = 1 + factory.shape.top_k
    builders = make_builders(factory.bind_operands(fused), factory.bind_operands(build_indexing))
    builders |= make_pytorch_builders(factory.bind_operands(build_index_select), "index_select")
    return factory.make_case(
        "dispatch_tokens", builders | factory.make_copy_builder(rows, rows, factory.shape.get_hidden_size)
    )


def make_plan_and_dispatch_case(factory: CaseFactory) -> Case:
    """From the indices, since Transformer Engine's `moe_permute` sorts too."""
    experts, top_k = factory.shape.experts, factory.shape.top_k

    def fused(operands: Operands) -> Workload:
        plan = partial(dispatch_plan, operands.indices, experts, backend=operands.backend)
        return Workload(lambda x: (dispatch_tokens(x, plan(), backend=operands.backend),), [operands.get_hidden()])

    def baseline(operands: Operands) -> Workload:
        return Workload(
            lambda x: (x.index_select(0, baselines.sort_by_expert(operands.indices, experts)[0] // top_k),),
            [operands.get_hidden()],
        )

    builders = make_builders(factory.bind_operands(fused), factory.bind_operands(baseline))
    builders |= factory.make_te_builders(
        lambda operands, dense: peers.build_te_permute(operands.get_hidden(), operands.indices, experts, dense)
    )
    return factory.make_case("dispatch_tokens with dispatch_plan", builders)


def make_activation_case(factory: CaseFactory) -> Case:
    def get_inputs(operands: Operands) -> list[Tensor]:
        return [operands.get_rows(2 * factory.shape.get_intermediate_size(operands.setup)), operands.weights]

    def fused(operands: Operands) -> Workload:
        return Workload(
            lambda x, weights: (weighted_swiglu(x, operands.plan, weights, backend=operands.backend),),
            get_inputs(operands),
        )

    def baseline(operands: Operands) -> Workload:
        def run(rows: Tensor, weights: Tensor) -> tuple[Tensor]:
            gate, up = rows.chunk(2, -1)
            return (F.silu(gate) * up * operands.gather_row_weights(weights).to(rows.dtype)[:, None],)

        return Workload(run, get_inputs(operands))

    top_k, builders = factory.shape.top_k, make_builders(factory.bind_operands(fused), factory.bind_operands(baseline))
    builders[TRANSFORMER_ENGINE] = factory.bind_operands(
        lambda operands: peers.build_te_swiglu(
            get_inputs(operands)[0], operands.gather_row_weights(operands.weights.detach())
        )
    )
    return factory.make_case(
        "weighted_swiglu",
        builders | factory.make_copy_builder(3 * top_k, 5 * top_k, factory.shape.get_intermediate_size),
    )


def make_combine_case(factory: CaseFactory) -> Case:
    """With the weights, so the backward pass reads the rows again."""
    experts, top_k = factory.shape.experts, factory.shape.top_k

    def get_inputs(operands: Operands) -> list[Tensor]:
        return [operands.get_rows(factory.shape.get_hidden_size(operands.setup)), operands.weights]

    def fused(operands: Operands) -> Workload:
        return Workload(
            lambda x, weights: (combine_tokens(x, operands.plan, weights, backend=operands.backend),),
            get_inputs(operands),
        )

    def build_gather(operands: Operands) -> Workload:
        def run(rows: Tensor, weights: Tensor) -> tuple[Tensor]:
            by_token = rows.index_select(0, operands.plan.inverse).unflatten(0, weights.shape)
            return ((by_token * weights.to(rows.dtype)[..., None]).sum(1),)

        return Workload(run, get_inputs(operands))

    def build_index_add(operands: Operands) -> Workload:
        def run(rows: Tensor, weights: Tensor) -> tuple[Tensor]:
            weighted = rows * operands.gather_row_weights(weights).to(rows.dtype)[:, None]
            return (rows.new_zeros(len(weights), rows.shape[1]).index_add_(0, operands.token_of_row, weighted),)

        return Workload(run, get_inputs(operands))

    builders = make_builders(factory.bind_operands(fused), factory.bind_operands(build_gather))
    builders |= make_pytorch_builders(factory.bind_operands(build_index_add), "index_add")
    builders |= factory.make_te_builders(
        lambda operands, dense: peers.build_te_unpermute(*get_inputs(operands), operands.indices, experts, dense)
    )
    return factory.make_case(
        "combine_tokens", builders | factory.make_copy_builder(top_k + 1, 2 * top_k + 1, factory.shape.get_hidden_size)
    )


def _make_cases(shape: Shape, tokens: int, dtype: torch.dtype) -> list[Case]:
    return [
        case(CaseFactory(shape, tokens, dtype))
        for case in (make_dispatch_case, make_plan_and_dispatch_case, make_activation_case, make_combine_case)
    ]


CASES = set_flags(*_make_cases(QWEN3, TOKENS, BF16), short=True)
CASES += [case for shape in (QWEN3, V3) for size in (*DECODING, *TRAINING) for case in _make_cases(shape, size, BF16)]
CASES += _make_cases(QWEN3, TOKENS, FP32)
