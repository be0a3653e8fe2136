"""Fisher speed along paths between the routing distributions of a trained model."""

from dataclasses import replace

import torch
from torch import Tensor

from moe_fused import geometry

from .data import LENGTH, Task
from .run_log import Row
from .settings import Settings
from .train import train_model

SEGMENTS = 50


def compute_speeds(path: Tensor) -> Tensor:
    """Each segment's Fisher speed over the distance between the ends: 1 on a geodesic. `path` is [n, ..., E]."""
    return geometry.distance(path[:-1], path[1:]) * (len(path) - 1) / geometry.distance(path[0], path[-1])


def measure_speeds(task: Task, base: Settings, device: str) -> list[Row]:
    """Trains a softmax router, and joins the distributions of the tokens of two held-out sequences, pair by pair."""
    model, _ = train_model(task, replace(base, experts=8), device)
    with torch.no_grad():
        probs = model.route_inputs(task.test.inputs[:2].to(device)).probs.cpu().double()
    start, end = (probs / probs.sum(-1, keepdim=True)).view(2, LENGTH, -1)
    times = torch.linspace(0, 1, SEGMENTS + 1, dtype=torch.float64).tolist()
    slerp = compute_speeds(torch.stack([geometry.slerp(start, end, t) for t in times]))
    linear = compute_speeds(torch.stack([start.lerp(end, t) for t in times]))
    return [
        {"pair": pair, "t": (i + 0.5) / SEGMENTS, "slerp": slerp[i, pair].item(), "linear": linear[i, pair].item()}
        for pair in range(LENGTH)
        for i in range(SEGMENTS)
    ]
