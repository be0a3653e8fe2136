"""Megatron's auxiliary losses, computed in the pass that selects the experts.

A *fused* loss is computed entirely by the kernels. For a *delegated* loss the kernels sum the scores and the counts,
and Megatron's own method reduces those over its process groups and scales the result.
"""

from typing import Any, Self

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor
from torch.autograd.function import FunctionCtx

from moe_fused.integrations.aux_losses import get_unweighted_losses
from moe_fused.integrations.megatron.config import BALANCE_LOSSES, disable_transformer_engine
from moe_fused.routing.config import get_default_balance_weight
from moe_fused.types import FrameworkRouting

METRIC_NAMES = {"aux_loss": "load_balancing_loss", "seq_aux_loss": "seq_load_balancing_loss"}


class MegatronLosses:
    """The losses of one call of a router. The sequences are interleaved: token t is in sequence `t % num_sequences`."""

    def __init__(
        self, router: TopKRouter, num_sequences: int, padding: Tensor | None, packed_seq_params: PackedSeqParams | None
    ) -> None:
        self.router, self.num_sequences, self.padding = router, num_sequences, padding
        self.packed_seq_params = packed_seq_params
        self.route_arguments: dict[str, Any] = {}  # for `route_for_framework`
        self.fused: dict[str, str] = {}  # maps a field of `Stats` to its name in Megatron's metrics
        self.delegated: list[str] = []  # members of BALANCE_LOSSES
        if router.training and torch.is_grad_enabled():
            self._assign_losses()

    def _assign_losses(self) -> None:
        """Assigns each enabled loss to `fused` or `delegated`, and fills `route_arguments`."""
        router, arguments, group = self.router, self.route_arguments, self.router.tp_cp_group
        is_single_rank = group.size() == 1
        # With dynamic context parallelism each packed batch has its own process group.
        is_dynamic = self.packed_seq_params is not None and self.packed_seq_params.local_cp_size is not None
        if not router.is_hash_layer:
            self.delegated = [loss_type for loss_type in BALANCE_LOSSES if router.get_aux_loss_coeff(loss_type)]
        if router.takagi is not None:
            # The Takagi loss collapses the experts unless something balances the load. Megatron's default is nothing.
            has_bias = router.expert_bias is not None or router.qb_beta is not None
            is_balanced = bool(self.delegated) or has_bias or router.is_hash_layer
            arguments["balance_weight"] = 0.0 if is_balanced else get_default_balance_weight(router.takagi, False)
        # Across ranks, Megatron scales a per-token loss by a token count that depends on the loss and on the padding.
        if self.delegated and not is_dynamic and (is_single_rank or not router.calculate_per_token_loss):
            # The kernels compute one balance loss. Delegating a loss over several sequences would cost the most.
            is_interleaved = "seq_aux_loss" in self.delegated and self.num_sequences > 1
            loss_type = "seq_aux_loss" if is_interleaved else self.delegated[0]
            if loss_type in METRIC_NAMES:
                self.delegated.remove(loss_type)
                arguments["balance_weight"] = router.get_aux_loss_coeff(loss_type)
                arguments["interleaved_sequences"] = self.num_sequences if is_interleaved else 1
                self.fused["balance"] = METRIC_NAMES[loss_type]
        # Megatron's z-loss is not reduced over ranks, and a repeated MTP layer scales it unlike the other losses.
        if router.config.moe_z_loss_coeff and is_single_rank and not router.config.mtp_num_layers:
            arguments["z_weight"], self.fused["z"] = router.config.moe_z_loss_coeff, "z_loss"
        if router.takagi is not None:
            arguments["takagi"], self.fused["takagi"] = router.takagi, "takagi_loss"
        if self.fused and not is_single_rank:
            arguments["loss_group"] = group
        arguments["count_plain"] = True  # Megatron's balance losses count a top-k that ignores bias, groups and replay
        if "seq_aux_loss" in self.delegated and self.num_sequences > 1:
            arguments.update(return_probs=True, return_loss_map=True)
        elif self.delegated:
            arguments["return_sums"] = True

    def attach_losses(self, weights: Tensor, routing: FrameworkRouting) -> Tensor:
        """Logs the losses, and returns `weights` with a backward pass that also backpropagates them."""
        if self.fused:
            weights = self._attach_fused(weights, routing)
        if self.delegated:
            with disable_transformer_engine(self.router):
                weights = self._attach_delegated(weights, routing)
        return weights

    def _attach_fused(self, weights: Tensor, routing: FrameworkRouting) -> Tensor:
        router, config, group = self.router, self.router.config, self.router.tp_cp_group
        num_ranks = group.size()  # Megatron sums the loss over these ranks, and each already has the whole value
        if num_ranks == 1 and not (router.calculate_per_token_loss or router.is_mtp_layer):
            # No scale applies, and Megatron's method would spend three launches on multiplying by 1.
            tracker, num_layers = get_moe_metrics_tracker(), config.num_layers + (config.mtp_num_layers or 0)
            for field, name in self.fused.items():
                tracker.record(name, getattr(routing.stats, field), router.layer_number, num_layers, reduce_group=group)
            return _AttachLoss.apply(weights, routing.aux_loss)
        token_count = (~self.padding).sum() if self.padding is not None and router.calculate_per_token_loss else None
        for field, value in get_unweighted_losses(routing, list(self.fused)).items():
            rank_value = value / num_ranks if num_ranks > 1 else value
            weights = router.attach_and_log_load_balancing_loss(
                weights, 1.0, rank_value, self.fused[field], group, valid_token_count=token_count
            )
        return weights

    def _attach_delegated(self, weights: Tensor, routing: FrameworkRouting) -> Tensor:
        router, num_tokens, is_padded = self.router, len(weights), self.padding is not None
        scores: Tensor | _ColumnSums
        loss_map: Tensor | _ColumnSums | None
        if routing.probs is None:
            assert routing.prob_sums is not None and routing.loss_counts is not None
            scores, loss_map = _ColumnSums(num_tokens, routing.prob_sums), _ColumnSums(num_tokens, routing.loss_counts)
        else:
            scores = routing.probs if self.padding is None else routing.probs.masked_fill(self.padding[:, None], 0)
            loss_map = routing.loss_map
        options = {"with_padding_mask": is_padded, "packed_seq_params": self.packed_seq_params}
        if "aux_loss" in self.delegated:
            weights = router._apply_aux_loss(weights, scores, loss_map, **options)
        if "seq_aux_loss" in self.delegated:
            shape = num_tokens // self.num_sequences, self.num_sequences
            weights = router._apply_seq_aux_loss(weights, scores, loss_map, *shape, **options)
        return router._apply_global_aux_loss(weights, scores, loss_map, with_padding_mask=is_padded)


class _ColumnSums:
    """A proxy for a `[num_tokens, E]` tensor that stores only its column sums, which are all that Megatron reads."""

    def __init__(self, num_tokens: int, sums: Tensor) -> None:
        self.shape, self.sums = (num_tokens, len(sums)), sums

    def sum(self, dim: int | None = None) -> Tensor:
        if dim is None:
            return self.sums.sum()
        assert dim == 0
        return self.sums

    def reshape(self, length: int, _width: int) -> Self:
        assert length == self.shape[0]  # there is one sequence
        return self


class _AttachLoss(torch.autograd.Function):
    """Like `MoEAuxLossAutoScaler`, but returns the loss scale itself as the loss's gradient, with no kernel launch."""

    @staticmethod
    def forward(ctx: FunctionCtx, weights: Tensor, loss: Tensor) -> Tensor:
        return weights

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, Tensor]:
        if MoEAuxLossAutoScaler.main_loss_backward_scale is None:  # Megatron's default, outside its schedules
            MoEAuxLossAutoScaler.set_loss_scale(torch.ones(1, device=grad.device))
        return grad, MoEAuxLossAutoScaler.main_loss_backward_scale.reshape(())
