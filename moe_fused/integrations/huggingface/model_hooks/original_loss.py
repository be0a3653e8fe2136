"""Disables the original balance loss where `balance_weight` replaces it.

Its coefficient is 0 only while the model runs, so a saved config, or a model built from it, has the real value.
"""

from transformers import PreTrainedModel

from moe_fused.integrations.huggingface.model_hooks.install import get_head_stacks

COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")


def install_coefficient_hooks(head: PreTrainedModel) -> None:
    """The hooks query the routers at each call, since a later swap or `to_stock` may get only the inner model."""
    if "moe_fused_coefficients" not in vars(head) and _get_replaced_coefficients(head) and head.can_generate():
        vars(head)["moe_fused_coefficients"] = {}
        head.register_forward_pre_hook(zero_coefficients)
        head.register_forward_hook(restore_coefficients, always_call=True)


def _get_replaced_coefficients(head: PreTrainedModel) -> dict[str, float]:
    routers = [router for stack in get_head_stacks(head) for router in stack.routers]
    if not any(getattr(router, "replaces_original_loss", False) for router in routers):
        return {}
    return {name: getattr(_get_owner(head), name) for name in COEFFICIENTS if hasattr(_get_owner(head), name)}


def _get_owner(head: PreTrainedModel) -> object:
    """Most heads copy the coefficient when they are built. Those with a vision tower read it from `text_config`."""
    return head if any(name in vars(head) for name in COEFFICIENTS) else getattr(head.config, "text_config", head)


def zero_coefficients(head: PreTrainedModel, args: tuple) -> None:
    head.moe_fused_coefficients = coefficients = _get_replaced_coefficients(head)  # type: ignore[assignment]
    for name in coefficients:
        setattr(_get_owner(head), name, 0.0)


def restore_coefficients(head: PreTrainedModel, args: tuple, output: object) -> None:
    for name, value in head.moe_fused_coefficients.items():  # type: ignore[operator,union-attr]
        setattr(_get_owner(head), name, value)
