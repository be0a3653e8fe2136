"""A case's result: one JSON object, which says what was measured on which GPU, and is saved as one line."""

import importlib.metadata
import json
import shutil
import subprocess
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import torch
from cases.case import Case, format_dtype

PACKAGES = ("torch", "triton", "transformers", "megatron-core", "transformer_engine", "triton_kernels")
PACKAGES += ("liger_kernel", "sonic-moe")

Result = dict[str, Any]


def make_result(case: Case, measurements: dict[str, Result], smoke: bool) -> Result:
    return {
        "name": case.name,
        "job": case.job,
        "shape": case.shape,
        "tokens": case.tokens,
        "dtype": format_dtype(case.dtype),
        "goals": [list(goal) for goal in case.goals],
        "flops": case.flops,
        "weight_bytes": case.weight_bytes,
        "contenders": measurements,
        "smoke": smoke,
        "gpu": get_gpu_name(smoke),
        **({} if smoke else _describe_gpu()),
        "versions": _get_versions(),
        "commit": _get_commit(),
        "date": datetime.now(UTC).date().isoformat(),
    }


def append_result(path: Path, result: Result) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(result) + "\n")


def load_results(*paths: Path) -> dict[str, list[Result]]:
    """Return the results by GPU name. A case that was measured again replaces its earlier line as a whole."""
    by_gpu: dict[str, dict[str, Result]] = {}
    for path in paths:
        for result in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
            by_gpu.setdefault(result["gpu"], {})[result["name"]] = result
    return {gpu: list(results.values()) for gpu, results in by_gpu.items()}


def get_gpu_name(smoke: bool) -> str:
    return "none" if smoke else torch.cuda.get_device_name()


def _describe_gpu() -> Result:
    """Return the compute capability, and the nominal memory bandwidth: two transfers for each cycle, clocked in kHz."""
    gpu = torch.cuda.get_device_properties()
    return {
        "capability": None if torch.version.hip else gpu.major,
        "peak_bytes_per_s": 2 * 1e3 * gpu.memory_clock_rate * gpu.memory_bus_width / 8,
    }


@cache
def _get_versions() -> dict[str, str]:
    installed = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in PACKAGES}
    return {name: package.version for name, package in installed.items() if package} | {"torch": str(torch.__version__)}


@cache
def _get_commit() -> str:
    if not shutil.which("git"):
        return "unknown"
    command = ["git", "describe", "--always", "--dirty"]
    return (
        subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip() or "unknown"
    )
