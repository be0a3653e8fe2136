"""Checks a user's router function against the float64 reference, and infers the cause of a mismatch."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_fused.accuracy import comparison, topk
from moe_fused.accuracy.comparison import Finding
from moe_fused.accuracy.subgradient_bounds import SubgradientRecorder
from moe_fused.routing.api import route

RouterFunction = Callable[[Tensor], Sequence[Tensor | None]]


def check_custom_router(
    router: RouterFunction, logits: Tensor, top_k: int, settings: Mapping[str, Any]
) -> tuple[list[Finding], list[str]]:
    """Return the findings for `router` against `route(logits, top_k, **settings)`, and the likely causes of errors.

    `router` receives 16-bit logits upcast to fp32. In bf16 its own rounding error would exceed 1% of a gradient, and
    a tolerance that wide would accept a wrong formula.
    """
    logits = logits.detach().to(torch.promote_types(logits.dtype, torch.float32)).requires_grad_()
    logits64 = logits.detach().double().requires_grad_()
    weights, indices, loss = _validate_outputs(router(logits.clone()), logits, top_k)  # it may modify its input
    rounding = 2 * torch.finfo(weights.dtype).eps  # negligible unless `router` itself casts to 16 bits

    if (replayed := settings.get("indices")) is not None:
        findings = [Finding("selection", (indices.sort().values != replayed.sort().values).sum().item(), 0)]
    else:
        findings = [comparison.check_expert_ids(indices, logits.shape[-1])]
        indices = indices.clamp(0, logits.shape[-1] - 1)
        order = topk.sort_by_score(topk.compute_selection_scores(logits, settings), indices)
        weights, indices = weights.gather(-1, order), indices.gather(-1, order)
        tolerance = max(topk.TIE_TOLERANCE, rounding / 2 * _compute_cutoff_magnitude(logits, top_k, settings))
        findings.append(comparison.check_selection_scores(logits, indices, settings, False, tolerance))
    with SubgradientRecorder() as subgradients:
        expected = route(logits64, top_k, backend="reference", **{**settings, "indices": indices})

    def compare_gradients(name: str, output: Tensor, expected_output: Tensor, scale: float) -> Finding:
        grad_output = comparison.generate_grad_output(output).double() if output.dim() else logits64.new_ones(())
        gradient = _compute_gradient(output, logits, grad_output)
        expected_gradient = _compute_gradient(expected_output, logits64, grad_output)
        compute_bound = functools.partial(subgradients.compute_bound, expected_output, grad_output, logits64)
        norm = scale * grad_output.norm().item()
        finding = comparison.compare_gradient(name, gradient, expected_gradient, norm, compute_bound)
        cast_error = 2 * torch.finfo(output.dtype).eps * (grad_output * expected_output).norm().item()
        return finding._replace(allowed=finding.allowed + cast_error)

    scale = settings.get("scale", 1.0)
    atol = comparison.WEIGHT_ATOL * scale * topk.compute_tolerance_scale(expected.weights / scale)
    loss_rtol = comparison.LOSS_RTOL + 2 * torch.finfo(loss.dtype).eps
    weights_value = comparison.compare_elementwise("weights", weights, expected.weights, atol, rounding)
    weights_gradient = compare_gradients("gradient of the weights", weights, expected.weights, scale)
    loss_value = comparison.compare_elementwise("loss", loss, expected.aux_loss, comparison.LOSS_ATOL, loss_rtol)
    loss_gradient = compare_gradients("gradient of the loss", loss, expected.aux_loss, 1.0)

    causes = [] if weights_value.passed else [*_explain_weights(weights.double(), expected.weights, rounding)]
    if not loss_value.passed:
        causes.append(f"the router's loss is {loss.item():.6g}, and route's aux_loss is {expected.aux_loss.item():.6g}")
    for value, gradient in (weights_value, weights_gradient), (loss_value, loss_gradient):
        if value.passed and not gradient.passed:
            causes.append(f"only the {gradient.name} differs, so a tensor in the router is probably detached")
    return [*findings, weights_value, weights_gradient, loss_value, loss_gradient], causes


def _compute_cutoff_magnitude(logits: Tensor, top_k: int, settings: Mapping[str, Any]) -> float:
    """Return the largest magnitude, with or without the bias, of a score whose rounding can change the selection.

    That is a token's k-th score, or with groups any score of its top k. With many experts it is far below 1.
    """
    biased = topk.compute_selection_scores(logits, settings)
    unbiased = topk.compute_selection_scores(logits, {**settings, "bias": None})
    indices = biased.topk(top_k).indices[..., -1 if settings.get("groups") is None else 0 :]
    scores = torch.stack([biased.gather(-1, indices), unbiased.gather(-1, indices)])
    return min(1.0, scores.masked_fill(scores == topk.MASKED_SCORE, 0).abs().max().item())


def _validate_outputs(outputs: object, logits: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return weights and int64 indices `[..., top_k]`, and a scalar loss that is 0 if the router returned none."""
    match outputs:
        case [Tensor() as weights, Tensor() as indices] | [Tensor() as weights, Tensor() as indices, None]:
            loss = logits.new_zeros(())
        case [Tensor() as weights, Tensor() as indices, Tensor() as loss]:
            pass
        case _:
            raise TypeError(
                f"router must return (weights, indices) or (weights, indices, loss), got {_format_value(outputs)}"
            )
    if not weights.is_floating_point() or indices.is_floating_point() or indices.dtype == torch.bool:
        raise TypeError(
            f"router must return floating-point weights and then integer indices, got {_format_value(outputs)}"
        )
    shape = (*logits.shape[:-1], top_k)
    if not {weights.shape, indices.shape} <= {shape, (logits[..., 0].numel(), top_k)}:
        raise ValueError(
            f"router must return weights and indices of shape {list(shape)} for top_k={top_k}, "
            f"got {_format_value(outputs)}"
        )
    if loss.numel() != 1 or not loss.is_floating_point():
        raise ValueError(f"router's third result must be a floating-point scalar loss, got {_format_value(loss)}")
    return weights.reshape(shape), indices.reshape(shape).long(), loss.reshape(())


def _format_value(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_format_value, value))})"
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def _compute_gradient(output: Tensor, logits: Tensor, grad_output: Tensor) -> Tensor:
    if not output.requires_grad:
        return torch.zeros_like(logits)
    return torch.autograd.grad(output, logits, grad_output.to(output), retain_graph=True, materialize_grads=True)[0]


@torch.no_grad()
def _explain_weights(actual: Tensor, expected: Tensor, rounding: float) -> Iterator[str]:
    """Yield the option of `route` that explains weights that differ by one factor for each token."""
    is_close = functools.partial(torch.allclose, rtol=1e-4 + 2 * rounding)
    actual_sums, expected_sums = actual.sum(-1, keepdim=True), expected.sum(-1, keepdim=True)
    ratios = actual_sums / expected_sums
    if not is_close(actual, ratios * expected):
        return
    if is_close(ratios, ratios.mean()):
        yield f"the router's weights are {ratios.mean():.4g} times route's, so `scale` differs"
    elif is_close(expected_sums, expected_sums.mean()):
        yield "route normalizes each token's weights and the router does not: pass normalize=False"
    elif is_close(actual_sums, actual_sums.mean()):
        yield "the router normalizes each token's weights and route does not: pass normalize=True"
