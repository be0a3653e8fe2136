"""Times the kernels on a GPU, against PyTorch baselines."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_fused.benchmark import baselines, timing
from moe_fused.cli.batch import Batch
from moe_fused.cli.route_spec import RouteSpec
from moe_fused.cli.synthetic import Shape
from moe_fused.cli.terminal import print_lines
from moe_fused.layer import MoE
from moe_fused.state.tracking import track

MAX_TIMED_LOGITS = 2**24
FUSED = "moe_fused"

Function = Callable[[Tensor], Sequence[Tensor]]


def can_measure(device: torch.device) -> bool:
    if device.type != "cuda":
        print_lines("Times: not measured, as they need a GPU.")
    return device.type == "cuda"


def benchmark_route(spec: RouteSpec, batch: Batch, device: torch.device, max_logits: int = MAX_TIMED_LOGITS) -> None:
    """Time `route` against the PyTorch baseline with the same settings."""
    num_experts = batch.logits.shape[1]
    token_count = min(max_logits // num_experts, batch.active_token_count)  # the baselines take no mask
    logits = batch.sample_rows(token_count, device).logits.detach().requires_grad_()

    def run_fused(logits: Tensor) -> tuple[Tensor, Tensor]:
        routing = spec.route(logits)
        return routing.weights, routing.aux_loss

    functions = {FUSED: run_fused} | _add_compiled_variants(_build_baseline_routers(spec, num_experts, device))
    calls = {name: timing.build_training_call(function, logits) for name, function in functions.items()}
    print_times(f"route, forward and backward, on {len(logits):,} tokens", calls)


def benchmark_layer(spec: RouteSpec, shape: Shape, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> None:
    """Time `MoE` against the PyTorch baseline on the same weights. The baseline's logits are not upcast to fp32."""
    assert shape.hidden is not None and shape.inner is not None
    torch.manual_seed(0)
    layer = MoE(shape.hidden, shape.inner, shape.experts, spec.top_k, device=device, dtype=dtype, **spec.settings)
    track(layer)
    hidden = torch.randn(shape.tokens, shape.hidden, device=device, dtype=dtype, requires_grad=True)
    gate, gate_up, down = parameters = layer.router.weight, layer.gate_up, layer.down

    def run_fused(hidden: Tensor) -> tuple[Tensor, Tensor]:
        output, routing = layer(hidden)
        return output, routing.aux_loss

    def run_baseline(router: Function, hidden: Tensor) -> tuple[Tensor, Tensor]:
        weights, indices, loss = router(F.linear(hidden, gate))
        return baselines.apply_swiglu_experts(hidden, weights, indices, gate_up, down), loss

    routers = _build_baseline_routers(spec, shape.experts, device)
    variants = {suffix: functools.partial(run_baseline, router) for suffix, router in routers.items()}
    functions = {FUSED: run_fused} | _add_compiled_variants(variants)
    calls = {
        name: timing.build_training_call(function, hidden, parameters=parameters)
        for name, function in functions.items()
    }
    print_times(f"a whole layer, {shape.hidden:,} wide with experts of {shape.inner:,}, forward and backward", calls)


def _build_baseline_routers(spec: RouteSpec, num_experts: int, device: torch.device) -> dict[str, Function]:
    """Return the baselines by name suffix. Either of the two ways to sum the tree's leaves can be the faster one."""
    tables = None if spec.takagi is None else baselines.TreeTables.build(num_experts, spec.takagi.depth, device)
    options = {name: value for name, value in spec.settings.items() if name not in ("fisher", "takagi")}
    run_baseline = functools.partial(
        baselines.route_with_losses, top_k=spec.top_k, basis=spec.basis, tables=tables, **options
    )
    if tables is None:
        return {"": run_baseline}
    return {", index_add": run_baseline, ", one-hot": functools.partial(run_baseline, one_hot=True)}


def _add_compiled_variants(variants: Mapping[str, Function]) -> dict[str, Function]:
    functions: dict[str, Function] = {}
    for suffix, eager in variants.items():
        functions |= {f"eager{suffix}": eager, f"torch.compile{suffix}": torch.compile(eager, dynamic=False)}
    return functions


def print_times(title: str, calls: Mapping[str, timing.Call]) -> None:
    print_lines(f"Times: {title}; compiling takes a while")
    print_lines(*timing.format_times(*timing.measure_times(calls)))
