"""What the studies measure, each as a function of plain tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor

DEVICES = 3
SPIKE_WINDOW, SPIKE_FACTOR = 20, 3.0
DEAD_WINDOW, DEAD_SHARE = 10, 0.1


def compute_load_variance(counts: Tensor) -> float:
    """The variance over experts of load / fair load: the square of the coefficient of variation."""
    return (counts / counts.double().mean()).var(correction=0).item()


def compute_spike_percent(norms: Tensor) -> float:
    """Percent of steps whose gradient norm is over three times the median of the 20 before."""
    windows = norms.unfold(0, min(SPIKE_WINDOW + 1, len(norms)), 1)
    return compute_percent(windows[:, -1] > SPIKE_FACTOR * windows[:, :-1].median(1).values)


def compute_dead_percent(counts: Tensor) -> float:
    """Percent of experts with under a tenth of the fair load, over windows of 10 steps. `counts` is [steps, E]."""
    size = min(DEAD_WINDOW, len(counts))
    load = counts.unfold(0, size, size).sum(-1).double()
    return compute_percent(load < DEAD_SHARE * load.mean(1, keepdim=True))


def compute_communication(selected: Tensor, experts: int) -> float:
    """Percent of tokens whose expert is on another device. `chosen` is [sequences, length].

    Each of the root's three subtrees is a device. A sequence is kept whole, on the device that most of it chose.
    """
    per_device = F.one_hot(selected * DEVICES // experts, DEVICES).sum(1)
    return 100 - 100 * per_device.amax(1).sum().item() / selected.numel()


def compute_percent(flags: Tensor) -> float:
    return 100 * torch.count_nonzero(flags).item() / flags.numel()
