"""The forward pass that replaces every family's, with the original router's arguments and return values."""

from types import SimpleNamespace
from typing import ClassVar

import torch
from torch import Tensor, nn

from moe_fused.integrations.huggingface.models.accessors import apply_gate, get_route_settings
from moe_fused.integrations.huggingface.models.output_formats import ComputedValues, GraniteFormat
from moe_fused.integrations.huggingface.models.registry import ROUTERS, Family
from moe_fused.integrations.huggingface.models.types import RouterOutputs, RouteSettings


class FusedForward(nn.Module):
    """Mixed into an original router's class. A subclass implements `select_experts`.

    A member here or in a subclass shadows the original router's submodule of that name, such as `gate` or `norm`.
    """

    original_class: ClassVar[type]
    family: ClassVar[Family]
    indices_first: ClassVar[bool]

    def select_experts(self, logits: Tensor, settings: RouteSettings, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the `[T, k]` weights, in `dtype`, and indices. `settings` is a new dictionary, and may be modified."""
        raise NotImplementedError

    def forward(self, hidden_states: Tensor, *args: Tensor, **kwargs: Tensor) -> RouterOutputs:
        gate_input, logits = apply_gate(self, hidden_states, *args, **kwargs)
        settings = get_route_settings(self, hidden_states, *args, **kwargs)
        return self.route_logits(logits, hidden_states.dtype, settings, gate_input)

    def route_logits(
        self,
        logits: Tensor,
        input_dtype: torch.dtype,
        settings: RouteSettings | None = None,
        gate_input: Tensor | None = None,
    ) -> RouterOutputs:
        """Run the part of the forward pass that follows the gate."""
        family = self.family
        dtype = {"logits": logits.dtype, "input": input_dtype, "fp32": torch.float32}[family.weights_like]
        weights, indices = self.select_experts(logits, settings or get_route_settings(self), dtype)
        returned_logits = logits.float() if family.fp32_logits else logits
        return family.output_format.pack_outputs(self, ComputedValues(gate_input, returned_logits, weights, indices))


def get_class_variables(original_class: type[nn.Module]) -> dict[str, object]:
    """Return the class variables of a `FusedForward` for `original_class`."""
    family = ROUTERS[original_class.__module__, original_class.__name__]
    indices_first = isinstance(family.output_format, GraniteFormat) and _has_indices_first(original_class)
    return {"original_class": original_class, "family": family, "indices_first": indices_first}


def _has_indices_first(original_class: type[nn.Module]) -> bool:
    router = SimpleNamespace(weight=torch.zeros(2, 1, device="cpu"), top_k=1)
    return not original_class.forward(router, router.weight)[0].is_floating_point()
