"""The selected experts' weights, and their backward pass."""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_fused.kernels.memory.tile import get_slot_indices
from moe_fused.kernels.numerics import reciprocal_or_zero, sum_pairwise
from moe_fused.kernels.stages.projection import ScoredTile, compute_final_scores, compute_q, is_unmasked
from moe_fused.kernels.stages.scores import MASKED_LOGIT_THRESHOLD, compute_scores_near


class SelectedExperts(NamedTuple):
    """Each field is [rows, slots], in descending order of selection score. Only the first k slots are used."""

    experts: tl.tensor
    raw: tl.tensor  # their raw scores: see projection.py


@triton.jit
def compute_weights(selected: SelectedExperts, scored: ScoredTile, meta: tl.constexpr) -> tl.tensor:
    """Return the weights before `scale`: 0 for a masked logit, an unroutable token and an unused slot."""
    weighted = (get_slot_indices(meta.slots, meta) < meta.top_k) & is_unmasked(selected.raw, scored.stats, meta)
    if not meta.config.normalize:
        return tl.where(weighted, compute_final_scores(selected.raw, scored, meta), 0.0)
    else:
        if meta.config.fisher:
            scores = compute_q(selected.raw, scored, 1.0, meta)
        else:  # relative to the best selected logit: a bias or a replay can select only tiny scores
            best = tl.max(tl.where(weighted, selected.raw, MASKED_LOGIT_THRESHOLD), 1)[:, None]
            scores = compute_scores_near(selected.raw, best, meta)
        scores = tl.where(weighted, scores, 0.0)
        return scores * reciprocal_or_zero(sum_pairwise(scores), meta)[:, None]


@triton.jit
def backpropagate_weights(grad_weights: tl.tensor, weights: tl.tensor, meta: tl.constexpr) -> tl.tensor:
    """Return dLoss / d ln s [rows, slots] of the selected experts, from the gradient of their unscaled weights."""
    grad_log_scores = tl.where(weights > 0, weights * grad_weights, 0.0)
    if meta.config.normalize:
        grad_log_scores -= weights * tl.sum(grad_log_scores, 1)[:, None]
    return grad_log_scores
