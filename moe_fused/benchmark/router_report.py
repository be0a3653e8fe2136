"""`compare_router`: checks a user's router function against `route`, and times both on a GPU."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from moe_fused.accuracy.comparison import Finding, check_backend, copy_modules
from moe_fused.accuracy.custom_router import RouterFunction, check_custom_router
from moe_fused.balancer import BiasBalancer, QuantileBalancer
from moe_fused.benchmark import timing
from moe_fused.router import RouterSettings
from moe_fused.routing.api import route
from moe_fused.state.tracking import track


class RouteArguments(RouterSettings, total=False):
    """Every keyword argument of `route`."""

    mask: Tensor | None
    leaves: Tensor | None
    indices: Tensor | None


@dataclasses.dataclass(frozen=True)
class RouterReport:
    """The result of `compare_router`. Printing it shows every field.

    Attributes:
        findings: the `name`, `error`, `allowed` error and `passed` flag of each compared quantity.
        causes: the likely cause of a mismatch, where one can be inferred.
        times_us: on a GPU, maps "fused", "eager" and "compiled" to the `device` and `wall` time of a forward and a
            backward pass, in microseconds. None on other devices.
        timing_errors: the error message of each variant that could not run, and so is missing from `times_us`.
    """

    findings: list[Finding]
    causes: list[str]
    times_us: dict[str, timing.Times] | None
    timing_errors: dict[str, str]

    @property
    def matches(self) -> bool:
        """Whether the selection, the weights, the loss and their gradients are all within tolerance."""
        return all(finding.passed for finding in self.findings)

    def __str__(self) -> str:
        lines = [f"The router {'matches' if self.matches else 'does NOT match'} route."]
        lines += [f"  {finding}" for finding in self.findings]
        lines += [f"Cause: {cause}." for cause in self.causes]
        if self.times_us is None:
            return "\n".join([*lines, "Times: not measured, as they need logits on a GPU."])
        return "\n".join(
            [*lines, "Times: forward and backward", *timing.format_times(self.times_us, self.timing_errors)]
        )


@torch.inference_mode(False)
@torch.enable_grad()
def compare_router(
    router: RouterFunction, logits: Tensor, top_k: int, **options: Unpack[RouteArguments]
) -> RouterReport:
    """Check whether `route(logits, top_k, **options)` computes what `router(logits)` does, and time both on a GPU.

    Args:
        router: maps logits to `(weights, indices)`, both `[..., top_k]` in any order, optionally followed by a scalar
            auxiliary loss. It is called once for the check, on logits upcast to fp32, and repeatedly for the times.
        logits: `[..., E]` in fp16, bf16 or fp32, without NaN or +inf.
        top_k: the number of experts per token.
        **options: the other arguments of `route`. Modules are copied, so their state does not change.

    Returns:
        A `RouterReport`. A mismatch is reported there, and does not raise.
    """
    if not callable(router):
        raise TypeError(f"router must be a function of the logits, got {type(router).__name__}")
    with torch.no_grad():
        route(logits, top_k, **copy_modules(options))  # validates the arguments
    if not logits.numel() or not (logits < torch.inf).all():
        raise ValueError(f"logits must have at least one token, and no NaN or +inf; got shape {list(logits.shape)}")
    logits = logits.detach().clone()  # also converts an inference tensor

    findings, causes = check_custom_router(router, logits, top_k, _build_check_settings(options))
    backend_findings = check_backend(logits, top_k, _build_check_settings(options), options.get("backend", "auto"))
    findings += [each._replace(name=f"route's own {each.name}") for each in backend_findings if not each.passed]
    times_us, timing_errors = _measure_times(router, logits, top_k, options) if logits.is_cuda else (None, {})
    return RouterReport(findings, causes, times_us, timing_errors)


def _build_check_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `options` with which the reference can replay a selection in float64."""
    settings = copy_modules({name: x for name, x in options.items() if name not in ("backend", "weights_dtype")})
    if isinstance(balancer := settings.get("bias"), QuantileBalancer):  # it rejects `indices`
        settings["bias"] = BiasBalancer(balancer.num_experts).to(balancer.bias.device).train(balancer.training)
        settings["bias"].bias.copy_(balancer.bias)
    return settings


def _measure_times(
    router: RouterFunction, logits: Tensor, top_k: int, options: Mapping[str, Any]
) -> tuple[dict[str, timing.Times], dict[str, str]]:
    with timing.use_side_stream(logits.device):
        settings, logits = copy_modules(options), logits.detach().requires_grad_()
        for module in settings.get("takagi"), settings.get("bias"):
            if isinstance(module, nn.Module):
                track(module)

        def run_fused(logits: Tensor) -> tuple[Tensor, Tensor]:
            routing = route(logits, top_k, **settings)
            return routing.weights, routing.aux_loss

        def run_router(logits: Tensor) -> Sequence[Tensor | None]:
            return router(logits)

        # Dynamo caches by code object, and runs a function eagerly once it has been compiled 8 times. A new code
        # object keeps a sweep over shapes from reporting eager times as "compiled".
        run_router.__code__ = run_router.__code__.replace()
        functions = {"fused": run_fused, "eager": router, "compiled": torch.compile(run_router, dynamic=False)}
        calls = {name: timing.build_training_call(function, logits) for name, function in functions.items()}
        return timing.measure_times(calls)
