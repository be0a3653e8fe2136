"""Runs one launch. Blocks run in a random order, and so do a block's warps between barriers."""

from typing import NamedTuple

import numpy as np

from .known import find_unknown_instructions
from .parsing import Program
from .values import LANES
from .warp import Warp


class Launch(NamedTuple):
    program: Program
    grid: tuple[int, int, int]
    threads: int  # of a block
    shared: int  # bytes
    parameters: dict[str, int]  # the bits of each


def broadcast_to_lanes(values):
    return {name: np.full(32, value, np.uint64) for name, value in values.items()}


@np.errstate(all="ignore")
def run(launch, memory, rng):
    unknown = find_unknown_instructions(launch.program)
    assert not unknown, f"the emulator does not know {unknown}"
    blocks = list(np.ndindex(*launch.grid))
    for block in rng.sample(blocks, len(blocks)):
        position = {f"%ctaid.{axis}": index for axis, index in zip("xyz", block, strict=True)}
        sizes = {f"%nctaid.{axis}": size for axis, size in zip("xyz", launch.grid, strict=True)}
        registers = broadcast_to_lanes(launch.parameters | position | sizes)
        shared = np.full(-(-launch.shared // 16) * 16, 255, np.uint8)
        threads = [(LANES + first).astype(np.uint64) for first in range(0, launch.threads, 32)]
        warps = [Warp(launch.program, registers | {"%tid.x": ids}, shared, memory).run() for ids in threads]
        while True:
            rng.shuffle(warps)
            waiting = [next(warp, False) for warp in warps]
            if not any(waiting):
                break
            assert all(waiting), "only some warps reached a barrier"
