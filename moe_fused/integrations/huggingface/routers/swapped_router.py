"""The swapped router: selects the experts, with the methods and the losses that are enabled."""

import functools
from collections.abc import Callable
from typing import Any, Self, SupportsIndex

import torch
from torch import Tensor, nn

from moe_fused.balancer import Balancer
from moe_fused.fisher import FisherRao
from moe_fused.integrations.huggingface.models.cloning import create_instance
from moe_fused.integrations.huggingface.models.forward import FusedForward, get_class_variables
from moe_fused.integrations.huggingface.models.types import RouterOutputs, RouteSettings
from moe_fused.integrations.huggingface.routers.added_bias import combine_biases
from moe_fused.integrations.huggingface.routers.forward_context import (
    ForwardContext,
    LayerStats,
    RouterCall,
    attach_in_graph,
    attach_loss,
)
from moe_fused.integrations.huggingface.routers.options import SwapOptions
from moe_fused.routing.api import route, select_experts
from moe_fused.state.process_groups import deserialize_group, serialize_group
from moe_fused.takagi import Takagi
from moe_fused.types import Backend, Routing

BIAS_BUFFER = "e_score_correction_bias"
PER_TOKEN = ("mask", "indices")


class SwappedRouter(FusedForward):
    """Mixed into an original router's class, which keeps its parameters, their names and its hooks."""

    path: str  # its name when it was first swapped. A copy that PEFT makes has the same path
    backend: Backend
    fisher: FisherRao | None
    takagi: Takagi | None
    balancer: Balancer | None
    losses: RouteSettings  # as in `SwapOptions`, like the next two
    has_loss: bool
    is_plain: bool
    has_unsaved_routing: bool = False  # its projection or bias differs from that of the checkpoint that it came from
    has_hooks: bool = False  # it belongs to a `RouterStack`. torch.compile guards on this, but not on new hooks
    # Set during a forward pass of the model, and while a checkpoint recomputes one:
    current: ForwardContext | None = None
    calls: list[RouterCall]
    unmeasured: list[tuple[Tensor, RouteSettings]] | None = None  # a plain swap's logits, for `DeferredStats`
    _to_attach: tuple[ForwardContext, Tensor, Tensor] | None = None  # arguments of `attach_loss`, for `__call__`

    def get_options(self) -> SwapOptions:
        return SwapOptions(self.losses, self.fisher, self.takagi, self.balancer, self.backend)

    @property
    def replaces_original_loss(self) -> bool:
        return "balance_weight" in self.losses

    @property
    def has_added_bias(self) -> bool:
        """Whether the balancer's bias is a tensor that the original model lacks."""
        return self.balancer is not None and BIAS_BUFFER not in self._buffers

    @property
    def differs_from_original(self) -> bool:
        return self.fisher is not None or self.has_added_bias

    @property
    def needs_load_guard(self) -> bool:
        """Whether transformers' own loader would build a model that selects other experts."""
        return self.differs_from_original or (self.balancer is not None and self.family.rounds_bias)

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> RouterOutputs:
        """Attach the loss to the outputs after the forward hooks, since a hook may replace the weights."""
        if self._forward_hooks and self._is_compiling_balancer_only():
            returned: list[RouterOutputs] = []  # not an attribute, since a compiled checkpoint allows no side effect
            outputs = super().__call__(*args, before_hooks=lambda value: returned.append(value), **kwargs)
            return attach_in_graph(returned[0], outputs)
        outputs = super().__call__(*args, **kwargs)
        if self._to_attach is None:
            return outputs
        (context, weights, loss), self._to_attach = self._to_attach, None
        return attach_loss(self, context, weights, loss, outputs)

    def _is_compiling_balancer_only(self) -> bool:
        has_balancer_only = self.balancer is not None and not self.has_loss
        return has_balancer_only and torch.compiler.is_compiling() and torch.is_grad_enabled()

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, *args: Tensor, before_hooks: Callable | None = None, **kwargs: Tensor
    ) -> RouterOutputs:
        outputs = super().forward(hidden_states, *args, **kwargs)
        if before_hooks is not None:
            before_hooks(outputs)
        return outputs

    def select_experts(self, logits: Tensor, settings: RouteSettings, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        settings |= {"backend": self.backend, "fisher": self.fisher}
        if self.balancer is not None:
            self.share_bias()
            settings["bias"] = combine_biases(settings.get("bias") if self.has_added_bias else None, self.balancer)
        context = self.current if self.has_hooks else None
        if context is not None and (context.is_open or torch.is_grad_enabled()):
            routing = self._route_in_context(context, logits, settings)
        elif self.has_loss and self.training and torch.is_grad_enabled():
            raise RuntimeError(
                f"{self.path} is training outside a call of the model that was swapped, so its auxiliary loss "
                "would be lost. Call the model, not its layers or its `forward`; nn.DataParallel is not supported"
            )
        elif self.balancer is not None and torch.is_grad_enabled():
            routing = route(logits, **settings)
        else:
            if not torch.compiler.is_compiling() and (deferred_calls := self.unmeasured) is not None:
                deferred_calls.append((logits.detach(), settings))
            return _select_without_counting(logits, settings, dtype)
        return routing.weights.to(dtype), routing.indices

    def _route_in_context(self, context: ForwardContext, logits: Tensor, settings: RouteSettings) -> Routing:
        if context.replayed:
            experts, has_gaps = context.get_replayed_experts(self.path, logits)
            if has_gaps:
                with torch.no_grad():
                    _, selected = _select_without_counting(logits, settings, torch.float32)
                experts = torch.where((experts < 0).any(1, keepdim=True), selected, experts)
            settings["indices"] = experts
        if context.computes_stats:
            settings |= self.losses | {"takagi": self.takagi, "mask": context.get_mask(logits), "return_stats": True}
            if not (context.training and context.has_gradient):  # other passes need not run on every rank
                settings["loss_group"] = None
        by_sequence = settings.get("balance_scope") == "sequence"
        routing = _route_sequences(logits, context.batch_size, settings) if by_sequence else route(logits, **settings)

        is_compiling = torch.compiler.is_compiling()
        if not is_compiling:
            context.needs_restoring = True
        if context.is_open and (context.keeps_compiled_calls or not is_compiling):
            stats = None if routing.stats is None else LayerStats(routing.stats, routing.counts)
            indices = routing.indices if context.is_recorded else None
            self.calls.append(RouterCall(indices, stats, routing.aux_loss.detach() if self.has_loss else None))
        if torch.is_grad_enabled() and (self.has_loss or not is_compiling):
            self._to_attach = context, routing.weights, routing.aux_loss
        return routing

    def _is_bias_unshared(self) -> bool:
        """Loaders and `.to` replace the buffers by new tensors."""
        if self.balancer is None or BIAS_BUFFER not in self._buffers:
            return False
        return self.balancer.bias is not self._buffers[BIAS_BUFFER]

    def share_bias(self) -> None:
        """Make the balancer update the model's own bias buffer, which keeps the checkpoint in the original format."""
        if self.balancer is not None and self._is_bias_unshared():
            self.balancer.register_buffer("bias", self._buffers[BIAS_BUFFER], persistent=False)
            self.balancer._restore_buffers()  # undoes a cast, and raises if a loader has rounded the bias

    def upcast_bias(self) -> None:
        """Convert a bias that the model or its checkpoint stores in 16 bits, where an update would round to 0."""
        if BIAS_BUFFER in self._buffers:
            with torch.inference_mode(False):
                self._buffers[BIAS_BUFFER] = self.get_buffer(BIAS_BUFFER).float()
            self.share_bias()

    def restore_bias(self) -> None:
        """Undo an engine's cast of the model's own bias, which this module saves and loads before the balancer runs."""
        if self.balancer is not None:
            self.share_bias()
            self.balancer._restore_buffers()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.is_plain:
            return super()._apply(fn, recurse)
        self.share_bias()
        super()._apply(fn, recurse)
        if recurse and self._is_bias_unshared():
            self._buffers[BIAS_BUFFER] = self.get_buffer("balancer.bias")  # which stayed in fp32
        return self

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        self.restore_bias()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        self.restore_bias()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if not self.is_plain and self.balancer is not None and prefix + BIAS_BUFFER in state_dict:
            self.upcast_bias()
            self.balancer._discard_pending()  # `state_dict` has no key of the balancer's that would trigger this

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return create_instance, (build_fused_class, self.original_class), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        losses = self.losses | {"loss_group": serialize_group(self.losses.get("loss_group"))}
        transient: dict[str, object] = {"current": None, "calls": [], "unmeasured": None, "_to_attach": None}
        return super().__getstate__() | {"losses": losses} | transient

    def __setstate__(self, state: dict[str, Any]) -> None:
        losses = state["losses"] | {"loss_group": deserialize_group("loss_group", state["losses"]["loss_group"])}
        super().__setstate__(state | {"losses": losses})


def _select_without_counting(logits: Tensor, settings: RouteSettings, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if hasattr(settings.get("bias"), "get_balancer_inputs"):
        settings = settings | {"bias": settings["bias"].get_balancer_inputs().bias}
    return select_experts(logits, weights_dtype=dtype, **settings)


def _route_sequences(logits: Tensor, batch_size: int, settings: RouteSettings) -> Routing:
    """Call `route` on `[T, E]` logits that are `batch_size` concatenated sequences."""
    shape = (batch_size, -1)
    per_token = {name: settings[name].unflatten(0, shape) for name in PER_TOKEN if settings.get(name) is not None}
    routing = route(logits.unflatten(0, shape), **settings | per_token)
    return routing._replace(weights=routing.weights.flatten(0, 1), indices=routing.indices.flatten(0, 1))


@functools.cache
def build_fused_class(original_class: type[nn.Module]) -> type[SwappedRouter]:
    members = get_class_variables(original_class) | {"__module__": __name__}
    return type(f"Fused{original_class.__name__}", (SwappedRouter, original_class), members)


def find_swapped_routers(model: nn.Module) -> dict[str, SwappedRouter]:
    return {name: module for name, module in model.named_modules() if isinstance(module, SwappedRouter)}


def list_distinct_routers(model: nn.Module) -> list[SwappedRouter]:
    """Return one swapped router for each path. Where PEFT has copied a router, that is the last copy."""
    return list({router.path: router for router in find_swapped_routers(model).values()}.values())
