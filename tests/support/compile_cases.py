"""Calls whose kernels the ahead-of-time tests compile. The kernels never run."""

import functools
import random
import re
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from assertions import track_module
from random_inputs import sample_route_call

from moe_fused import BiasBalancer, FisherRao, Groups, QuantileBalancer, Takagi, route
from moe_fused.routing.api import select_experts


def run_route(experts, top_k, dtype, tokens=16384, **settings):
    logits = torch.empty(tokens, experts, dtype=getattr(torch, dtype), requires_grad=True)
    out = route(logits, top_k, backend="triton", **settings)
    outputs = [out.weights, out.aux_loss] + ([] if out.probs is None else [out.probs])
    torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])


def make_methods(experts, rank, depth, learn=False):
    return {
        "fisher": FisherRao(torch.eye(experts, rank), learn=learn),
        "takagi": track_module(Takagi(experts, 1.0, depth=depth)),
    }


def compile_plain(experts, top_k, dtype, tokens=16384):
    run_route(experts, top_k, dtype, tokens)


def compile_full(experts, top_k, rank, depth, dtype, tokens=16384):
    run_route(experts, top_k, dtype, tokens, balance_weight=0.01, **make_methods(experts, rank, depth))


def compile_balanced(experts, top_k, dtype):
    run_route(experts, top_k, dtype, balance_weight=0.01)


def compile_kimi(experts, top_k, dtype, tokens=16384):
    run_route(experts, top_k, dtype, tokens, score="sigmoid", bias=BiasBalancer(experts), scale=2.5)


def compile_deepseek(experts, top_k, dtype, tokens=16384):
    run_route(
        experts, top_k, dtype, tokens, score="sigmoid", bias=BiasBalancer(experts), groups=Groups(8, 4), scale=2.5
    )


def compile_all_options(experts, top_k, rank, depth, dtype):
    run_route(
        experts,
        top_k,
        dtype,
        tokens=64,
        score="sqrtsoftplus",
        normalize=False,
        bias=BiasBalancer(experts),
        groups=Groups(8, 3),
        mask=torch.ones(64, dtype=torch.bool),
        leaves=torch.zeros(64, dtype=torch.int64),
        balance_weight=0.01,
        z_weight=0.01,
        balance_scope="sequence",
        index_dtype=torch.int16,
        return_probs=True,
        **make_methods(experts, rank, depth, learn=True),
    )


def compile_standalone_modules(experts, dtype):
    logits = torch.empty(experts, 64, dtype=getattr(torch, dtype), requires_grad=True).T
    FisherRao()(logits, backend="triton").sum().backward()
    Takagi(experts, 1.0)(logits, backend="triton").backward()


def compile_replay(experts, top_k, dtype):
    run_route(experts, top_k, dtype, tokens=64, indices=torch.zeros(64, top_k, dtype=torch.int32), z_weight=0.1)


def compile_readme():
    """Run the README's example of `route` on CPU tensors, with the backend that a GPU would use."""
    page = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    with (
        mock.patch("moe_fused.route", functools.partial(route, backend="triton")),
        mock.patch("torch.cuda.is_available", lambda: False),
    ):
        exec(re.search(r"```python\n(import torch\n.*?)```", page, re.DOTALL)[1], {})


def compile_numpy_weights():
    run_route(8, 2, "float32", balance_weight=np.float64(0.01))
    run_route(8, 2, "float32", z_weight=np.float64(0))


def compile_many_batches():
    for index in range(50):
        tokens = 1 + index**3
        run_route(8, 2, "bfloat16", tokens)
        run_route(8, 2, "bfloat16", tokens, balance_weight=1 / tokens, scale=1.0 + index)


def compile_all_batch_sizes(kind):
    settings = {"weights_dtype": torch.float32} if kind == "choice" else {"balance_weight": 0.01 * (kind == "loss")}
    for tokens in [*range(20), *(2**power + 1 for power in range(5, 17))]:
        (select_experts if kind == "choice" else route)(torch.empty(tokens, 64), 2, backend="triton", **settings)


def compile_random_call(seed):
    """Use random options: the interpreter accepts code that the compiler rejects, and each option adds code."""
    draws = random.Random(seed)
    logits, top_k, options = sample_route_call(draws, "cpu")
    out = route(logits.requires_grad_(), top_k, backend="triton", **options)
    outputs = [output for output in (out.weights, out.aux_loss, out.probs) if output is not None]
    outputs = draws.sample(outputs, draws.randint(1, len(outputs)))
    torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])


def compile_deepseek_with_loss(experts, top_k, dtype):
    settings = {"score": "sigmoid", "bias": BiasBalancer(experts), "groups": Groups(8, 4), "scale": 2.5}
    run_route(experts, top_k, dtype, balance_weight=0.01, balance_scope="sequence", **settings)


def compile_deepseek_v2(experts, top_k, dtype):
    run_route(experts, top_k, dtype, normalize=False, groups=Groups(8, 3, 1))


def compile_quantile_balancer(experts, top_k, dtype):
    run_route(experts, top_k, dtype, score="sigmoid", bias=track_module(QuantileBalancer(experts)))
