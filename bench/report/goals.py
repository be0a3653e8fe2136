"""Compares results with their goals. Every ratio is between two implementations of one case, from one process."""

from collections.abc import Iterator
from typing import NamedTuple

from cases.case import COPY, LIMITS, OURS, Goal, get_base_name
from cases.shapes import TOKENS
from measure.results import Result

MAX_FIRST_CALL_SECONDS = 10
MIN_HOPPER_TFLOPS = 550  # from `TOKENS` tokens
MIN_BANDWIDTH_SHARE = 0.8
KEYS = {"device": "device_us", "wall": "wall_us", "memory": "peak_bytes"}


class GoalResult(NamedTuple):
    job: str
    case: str
    label: str
    value: float | None  # None where an implementation is missing, failed, or could not be captured
    goal: float
    at_most: bool

    @property
    def attainment(self) -> float:
        """1 or more where the goal is met."""
        assert self.value is not None
        return self.goal / self.value if self.at_most else self.value / self.goal


def get_measurement(result: Result, implementation: str, key: str) -> float | None:
    return result["contenders"].get(implementation, {}).get(key)


def get_best_measurement(result: Result, baseline: str, key: str) -> float | None:
    """Return the minimum over the variants of `baseline`, or None if a variant, possibly the best, is missing."""
    measurements = [entry.get(key) for name, entry in result["contenders"].items() if get_base_name(name) == baseline]
    return None if None in measurements else min(measurements, default=None)


def divide_optional(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def compute_ratio(result: Result, implementation: str, measure: str) -> float | None:
    return divide_optional(
        get_measurement(result, implementation, KEYS[measure]), get_measurement(result, OURS, KEYS[measure])
    )


def compute_best_ratio(result: Result, baseline: str, measure: str) -> float | None:
    return divide_optional(
        get_best_measurement(result, baseline, KEYS[measure]), get_measurement(result, OURS, KEYS[measure])
    )


def compute_copy_ratio(result: Result) -> float | None:
    """Our device time over that of the case's copy."""
    return divide_optional(1, compute_ratio(result, COPY, "device"))


def compute_tflops(result: Result, implementation: str) -> float | None:
    """Uses the wall time, which every implementation has."""
    rate = divide_optional(result.get("flops"), get_measurement(result, implementation, "wall_us"))
    return rate and rate / 1e6


def compute_bandwidth_share(result: Result, implementation: str) -> float | None:
    """Return the selected experts' bytes over the device time, as a share of the GPU's nominal memory bandwidth."""
    rate = divide_optional(result.get("weight_bytes"), get_measurement(result, implementation, "device_us"))
    return rate and divide_optional(1e6 * rate, result["peak_bytes_per_s"])


def evaluate_goals(results: list[Result]) -> Iterator[GoalResult]:
    for result in results:
        identity = result["job"], result["name"]
        for goal in map(Goal._make, result["goals"]):
            label = f"{goal.against} / ours, {goal.measure}"
            yield GoalResult(
                *identity, label, compute_best_ratio(result, goal.against, goal.measure), goal.ratio, goal.at_most
            )
        if seconds := get_measurement(result, OURS, "first_call_s"):
            yield GoalResult(*identity, "first call, seconds", seconds, MAX_FIRST_CALL_SECONDS, True)
        if result.get("flops") and result["capability"] == 9 and result["tokens"] >= TOKENS:
            yield GoalResult(*identity, "TFLOP/s", compute_tflops(result, OURS), MIN_HOPPER_TFLOPS, False)
        if result.get("weight_bytes"):
            share = compute_bandwidth_share(result, OURS)
            yield GoalResult(*identity, "share of the memory bandwidth", share, MIN_BANDWIDTH_SHARE, False)


def sort_worst_first(goal_results: list[GoalResult]) -> list[GoalResult]:
    """Return the measured goals in ascending order of attainment."""
    return sorted(
        (goal_result for goal_result in goal_results if goal_result.value is not None),
        key=lambda goal_result: goal_result.attainment,
    )


def find_slower_timings(results: list[Result]) -> list[tuple[float, str, str, str]]:
    """(its time over ours, case, implementation, clock) wherever another implementation is faster, worst first."""
    return sorted(
        (ratio, result["name"], name, clock)
        for result in results
        for name in result["contenders"]
        if name not in LIMITS and not name.startswith(OURS)
        for clock in ("device", "wall")
        if (ratio := compute_ratio(result, name, clock)) and ratio < 1
    )


def find_problems(results: list[Result], kind: str) -> list[tuple[str, str, str]]:
    """(case, implementation, message) of each implementation that has an "error", or was "skipped"."""
    return [(r["name"], name, entry[kind]) for r in results for name, entry in r["contenders"].items() if kind in entry]
