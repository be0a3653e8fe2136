"""The Fisher–Rao study: its arms, and the comparisons fixed before it ran."""

from collections.abc import Sequence
from dataclasses import replace

from .protocol import Comparison, Protocol
from .settings import Settings

EXPERTS = (4, 8)
ROUTER_RATES = {"normal": 0.01, "large": 0.3}
LEARNING_RATES = (0.005, 0.01, 0.02)  # every arm tries these for the rest of the model
GATES = {"softmax": "softmax", "Fisher": "fisher", "Euclidean": "euclidean", "low-rank gate": "low-rank"}
OTHER_RANKS = (3, 4, 5, 7)  # with the main arm's 6, every rank that constrains 8 experts and starves none

# Eight pairs cannot give a p below 2/256, so Holm's correction leaves room for six comparisons at most.
PRIMARY = [
    Comparison(stage, "Fisher", "softmax", measure)
    for stage, measure in [
        ("normal", "loss"),
        ("normal", "load_variance"),
        ("large", "loss"),
        ("large", "spikes"),
        ("large", "dead"),
    ]
]


def run_primary(protocol: Protocol, bases: Sequence[Settings]) -> None:
    _test_main_arms(protocol, bases, "softmax", "Fisher")


def run_exploratory(protocol: Protocol, bases: Sequence[Settings]) -> None:
    _test_main_arms(protocol, bases, "Euclidean", "low-rank gate")
    for base in bases:
        for stage in ROUTER_RATES:
            for experts in EXPERTS:
                softmax = _tune_arm(protocol, base, stage, "softmax", experts)
                protocol.test_arm(stage, "Fisher, no basis", replace(softmax, gate="fisher"))
            softmax, fisher = (_tune_arm(protocol, base, stage, arm, 8) for arm in ("softmax", "Fisher"))
            protocol.test_arm(stage, "softmax, balance 0.1", replace(softmax, balance_weight=0.1))
            for rank in OTHER_RANKS:
                protocol.test_arm(stage, f"Fisher, rank {rank}", replace(fisher, rank=rank))
        for arm, experts in (("no expert layer", 0), ("one expert", 1)):
            trials = [replace(base, experts=experts, lr=lr) for lr in LEARNING_RATES]
            protocol.test_arm("control", arm, protocol.tune_arm(arm, trials))


def _test_main_arms(protocol: Protocol, bases: Sequence[Settings], *arms: str) -> None:
    for base in bases:
        for stage in ROUTER_RATES:
            for experts in EXPERTS:
                for arm in arms:
                    protocol.test_arm(stage, arm, _tune_arm(protocol, base, stage, arm, experts))


def _tune_arm(protocol: Protocol, base: Settings, stage: str, arm: str, experts: int) -> Settings:
    """Tunes with 8 experts. The rank is three quarters of the experts, and the balance loss is left as it is."""

    def build_settings(experts: int, lr: float) -> Settings:
        rank = 0 if arm == "softmax" else experts * 3 // 4
        return replace(base, experts=experts, gate=GATES[arm], rank=rank, lr=lr, router_lr=ROUTER_RATES[stage])

    return build_settings(experts, protocol.tune_arm(arm, [build_settings(8, lr) for lr in LEARNING_RATES]).lr)
