"""The experts alone: from given indices and weights, through the dispatch plan and the GEMMs, to the output."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from moe_fused import Activation, dispatch_plan
from moe_fused.experts.forward import Experts, apply_experts

from . import peers
from .case import CUBLAS, OURS, Case, Goal, Setup
from .huggingface import WEIGHT_STD, build_module, get_default_experts, import_model_class
from .implementations import Workload, build_call, make_hidden_states, set_flags
from .shapes import BF16, FP16, MODEL_SHAPES, TOKENS, Shape

TRANSFORMERS = "transformers"
MODELS = ("Qwen3", "OLMoE")
DECODING_TOKENS = (1, 16, 256)
MAX_BATCHED_MM_TOKENS = 16  # it copies an expert's weights for each slot
# These compare wall times, because Liger, and `grouped_mm` without its native kernel, cannot be captured in a graph.
TRAINING_GOALS = (Goal(TRANSFORMERS, "wall", 1.3), Goal(peers.LIGER, "wall", 1.2), Goal(TRANSFORMERS, "memory", 1))
DECODING_GOALS = (Goal(TRANSFORMERS, "wall", 1),)


@cache
def sample_indices(shape: Shape, tokens: int) -> Tensor:
    """Return the `[tokens, k]` expert ids of a uniform random routing, on the CPU."""
    logits = torch.randn(tokens, shape.experts, generator=torch.Generator().manual_seed(0))
    return logits.topk(shape.top_k).indices


def count_selected_experts(shape: Shape, tokens: int) -> int:
    return len(sample_indices(shape, tokens).unique())


class Inputs(NamedTuple):
    """Builds the workloads of one case. The weights are in transformers' layout, and shared by the implementations."""

    shape: Shape
    training: bool

    def get_matrices(self, setup: Setup) -> tuple[Tensor, Tensor]:
        """Return `gate_up_proj`, `[E, 2 · intermediate, hidden]`, and `down_proj`, `[E, hidden, intermediate]`."""
        hidden, intermediate = self.shape.get_hidden_size(setup), self.shape.get_intermediate_size(setup)
        get_shared = partial(setup.get_shared, std=WEIGHT_STD, grad=self.training)
        return (
            get_shared("gate_up_proj", self.shape.experts, 2 * intermediate, hidden),
            get_shared("down_proj", self.shape.experts, hidden, intermediate),
        )

    def list_shifts(self, setup: Setup) -> range:
        """Return the offsets that successive calls add to the expert ids.

        A decoding step reads few weights. If every call read the same ones, part of them would stay in the L2 cache.
        """
        selected = count_selected_experts(self.shape, setup.tokens)
        return range(0, self.shape.experts - selected + 1, selected)

    def build_routed(self, forward: peers.ExpertsFunction, setup: Setup) -> Workload:
        indices, matrices = sample_indices(self.shape, setup.tokens).to(setup.device), self.get_matrices(setup)
        # Rank the selected experts first, so that the shifted routings select disjoint sets of experts.
        ranks = indices.unique(return_inverse=True)[1]
        routings = itertools.cycle([ranks + shift for shift in self.list_shifts(setup)])
        hidden = make_hidden_states(setup, self.shape.get_hidden_size(setup), self.training)
        weights = setup.randn(*indices.shape).softmax(-1).requires_grad_(self.training)
        return Workload(lambda x, w: (forward(x, next(routings), w, *matrices),), [hidden, weights], matrices)

    def build_fused(self, gemm: str | None, setup: Setup) -> Workload:
        activation = Activation()

        def forward(hidden: Tensor, indices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
            plan = dispatch_plan(indices, self.shape.experts, backend=setup.backend)
            experts = Experts(gate_up.mT, down.mT, activation)
            return apply_experts(experts, hidden, plan, weights, setup.dtype, setup.backend, gemm)

        return self.build_routed(forward, setup)

    def build_transformers(self, implementation: str | None, setup: Setup) -> Workload:
        """OLMoE's experts have the same code as Qwen3's. `build_module` assigns the tensors of `get_matrices`."""
        config = import_model_class("qwen3_moe.Qwen3MoeConfig")(
            num_experts=self.shape.experts,
            hidden_size=self.shape.get_hidden_size(setup),
            moe_intermediate_size=self.shape.get_intermediate_size(setup),
            experts_implementation=implementation or get_default_experts(),
        )
        module = build_module("qwen3_moe.Qwen3MoeExperts", config, setup, False, self.training)
        return self.build_routed(lambda hidden, indices, weights, *_: module(hidden, indices, weights), setup)

    def build_peer(self, load: Callable[[Tensor], peers.ExpertsFunction], setup: Setup) -> Workload:
        return self.build_routed(load(setup.randn(0)), setup)

    def build_cublas(self, setup: Setup) -> Workload:
        """The same GEMMs as `bmm` on an even load, without the plan, the gather, the activation and the sum."""
        selected = count_selected_experts(self.shape, setup.tokens)
        rows = math.ceil(setup.tokens * self.shape.top_k / selected)
        matrices = self.get_matrices(setup)
        inputs = [setup.randn(selected, rows, matrix.shape[2], grad=self.training) for matrix in matrices]
        # The slices are the leaves, since the backward pass of a slice would copy the gradient.
        slices = [
            [matrix.detach()[shift : shift + selected].requires_grad_(self.training) for matrix in matrices]
            for shift in self.list_shifts(setup)[: 1 if self.training else None]
        ]
        pairs = itertools.cycle(slices)

        def forward(*inputs: Tensor) -> tuple[Tensor, ...]:
            return tuple(torch.bmm(x, matrix.mT) for x, matrix in zip(inputs, next(pairs), strict=True))

        return Workload(forward, inputs, slices[0])


def make_experts_case(model: str, tokens: int, dtype: torch.dtype) -> Case:
    shape, training = MODEL_SHAPES[model], tokens not in DECODING_TOKENS
    inputs = Inputs(shape, training)
    workloads = {
        OURS: partial(inputs.build_fused, None),
        **{f"{OURS} ({gemm})": partial(inputs.build_fused, gemm) for gemm in ("triton", "grouped_mm")},
        TRANSFORMERS: partial(inputs.build_transformers, None),
        **{name: partial(inputs.build_peer, load) for name, load in peers.EXPERTS_PEERS.items()},
        CUBLAS: inputs.build_cublas,
    }
    if tokens <= MAX_BATCHED_MM_TOKENS:
        workloads[f"{TRANSFORMERS} (batched_mm)"] = partial(inputs.build_transformers, "batched_mm")
    return Case(
        "experts" if training else "experts, decoding",
        f"{model} {shape.plain_name}",
        tokens,
        dtype,
        {name: partial(build_call, build, False) for name, build in workloads.items()},
        TRAINING_GOALS if training else DECODING_GOALS,
        memory=shape.estimate_experts_bytes(tokens, dtype),
        flops=shape.count_training_flops(tokens) if training else 0,
        weight_bytes=0 if training else count_selected_experts(shape, tokens) * shape.expert_size * dtype.itemsize,
    )


def _generate_cases(*batch_sizes: int) -> Iterator[Case]:
    for dtype, model, tokens in itertools.product((BF16, FP16), MODELS, batch_sizes):
        yield make_experts_case(model, tokens, dtype)


# At 1,024 and 4,096 tokens Qwen3 has 64 and 256 rows for each expert, where the faster of our two GEMMs may change.
CASES = [
    *set_flags(*_generate_cases(TOKENS, *DECODING_TOKENS), short=True),
    *set_flags(*(make_experts_case("Qwen3", tokens, BF16) for tokens in (1024, 4096)), short=True),
    *_generate_cases(512, 1024, 2048, 4096, 32_768),
]
