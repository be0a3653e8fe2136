"""Megatron's top-k router, implemented with `route_for_framework`."""

from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.moe_utils import apply_router_token_dropping
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from moe_fused.attach import attach_modules
from moe_fused.fisher import FisherRao
from moe_fused.inputs import Histogram
from moe_fused.integrations.megatron.config import check_config, disable_transformer_engine, get_route_options
from moe_fused.integrations.megatron.diagnostics import report_diagnostics, should_report_diagnostics
from moe_fused.integrations.megatron.losses import MegatronLosses
from moe_fused.routing.api import route_for_framework, select_experts
from moe_fused.takagi import Takagi
from moe_fused.types import Backend


class FusedTopKRouter(TopKRouter):
    """`TopKRouter` with a fused `routing`. Pass it, or a `functools.partial` of it, as `MoESubmodules.router`.

    Args:
        config, pg_collection, **kwargs: as in `TopKRouter`.
        fisher: a `FisherRao`. The router stores a copy as `fisher`.
        takagi: a `Takagi`. The router stores a copy as `takagi`, whose `state_group` defaults to `tp_dp_cp`.
        backend: as in `route`.
    """

    fisher: FisherRao | None
    takagi: Takagi | None

    def __init__(
        self,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection | None = None,
        *,
        fisher: FisherRao | None = None,
        takagi: Takagi | None = None,
        backend: Backend = "auto",
        **kwargs: object,
    ) -> None:
        check_config(config, backend, has_fisher=fisher is not None, has_takagi=takagi is not None)
        super().__init__(config=config, pg_collection=pg_collection, **kwargs)
        self.backend = backend
        attach_modules(self, self.num_experts, fisher=fisher, takagi=takagi)
        if self.takagi is not None and self.takagi.state_group is None:
            self.takagi.state_group = self.tp_dp_cp_group
        for parameter in self.fisher.parameters() if self.fisher is not None else ():
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]  # like the gate

    def routing(
        self,
        logits: Tensor,
        padding_mask: Tensor | None = None,
        input_ids: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Selects the experts, and attaches the auxiliary losses to the weights.

        Args:
            logits: `[S, B, E]` in fp16, bf16 or fp32, for B sequences of S tokens.
            padding_mask: `[S, B]` bool, True for padding.
            input_ids: `[B, S]` integers. A hash layer needs them.
            packed_seq_params: the process group of a packed batch, under dynamic context parallelism.

        Returns:
            The weights `[S·B, E]` in the dtype of `logits`, and the routing map `[S·B, E]` bool. In the configurations
            where `TopKRouter` returns indices or weights as `[S·B, k]` for a flex dispatcher, so does this.
        """
        config, num_sequences = self.config, logits.shape[1]
        logits = logits.view(-1, self.num_experts)
        padding = None if padding_mask is None else padding_mask.reshape(-1)
        is_observed = should_report_diagnostics(self)
        self._move_modules_to_gate_device()
        losses = MegatronLosses(self, num_sequences, padding, packed_seq_params)
        if "z" not in losses.fused:
            logits = self.apply_z_loss(logits, padding_mask=padding)

        # Megatron's router rereads its config at each call, and users modify it after the model is built.
        options = get_route_options(config, self.topk, self.score_function, self.fisher is not None)
        options.update(fisher=self.fisher, bias=self.expert_bias, backend=self.backend)
        index_dtype = self._dense_route_indices_dtype()
        preselected = self._preselect_experts(logits, options, padding, input_ids, packed_seq_params)
        routing = route_for_framework(
            logits,
            self.topk,
            padding=padding,
            indices=preselected,
            histogram=self._get_histogram(),
            dense_weights=not config.moe_virtual_expert_load_balance,
            return_map=index_dtype is None,
            index_dtype=index_dtype or torch.int64,
            weights_dtype=None if "return_probs" in losses.route_arguments else logits.dtype,  # also that of probs
            **options,
            **losses.route_arguments,
        )
        weights, selection = (
            routing.weights.to(logits.dtype),
            routing.indices if routing.routing_map is None else routing.routing_map,
        )
        if config.moe_expert_capacity_factor is not None:
            weights, selection = self._drop_over_capacity(weights, selection)
        if is_observed:
            report_diagnostics(self, logits, selection, num_sequences, padding)
        if self.enable_expert_bias and torch.is_grad_enabled():
            # Megatron counts the routing map, which omits dropped tokens and an expert's repeats in a replay.
            if index_dtype is None and (preselected is not None or config.moe_expert_capacity_factor is not None):
                active_map = selection if padding is None else selection & ~padding[:, None]
                self.local_tokens_per_expert += active_map.sum(0)
            else:
                self.local_tokens_per_expert += routing.counts
        return losses.attach_losses(weights, routing), selection

    def _preselect_experts(
        self,
        logits: Tensor,
        options: dict[str, Any],
        padding: Tensor | None,
        input_ids: Tensor | None,
        packed_seq_params: PackedSeqParams | None,
    ) -> Tensor | None:
        """Returns the indices `[T, k]` of micro-batch quantile balancing, a hash layer or a replay; otherwise None."""
        if not self.is_hash_layer and self.qb_beta is not None:
            if padding is not None:
                raise ValueError(
                    "padding_mask needs moe_router_quantile_balancing_estimation_scope='global_batch', "
                    "got 'micro_batch'"
                )
            with disable_transformer_engine(self):
                _, indices = self.quantile_balancing(
                    logits.detach(), dense_output=True, packed_seq_params=packed_seq_params
                )
            return indices
        hash_indices = self._get_hash_indices(logits, input_ids) if self.is_hash_layer else None
        if self.router_replay is None:
            return hash_indices

        def compute_top_k(scores: Tensor, *_args: object, **_kwargs: object) -> tuple[Tensor, Tensor]:
            return select_experts(scores, self.topk, weights_dtype=scores.dtype, indices=hash_indices, **options)

        with torch.no_grad():
            _, indices = self.router_replay.get_replay_topk(logits, self.topk, default_compute_topk=compute_top_k)
        return indices

    def _get_hash_indices(self, logits: Tensor, input_ids: Tensor | None) -> Tensor:
        if input_ids is None:
            raise ValueError("input_ids must be the token IDs [batch, sequence] in a hash layer, got None")
        if self.config.moe_router_force_load_balancing or self.config.moe_router_force_biased is not None:
            return logits.detach().topk(self.topk).indices  # forced balancing overrides the table
        return self.tid2eid.index_select(0, input_ids.T.reshape(-1))

    def _get_histogram(self) -> Histogram | None:
        """Megatron owns the histogram of quantile balancing, and solves for the bias at the end of a step."""
        if self.qb_histogram is None or self.is_hash_layer or self.frozen_expert_bias:
            return None
        return Histogram(self.qb_histogram, self.qb_bin_bounds) if self.training and torch.is_grad_enabled() else None

    def _move_modules_to_gate_device(self) -> None:
        """Megatron's `gating` moves a gate that is still on the CPU to the GPU, but not the router's submodules."""
        device = self.weight.device
        for module in (self.fisher, self.takagi):
            if module is not None and any(buffer.device != device for buffer in module.buffers()):
                with torch.inference_mode(False):  # inference tensors could not be trained later
                    module.to(device)

    def _drop_over_capacity(self, weights: Tensor, routing_map: Tensor) -> tuple[Tensor, Tensor]:
        return apply_router_token_dropping(
            weights,
            routing_map,
            router_topk=self.topk,
            capacity_factor=self.config.moe_expert_capacity_factor,
            drop_policy=self.config.moe_token_drop_policy,
            pad_to_capacity=self.config.moe_pad_expert_input_to_capacity,
        )
