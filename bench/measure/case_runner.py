"""Builds and times the implementations of one case."""

import contextlib
import gc
import traceback
from collections.abc import Callable
from functools import partial

import torch
from cases.case import LIMITS, OURS, Call, Case, Setup, UnavailableError, get_base_name

from moe_fused.benchmark import timing

from .results import Result


def prepare_call(case: Case, implementation: str, setup: Setup) -> tuple[Call, float]:
    """Build an implementation and make its first call, which compiles. Return the call and that duration in seconds."""
    if not setup.smoke:
        timing.leave_default_stream()
    call = case.builders[implementation](setup)
    return call, timing.measure_seconds(call)


def measure_calls(call: Call, setup: Setup) -> Result:
    if setup.smoke:
        return {"wall_us": 1e6 * timing.measure_seconds(call)}
    return {"wall_us": timing.measure_wall_us(call), "peak_bytes": timing.measure_peak_bytes(call)}


def measure_replays(call: Call, setup: Setup) -> Result:
    return {} if setup.smoke else {"device_us": timing.measure_device_us(call)}


class CaseRunner:
    """One case, in two phases: compiling, which other processes may do meanwhile, and timing, which they may not.

    A CUDA error or a failed capture can invalidate the process's CUDA context. So the implementations that the goals
    need run first, and the captures last.
    """

    def __init__(self, case: Case, smoke: bool) -> None:
        torch.compiler.reset()  # the cases share their code, so Dynamo would reach its limit of recompilations
        self.setup = case.make_setup(smoke)
        self.calls: dict[str, Call] = {}
        self.measurements: dict[str, Result] = {name: {} for name in case.builders}
        needed = {OURS, *LIMITS, *(goal.against for goal in case.goals)}
        for name in sorted(case.builders, key=lambda name: get_base_name(name) not in needed):
            self._record(name, partial(self._prepare, case, name))
            _release_memory()

    def measure_all(self) -> dict[str, Result]:
        for measure in (measure_calls, measure_replays):
            for name in self.calls:
                self._record(name, partial(measure, self.calls[name], self.setup))
        self.calls.clear()
        _release_memory()
        return self.measurements

    def _prepare(self, case: Case, name: str) -> Result:
        self.calls[name], seconds = prepare_call(case, name, self.setup)
        return {"first_call_s": seconds} if case.cold else {}

    def _record(self, name: str, action: Callable[[], Result]) -> None:
        try:
            self.measurements[name] |= action()
        except UnavailableError as reason:
            self.measurements[name] = {"skipped": str(reason)}
        except Exception as error:  # one implementation's failure must not cost the rest of the GPU's time
            traceback.print_exc()
            self.measurements[name]["error"] = f"{type(error).__name__}: {error}".partition("\n")[0][:200]


def _release_memory() -> None:
    """Free cached GPU memory for other workers. After a CUDA error, which is already recorded, this fails too."""
    gc.collect()
    with contextlib.suppress(RuntimeError):
        torch.cuda.empty_cache()
