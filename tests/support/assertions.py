"""The package's accuracy check as assertions, against the float64 reference on the same input."""

import contextlib

import torch

from moe_fused import FisherRao, Takagi, neutral_basis, track
from moe_fused.accuracy import comparison

pattern_like = comparison.generate_grad_output


def track_module(module):
    track(module)
    return module


def make_methods(experts, rank, depth, device, **takagi):
    """Return `route`'s `fisher` and `takagi` arguments, with Takagi past its warm-up."""
    return {
        "fisher": FisherRao(neutral_basis(experts, rank)).to(device),
        "takagi": track_module(Takagi(experts, 1.0, depth=depth, **{"warmup_steps": 0, **takagi}).to(device)),
    }


def assert_passed(*findings):
    failed = [f"{x.name} off by {x.error:.2e}, allowed {x.allowed:.2e}" for x in findings if not x.passed]
    assert not failed, "; ".join(failed)


def assert_gradient_close(actual, expected, incoming_norm, slack=None):
    assert_passed(comparison.compare_gradient("gradient", actual, expected, incoming_norm, slack))


def assert_losses_close(actual, expected):
    bounds = comparison.LOSS_ATOL, comparison.LOSS_RTOL
    assert_passed(comparison.compare_elementwise("loss", actual, expected, *bounds))


@contextlib.contextmanager
def fill_empty_with_nan():
    """PyTorch's deterministic mode fills `empty` with NaN, which exposes reads of uninitialized memory."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@fill_empty_with_nan()
def assert_matches_reference(logits, top_k, backend="triton", loss_scale=1.0, **settings):
    ours, exact, findings = comparison.compare_with_reference(
        logits, top_k, settings, backend=backend, loss_scale=loss_scale
    )
    assert_passed(*findings)
    assert ours.weights.dtype == ours.aux_loss.dtype == torch.float32
    assert ours.indices.dtype == settings.get("index_dtype", torch.int64)
    assert [field is None for field in ours.stats or ()] == [field is None for field in exact.stats or ()]
    return ours
