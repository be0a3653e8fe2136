"""The study of ways to balance the load: its arms, and the comparisons fixed before it ran. No arm is tuned."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .protocol import Comparison, Protocol
from .settings import Settings
from .takagi import EXPERTS

DEFAULTS: dict[str, dict[str, Any]] = {
    "loss 0.01": {"balance_weight": 0.01},
    "sign 0.001": {"balance_weight": 0.0, "gate": "sign rule", "extra_weight": 0.001},
    "quantile": {"balance_weight": 0.0, "gate": "quantile"},
}
TENFOLD_STRENGTH: dict[str, dict[str, Any]] = {
    "loss 0.1": {"balance_weight": 0.1},
    "sign 0.01": {"balance_weight": 0.0, "gate": "sign rule", "extra_weight": 0.01},
}
STAGE = "untuned"

PRIMARY = [
    Comparison(STAGE, "quantile", baseline, measure)
    for baseline in ("loss 0.01", "sign 0.001")
    for measure in ("loss", "load_cv")
]


def run_primary(protocol: Protocol, bases: Sequence[Settings]) -> None:
    _test_arms(protocol, bases, DEFAULTS)


def run_exploratory(protocol: Protocol, bases: Sequence[Settings]) -> None:
    _test_arms(protocol, bases, TENFOLD_STRENGTH)


def _test_arms(protocol: Protocol, bases: Sequence[Settings], arms: dict[str, dict[str, Any]]) -> None:
    for base in bases:
        for arm, changes in arms.items():
            protocol.test_arm(STAGE, arm, replace(base, experts=EXPERTS, **changes))
