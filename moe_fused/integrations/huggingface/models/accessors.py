"""Reads a transformers router, swapped or not: its sizes, its logits, its `route` settings and its selection.

Where a function takes `*args` and `**kwargs`, they are the arguments of a router call, as a forward hook gets them.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter

from torch import Tensor, nn

from moe_fused.integrations.huggingface.models.registry import Family, find_family
from moe_fused.integrations.huggingface.models.types import RouterOutputs, RouteSettings


def get_original_class(instance: object) -> type:
    """Return the class that a router or a config had before any swap."""
    return getattr(type(instance), "original_class", type(instance))


def get_router_family(router: nn.Module) -> Family:
    family = getattr(type(router), "family", None) or find_family(type(router))
    if family is None:
        raise TypeError(f"router must be a transformers router listed in docs/models.md, got a {type(router).__name__}")
    return family


def get_gate_weight(router: nn.Module) -> Tensor:
    """Return the `[E, width]` matrix that produces the logits."""
    return attrgetter(get_router_family(router).weight_name)(router)


def get_num_experts(router: nn.Module) -> int:
    """Return the number of logits per token."""
    return attrgetter(get_router_family(router).num_experts_name)(router)


def _get_second_argument(family: Family, args: Sequence[Tensor], kwargs: Mapping[str, Tensor]) -> Tensor | None:
    return args[1] if len(args) > 1 else kwargs.get(family.argument_name or "")


def apply_gate(router: nn.Module, *args: Tensor, **kwargs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gate input and the `[T, E]` logits."""
    family, hidden_states = get_router_family(router), args[0] if args else kwargs["hidden_states"]
    gate_input = family.prepare_input(router, hidden_states, _get_second_argument(family, args, kwargs))
    return gate_input, family.apply_gate(router, gate_input if gate_input.dim() == 2 else gate_input.flatten(0, -2))


def compute_router_logits(router: nn.Module, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Return the `[T, E]` logits, as the original router computes them."""
    return apply_gate(router, *args, **kwargs)[1]


def get_route_settings(router: nn.Module, *args: Tensor, **kwargs: Tensor) -> RouteSettings:
    """Return the settings with which `route(logits, **settings)` selects the same experts as the original router.

    Some blocks own the bias and pass it to their router. It is included only if the call's arguments are given.
    """
    family = get_router_family(router)
    settings = family.read_settings(router)
    if "top_k" not in settings:
        settings["top_k"] = router.top_k
    if family.argument_is_bias and getattr(router, "use_expert_bias", True):
        settings["bias"] = _get_second_argument(family, args, kwargs)
    return settings


def unpack_selection(router: nn.Module, outputs: RouterOutputs) -> tuple[Tensor, Tensor]:
    """Return the weights and the indices in a router's `outputs`: both `[T, k]`, in unspecified order."""
    unpacked = get_router_family(router).output_format.unpack_outputs(router, outputs)
    return unpacked.weights, unpacked.indices
