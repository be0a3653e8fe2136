"""A plain swap's forward pass computes no statistics. It keeps its logits, in case `router_stats` is called."""

from torch import Tensor

from moe_fused.integrations.huggingface.models.discovery import check_routers_see_every_token
from moe_fused.integrations.huggingface.models.types import ModelInputs, RouteSettings
from moe_fused.integrations.huggingface.routers.forward_context import ForwardContext, LayerStats
from moe_fused.integrations.huggingface.routers.padding import compute_token_mask
from moe_fused.integrations.huggingface.routers.swapped_router import SwappedRouter
from moe_fused.routing.api import route

# The inputs that determine the token mask. Others, such as embeddings, would keep their graph alive.
MASK_INPUTS = ("router_mask", "attention_mask", "labels", "position_ids", "input_ids", "moe_mm_token_type_ids")


class DeferredStats:
    """While the pass runs, each router appends its logits and its `route` settings to `calls[router.path]`."""

    def __init__(
        self, routers: list[SwappedRouter], inputs: ModelInputs, shape: tuple[int, ...], pad_token_id: object
    ) -> None:
        self.shape, self.pad_token_id = shape, pad_token_id
        self.inputs = {name: inputs[name] for name in MASK_INPUTS if name in inputs}
        self.calls: dict[str, list[tuple[Tensor, RouteSettings]]] = {}
        for router in routers:
            router.unmeasured = self.calls.setdefault(router.path, [])

    def compute_stats(self) -> dict[str, LayerStats]:
        check_routers_see_every_token(self.inputs)
        context = ForwardContext(self.shape[0], training=False, computes_stats=True)
        context.token_mask = compute_token_mask(self.inputs, self.shape, None, self.pad_token_id)
        stats = {}
        for path, calls in self.calls.items():
            for logits, settings in calls[-1:]:
                routing = route(logits, **settings, mask=context.get_mask(logits), return_stats=True)
                assert routing.stats is not None
                stats[path] = LayerStats(routing.stats, routing.counts)
        return stats
