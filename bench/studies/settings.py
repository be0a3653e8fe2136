"""Everything that decides the outcome of one training run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    data: str = "clusters"
    experts: int = 8  # 1 is a plain feed-forward layer of one expert's size, and 0 leaves the layer out
    seed: int = 0
    held_out: str = "test"  # or "tuning": the two share no example

    steps: int = 600
    batch: int = 64  # sequences
    width: int = 32
    lr: float = 0.02
    router_lr: float = 0.01

    gate: str = "softmax"  # or "euclidean", "fisher", "low-rank"; or softmax with a bias: "sign rule", "quantile"
    rank: int = 0  # 0 is no basis
    balance_weight: float = 0.01

    extra_loss: str = "none"  # or "hinge", "squared" (both Takagi), "smoothness", "entropy"
    extra_weight: float = 0.0  # also the sign rule's rate
    depth: int = 3
    ema_decay: float = 0.9
    warmup_steps: int = 100
