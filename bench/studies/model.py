"""A one-block Switch Transformer."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_fused import Routing, dispatch_plan

from .data import ALPHABET, LENGTH, WINDOW, Task
from .gates import Gate
from .settings import Settings

CAPACITY_FACTOR = 1.25
HEADS = 2


class Output(NamedTuple):
    logits: Tensor
    routing: Routing | None = None  # over the flattened tokens
    kept: Tensor | None = None  # [tokens]: False where the expert was full


class Experts(nn.Module):
    """Two-layer MLPs, evaluated together on a buffer of `capacity` rows each."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(count, width, width) / math.sqrt(width))
        self.bias = nn.Parameter(torch.zeros(count, 1, width))
        self.down = nn.Parameter(torch.randn(count, width, width) / math.sqrt(width))

    def forward(self, buffer: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, buffer, self.up).relu() @ self.down

    def dispatch_tokens(self, hidden: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's output from its expert, 0 if it was dropped, and which tokens were kept."""
        count, (tokens, width) = len(self.up), hidden.shape
        capacity = math.ceil(CAPACITY_FACTOR * tokens / count)
        plan = dispatch_plan(indices, count, capacity=capacity)
        expert, kept = indices[:, 0], plan.kept[:, 0]
        position = plan.inverse.view(-1) - F.pad(plan.offsets, (1, 0))[expert]
        rows = torch.where(kept, expert * capacity + position, count * capacity)  # dropped tokens share a spare row
        buffer = hidden.new_zeros(count * capacity + 1, width).index_add(0, rows, hidden)
        outputs = self(buffer[:-1].view(count, capacity, width)).view(-1, width)
        return F.pad(outputs, (0, 0, 0, 1)).index_select(0, rows), kept


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(hidden).unflatten(-1, (3, HEADS, -1)).unbind(2))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Characters(nn.Module):
    """Embeds each character with the two before it, so that the experts have context from the first step."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(WINDOW * ALPHABET, width) / math.sqrt(WINDOW))
        self.position = nn.Parameter(torch.zeros(LENGTH, width))

    def forward(self, symbols: Tensor) -> Tensor:
        rows = symbols.unfold(1, WINDOW, 1) + ALPHABET * torch.arange(WINDOW, device=symbols.device)
        return self.table.index_select(0, rows.flatten()).view(*rows.shape, -1).sum(2) + self.position


class Switch(nn.Module):
    """Embedding, attention, the expert layer, a linear head. Only text has attention."""

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__()
        width = settings.width
        self.embed = Characters(width) if task.text else nn.Linear(task.train.inputs.shape[-1], width)
        self.attention = Attention(width) if task.text else None
        self.head = nn.Linear(width, task.classes)
        # Last, so that the arms of one seed start from the same weights whatever their gates sample.
        self.experts = Experts(settings.experts, width) if settings.experts else None
        self.gate = Gate(settings) if settings.experts > 1 else None

    def encode_inputs(self, inputs: Tensor) -> Tensor:
        hidden = self.embed(inputs)
        if self.attention is not None:
            hidden = hidden + self.attention(apply_layer_norm(hidden))
        return hidden.flatten(0, 1)

    def route_inputs(self, inputs: Tensor) -> Routing:
        return self.gate(apply_layer_norm(self.encode_inputs(inputs)))

    def forward(self, inputs: Tensor) -> Output:
        hidden, routing, kept = self.encode_inputs(inputs), None, None
        normed = apply_layer_norm(hidden)
        if self.gate is not None:
            routing = self.gate(normed)
            outputs, kept = self.experts.dispatch_tokens(normed, routing.indices)
            hidden = hidden + routing.weights * outputs
        elif self.experts is not None:
            hidden = hidden + self.experts(normed[None])[0]
        return Output(self.head(apply_layer_norm(hidden)), routing, kept)


def apply_layer_norm(hidden: Tensor) -> Tensor:
    return F.layer_norm(hidden, hidden.shape[-1:])
