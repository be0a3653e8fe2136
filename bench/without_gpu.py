"""What can be measured with no GPU: the time to compile for sm_90, a call's time on the host, and the reference's."""

import argparse
import ctypes
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import triton
from triton.backends.nvidia.driver import CudaLauncher

import moe_fused
from moe_fused import Groups, route
from moe_fused.benchmark import baselines

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import aot
import compile_cases
import emulator
from emulator.driver import LIBRARY
from targets import TARGETS

TARGET = "sm_90"
JOBS = [
    ("plain", 8, 2),
    ("plain", 256, 8),
    ("plain", 896, 16),
    ("balanced", 128, 8),
    ("balanced", 512, 10),
    ("deepseek_v2", 160, 6),
    ("deepseek", 256, 8),
    ("deepseek_with_loss", 256, 8),
    ("full", 27, 2, 9, 3),
    ("full", 128, 8, 32, 3),
    ("full", 256, 8, 32, 3),
    ("full", 512, 10, 32, 3),
    ("full", 896, 16, 32, 3),
    ("full", 128, 8, 96, 3),
    ("full", 256, 8, 128, 3),
    ("full", 256, 8, 192, 3),
    ("full", 4096, 32, 256, 5),
]


def print_compile_times() -> None:
    """Both passes at 16,384 tokens, from an empty cache. Each range is over the job's shapes, in bf16 and fp32."""
    seconds: dict[str, list[float]] = {}
    for name, *shape in JOBS:
        for dtype in "bfloat16", "float32":
            with aot.compile_only(TARGET) as compiled:
                getattr(compile_cases, f"compile_{name}")(*shape, dtype)
            seconds.setdefault(name, []).append(sum(taken for _, taken in compiled))
    print("| job | seconds to compile |\n" + "|---" * 2 + "|")
    for name, times in seconds.items():
        print(f"| {name} | {min(times):.1f} to {max(times):.1f} |")


def measure_min_microseconds(call: Callable[[], object], calls: int = 200) -> float:
    call()
    times = []
    for _ in range(9):
        start = time.process_time()
        for _ in range(calls):
            call()
        times.append((time.process_time() - start) * 1e6 / calls)
    return min(times)


def install_noop_launcher() -> None:
    """From here on a launch goes through all of Triton's launcher, and ends in a C function that does no work."""
    emulator.install(TARGET)
    triton.runtime.driver.active.launcher_cls = CudaLauncher
    ctypes.CDLL(LIBRARY).standInConfigure(TARGETS[TARGET].shared_memory, ctypes.CDLL(None).getpagesize)


def make_small_calls(tokens: int, experts: int = 128, top_k: int = 8, width: int = 64) -> dict[str, Callable]:
    """Each returns its differentiable outputs and the input that they depend on."""
    logits = torch.randn(tokens, experts, dtype=torch.bfloat16, requires_grad=True)
    weights, indices = baselines.route_softmax(logits.detach(), top_k)
    plan = moe_fused.dispatch_plan(indices, experts, backend="reference")
    hidden, rows = (torch.zeros(x, width, dtype=torch.bfloat16, requires_grad=True) for x in (tokens, tokens * top_k))
    methods = compile_cases.make_methods(experts, 32, 3)
    route(logits, top_k, **methods).aux_loss.backward()
    moe_fused.step(methods["takagi"])  # until its first step, a module does a little more in each pass
    deepseek = {"score": "sigmoid", "bias": torch.zeros(experts), "groups": Groups(8, 4), "scale": 2.5}

    def bind_route(**settings: object) -> Callable:
        def call() -> tuple:
            out = route(logits, top_k, backend="triton", **settings)
            return (out.weights, out.aux_loss), logits

        return call

    def bind_token_function(function: Callable, source: torch.Tensor, *others: torch.Tensor) -> Callable:
        return lambda: ((function(source, plan, *others, backend="triton"),), source)

    return {
        "`route`, plain": bind_route(),
        "`route`, DeepSeek-V3": bind_route(**deepseek),
        "`route`, full": bind_route(balance_weight=0.01, **methods),
        "`dispatch_plan`": lambda: (moe_fused.dispatch_plan(indices, experts, backend="triton")[:0], None),
        "`dispatch_tokens`": bind_token_function(moe_fused.dispatch_tokens, hidden),
        "`weighted_swiglu`": bind_token_function(moe_fused.weighted_swiglu, rows, weights),
        "`combine_tokens`": bind_token_function(moe_fused.combine_tokens, rows, weights),
    }


def print_host_times() -> None:
    """At 128 experts and top-8."""
    install_noop_launcher()
    print("| call | forward, 1 token, µs | forward, 64 tokens, µs | forward and backward, 64 tokens, µs |")
    print("|---" * 4 + "|")
    for (name, single_token_call), call in zip(make_small_calls(1).items(), make_small_calls(64).values(), strict=True):
        with torch.no_grad():
            cells = [f"{measure_min_microseconds(each):.0f}" for each in (single_token_call, call)]
        grad_outputs = [torch.ones_like(output) for output in call()[0]]
        both = partial(lambda call, grad_outputs: torch.autograd.grad(*call(), grad_outputs), call, grad_outputs)
        print(f"| {name} | {' | '.join(cells)} | {f'{measure_min_microseconds(both):.0f}' if grad_outputs else '-'} |")


def print_cpu_times() -> None:
    print("| tokens, E, k | eager, µs | `route`, µs | times as long |\n" + "|---" * 4 + "|")
    for tokens, experts, top_k in (1, 64, 8), (4096, 8, 2), (2048, 128, 8), (1024, 256, 8):
        logits, calls = torch.randn(tokens, experts), max(200 // tokens, 3)
        eager, ours = (
            measure_min_microseconds(partial(call, logits, top_k), calls) for call in (baselines.route_softmax, route)
        )
        print(f"| {tokens:,}, {experts}, {top_k} | {eager:,.0f} | {ours:,.0f} | {ours / eager:.1f} |")


TABLES = {"compile": print_compile_times, "host": print_host_times, "cpu": print_cpu_times}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TABLES, help="print one of the tables")
    only = parser.parse_args().only
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["TRITON_CACHE_DIR"] = empty_cache
        print(f"torch {torch.__version__}, Triton {triton.__version__}")
        for name in [only] if only else TABLES:
            print()
            TABLES[name]()
