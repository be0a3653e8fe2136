"""torchtitan's token dispatch, implemented with `dispatch_tokens` and `combine_tokens`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch_remat as remat
from torch import Tensor
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher, _ep_process_group

from moe_fused import checks
from moe_fused.dispatch.api import DispatchPlan, combine_tokens, dispatch_plan, dispatch_tokens
from moe_fused.types import Backend


class _DispatchMetadata(NamedTuple):
    """The state that `dispatch` passes to `combine`. The last three fields are None without expert parallelism."""

    weights: Tensor
    plan: DispatchPlan  # of this rank's tokens
    local_plan: DispatchPlan | None = None  # of the rows received from all ranks
    send_sizes: list[int] | None = None  # the row count for each rank
    receive_sizes: list[int] | None = None


class FusedTokenDispatcher(AllToAllTokenDispatcher):
    """A fused token dispatcher. Under expert parallelism it sorts both before and after torchtitan's all-to-all."""

    @dataclass(kw_only=True, slots=True)
    class Config(AllToAllTokenDispatcher.Config):
        pad_multiple: int = 1  # as in `TorchAOTokenDispatcher`, for quantized experts
        backend: Backend = "auto"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        checks.check_int("pad_multiple", config.pad_multiple, 1)
        checks.check_choice("backend", config.backend, checks.BACKENDS)
        self.pad_multiple, self.backend = config.pad_multiple, config.backend

    def dispatch(
        self, x_TD: Tensor, topk_scores_TK: Tensor, topk_expert_ids_TK: Tensor, routing_map_TE: Tensor
    ) -> tuple[Tensor, Tensor, _DispatchMetadata]:
        """Sorts the tokens by expert, and under expert parallelism sends them to their experts' ranks.

        Args:
            x_TD: the tokens `[T, D]`.
            topk_scores_TK: the routing weights `[T, k]`, floats.
            topk_expert_ids_TK: the selected experts `[T, k]`, integers.
            routing_map_TE: the same selection as `[T, E]` bool.

        Returns:
            The rows `[R, D]` in the dtype of `x_TD`, each local expert's int32 row count, and `combine`'s metadata.
        """
        if _ep_process_group() is None:
            plan = self._build_padded_plan(topk_expert_ids_TK, routing_map_TE)
            return (
                dispatch_tokens(x_TD, plan, backend=self.backend),
                _get_segment_sizes(plan),
                _DispatchMetadata(topk_scores_TK, plan),
            )
        send_tokens = self._wrap_in_region(self._send_tokens, "dispatch")
        rows, sizes, send_sizes, receive_sizes, *plans = send_tokens(x_TD, topk_expert_ids_TK)
        remat.recompute_needs_tensor(sizes, send_sizes, receive_sizes)
        plan, local_plan = DispatchPlan(*plans[: len(plans) // 2]), DispatchPlan(*plans[len(plans) // 2 :])
        return (
            rows,
            sizes,
            _DispatchMetadata(topk_scores_TK, plan, local_plan, send_sizes.tolist(), receive_sizes.tolist()),
        )

    def combine(self, routed_output_RD: Tensor, metadata: _DispatchMetadata, x_TD: Tensor) -> Tensor:
        """Returns the experts' outputs to their tokens, and sums them with the routing weights.

        Args:
            routed_output_RD: the experts' outputs `[R, D]`, in the order of `dispatch`'s rows.
            metadata: from `dispatch`.
            x_TD: unused; part of torchtitan's interface.

        Returns:
            `[T, D]` in the dtype of `routed_output_RD`.
        """
        if metadata.local_plan is not None:
            # The fields are separate arguments, since a region does not find tensors in nested tuples.
            return_outputs: Callable[..., Tensor] = self._wrap_in_region(self._return_outputs, "combine")
            return return_outputs(routed_output_RD, *metadata)
        remat.recompute_needs_tensor(routed_output_RD)
        return combine_tokens(routed_output_RD, metadata.plan, metadata.weights, backend=self.backend)

    def _wrap_in_region[**P, R](self, function: Callable[P, R], name: str) -> Callable[P, R]:
        """Uses torchtitan's two rematerialization regions, so that a recipe's recomputation policy still applies."""
        return remat.region(function, self.remat_region_name(name), recompute=self.remat_should_recompute(name))

    def _send_tokens(self, tokens: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
        """A region must return a flat tuple of tensors, so the fields of the two plans are appended."""
        group = _ep_process_group()
        plan, num_ranks = dispatch_plan(ids, self.num_experts, backend=self.backend), group.size()
        rows, counts = dispatch_tokens(tokens, plan, backend=self.backend), _get_segment_sizes(plan)
        with maybe_set_sparse_mesh():
            receive_counts = self._token_count_exchange(counts, group, num_ranks)
            receive_counts, send_sizes, receive_sizes = self._sync_token_count_exchange(
                counts, receive_counts, num_ranks
            )
            rows = self._dispatch_token_exchange(rows, group, receive_sizes.tolist(), send_sizes.tolist())
        # The rows are ordered by source rank, then by expert. Each is planned as a top-1 token of the local experts.
        segment_ids = torch.repeat_interleave(receive_counts, output_size=rows.shape[0])
        local_ids = segment_ids[:, None] % (self.num_experts // num_ranks)
        local_plan = self._build_padded_plan(local_ids, receive_counts.view(num_ranks, -1))
        return (
            dispatch_tokens(rows, local_plan, backend=self.backend),
            _get_segment_sizes(local_plan),
            send_sizes,
            receive_sizes,
            *plan,
            *local_plan,
        )

    def _return_outputs(
        self,
        rows: Tensor,
        weights: Tensor,
        plan: DispatchPlan,
        local_plan: DispatchPlan,
        send_sizes: list[int],
        receive_sizes: list[int],
    ) -> Tensor:
        rows = combine_tokens(rows, local_plan, backend=self.backend)
        with maybe_set_sparse_mesh():
            rows = self._combine_token_exchange(rows, _ep_process_group(), send_sizes, receive_sizes)
        torch._check(rows.shape[0] == plan.order.shape[0])  # the compiler cannot infer that every row has returned
        return combine_tokens(rows, plan, weights, backend=self.backend)

    def _build_padded_plan(self, ids: Tensor, counts: Tensor) -> DispatchPlan:
        """Column e of `counts` sums to the number of times that expert e appears in `ids`."""
        num_experts, num_slots = counts.shape[1], ids.numel()
        if self.pad_multiple == 1:
            return dispatch_plan(ids, num_experts, backend=self.backend)
        # torchao never passes an empty segment to its quantized GEMMs. So an empty expert gets an extra slot, which is
        # then turned into padding. The extra slots of the other experts have the index -1, and are dropped.
        extra_ids = torch.arange(num_experts, dtype=ids.dtype, device=ids.device).masked_fill(counts.any(0), -1)
        all_ids = torch.cat([ids.flatten(), extra_ids])[:, None]
        plan = dispatch_plan(all_ids, num_experts, align=self.pad_multiple, backend=self.backend)
        order = plan.order.masked_fill(plan.order >= num_slots, -1)
        return DispatchPlan(order, plan.inverse[:num_slots], plan.offsets, plan.kept[:num_slots].view(ids.shape))


def _get_segment_sizes(plan: DispatchPlan) -> Tensor:
    """Returns each expert's row count `[E]` int32, including its padding."""
    return torch.nn.functional.pad(plan.offsets, (1, 0)).diff()
