"""Hooks on a stack of layers, which pass each forward pass's context to its routers and collect their results."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from moe_fused.integrations.huggingface.models.discovery import check_routers_see_every_token
from moe_fused.integrations.huggingface.models.registry import find_family
from moe_fused.integrations.huggingface.models.types import ModelInputs
from moe_fused.integrations.huggingface.routers.deferred_stats import DeferredStats
from moe_fused.integrations.huggingface.routers.forward_context import ForwardContext, ForwardResult, LayerStats
from moe_fused.integrations.huggingface.routers.padding import compute_token_mask
from moe_fused.integrations.huggingface.routers.swapped_router import SwappedRouter


class RouterStack:
    """The routers of one backbone, which is the innermost `PreTrainedModel` that contains them."""

    def __init__(self, routers: list[SwappedRouter]) -> None:
        self.routers = routers  # as of the latest pass, with PEFT's copies
        self.paths = list(dict.fromkeys(router.path for router in routers))  # a copy has the path of its original
        self.latest: ForwardResult | None = None
        self.latest_with_gradient: ForwardResult | None = None
        self._deferred: DeferredStats | None = None  # instead of `latest`, after a plain swap
        self.outer_inputs: ModelInputs = {}  # inputs that the head or the trainer does not pass to the backbone
        self._context: ForwardContext | None = None
        # Set for the duration of a `with` block, or of a trainer's step:
        self.recorders: list[Callable[[ForwardResult], None]] = []
        self.replayed: Tensor | None = None  # [batch, tokens, layers, k]
        self.replay_has_gaps = False
        self.trainer_listener: Callable[[ForwardResult], None] | None = None
        self.adds_to_output_loss = True

    def __reduce__(self) -> tuple[object, ...]:
        return RouterStack, ([],), {"routers": self.routers, "paths": self.paths}  # a graph cannot be copied

    def clear_results(self) -> None:
        """A pass without a gradient, such as a reference model's, keeps the result that awaits its backward pass."""
        self.latest = self._deferred = None
        if torch.is_grad_enabled() or self.get_undifferentiated_result() is None:
            self.latest_with_gradient = None

    def get_undifferentiated_result(self) -> ForwardResult | None:
        result = self.latest_with_gradient
        return None if result is None or result.context.is_differentiated else result

    def get_stats(self) -> dict[str, LayerStats]:
        if self._deferred is not None:
            return self._deferred.compute_stats()
        return {} if self.latest is None else self.latest.stats

    def begin(self, backbone: PreTrainedModel, args: tuple, kwargs: ModelInputs) -> tuple[tuple, ModelInputs]:
        """The backbone's forward pre-hook."""
        self.clear_results()
        self._stop_keeping_logits()  # in case the previous pass raised
        self._context = self._create_context(backbone, bind_inputs(backbone, args, kwargs) | self.outer_inputs)
        for router in self.routers:
            router.current, router.calls = self._context, []
        return args, {name: value for name, value in kwargs.items() if name != "router_mask"}

    def _stop_keeping_logits(self) -> None:
        for router in self.routers:
            router.unmeasured = None

    def _create_context(self, backbone: PreTrainedModel, inputs: ModelInputs) -> ForwardContext | None:
        """Return None if the routers only need to select experts in this pass."""
        cache = find_cache(inputs)
        candidates = inputs.get("input_ids"), inputs.get("inputs_embeds"), *inputs.values()  # as in a vision tower
        tokens = next((value for value in candidates if isinstance(value, Tensor) and value.dim() > 1), None)
        if tokens is None:  # the model reports what is wrong with such a call
            return None
        labels = inputs.get("labels")
        has_labels = labels is not None and (labels.dim() < 2 or labels.shape[1] == tokens.shape[1])
        is_generating = cache is not None and not torch.is_grad_enabled() and not has_labels
        if is_generating:
            self.latest_with_gradient = None
        if not (is_generating and tokens.shape[1] == 1):  # a decoding step follows a prefill, which has been checked
            check_routers_are_present(backbone)
        has_trainer = self.trainer_listener is not None
        records_or_replays = bool(self.recorders) or self.replayed is not None
        is_plain = all(router.is_plain for router in self.routers)
        computes_stats = not is_generating and (has_trainer or records_or_replays or not is_plain)
        needs_context = computes_stats or records_or_replays
        if not needs_context and (cache is not None or torch.compiler.is_compiling()):
            return None

        modules = list(backbone.modules())
        self.routers = [module for module in modules if isinstance(module, SwappedRouter) and module.path in self.paths]
        shape, pad_token_id = tuple(tokens.shape[:2]), getattr(backbone.config, "pad_token_id", None)
        if not needs_context:
            self._deferred = DeferredStats(self.routers, inputs, shape, pad_token_id)
            return None

        check_routers_see_every_token(inputs)
        context = ForwardContext(tokens.shape[0], backbone.training, computes_stats)
        if computes_stats:
            context.token_mask = compute_token_mask(inputs, shape, cache, pad_token_id)
        if records_or_replays:
            self._configure_replay(context, cache)
        context.needs_restoring = records_or_replays or any(router.has_loss for router in self.routers)
        if context.has_gradient and not (has_trainer or context.needs_restoring):
            # A compiled checkpoint allows no side effect, so keep one graph and drop the unrequested statistics.
            is_checkpointed = any(vars(module).get("gradient_checkpointing") for module in modules)
            context.keeps_compiled_calls = not (is_checkpointed and backbone.training)
        return context

    @torch.compiler.disable
    def _configure_replay(self, context: ForwardContext, cache: Cache | None) -> None:
        context.is_recorded = bool(self.recorders)
        context.cache_length = 0 if cache is None else int(cache.get_seq_length())
        if self.replayed is None:
            return
        if len(self.replayed) != context.batch_size:
            raise ValueError(
                f"the replayed indices must have a row for each of the batch's {context.batch_size} sequences, got "
                f"{len(self.replayed)}. Pass each micro-batch's own rows to replay_routing"
            )
        context.replayed = dict(zip(self.paths, self.replayed.unbind(2), strict=True))
        context.replay_has_gaps = self.replay_has_gaps

    def end(self, backbone: PreTrainedModel, args: tuple, output: tuple) -> None:
        """The backbone's forward hook."""
        context, self._context = self._context, None
        self._stop_keeping_logits()
        if context is None:
            return
        context.is_open = False
        hidden = output[0]
        result = ForwardResult(context, {router.path: router.calls for router in self.routers if router.calls}, hidden)
        if _must_restore(context):
            # A reentrant checkpoint that wraps a layer hides the layer's output from the graph.
            routers = [router for router in self.routers if router.path not in context.restored_paths]
            _restore_context_in_backward(routers, context, hidden)
        for router in self.routers:
            router.current, router.calls = None, []
        for recorder in self.recorders:
            recorder(result)
        if not context.computes_stats:
            return
        self.latest = result
        if context.has_gradient:
            self.latest_with_gradient = result
        if self.trainer_listener is not None:
            self.trainer_listener(result)


def check_routers_are_present(model: PreTrainedModel) -> None:
    """Raise if `model.config.moe_fused` describes routers that `model` has lost or never had. Layers may be removed."""
    if getattr(model.config, "moe_fused", None) is None:
        return
    for name, module in model.named_modules():
        needs_router = module is model or "moe_fused_has_router" in vars(module)
        is_missing = needs_router and not any(isinstance(child, SwappedRouter) for child in module.modules())
        if is_missing or find_family(type(module)) is not None:
            raise RuntimeError(
                f"config.moe_fused has settings for swapped routers, but {name or type(model).__name__} has none, so "
                "their projection, bias and losses do not apply. If the model was built from a swapped model's config, "
                "call to_stock(model). If an engine replaced the MoE blocks, as DeepSpeed's AutoEP does, disable that "
                "or call to_stock(model) before it"
            )


def bind_inputs(module: nn.Module, args: tuple, kwargs: ModelInputs) -> ModelInputs:
    """Return the arguments of a call of `module` by name, without those that are None."""
    names = list(inspect.signature(type(module).forward).parameters)[1:] if len(args) > 1 else ["input_ids"]
    return {name: value for name, value in [*zip(names, args, strict=False), *kwargs.items()] if value is not None}


def find_cache(inputs: ModelInputs) -> Cache | None:
    """The argument's name depends on the model and on the release of transformers."""
    return next((value for value in inputs.values() if isinstance(value, Cache)), None)


def hook_layer_output(layer: nn.Module, args: tuple, output: Tensor | tuple) -> None:
    """The forward hook of each layer that contains a router."""
    if not torch.is_grad_enabled():
        return
    routers = [module for module in layer.modules() if isinstance(module, SwappedRouter)]
    if routers and (context := routers[0].current) is not None and _must_restore(context):
        _restore_context_in_backward(routers, context, output)


def _must_restore(context: ForwardContext) -> bool:
    """A checkpoint inside a compiled graph has the token mask among its inputs, and needs nothing from Python."""
    return context.has_gradient and (context.needs_restoring or not torch.compiler.is_compiling())


@torch.compiler.disable
def _restore_context_in_backward(routers: list[SwappedRouter], context: ForwardContext, output: Tensor | tuple) -> None:
    """Other passes may run before this one is recomputed, so a gradient hook on `output` restores its context."""
    for tensor in output if isinstance(output, tuple) else (output,):
        if routers and isinstance(tensor, Tensor) and tensor.requires_grad:
            tensor.register_hook(partial(_set_context, routers, context))
            context.restored_paths.update(router.path for router in routers)


def _set_context(routers: Iterable[SwappedRouter], context: ForwardContext, gradient: Tensor) -> None:
    for router in routers:
        router.current = context
