"""Validates the router's options for the batch-invariant modes of Megatron and torchtitan."""

from typing import Any


def check_batch_invariant(
    mode_name: str, options: dict[str, Any], *, has_fisher: bool = False, has_bias: bool = False
) -> None:
    """Raises if a token's indices or weights under `route`'s `options` depend on a sum over all experts.

    The order of that sum depends on the batch size. `mode_name` is the framework's name for the mode.
    """
    is_softmax, groups = options["score"] == "softmax", options["groups"]
    causes = {
        "fisher": has_fisher,
        "softmax scores that are not normalized over the selected experts": is_softmax and not options["normalize"],
        "softmax scores and an expert bias": is_softmax and has_bias,
        "softmax scores and groups": is_softmax and groups is not None and groups.top > 1,
    }
    for cause, applies in causes.items():
        if applies:
            raise ValueError(f"{mode_name} must be off with {cause}: the last bits depend on the batch size")
