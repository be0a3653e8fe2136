"""Checks a backend against the accuracy that docs/interface.md specifies.

The selection is validated first, by the reference's scores. The reference then replays it, so a near tie may be
resolved either way, and all other results are compared for the same experts.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_fused.accuracy import topk
from moe_fused.accuracy.subgradient_bounds import SubgradientRecorder
from moe_fused.checks import is_interpreter_enabled
from moe_fused.limits import MASKED_LOGIT_THRESHOLD
from moe_fused.routing.api import route
from moe_fused.types import Backend, Routing

WEIGHT_ATOL = 1e-5
LOSS_RTOL, LOSS_ATOL = 1e-4, 1e-7
STATISTIC_ATOL = 1e-6  # near 0, a statistic that is not a loss has the absolute error of `probs`
GRADIENT_RTOL, GRAD_OUTPUT_RTOL = 1e-4, 1e-6
LOSSES = ("balance", "z", "takagi")
DIFFERENTIABLE = {"weights": "weights", "aux_loss": "losses", "probs": "probs"}  # field -> its name in a finding
UNBOUNDED_STATISTICS = ("entropy", "z", "occupancy", "variation", "profile")  # no bound holds for arbitrary logits


class Finding(NamedTuple):
    """The measured error of one quantity, and its tolerance."""

    name: str
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed  # false for NaN

    def __str__(self) -> str:
        verdict = "ok" if self.passed else "MISMATCH"
        return f"{self.name:<24} error {self.error:<9.2g} allowed {self.allowed:<9.2g} {verdict}"


class Comparison(NamedTuple):
    actual: Routing
    expected: Routing
    findings: list[Finding]


def compare_with_reference(
    logits: Tensor,
    top_k: int,
    settings: Mapping[str, Any],
    *,
    backend: Backend = "triton",
    loss_scale: float = 1.0,
    strict: bool = True,
) -> Comparison:
    """Run `route(logits, top_k, **settings)` on `backend` and on the float64 reference, and compare the results.

    `strict=False` tolerates two errors that are not kernel bugs: scores too large for the absolute bounds to hold in
    fp32, and Triton's interpreter truncating fp32 to bf16 where a GPU rounds.
    """
    logits, logits64 = logits.detach().requires_grad_(), logits.detach().double().requires_grad_()
    reference_settings = copy_modules(settings)
    actual = route(logits, top_k, backend=backend, **settings)
    reference_settings["indices"] = actual.indices
    with SubgradientRecorder() as subgradients:
        expected = route(logits64, top_k, backend="reference", **reference_settings)

    scale = settings.get("scale", 1.0)
    findings: list[Finding] = []
    if settings.get("indices") is None:
        findings += _check_selection(logits64, actual.indices.long(), reference_settings, strict)
    weight_scale = scale * (1 if strict else topk.compute_tolerance_scale(expected.weights / scale))
    findings += _compare_outputs(actual, expected, weight_scale)

    # One output at a time: the weights' gradient is thousands of times the losses' gradient, and would hide its error.
    sources = [logits, *_get_learned_parameters(settings)]
    reference_sources = [logits64, *_get_learned_parameters(reference_settings)]
    for field, label in DIFFERENTIABLE.items():
        output, expected_output = getattr(actual, field), getattr(expected, field)
        if output is None or (field == "aux_loss" and actual.stats is None):
            continue
        grad_output = loss_scale * (generate_grad_output(output) if output.dim() else torch.ones_like(output))
        gradients = torch.autograd.grad(output, sources, grad_output, retain_graph=True)
        grad_output = grad_output.double()
        norm = grad_output.norm().item() * (scale if field == "weights" else min(scale, 1) if strict else 1)
        expected_gradients = torch.autograd.grad(
            expected_output, reference_sources, grad_output, retain_graph=True, materialize_grads=True
        )
        for gradient, expected_gradient, source in zip(gradients, expected_gradients, reference_sources, strict=True):
            name = f"gradient of the {label}" + " by the basis" * (source is not logits64)
            compute_bound = functools.partial(subgradients.compute_bound, expected_output, grad_output, source)
            findings.append(compare_gradient(name, gradient, expected_gradient, norm, compute_bound, strict))
    return Comparison(actual, expected, findings)


def check_backend(logits: Tensor, top_k: int, settings: Mapping[str, Any], backend: Backend) -> list[Finding]:
    """Return the findings for a user's logits, which may have any magnitude."""
    findings = compare_with_reference(logits, top_k, settings, backend=backend, strict=False).findings
    return [finding for finding in findings if finding.name not in UNBOUNDED_STATISTICS]


def copy_modules(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with a deep copy of each module, so that a call does not update the original's state."""
    return {name: copy.deepcopy(value) if isinstance(value, nn.Module) else value for name, value in settings.items()}


def generate_grad_output(tensor: Tensor) -> Tensor:
    """Return a deterministic pseudo-random `grad_output` like `tensor`, rounded to bf16 to be equal in every dtype."""
    generator = torch.Generator().manual_seed(tensor.numel())
    return torch.randn(tensor.shape, generator=generator, device="cpu").bfloat16().to(tensor)


@torch.no_grad()
def compare_elementwise(name: str, actual: Tensor, expected: Tensor, atol: float, rtol: float = 0.0) -> Finding:
    """Return the finding for the element whose error is largest relative to its tolerance."""
    if actual.shape != expected.shape:
        raise ValueError(f"{name} has shape {list(actual.shape)}, but the reference has {list(expected.shape)}")
    if not expected.numel():
        return Finding(name, 0, atol)
    actual, expected = actual.double().flatten(), expected.double().flatten()
    error, allowed = (actual - expected).abs(), atol + rtol * expected.abs()
    worst = (error - allowed).argmax()  # a NaN, if there is one
    return Finding(name, error[worst].item(), allowed[worst].item())


def compare_gradient(
    name: str,
    actual: Tensor,
    expected: Tensor,
    grad_output_norm: float,
    compute_subgradient_bound: Callable[[], Tensor] | None = None,
    strict: bool = True,
) -> Finding:
    """Compare two gradients by norm. `compute_subgradient_bound` is slow, so it runs only if the error is too large."""
    expected = expected.double()
    allowed = GRADIENT_RTOL * expected.norm() + GRAD_OUTPUT_RTOL * grad_output_norm
    if actual.dtype == torch.bfloat16 and is_interpreter_enabled() and not strict:
        allowed += 2 * ((expected.float().view(torch.int32) & -(2**16)).view(torch.float32) - expected).norm()
    elif actual.dtype != torch.float32:
        allowed += 2 * (expected.to(actual.dtype) - expected).norm()
    error = (actual - expected).norm()
    if error > allowed and compute_subgradient_bound:
        error = ((actual - expected).abs() - compute_subgradient_bound()).clamp_min(0).norm()
    return Finding(name, error.item(), allowed.item())


def check_expert_ids(indices: Tensor, num_experts: int) -> Finding:
    """Count the entries of `indices` `[..., k]` that are out of range or repeated within a token."""
    clamped = indices.clamp(0, num_experts - 1)
    invalid_count = (clamped != indices).sum() + (clamped.sort().values.diff() == 0).sum()
    return Finding("invalid or repeated ids", invalid_count.item(), 0)


@torch.no_grad()
def check_selection_scores(
    logits: Tensor, indices: Tensor, settings: Mapping[str, Any], strict: bool, tolerance: float = topk.TIE_TOLERANCE
) -> Finding:
    """Check that `indices` `[..., k]`, best first, have the top-k scores within `tolerance`."""
    max_logit, groups = logits.amax(-1), settings.get("groups")
    is_routable = max_logit.isfinite() & (max_logit > MASKED_LOGIT_THRESHOLD)
    scores = topk.compute_selection_scores(logits, settings)
    tolerance *= 1 if strict else topk.compute_tolerance_scale(scores)
    group_tolerance = tolerance * (1 if strict else topk.count_score_terms(groups))
    gap = topk.compute_score_gap(scores, indices, groups, tolerance, group_tolerance)[is_routable]
    return compare_elementwise("selection", gap, torch.zeros_like(gap), tolerance)


def _get_learned_parameters(settings: Mapping[str, Any]) -> list[Tensor]:
    fisher = settings.get("fisher")
    return [] if fisher is None else [parameter for parameter in fisher.parameters() if parameter.requires_grad]


@torch.no_grad()
def _check_selection(logits: Tensor, indices: Tensor, settings: Mapping[str, Any], strict: bool) -> Iterator[Finding]:
    yield check_expert_ids(indices, logits.shape[-1])
    if all(settings.get(name) is None for name in ("fisher", "bias", "groups")):  # the logits alone give the order
        best = route(logits, indices.shape[-1], score=settings.get("score", "softmax"), backend="reference").indices
        yield Finding("ids that differ", (indices != best).sum().item(), 0)
    else:
        yield check_selection_scores(logits, indices.clamp(0, logits.shape[-1] - 1), settings, strict)


def _compare_outputs(actual: Routing, expected: Routing, weight_scale: float) -> Iterator[Finding]:
    yield compare_elementwise("counts", actual.counts, expected.counts, 0)
    yield compare_elementwise("weights", actual.weights, expected.weights, WEIGHT_ATOL * weight_scale)
    if expected.probs is not None:
        assert actual.probs is not None
        yield compare_elementwise("probs", actual.probs, expected.probs, WEIGHT_ATOL)
    yield compare_elementwise("aux_loss", actual.aux_loss, expected.aux_loss, LOSS_ATOL, LOSS_RTOL)
    for name, statistic in expected.stats._asdict().items() if expected.stats else ():
        if statistic is not None:
            atol = LOSS_ATOL if name in LOSSES else STATISTIC_ATOL
            yield compare_elementwise(name, getattr(actual.stats, name), statistic, atol, LOSS_RTOL)
