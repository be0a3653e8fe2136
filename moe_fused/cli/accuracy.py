"""Runs the accuracy check on a sample of the layers and tokens, and prints the findings."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from moe_fused.accuracy.comparison import Finding, check_backend
from moe_fused.cli.batch import Batch
from moe_fused.cli.errors import is_installed
from moe_fused.cli.route_spec import RouteSpec
from moe_fused.cli.terminal import print_lines

MAX_CHECKED_LOGITS = {"cpu": 2**14, "cuda": 2**23}  # in total. Bounds the time on a CPU, and the memory on a GPU.
MAX_INTERPRETED_LAYERS, MAX_INTERPRETED_TOKENS, MAX_INTERPRETED_EXPERTS = 3, 256, 1024

Layers = Mapping[str, tuple[RouteSpec, Batch]]


def check_layers(
    layers: Layers, device: torch.device, compare_with_original: Callable[[str, int], list[Finding]] | None = None
) -> bool:
    """Return whether the kernels pass. `compare_with_original` takes a layer's name and a token count."""
    if not is_installed("triton"):
        print_lines("Check: not run, as Triton is not installed.")
        return True
    names = _select_layers([name for name, (_, batch) in layers.items() if batch.active_token_count], device)
    samples = {name: _sample_layer(*layers[name], len(names), device) for name in names}
    target = f"on {torch.cuda.get_device_name()}" if device.type == "cuda" else "in Triton's interpreter"
    baselines = "the float64 reference" + " and the original router" * (compare_with_original is not None)
    print_lines(f"Check: the kernels {target} against {baselines}")
    print_lines(f"  on {_describe_sample(samples, layers)}")

    worst: dict[str, tuple[Finding, str]] = {}
    for name, (spec, batch) in samples.items():
        original_findings = compare_with_original(name, len(batch.logits)) if compare_with_original else []
        for finding in check_sample(spec, batch) + original_findings:
            if finding.name not in worst or _get_severity(finding) > _get_severity(worst[finding.name][0]):
                worst[finding.name] = finding, name
    for finding, name in worst.values():
        print_lines(f"  {finding}" + f" in layer {name}" * (len(layers) > 1 and not finding.passed))
    return all(finding.passed for finding, _ in worst.values())


def check_sample(spec: RouteSpec, batch: Batch) -> list[Finding]:
    return check_backend(batch.logits, spec.top_k, spec.settings | {"mask": batch.mask}, "triton")


def _select_layers(names: list[str], device: torch.device) -> list[str]:
    """Return all layers on a GPU, and a few evenly spaced ones for the interpreter."""
    count = len(names) if device.type == "cuda" else min(len(names), MAX_INTERPRETED_LAYERS)
    return [names[index] for index in np.linspace(0, len(names) - 1, count, dtype=int)]


def _compute_sample_size(num_layers: int, num_experts: int, device: torch.device) -> int:
    """Return the number of tokens to check in each of `num_layers` layers."""
    tokens = MAX_CHECKED_LOGITS[device.type] // num_experts
    return max(1, (tokens if device.type == "cuda" else min(tokens, MAX_INTERPRETED_TOKENS)) // num_layers)


def _sample_layer(spec: RouteSpec, batch: Batch, num_layers: int, device: torch.device) -> tuple[RouteSpec, Batch]:
    num_experts = batch.logits.shape[1]
    if device.type == "cpu" and num_experts > MAX_INTERPRETED_EXPERTS and spec.options.get("groups") is None:
        num_experts = MAX_INTERPRETED_EXPERTS
        sample = batch.sample_rows(_compute_sample_size(num_layers, num_experts, device), device)
        return spec.truncate_experts(num_experts, device), Batch.from_logits(sample.logits[:, :num_experts])
    return spec, batch.sample_rows(_compute_sample_size(num_layers, num_experts, device), device)


def _describe_sample(samples: Layers, layers: Layers) -> str:
    description = f"{sum(len(batch.logits) for _, batch in samples.values()):,} tokens"
    if len(layers) > 1:
        description += " from every layer" if len(samples) == len(layers) else f" from layers {', '.join(samples)}"
    name, (_, batch) = next(iter(samples.items()))
    num_experts = batch.logits.shape[1]
    return description + f" and the first {num_experts:,} experts" * (num_experts < layers[name][1].logits.shape[1])


def _get_severity(finding: Finding) -> tuple[bool, float]:
    return not finding.passed, finding.error / finding.allowed if finding.allowed else finding.error
