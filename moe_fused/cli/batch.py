"""Logits in the layout that the kernels accept, and sampling of their rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_fused.limits import MASKED_LOGIT_THRESHOLD


class Batch(NamedTuple):
    logits: Tensor  # [T, E], in a dtype that the kernels accept
    mask: Tensor | None  # [T], True for an active token; None if all are active

    @classmethod
    def from_logits(cls, logits: Tensor) -> "Batch":
        """Mask the tokens that contain NaN or +inf, which would make every loss NaN, or only masked logits."""
        rows = logits.reshape(-1, logits.shape[-1])
        rows = (rows if rows.dtype in (torch.float16, torch.bfloat16) else rows.float()).contiguous()
        max_logit = rows.amax(-1)  # NaN if any is
        is_routable = max_logit.isfinite() & (max_logit > MASKED_LOGIT_THRESHOLD)
        return cls(rows, None if is_routable.all() else is_routable)

    @property
    def active_token_count(self) -> int:
        return len(self.logits) if self.mask is None else int(self.mask.sum())

    def select_rows(self, rows: Tensor | slice, device: torch.device) -> "Batch":
        return Batch(self.logits[rows].to(device), None if self.mask is None else self.mask[rows].to(device))

    def sample_rows(self, max_tokens: int, device: torch.device) -> "Batch":
        """Return a seeded random sample that prefers active tokens. A stride could hit only one sequence position."""
        if len(self.logits) <= max_tokens:
            return self.select_rows(slice(None), device)
        priority = torch.rand(len(self.logits), generator=torch.Generator().manual_seed(0))
        priority = priority if self.mask is None else priority + self.mask.cpu()
        return self.select_rows(priority.topk(max_tokens).indices.sort().values, device)
