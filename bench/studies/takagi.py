"""The Takagi study: its arms, and the comparisons fixed before it ran."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .protocol import Comparison, Protocol
from .settings import Settings

EXPERTS = 27


def _build_grid(name: str, values: Sequence[float], **fixed: str) -> list[dict[str, Any]]:
    return [{name: value, "balance_weight": balance, **fixed} for value in values for balance in (0.1, 0.3)]


# Six trials for each arm. The last two arms ask whether something simpler than a tree does as well.
TRIALS = {
    "balance": [{"balance_weight": weight} for weight in (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)],
    "Takagi": _build_grid("extra_weight", (0.03, 0.1, 0.3), extra_loss="hinge"),
    "smoothness": _build_grid("extra_weight", (0.01, 0.1, 1.0), extra_loss="smoothness"),
    "entropy penalty": _build_grid("extra_weight", (0.01, 0.03, 0.1), extra_loss="entropy"),
    "slower router": _build_grid("router_lr", (0.001, 0.003, 0.005)),
}

# Each ablation is its baseline, then what differs from CENTRE.
CENTRE = {"balance_weight": 0.1, "extra_loss": "hinge", "extra_weight": 0.1}
OFF = {"extra_loss": "none", "extra_weight": 0.0}
ABLATIONS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "off": (None, OFF),
    "weight 0.01": ("off", {"extra_weight": 0.01}),
    "weight 0.1": ("off", {}),
    "weight 1": ("off", {"extra_weight": 1.0}),
    "depth 1": ("weight 0.1", {"depth": 1}),
    "depth 2": ("weight 0.1", {"depth": 2}),
    "squared": ("weight 0.1", {"extra_loss": "squared"}),
    "raw batches": ("weight 0.1", {"ema_decay": 0.0}),
    "no warm-up": ("weight 0.1", {"warmup_steps": 0}),
    "weak balance, off": (None, OFF | {"balance_weight": 0.01}),
    "weak balance, weight 0.1": ("weak balance, off", {"balance_weight": 0.01}),
    "weak balance, raw batches": ("weak balance, weight 0.1", {"balance_weight": 0.01, "ema_decay": 0.0}),
    "weak balance, no warm-up": ("weak balance, weight 0.1", {"balance_weight": 0.01, "warmup_steps": 0}),
}

PRIMARY = [Comparison("tuned", "Takagi", "balance", name) for name in ("loss", "churn", "communication", "load_cv")]


def run_primary(protocol: Protocol, bases: Sequence[Settings]) -> None:
    _test_tuned_arms(protocol, bases, "balance", "Takagi")


def run_exploratory(protocol: Protocol, bases: Sequence[Settings]) -> None:
    _test_tuned_arms(protocol, bases, "smoothness", "entropy penalty", "slower router")
    for base in bases:
        for arm, (_, changes) in ABLATIONS.items():
            protocol.test_arm("ablation", arm, replace(base, experts=EXPERTS, **CENTRE | changes))
    for arm in ("off", "weight 0.1"):  # does the effect outlast the start of training?
        settings = replace(bases[0], experts=EXPERTS, **CENTRE | ABLATIONS[arm][1])
        protocol.test_arm("longer", arm, replace(settings, steps=5 * settings.steps))


def _test_tuned_arms(protocol: Protocol, bases: Sequence[Settings], *arms: str) -> None:
    """Every arm, the baseline too, is tuned for the claim under test: the least churn at matched loss."""
    for base in bases:
        for arm in arms:
            trials = [replace(base, experts=EXPERTS, **changes) for changes in TRIALS[arm]]
            protocol.test_arm("tuned", arm, protocol.tune_arm(arm, trials, goal="churn"))
