"""The per-token formulas: score, projection, selection, weights. Tensors are [T, E] unless noted.

`masked` is True for a logit at or below `MASKED_LOGIT_THRESHOLD`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_fused.inputs import RouteConfig
from moe_fused.limits import MARGIN_LOG_RANGE, MARGIN_OF_TIE, MARGIN_RESOLUTION, MASKED_LOGIT_THRESHOLD
from moe_fused.types import Groups


def matmul_float64(left: Tensor, right: Tensor) -> Tensor:
    """Multiply in float64, which neither autocast nor TF32 affects. MPS has no float64."""
    dtype = left.dtype if left.is_mps else torch.float64
    return (left.to(dtype) @ right.to(dtype)).to(left.dtype)


def compute_log_scores(logits: Tensor, masked: Tensor, score: str) -> Tensor:
    """Return ln s, which is -inf for a masked logit. kernels/stages/scores.py has the same functions."""
    if score == "softmax":
        return torch.where(masked, -math.inf, logits).log_softmax(-1)
    if score == "sigmoid":
        log_s = F.logsigmoid(logits)
    elif score == "sqrtsoftplus":
        softplus = -F.logsigmoid(-logits.clamp_min(-40))
        log_s = 0.5 * torch.where(logits < -40, logits, softplus.log())  # below -40, ln softplus(a) is a
    else:
        raise ValueError(f"the reference lacks the score {score!r}")
    return log_s.masked_fill(masked, -math.inf)


def project_fisher_rao(p: Tensor, masked: Tensor, basis: Tensor | None, eps: float, floor: float) -> Tensor:
    """Return ln q, where x = 2√(p + eps), v = max(U Uᵀ x, floor) and q = v² / Σv²."""
    v = x = 2 * (p + eps).sqrt()
    if basis is not None:
        v = matmul_float64(matmul_float64(x, basis), basis.T).clamp_min(floor)
    return (2 * v.log()).masked_fill(masked, -math.inf).log_softmax(-1)


def find_largest(values: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` largest values, which must exceed -inf: best first, ties to the lowest index.

    `topk` breaks ties arbitrarily. A stable sort does not, but on a CPU a large one is 4x slower than repeated `max`.
    """
    if torch.compiler.is_compiling() or values.numel() < 2048 or count == 0:
        return values.argsort(dim=-1, descending=True, stable=True)[..., :count]
    selected: list[Tensor] = []
    for _ in range(count):
        if selected:  # out of place: selective checkpointing may have saved `values`
            values = values.scatter(-1, selected[-1], -math.inf)
        selected.append(values.max(-1, keepdim=True).indices)
    return torch.cat(selected, -1)


def clamp_to_finite(values: Tensor) -> Tensor:
    """Replace -inf and NaN with a finite value that leaves room to rank masked experts and dropped groups below it."""
    lowest = torch.finfo(values.dtype).min / 4
    return values.nan_to_num(lowest).clamp(lowest, -lowest)


def compute_group_mask(selection: Tensor, masked: Tensor, groups: Groups) -> Tensor:
    """Return whether each expert's group is among its token's `groups.kept` best."""
    shape = (groups.count, selection.shape[-1] // groups.count)
    best = selection.masked_fill(masked, -math.inf).unflatten(-1, shape).topk(groups.top).values
    scores = clamp_to_finite(best.masked_fill(best == -math.inf, 0).sum(-1))
    scores = scores.masked_fill(masked.unflatten(-1, shape).all(-1), torch.finfo(scores.dtype).min)
    kept = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, find_largest(scores, groups.kept), True)
    return kept.repeat_interleave(shape[1], -1)


def select_top_k(
    logits: Tensor, log_s: Tensor, masked: Tensor, bias: Tensor | None, groups: Groups | None, config: RouteConfig
) -> Tensor:
    """Return [T, k]: the experts with the largest s + bias. Masked experts rank last, above only the dropped groups."""
    if not config.fisher and bias is None and groups is None:
        return find_largest(logits.clamp_min(MASKED_LOGIT_THRESHOLD), config.top_k)
    s, lowest = log_s.exp(), torch.finfo(log_s.dtype).min
    selection = s if bias is None else clamp_to_finite(s + bias.to(s.dtype))
    selection = selection.masked_fill(masked, lowest / 2)
    if groups is not None:
        selection = selection.masked_fill(~compute_group_mask(selection, masked, groups), lowest)
    return find_largest(selection, config.top_k)


def compute_margin_bins(
    log_s: Tensor, masked: Tensor, indices: Tensor, bias: Tensor, bounds: Tensor | None, config: RouteConfig
) -> Tensor:
    """Return the bin of each expert's margin: the token's cutoff minus the expert's s."""
    s, bias = log_s.exp(), bias.to(log_s.dtype)
    selection = (s + bias).masked_fill(masked, -math.inf)
    cutoff = selection.scatter(1, indices, -math.inf).amax(-1, keepdim=True)
    if config.has_balancer:  # the cutoff is midway to the k-th score, and the bins are logarithmic around the bias
        cutoff = (cutoff + selection.gather(1, indices).amin(-1, keepdim=True)) / 2
        offset = cutoff - (s + bias)
        offset = torch.where(offset == 0, -MARGIN_OF_TIE * cutoff.abs(), offset)
        distance = offset.sign() * (1 + offset.abs() / MARGIN_RESOLUTION).log2()
        position = (1 + distance / MARGIN_LOG_RANGE) * (config.bins / 2)
    else:
        low, high = (bias.min() - 1, bias.max() + 1) if bounds is None else bounds.unbind()
        position = (cutoff - s - low) * (config.bins / (high - low))
    return position.nan_to_num(0).clamp(0, config.bins - 1).long()


def compute_weights(log_s: Tensor, config: RouteConfig) -> Tensor:
    """Return the weights [T, k], from ln s [T, k] of the selected experts."""
    if not config.normalize:
        return config.scale * log_s.exp()
    all_masked = (log_s == -math.inf).all(-1, keepdim=True)
    return config.scale * log_s.masked_fill(all_masked, 0).softmax(-1).masked_fill(all_masked, 0)
