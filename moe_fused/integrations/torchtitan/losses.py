"""torchtitan's auxiliary losses, computed in the pass that selects the experts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchtitan.distributed.spmd_types import spmd_mesh_size
from torchtitan.models.common.aux_loss import AuxLoss
from torchtitan.models.common.moe import BatchWiseLoadBalanceLoss, MicrobatchWiseLoadBalanceLoss, TokenChoiceTopKRouter

from moe_fused.integrations.aux_losses import get_unweighted_losses
from moe_fused.routing.config import get_default_balance_weight
from moe_fused.types import FrameworkRouting


class TakagiLoss(AuxLoss):
    """Scales the Takagi loss as torchtitan scales its own, and logs it as `takagi_loss/mean`."""

    @dataclass(kw_only=True, slots=True)
    class Config(AuxLoss.Config):
        coeff: float = 1.0  # `route` has applied the weight

    is_logged = False  # in this step

    def _reset_accumulators(self) -> None:
        super()._reset_accumulators()
        self.is_logged = True

    def inject(self, raw_sum: Tensor, *, carrier: Tensor, denominator: Tensor) -> Tensor:
        return super().inject(self._reduce_token_partials(raw_sum), carrier=carrier, denominator=denominator)


class TitanLosses:
    """The losses of one call of a router. The kernels compute the `fused` ones, and the inputs of a `delegated` one."""

    def __init__(self, router: TokenChoiceTopKRouter, has_bias: bool) -> None:
        takagi, balance = (router.gate.takagi, router.aux_loss) if router.training else (None, None)
        self.route_arguments: dict[str, Any] = {"takagi": takagi, "balance_weight": 0.0}  # for `route_for_framework`
        self.fused: dict[str, AuxLoss] = {} if takagi is None else {"takagi": router.takagi_loss}  # by `Stats` field
        self.delegated: AuxLoss | None = None
        is_whole_batch = spmd_mesh_size("cp") == spmd_mesh_size("tp") == 1
        if balance is None:
            if takagi is not None:
                self.route_arguments["balance_weight"] = get_default_balance_weight(takagi, has_bias)
        elif type(balance) is MicrobatchWiseLoadBalanceLoss and balance.coeff > 0 and is_whole_batch:
            self.route_arguments["balance_weight"], self.fused["balance"] = balance.coeff, balance
        else:
            needs_only_sums = type(balance) in (MicrobatchWiseLoadBalanceLoss, BatchWiseLoadBalanceLoss)
            self.route_arguments["return_sums" if needs_only_sums else "return_probs"] = True
            self.delegated = balance

    def attach_losses(
        self, weights: Tensor, routing: FrameworkRouting, padding: Tensor | None, denominator: Tensor | None
    ) -> Tensor:
        """Logs the losses, and returns `weights`, whose backward pass backpropagates each as a sum over the tokens."""
        if self.fused:
            token_count = len(weights) if padding is None else (~padding).sum()
            first_loss = next(iter(self.fused.values()))
            for field, value in get_unweighted_losses(routing, list(self.fused), first_loss.coeff).items():
                weights = self.fused[field].inject(token_count * value, carrier=weights, denominator=denominator)
        if (loss := self.delegated) is None:
            return weights
        if routing.probs is None:
            return loss.inject(_compute_balance_loss(loss, routing), carrier=weights, denominator=denominator)
        assert routing.routing_map is not None
        active_map = routing.routing_map if padding is None else routing.routing_map & ~padding[:, None]
        return loss(routing.probs, active_map, carrier=weights, padding_mask_T=padding, denominator=denominator)


def _compute_balance_loss(loss: AuxLoss, routing: FrameworkRouting) -> Tensor:
    """Both losses sum over the ranks that share a micro-batch. The batch-wise one accumulates the step's counts."""
    assert routing.loss_counts is not None
    reduce = loss._accumulate_expert_counts if type(loss) is BatchWiseLoadBalanceLoss else loss._reduce_token_partials
    counts = reduce(routing.loss_counts.float())
    load = counts * (len(counts) / counts.sum().clamp_min(1))
    return torch.dot(load, loss._reduce_token_partials(routing.prob_sums))
