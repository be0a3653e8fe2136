"""The GPUs that the tests compile for."""

from typing import NamedTuple


class Target(NamedTuple):
    backend: str
    arch: int | str
    warp_size: int
    shared_memory: int  # maximum bytes per program


TARGETS = {
    "sm_80": Target("cuda", 80, 32, 99 * 1024),  # an A100 has more, but sm_86 and sm_89 get the same tiles
    "sm_90": Target("cuda", 90, 32, 227 * 1024),
    "sm_100": Target("cuda", 100, 32, 227 * 1024),
    "sm_120": Target("cuda", 120, 32, 99 * 1024),
    "gfx942": Target("hip", "gfx942", 64, 64 * 1024),
    "gfx950": Target("hip", "gfx950", 64, 160 * 1024),
}
NVIDIA = [name for name, target in TARGETS.items() if target.backend == "cuda"]
ALL_TARGETS = TARGETS | {"sm_86": Target("cuda", 86, 32, 99 * 1024)}  # for kernels that fill the shared memory
