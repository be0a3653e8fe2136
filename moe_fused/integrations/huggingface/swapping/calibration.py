"""`calibrated_fisher`: for each router of a pretrained model, the projection that changes its distributions least."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import TypedDict, Unpack

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_fused.checks import check_int
from moe_fused.fisher import FisherRao
from moe_fused.geometry.basis import fit_basis
from moe_fused.integrations.huggingface.models.accessors import get_num_experts, get_route_settings, get_router_family
from moe_fused.integrations.huggingface.models.discovery import find_routers
from moe_fused.integrations.huggingface.models.types import ModelInputs, RouterOutputs
from moe_fused.integrations.huggingface.routers.padding import compute_token_mask
from moe_fused.limits import MAX_RANK
from moe_fused.routing.api import route
from moe_fused.state.process_groups import check_group, has_other_ranks


class FisherOptions(TypedDict, total=False):
    learn: bool
    eps: float
    floor: float


def calibrated_fisher(
    model: nn.Module,
    batches: Iterable[Mapping[str, object]],
    rank: int,
    *,
    group: dist.ProcessGroup | None = None,
    **settings: Unpack[FisherOptions],
) -> dict[str, FisherRao]:
    """Fit a `FisherRao` to each router, on the `span_basis` of that router's distributions over `batches`.

    Args:
        model: swapped or not. It runs in `eval()`, and is left unchanged.
        batches: dictionaries of the model's inputs. Padding is excluded. Memory does not grow with their number.
        rank: of each basis.
        group: the processes whose batches are pooled, by default all. Each must call this, and gets the same bases.
        settings: keyword arguments of `FisherRao`.

    Returns:
        By router name, a `FisherRao` with an `[E, rank]` fp32 basis. Pass the dictionary to `swap_routers` as `fisher`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    routers = find_routers(model)
    check_int("rank", rank, 1, min(MAX_RANK, *map(get_num_experts, routers.values())))
    check_group("group", group)
    FisherRao(torch.eye(2, 1, dtype=torch.float32, device="cpu"), **settings)  # validates `settings` before the work
    accumulators = {name: _SpanAccumulator(name, get_num_experts(router)) for name, router in routers.items()}
    with ExitStack() as cleanup, torch.no_grad():
        for module in model.modules():
            cleanup.callback(setattr, module, "training", module.training)
        model.eval()
        for name, router in routers.items():
            cleanup.enter_context(router.register_forward_hook(accumulators[name].add_call))
        for batch in batches:
            inputs = _move_to_device(batch, next(model.parameters()).device)
            token_mask = _compute_flat_mask(model, inputs)
            for accumulator in accumulators.values():
                accumulator.token_mask = token_mask
            model(**inputs)
    if has_other_ranks() and dist.get_world_size(group) > 1:
        _check_same_routers(routers, group)
        for accumulator in accumulators.values():
            accumulator.all_reduce(group)
    return {name: FisherRao(each.compute_basis(rank), **settings) for name, each in accumulators.items()}


def _check_same_routers(routers: Mapping[str, nn.Module], group: dist.ProcessGroup | None) -> None:
    sizes = [(name, get_num_experts(router)) for name, router in routers.items()]
    sizes_by_rank = [sizes] * dist.get_world_size(group)
    dist.all_gather_object(sizes_by_rank, sizes, group)
    if any(other != sizes for other in sizes_by_rank):
        raise ValueError(
            "group must contain only processes that have the same routers, but theirs differ, as those of pipeline "
            "stages do. Pass the data-parallel process group as group"
        )


def _move_to_device(batch: Mapping[str, object], device: torch.device) -> ModelInputs:
    if not isinstance(batch, Mapping):
        raise TypeError(f"batches must contain dictionaries of the model's inputs, got a {type(batch).__name__} in it")
    if device.type == "meta":  # offloaded, and accelerate moves the inputs
        return dict(batch)
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in batch.items()}


def _compute_flat_mask(model: nn.Module, inputs: ModelInputs) -> Tensor | None:
    tokens = next((inputs[name] for name in ("input_ids", "inputs_embeds") if inputs.get(name) is not None), None)
    if tokens is None:
        raise ValueError(f"each batch must contain input_ids or inputs_embeds, got {list(inputs)}")
    pad_token_id = getattr(getattr(model, "config", None), "pad_token_id", None)
    mask = compute_token_mask(inputs, tuple(tokens.shape[:2]), None, pad_token_id)
    return None if mask is None or mask.all() else mask.flatten()


class _SpanAccumulator:
    """One router's distributions so far, as the `[E, E]` factor R of the QR factorization of their square roots."""

    def __init__(self, name: str, num_experts: int) -> None:
        self.name = name
        self.token_mask: Tensor | None = None  # [T], of the current batch
        self.factor = torch.zeros(0, num_experts, dtype=torch.float64, device="cpu")

    def add_call(self, router: nn.Module, args: tuple, outputs: RouterOutputs) -> None:
        logits = get_router_family(router).output_format.unpack_outputs(router, outputs).logits.float()
        if self.token_mask is not None:
            if len(self.token_mask) != len(logits):
                raise ValueError(
                    f"{self.name} gets {len(logits)} of a batch's {len(self.token_mask)} tokens, so its padding cannot "
                    "be masked. Calibrate on batches with no padding"
                )
            logits = logits[self.token_mask.to(logits.device)]
        probs = route(logits, 1, score=get_route_settings(router).get("score", "softmax"), return_probs=True).probs
        assert probs is not None
        roots = probs.cpu().double().sqrt()
        if not roots.isfinite().all():
            raise ValueError(f"{self.name} computes logits that are NaN or infinite on one of the batches")
        self.factor = torch.linalg.qr(torch.cat([self.factor, roots]), "r").R

    def all_reduce(self, group: dist.ProcessGroup | None) -> None:
        """Replace R by a square root of the sum of RᵀR over `group`. The basis depends only on that product."""
        device = "cpu" if "cpu:" in dist.get_backend_config(group) else torch.accelerator.current_accelerator()
        gram = (self.factor.T @ self.factor).to(device)
        dist.all_reduce(gram, group=group)
        eigenvalues, eigenvectors = torch.linalg.eigh(gram.cpu())
        self.factor = (eigenvectors * eigenvalues.clamp(min=0).sqrt()).T

    def compute_basis(self, rank: int) -> Tensor:
        if not self.factor.any():
            raise ValueError(f"batches must send tokens to every router, but none reached {self.name}")
        try:
            return fit_basis(self.factor, rank, torch.float32)
        except ValueError as error:
            raise ValueError(f"{self.name} needs more tokens, or a lower rank: {error}") from None
