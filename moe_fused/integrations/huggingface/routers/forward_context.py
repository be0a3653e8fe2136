"""One forward pass of the model: what the routers need to know of it, and how their losses reach the gradient.

A reentrant checkpoint runs its layer without a graph, so a loss collected in the forward pass has no gradient. So:

1. `attach_loss` makes each router's loss an input of an autograd node on the router's outputs, which are in every
   graph that is differentiated.
2. The training loss receives a proxy with the value of the summed losses. Its backward pass only stores its gradient
   in the `ForwardContext`, which makes loss scaling and gradient accumulation correct without knowing of them.
3. The nodes of step 1 run later in the backward pass, and pass the stored gradient to the real losses.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from moe_fused.integrations.huggingface.models.types import RouterOutputs
from moe_fused.types import Stats

# The three ways in which the routers' loss is added to the training loss.
LossConsumer = Literal["output.loss", "aux_loss", "prepare_trainer"]


class LayerStats(NamedTuple):
    """One router's statistics in a forward pass."""

    stats: Stats
    counts: Tensor  # [E] int64, active tokens only


class RouterCall(NamedTuple):
    """The detached results of one router call."""

    indices: Tensor | None  # [T, k], if the pass is recorded
    stats: LayerStats | None
    loss: Tensor | None


class ForwardContext:
    """The routers' inputs for one forward pass, and for its recomputation by a checkpoint. It references no graph."""

    def __init__(self, batch_size: int, training: bool, computes_stats: bool) -> None:
        self.batch_size = batch_size
        self.training = training
        self.has_gradient = torch.is_grad_enabled()
        self.computes_stats = computes_stats  # and losses
        self.token_mask: Tensor | None = None  # [batch, tokens]
        self.cache_length = 0  # set only while recording or replaying
        self.is_recorded = False
        self.replayed: dict[str, Tensor] = {}  # by router path: [batch, recorded tokens, k]
        self.replay_has_gaps = False
        self.is_open = True  # afterwards, a router that runs in this context is being recomputed
        self.keeps_compiled_calls = True  # a router that is being compiled appends to its `calls`
        self.needs_restoring = False  # a recomputation may run the routers' Python code again
        self.restored_paths: set[str] = set()  # routers whose layer restores this context in the backward pass
        self.loss_gradients: dict[str, list[Tensor]] = {}  # by router path, one for each call
        self.is_differentiated = False
        # The loss's coefficient in a trainer's own loss, relative to the one that `prepare_trainer` gives it
        self.relative_coefficient: Tensor | None = None

    def get_mask(self, logits: Tensor) -> Tensor | None:
        """Return `route`'s `[T]` mask for `[T, E]` logits."""
        if self.token_mask is None:
            return None
        mask_length, length = self.token_mask.shape[1], logits.shape[0] // self.batch_size
        if length * self.token_mask.shape[0] != logits.shape[0] or length > mask_length:
            raise ValueError(
                f"attention_mask or router_mask must cover the {logits.shape[0]} tokens that reach the router, "
                f"got shape {list(self.token_mask.shape)}"
            )
        return self.token_mask[:, mask_length - length :].reshape(-1).to(logits.device)  # cached tokens come first

    @torch.compiler.disable
    def get_replayed_experts(self, path: str, logits: Tensor) -> tuple[Tensor, bool]:
        """Return the `[T, k]` experts to replay, with −1 where there is no record, and whether any may be −1."""
        length = logits.shape[0] // self.batch_size
        recorded = self.replayed[path][:, self.cache_length : self.cache_length + length].to(logits.device)
        missing_count = length - recorded.shape[1]
        experts = nn.functional.pad(recorded, (0, 0, 0, missing_count), value=-1).flatten(0, 1)
        return experts, self.replay_has_gaps or missing_count > 0


class ForwardResult:
    """The routers' results in a forward pass. It references that pass's graph, so no graph node may reference it."""

    def __init__(self, context: ForwardContext, calls: dict[str, list[RouterCall]], hidden: Tensor) -> None:
        self.context, self.calls = context, calls
        self.stats = {path: each[-1].stats for path, each in calls.items() if each[-1].stats is not None}
        self.consumers: set[LossConsumer] = set()
        losses = [call.loss for each in calls.values() for call in each if call.loss is not None]
        self.has_loss = bool(losses)
        self.loss = sum_losses(losses, hidden.device) if losses else hidden.new_zeros((), dtype=torch.float32)
        self._proxies = _create_loss_proxies(self, hidden) if losses else {}

    def get_loss_proxy(self, consumer: LossConsumer) -> Tensor:
        """Return the routers' summed loss, to add to the training loss."""
        self.consumers.add(consumer)
        return self._proxies.get(consumer, self.loss)


def sum_losses(losses: Sequence[Tensor], device: torch.device) -> Tensor:
    return torch.stack([loss.to(device) for loss in losses]).sum()


@torch.compiler.disable
def _create_loss_proxies(result: ForwardResult, hidden: Tensor) -> dict[LossConsumer, Tensor]:
    call_counts = {path: len(calls) for path, calls in result.calls.items()}
    proxies = _LossProxies.apply(hidden, result.loss, result.context, call_counts)
    return dict(zip(get_args(LossConsumer), proxies, strict=True))


class _LossProxies(torch.autograd.Function):
    """A copy of the loss per consumer. `hidden` is an input so that this backward pass precedes `_AttachLoss`'s."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, loss: Tensor, context: ForwardContext, call_counts: dict[str, int]
    ) -> tuple[Tensor, ...]:
        ctx.context, ctx.call_counts = context, call_counts
        ctx.set_materialize_grads(False)
        return tuple(loss.clone() for _ in get_args(LossConsumer))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        from_output, from_user, from_trainer = gradients
        if from_output is not None and from_user is not None:
            raise RuntimeError(
                "the routers' loss is in the loss being differentiated twice: `output.loss` already includes it, "
                "so do not add `aux_loss(model)` to that"
            )
        # A trainer adds the loss without knowing whether its `compute_loss` has, so its gradient is the last choice.
        gradient = next((gradient for gradient in gradients if gradient is not None), None)
        if gradient is not None:
            ctx.context.loss_gradients = {path: [gradient] * count for path, count in ctx.call_counts.items()}
            if from_trainer is not None and gradient is not from_trainer:
                ctx.context.relative_coefficient = gradient / from_trainer
        return None, None, None, None


@torch.compiler.disable
def attach_loss(
    router: nn.Module, context: ForwardContext, weights: Tensor, loss: Tensor, outputs: RouterOutputs
) -> RouterOutputs:
    """Return `outputs`, through which the backward pass now reaches `route`'s `weights` and `loss`."""
    floats = {index: output for index, output in enumerate(outputs) if _is_float_tensor(output)}
    attached = dict(zip(floats, _AttachLoss.apply(router, context, weights, loss, *floats.values()), strict=True))
    return tuple(attached.get(index, output) for index, output in enumerate(outputs))


def attach_in_graph(outputs_before_hooks: RouterOutputs, outputs: RouterOutputs) -> RouterOutputs:
    """`attach_loss` for a compiled router with no loss: add an empty sum of `outputs_before_hooks` to `outputs`."""
    zero = torch.stack([output[:0].sum().float() for output in outputs_before_hooks if _is_float_tensor(output)]).sum()
    return tuple(output + zero.to(output.dtype) if _is_float_tensor(output) else output for output in outputs)


def _is_float_tensor(output: object) -> bool:
    return isinstance(output, Tensor) and output.is_floating_point()


class _AttachLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, router: nn.Module, context: ForwardContext, weights: Tensor, loss: Tensor, *outputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.router, ctx.context, ctx.has_loss = router, context, router.has_loss
        ctx.shape, ctx.dtype, ctx.device = weights.shape, weights.dtype, weights.device
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.router.current = None
        ctx.context.is_differentiated = True
        loss_gradients = ctx.context.loss_gradients.get(ctx.router.path)
        if ctx.has_loss and not loss_gradients and ctx.context.training:
            raise RuntimeError(
                "the routers' auxiliary loss is not part of the loss being differentiated. With a trainer, call "
                "`moe_fused.integrations.huggingface.prepare_trainer(trainer)`. In your own loop, pass `labels` and "
                "use `output.loss`, or add `moe_fused.integrations.huggingface.aux_loss(model)` to your own loss"
            )
        if loss_gradients:
            return None, None, None, loss_gradients.pop().to(ctx.device), *gradients
        # `route` accumulates its state in its backward pass, which must run even if a hook has replaced `weights`.
        return None, None, torch.zeros(ctx.shape, dtype=ctx.dtype, device=ctx.device), None, *gradients
