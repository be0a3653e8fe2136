"""The Fisher–Rao projection: its settings and its basis, fixed or learned."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_fused.checks import check_flag, check_float, format_module_example
from moe_fused.geometry.basis import check_basis, complete_basis
from moe_fused.inputs import Projection
from moe_fused.limits import MAX_EXPERTS
from moe_fused.routing.api import compute_projected_softmax
from moe_fused.state.buffers import Fp32Buffers, detach_version_counter, get_local_tensor, make_master_copy
from moe_fused.types import Backend


class FisherRao(Fp32Buffers):
    """Projects the square roots of the routing probabilities onto the subsphere that `basis` spans.

    Args:
        basis: `[E, r]` with orthonormal columns, such as `neutral_basis(E, r)`. None is the unconstrained method.
        learn: train the basis. `basis` is then computed from the buffer `start_basis` and the parameter `turn`,
            and is orthonormal whatever an optimizer does to that. Weight decay decays it towards `start_basis`.
        eps: added to the probabilities under the square root.
        floor: the lower bound of a projected coordinate.
    """

    basis: Tensor | None
    _frame: Tensor | None = None  # the completed orthogonal basis. Not a buffer, so that it is never cast or saved

    def __init__(
        self, basis: Tensor | None = None, *, learn: bool = False, eps: float = 1e-8, floor: float = 1e-6
    ) -> None:
        super().__init__()
        if isinstance(basis, int):
            num_experts = basis if 2 <= basis <= MAX_EXPERTS else 8
            raise TypeError(
                f"basis must be an [E, rank] tensor or None, got basis={basis}. For {num_experts} experts, use "
                f"{format_module_example('fisher', num_experts)}"
            )
        check_flag("learn", learn)
        check_float("eps", eps, low=1e-30, high=0.1)  # outside these ranges, fp32 squares or the fp16 split overflow
        check_float("floor", floor, low=1e-20, high=1.0)
        if learn and basis is None:
            raise ValueError("learn=True needs a basis to start from, such as neutral_basis(E, rank); got basis=None")
        self.learn = learn
        self.eps = float(eps)
        self.floor = float(floor)
        self.num_experts = None
        self._master = None
        if basis is not None:
            check_basis(basis)
            self.num_experts = basis.shape[0]
            self._master = make_master_copy(basis)
            basis = self._master.to(basis.device, copy=True)
            if learn:
                self.turn = nn.Parameter(torch.zeros_like(basis))
        self.register_buffer("start_basis" if learn else "basis", basis)
        self._restore_buffers()
        self._compute_frame()

    def _compute_frame(self) -> None:
        basis = None if self.learn else self._buffers["basis"]
        if basis is not None and not basis.is_meta:
            frame = (
                complete_basis(make_master_copy(get_local_tensor(basis))) if 2 * basis.shape[1] > len(basis) else None
            )
            self._frame = None if frame is None else frame.to(basis.device)

    def _restore_buffers(self) -> None:
        """Also moves `_frame` to the basis's device."""
        super()._restore_buffers()
        if self._frame is not None and self.basis is not None and not self.basis.is_meta:
            self._frame = self._frame.to(self.basis.device)

    def _was_modified_externally(self) -> bool:
        basis, frame = self._buffers.get("basis"), self._frame
        has_moved = basis is not None and frame is not None and frame.device != basis.device
        return has_moved or super()._was_modified_externally()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._compute_frame()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The layout of a stored `_frame` depends on the release, so it is recomputed."""
        super().__setstate__(state | {"_frame": None})
        self._compute_frame()

    def __getattr__(self, name: str) -> Any:
        if name == "basis" and self.learn:
            return self.get_fisher_inputs().basis
        return super().__getattr__(name)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Restores the basis that was passed to the constructor."""
        self._restore_buffers()
        if self.learn:
            self.turn.zero_()
        if self._master is not None:
            get_local_tensor(self.get_buffer("start_basis" if self.learn else "basis")).copy_(self._master)

    def forward(self, logits: Tensor, *, backend: Backend = "auto") -> Tensor:
        """Computes the projected distribution: a drop-in replacement for `softmax(-1)`.

        Args:
            logits: `[..., E]` floating point. Without a basis, the last dimension may have any size.
            backend: as in `route`.

        Returns:
            `[..., E]` probabilities in the dtype of `logits`.
        """
        return compute_projected_softmax(logits, self.get_fisher_inputs(), backend)

    def get_fisher_inputs(self) -> Projection:
        """Returns the basis and the settings for one call of `route`."""
        self._check_buffers()
        if self.learn:
            self._check_gradient_is_reduced()
            return Projection(
                _apply_cayley_transform(get_local_tensor(self.start_basis), self.turn), self.eps, self.floor
            )
        basis = self._buffers["basis"]
        return Projection(
            None if basis is None else detach_version_counter(basis).float(), self.eps, self.floor, self._frame
        )

    def _check_gradient_is_reduced(self) -> None:
        """FSDP2 unshards a module's parameters, and reduces their gradients, only around that module's `forward`."""
        if hasattr(type(self), "unshard") and hasattr(self.turn, "full_tensor") and torch.is_grad_enabled():
            raise RuntimeError(
                "fully_shard was applied to this FisherRao alone, so the gradient of `turn` would not be averaged over "
                "the ranks. Apply it to the router, or to a module that contains the router"
            )

    def extra_repr(self) -> str:
        shape = None if self._master is None else list(self._master.shape)
        return f"basis={shape}, learn={self.learn}, eps={self.eps}, floor={self.floor}"


def _apply_cayley_transform(start: Tensor, turn: Tensor) -> Tensor:
    """Rotates `start` by the Cayley transform of P Uᵀ − U Pᵀ, where P is `turn`'s component orthogonal to U.

    That is (2U + P)(I + PᵀP/4)⁻¹ − U: the inverse is only r × r, and always exists.
    """
    if hasattr(turn, "full_tensor"):  # sharded, as it is under FSDP2 outside the forward pass
        turn = turn.full_tensor()
    dtype = torch.promote_types(turn.dtype, torch.float32)
    start, turn = start.double(), turn.double()  # neither autocast nor TF32 affects float64
    normal = turn.addmm(start, start.T @ turn, alpha=-1)
    gram = torch.eye(start.shape[1], dtype=start.dtype, device=start.device).addmm(normal.T, normal, alpha=1 / 4)
    inverse, _ = torch.linalg.inv_ex(gram)  # `inv` would synchronize with the host
    return start.addmm(normal.add(start, alpha=2), inverse, beta=-1).to(dtype)
