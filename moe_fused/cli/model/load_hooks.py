"""Runs a model over a text, and accumulates its own routers' selections with forward hooks."""

import copy
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedModel

from moe_fused.cli.batch import Batch
from moe_fused.cli.load_stats import LayerLoad
from moe_fused.cli.route_spec import RouteSpec
from moe_fused.integrations.huggingface.models import accessors
from moe_fused.integrations.huggingface.models.discovery import find_routers


class CallArguments(NamedTuple):
    """The arguments of one call of a router."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def select_tokens(self, rows: Tensor) -> "CallArguments":
        """Return the call on the tokens at `rows`. A 1-D argument is a bias, and the others are `[..., T, width]`."""

        def select_rows(value: Any) -> Any:
            is_per_token = isinstance(value, Tensor) and value.dim() > 1
            return value[..., rows.to(value.device), :] if is_per_token else value

        return CallArguments(
            tuple(map(select_rows, self.args)), {name: select_rows(value) for name, value in self.kwargs.items()}
        )


class RouterRecord(NamedTuple):
    """A router and its load. The other fields are from the first window, for the check and the benchmark."""

    router: nn.Module
    load: LayerLoad
    spec: RouteSpec
    batch: Batch
    call: CallArguments


def record_loads(
    model: PreTrainedModel, windows: Iterable[list[int]], tokens: int, device: torch.device
) -> dict[str, RouterRecord]:
    """Return a record for each router that the text reaches, which excludes those of a vision tower."""
    records: dict[str, RouterRecord] = {}

    def record_call(
        name: str, router: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: tuple[Any, ...]
    ) -> None:
        call = CallArguments(args, kwargs)
        spec, batch = read_call(router, call)
        if name not in records:
            records[name] = RouterRecord(
                router, LayerLoad(batch.logits.shape[1]), _move_to_device(spec, device), batch, call
            )
        # Replay the router's own selection, so that the counts are its own even where it breaks a tie differently.
        weights, indices = accessors.unpack_selection(router, outputs)
        replayed = spec.route(batch.logits, mask=batch.mask, indices=indices)
        records[name].load.add_batch(batch, replayed._replace(weights=weights))

    routers = find_routers(model)
    hooks = [
        router.register_forward_hook(functools.partial(record_call, name), with_kwargs=True)
        for name, router in routers.items()
    ]
    with torch.no_grad(), tqdm(total=tokens, desc="Routing", unit=" tokens", leave=False, disable=None) as progress:
        for window in windows:
            model.base_model(input_ids=torch.tensor([window], device=device), use_cache=False)
            progress.update(len(window))
    for hook in hooks:
        hook.remove()
    return records


def read_call(router: nn.Module, call: CallArguments) -> tuple[RouteSpec, Batch]:
    """Return the router's settings and logits in `call`."""
    with align_module_device(router):  # the weights of an offloaded router are loaded only during its call
        logits = accessors.compute_router_logits(router, *call.args, **call.kwargs)
        settings = accessors.get_route_settings(router, *call.args, **call.kwargs)
    settings["fisher"] = getattr(router, "fisher", None)
    top_k = settings.pop("top_k")
    return RouteSpec(top_k, {name: value for name, value in settings.items() if value is not None}), Batch.from_logits(
        logits
    )


def _move_to_device(spec: RouteSpec, device: torch.device) -> RouteSpec:
    if spec.bias is not None:
        spec = spec.with_options(bias=spec.bias.detach().to(device))
    if "fisher" in spec.options:
        spec = spec.with_options(fisher=copy.deepcopy(spec.options["fisher"]).requires_grad_(False).to(device))
    return spec
