"""Runs the kernels on the GPU if there is one, and in Triton's interpreter otherwise."""

import importlib.util
import itertools
import os
from collections import defaultdict
from pathlib import Path

import aot
import emulator
import pytest
import torch
from targets import NVIDIA

# Subprocesses that tests start import the support modules too.
SUPPORT_DIRECTORY = str(Path(__file__).parent / "support")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), SUPPORT_DIRECTORY]))
os.environ["USE_HUB_KERNELS"] = "0"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # otherwise each xdist worker starts one compiler process per core
torch.set_num_threads(1)

# Importing Megatron-Core patches torch for the whole process, after which no tensor can be unpickled. These files are
# collected only when they are named on the command line, as frameworks/test_isolated_megatron.py does in a subprocess.
collect_ignore_glob = ["*/test_megatron*.py"]

MAX_CACHED_GPU_BYTES = 2**30


def pytest_addoption(parser):
    parser.addoption("--emulate", choices=NVIDIA, help="run the kernels' PTX on the CPU: see tests/support/emulator")
    parser.addoption("--seed", type=int, default=0, help="the random seed; tests must pass with any, as a GPU's differ")
    parser.addoption("--sample", type=int, default=1, metavar="N", help="run only every N-th test of each file")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "compiled(every_gpu=False): also run in tests/support/emulator")
    config.addinivalue_line("markers", "gpu: set automatically on each test that uses the `device` fixture")
    config.addinivalue_line("markers", "slow: run only with --slow")
    config.addinivalue_line("markers", "xdist_group(name): pytest-xdist's, which the minimum environment lacks")
    config.addinivalue_line("markers", "needs(*packages): skipped unless these optional packages are installed")
    config.option.loadscopereorder = False  # xdist would schedule the files with few tests last, and they are slowest
    if target := config.getoption("--emulate"):  # before any query for a GPU, which would load the real driver
        os.environ.pop("TRITON_INTERPRET", None)
        emulator.install(target)
    elif not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this on import
        import interpreter

        interpreter.install()
    if target or not torch.cuda.is_available():
        # Triton's deprecations are UserWarnings from its own modules. Without a GPU it runs no other library's kernels.
        config.addinivalue_line("filterwarnings", "error:.*deprecated|TRITON_DEFAULT_FP_FUSION:UserWarning:triton")


def pytest_itemcollected(item):
    if "device" in item.fixturenames:
        item.add_marker(pytest.mark.gpu)
    packages = [package for marker in item.iter_markers("needs") for package in marker.args]
    if missing := [package for package in packages if importlib.util.find_spec(package) is None]:
        item.add_marker(pytest.mark.skip(reason=f"needs {' and '.join(missing)}"))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        filter_items(config, items, lambda item: not item.get_closest_marker("slow"))
    counters = defaultdict(itertools.count)
    filter_items(config, items, lambda item: next(counters[item.path]) % config.getoption("--sample") == 0)


def filter_items(config, items, predicate):
    is_selected = {item: predicate(item) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not is_selected[item]])
    items[:] = [item for item in items if is_selected[item]]


def pytest_sessionfinish():
    aot.stop_worker()


@pytest.fixture(scope="session")
def device(pytestconfig):
    return torch.device("cpu" if pytestconfig.getoption("--emulate") or not torch.cuda.is_available() else "cuda")


@pytest.fixture(scope="session")
def cuda_device(device):
    """`device`, for a test that is skipped without a GPU."""
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    return device


@pytest.fixture(params=["reference", "triton"])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def set_seed(pytestconfig):
    torch.manual_seed(pytestconfig.getoption("--seed"))


@pytest.fixture(autouse=True)
def clean_up_gpu(pytestconfig):
    """Reports an asynchronous CUDA error in the test that caused it, and frees memory for the other xdist workers."""
    yield
    if not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if hasattr(pytestconfig, "workerinput"):
            os._exit(1)  # every later test would fail in this CUDA context; xdist reports the crash and starts a worker
        raise
    if torch.cuda.memory_reserved() > MAX_CACHED_GPU_BYTES:
        torch.cuda.empty_cache()
