"""The routers under study. Each maps hidden states to a top-1 `Routing` that carries its probabilities."""

from torch import Tensor, nn

from moe_fused import BiasBalancer, FisherRao, QuantileBalancer, Router, Routing, Takagi, neutral_basis, route
from moe_fused.reference import tree

from .settings import Settings


class Gate(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = s = settings
        basis = neutral_basis(s.experts, s.rank, seed=s.seed) if s.rank else None
        takagi = None
        if s.extra_loss in ("hinge", "squared"):
            takagi = Takagi(
                s.experts,
                s.extra_weight,
                depth=s.depth,
                penalty=s.extra_loss,
                ema_decay=s.ema_decay,
                warmup_steps=s.warmup_steps,
            )
        self.router = Router(
            s.width,
            s.experts,
            top_k=1,
            gate_basis=basis if s.gate == "low-rank" else None,
            fisher=FisherRao(basis) if s.gate == "fisher" else None,
            takagi=takagi,
            bias=_make_balancer(s),
            balance_weight=s.balance_weight,
            entropy_weight=s.extra_weight if s.extra_loss == "entropy" else 0.0,
            return_probs=True,
        )
        self.register_buffer("projector", basis @ basis.T if s.gate == "euclidean" else None)

    def forward(self, hidden: Tensor) -> Routing:
        s = self.settings
        if s.gate == "euclidean":
            probs = project_euclidean((hidden @ self.router.weight.T).softmax(-1), self.projector)
            return route(probs.log(), 1, balance_weight=s.balance_weight, return_probs=True)
        routing = self.router(hidden)
        if s.extra_loss != "smoothness":
            return routing
        extra = compute_variation(routing.probs, routing.indices[:, 0], s.depth).square().sum()
        return routing._replace(aux_loss=routing.aux_loss + s.extra_weight * extra)


def _make_balancer(settings: Settings) -> BiasBalancer | QuantileBalancer | None:
    if settings.gate == "sign rule":
        return BiasBalancer(settings.experts, rate=settings.extra_weight)
    return QuantileBalancer(settings.experts) if settings.gate == "quantile" else None


def project_euclidean(probs: Tensor, projector: Tensor) -> Tensor:
    """The Fisher–Rao recipe without its square root: project, floor, normalise."""
    projected = (probs @ projector).clamp_min(1e-6)
    return projected / projected.sum(-1, keepdim=True)


def compute_variation(probs: Tensor, first_expert: Tensor, depth: int) -> Tensor:
    """B [E]. The router reports B detached, and the smoothness arm needs its gradient."""
    experts = probs.shape[-1]
    sums = probs.new_zeros(3**depth, experts).index_add(0, tree.get_expert_leaves(first_expert, experts, depth), probs)
    return tree.compute_variation(sums, tree.Nodes.build(experts, depth, sums))
