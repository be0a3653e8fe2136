"""Validates a top-k selection by the float64 reference's scores, so that a near tie may be resolved either way."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from moe_fused.limits import MASKED_LOGIT_THRESHOLD
from moe_fused.routing.api import route
from moe_fused.types import Groups

TIE_TOLERANCE = 2e-6  # scores this close may be in either order
MASKED_SCORE = -1e30  # the selection score of a masked expert, and of a group whose experts are all masked
MAX_FULL_ACCURACY_SCORE = 8  # the absolute error of an fp32 score doubles with each power of two above this


@torch.no_grad()
def compute_selection_scores(logits: Tensor, settings: Mapping[str, Any]) -> Tensor:
    """Return the float64 scores plus bias, `[..., E]`, of which `route(**settings)` selects the largest."""
    scoring = {name: settings[name] for name in ("score", "fisher") if name in settings}
    best = route(logits.double(), 1, normalize=False, return_probs=True, backend="reference", **scoring)
    assert best.probs is not None
    # `probs` is the scores divided by their sum, and the unnormalized top-1 weight is the largest score itself.
    scores = (best.probs * best.weights / best.probs.gather(-1, best.indices)).nan_to_num(0)
    if (bias := settings.get("bias")) is not None:
        scores = scores + (bias if isinstance(bias, Tensor) else bias.bias)
    return scores.masked_fill(logits <= MASKED_LOGIT_THRESHOLD, MASKED_SCORE)


def compute_tolerance_scale(scores: Tensor) -> float:
    """Return the factor, at least 1, by which scores of this magnitude widen an absolute tolerance."""
    return max(1.0, scores.masked_fill(scores == MASKED_SCORE, 0).abs().max().item() / MAX_FULL_ACCURACY_SCORE)


def count_score_terms(groups: Groups | None) -> int:
    """Return the number of expert scores in a group's score. Each contributes a rounding error."""
    return 1 if groups is None else groups.top


def sort_by_score(scores: Tensor, indices: Tensor) -> Tensor:
    """Return the permutation `[..., k]` that sorts each token's `indices` by descending score."""
    return scores.gather(-1, indices).argsort(dim=-1, descending=True, stable=True)


def compute_score_gap(
    scores: Tensor, indices: Tensor, groups: Groups | None, tolerance: float, group_tolerance: float
) -> Tensor:
    """Return each token's largest gap between the scores at `indices`, best first, and its true top-k scores.

    A gap up to `tolerance` is rounding. Groups whose scores are within `group_tolerance` count as tied.
    """
    candidates = scores
    if groups is not None:
        is_kept = _infer_kept_groups(scores, indices, groups, tolerance, group_tolerance)
        candidates = scores.masked_fill(~is_kept, -math.inf)
    selected = candidates.gather(-1, indices)
    return (candidates.topk(indices.shape[-1]).values - selected).abs().nan_to_num(math.inf, math.inf).amax(-1)


def _infer_kept_groups(
    scores: Tensor, indices: Tensor, groups: Groups, tolerance: float, group_tolerance: float
) -> Tensor:
    """Return a mask `[..., E]` of the experts in the groups that the router most likely kept.

    A kept group need not supply a selected expert, so `indices` does not identify them all. Groups that `indices` uses
    rank first, and unused groups with an expert that outscores the selection rank last. If an excluded group leads an
    inferred one by more than `group_tolerance`, the exact best groups are returned instead.
    """
    grouped = scores.unflatten(-1, (groups.count, -1))
    best, group_size = grouped.topk(groups.top).values, grouped.shape[-1]
    is_masked = best == MASKED_SCORE
    group_scores = best.masked_fill(is_masked, 0).sum(-1).masked_fill(is_masked[..., 0], MASKED_SCORE)
    no_groups = torch.zeros_like(group_scores, dtype=torch.bool)
    is_used = no_groups.scatter(-1, indices // group_size, True)
    has_better_expert = best[..., 0] > scores.gather(-1, indices).amin(-1, keepdim=True) + tolerance

    by_score = group_scores.argsort(dim=-1, descending=True, stable=True)
    priority = torch.where(is_used, 0, 1 + has_better_expert.long()).gather(-1, by_score)
    by_priority = by_score.gather(-1, priority.argsort(dim=-1, stable=True))
    inferred, exact = (no_groups.scatter(-1, order[..., : groups.kept], True) for order in (by_priority, by_score))
    worst_kept = group_scores.masked_fill(~inferred, math.inf).amin(-1, keepdim=True)
    is_near_tie = (inferred | (group_scores <= worst_kept + group_tolerance)).all(-1, keepdim=True)
    return torch.where(is_near_tie, inferred, exact).repeat_interleave(group_size, -1)
