"""The MoE layer: a router, the routed experts, and an optional shared expert."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Unpack

import torch
from torch import Tensor, nn

from moe_fused.activation import Activation, ActivationKind
from moe_fused.checks import FLOAT_DTYPES, check_float, check_int
from moe_fused.dispatch.api import DispatchPlan, dispatch_plan, weighted_activation
from moe_fused.experts.forward import Experts, apply_experts, get_compute_dtype
from moe_fused.initialization import init_expert_weight, init_linear_weight
from moe_fused.router import Router, RouterOptions
from moe_fused.runtime.autograd import require_grad
from moe_fused.state.process_groups import has_other_ranks
from moe_fused.types import Backend, CapacityRouting, Routing

if TYPE_CHECKING:
    from torch.distributed import DeviceMesh, ProcessGroup

EXPERT_WEIGHTS = ("gate_up", "down")


class MoE(nn.Module):
    """A mixture-of-experts replacement for a transformer block's feed-forward layer.

    Args:
        hidden_size, inner_size, num_experts, top_k: the sizes. `inner_size` is the intermediate size of one expert.
        activation: "swiglu", "geglu", "relu2", or an `Activation`.
        shared_size: the intermediate size of a shared expert that processes every token, or 0 for none.
        capacity_factor: in training mode an expert accepts at most `ceil(capacity_factor · tokens · top_k /
            num_experts)` slots per call, and drops those with the lowest weights. None drops nothing, as `eval()` does.
        group: a process group or a 1-D `DeviceMesh` over which the experts are sharded. To train, call `shard_moe`.
        device, dtype: of the parameters.
        **settings: the options of `Router`.

    The expert weights are `gate_up`, `[E, hidden, 2 · inner]`, and `down`, `[E, inner, hidden]`. With a `group` they
    are DTensors. "relu2" has no gate, so its `gate_up` is half as wide.
    """

    mesh: "DeviceMesh | None" = None
    _averaged_ranks: Mapping[str, int] = {}  # for each weight, the number of ranks that its gradient is averaged over
    _unaveraged_weights: tuple[str, ...] = ()

    def __init__(
        self,
        hidden_size: int,
        inner_size: int,
        num_experts: int,
        top_k: int,
        activation: ActivationKind | Activation = "swiglu",
        shared_size: int = 0,
        capacity_factor: float | None = None,
        group: "ProcessGroup | DeviceMesh | None" = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        **settings: Unpack[RouterOptions],
    ) -> None:
        super().__init__()
        check_int("inner_size", inner_size, 1)
        check_int("shared_size", shared_size, 0)
        if capacity_factor is not None:
            check_float("capacity_factor", capacity_factor, above=True)
        self.activation, self.capacity_factor = Activation.from_value(activation), capacity_factor
        self.router = Router(hidden_size, num_experts, top_k, device=device, dtype=dtype, **settings)

        gate = self.router.weight
        shapes = (
            (num_experts, hidden_size, inner_size * (1 + self.activation.gated)),
            (num_experts, inner_size, hidden_size),
        )
        if group is None:
            self.gate_up, self.down = (nn.Parameter(gate.new_empty(shape)) for shape in shapes)
        else:
            from moe_fused.experts.parallel import allocate_shards, get_expert_mesh  # slow to import

            self.mesh = mesh = get_expert_mesh(group, num_experts, gate.device)
            self.gate_up, self.down = (nn.Parameter(allocate_shards(gate, shape, mesh)) for shape in shapes)
        init_expert_weight(self.gate_up)
        init_expert_weight(self.down)
        self.shared = SharedExpert(hidden_size, shared_size, self.activation, device, dtype) if shared_size else None
        self._find_unaveraged_weights()

    def reset_parameters(self) -> None:
        """Reinitialize every weight and reset the router's state. Call it after `to_empty`."""
        self.router.reset_parameters()
        init_expert_weight(self.gate_up)
        init_expert_weight(self.down)
        if self.shared is not None:
            init_linear_weight(self.shared.gate_up.weight)
            init_linear_weight(self.shared.down.weight)

    def forward(
        self, hidden: Tensor, mask: Tensor | None = None, leaves: Tensor | None = None, indices: Tensor | None = None
    ) -> tuple[Tensor, Routing]:
        """Route the tokens and apply their experts.

        Args:
            hidden: `[..., hidden_size]`, in any floating-point dtype.
            mask: `[...]` bool, False for padding. The output of a padding token is 0.
            leaves, indices: as in `route`.

        Returns:
            The output, with the shape and dtype of `hidden`, and the `Routing`. Add its `aux_loss` to the loss.
        """
        if self.mesh is not None and torch.is_grad_enabled():
            self._check_gradients_are_averaged()
            hidden = require_grad(hidden)  # so that all ranks run the same collectives in the backward pass
        routing = self.router(hidden, mask, leaves, indices)
        num_experts, backend = self.router.num_experts, self.router.settings.get("backend", "auto")
        capacity = priority = None
        if self.capacity_factor is not None and self.training:
            capacity = compute_capacity(self.capacity_factor, routing.indices.numel(), num_experts)
            priority = routing.weights
        plan = dispatch_plan(
            routing.indices, num_experts, mask=mask, capacity=capacity, priority=priority, backend=backend
        )
        if capacity is not None:
            routing = CapacityRouting(*routing)
            routing.dropped = (~plan.kept if mask is None else ~plan.kept & mask[..., None].bool()).sum()

        experts = Experts(self.gate_up, self.down, self.activation)
        if self.mesh is None:
            output = apply_experts(experts, hidden, plan, routing.weights, get_compute_dtype(self.gate_up), backend)
        else:
            from moe_fused.experts.parallel import apply_sharded_experts

            output = apply_sharded_experts(experts, hidden, plan, routing.weights, self.mesh, backend)
        if self.shared is not None:
            output = output + self.shared(hidden, mask, backend)
        return _reshape_without_view(output.to(hidden.dtype), hidden.shape), routing

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        # A weight shows its mesh only while it is sharded, and a parent's FSDP unshards it before `forward`. But FSDP
        # lists the modules before it first unshards, and so does `parameters()`.
        if not torch.compiler.is_compiling():
            self._find_unaveraged_weights()
        return super().named_modules(*args, **kwargs)

    def _find_unaveraged_weights(self) -> None:
        """List the weights that FSDP has not sharded over all the ranks that this layer spans."""
        if self.mesh is None or not has_other_ranks():
            return
        rank_counts, has_all_ranks = {}, self.mesh.size() == torch.distributed.get_world_size()
        for prefix, module in super().named_modules():
            for name, weight in module.named_parameters(prefix, recurse=False):
                mesh = getattr(weight, "device_mesh", None)
                # A group of only some ranks may have replicas. FSDP adds a mesh dimension over them.
                is_averaged = mesh is not None and (name not in EXPERT_WEIGHTS or mesh.ndim > 1 or has_all_ranks)
                rank_counts[name] = max(self._averaged_ranks.get(name, 0), mesh.size() if mesh and is_averaged else 0)
        required_count = max([1, *rank_counts.values()])
        self._averaged_ranks = rank_counts
        self._unaveraged_weights = tuple(name for name, count in rank_counts.items() if count < required_count)

    def _check_gradients_are_averaged(self) -> None:
        if self._unaveraged_weights and not torch.compiler.is_compiling():
            self._find_unaveraged_weights()  # sharding a child does not list this module
        if names := [name for name in self._unaveraged_weights if self.get_parameter(name).requires_grad]:
            raise RuntimeError(
                f"MoE has a group, but nothing averages the gradients of {', '.join(names)} over all ranks that have "
                "a replica, so the replicas would diverge. Call moe_fused.shard_moe(layer, mesh), or run inference "
                "under torch.no_grad()"
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if self.mesh is not None and has_other_ranks():
            from moe_fused.experts.parallel import check_shards_are_local

            for name in EXPERT_WEIGHTS:
                check_shards_are_local(prefix + name, state_dict.get(prefix + name), getattr(self, name))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.mesh is not None and has_other_ranks():
            from moe_fused.experts.parallel import CHECKPOINT_HINT, is_foreign_shard

            if is_foreign_shard(self.down):
                raise RuntimeError(f"This MoE was pickled by another rank. {CHECKPOINT_HINT}")

    def extra_repr(self) -> str:
        ranks = "" if self.mesh is None else f", ranks={self.mesh.size()}"
        activation = self.activation.kind if self.activation == Activation(self.activation.kind) else self.activation
        capacity = "" if self.capacity_factor is None else f", capacity_factor={self.capacity_factor}"
        return f"inner_size={self.down.shape[1]}, activation={activation!r}{capacity}{ranks}"


class SharedExpert(nn.Module):
    """Two linear layers with the routed experts' activation between them."""

    def __init__(
        self,
        hidden_size: int,
        inner_size: int,
        activation: Activation,
        device: torch.device | str | int | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.activation = activation
        self.gate_up = nn.Linear(hidden_size, inner_size * (1 + activation.gated), False, device, dtype)
        self.down = nn.Linear(inner_size, hidden_size, False, device, dtype)

    def forward(self, hidden: Tensor, mask: Tensor | None = None, backend: Backend = "auto") -> Tensor:
        """Map `hidden` `[..., hidden_size]` to the same shape. The output is 0 where `mask` `[...]` is False."""
        rows = hidden.reshape(-1, hidden.shape[-1])
        is_active = None if mask is None else mask.reshape(-1, 1).bool()
        rows = _apply_linear(self.gate_up, rows if is_active is None else rows.where(is_active, 0))
        rows = weighted_activation(rows, _build_identity_plan(rows), activation=self.activation, backend=backend)
        rows = _apply_linear(self.down, rows)
        return _reshape_without_view(rows if is_active is None else rows.where(is_active, 0), hidden.shape)


def compute_capacity(capacity_factor: float, num_slots: int, num_experts: int) -> int:
    """Return `ceil(capacity_factor · num_slots / num_experts)`, ignoring the rounding of binary floating point.

    For example, 1.1 · 100 / 10 evaluates to 11.000000000000002, and the capacity is 11.
    """
    return math.ceil(float(capacity_factor) * num_slots / num_experts * (1 - 1e-12))


def _apply_linear(linear: nn.Module, rows: Tensor) -> Tensor:
    """Cast `rows` to the weight's dtype, unless `linear` is quantized: its weight's dtype is then only for storage."""
    weight = getattr(linear, "weight", None)
    if isinstance(weight, Tensor) and weight.dtype in FLOAT_DTYPES:
        rows = rows.to(get_compute_dtype(weight))
    return linear(rows)


def _reshape_without_view(output: Tensor, shape: torch.Size) -> Tensor:
    """Reshape as `nn.Linear` does. If the result were a view, `output += residual` would drop FSDP's backward hook."""
    return torch.ops.aten._unsafe_view(output, shape)


def _build_identity_plan(rows: Tensor) -> DispatchPlan:
    """Return the plan that sends each of `rows` to a single expert, in order."""
    row_count = rows.shape[0]
    order = torch.arange(row_count, device=rows.device)
    offsets = order.new_full((1,), row_count, dtype=torch.int32)
    return DispatchPlan(order, order, offsets, order.new_ones(row_count, 1, dtype=torch.bool))
