import gc
import os
import tempfile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # idle threads would spin on the other workers' cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

from ort_trainer import _native
from ort_trainer._base import cache_folder, progress
from tests import STORE_VARIABLE, stored_graphs
from tests.support import unavailable

# These test the export itself, or that two exports agree. They count as marked `exports`.
ALWAYS_EXPORTING = {
    "live",
    "test_cuda_switches.py",
    "test_export_traps.py",
    "test_forward_graph.py",
    "test_interrupts.py",
    "test_model_families.py",
    "test_randomness.py",
    "test_threads.py",
}
_STORE = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption("--kernels", metavar="LIBRARY", help="Another build of the native kernels, for tests/native.")
    parser.addoption("--seeds", type=_seed_range, metavar="FIRST[-LAST]", help="For tests/test_random_graphs.py.")


def _seed_range(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def pytest_configure(config):
    """Makes the folder of the store and the build cache, which lasts for this run. xdist's workers are told of it."""
    stored_graphs.install()
    progress._PATIENCE = 3600  # or what a test finds on stderr would depend on the machine's speed
    if hasattr(config, "workerinput"):
        config.stash[_STORE] = config.workerinput["graphs"]
    else:
        folder = tempfile.TemporaryDirectory(prefix="ort-trainer-graphs-")
        config.add_cleanup(folder.cleanup)
        config.stash[_STORE] = folder.name
    os.environ[cache_folder.VARIABLE] = os.path.join(config.stash[_STORE], "build-cache")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["graphs"] = node.config.stash[_STORE]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Keeps both workers busy to the end. As an option in pyproject.toml, this would make xdist a requirement."""
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log) if config.getvalue("dist") == "load" else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Opens the store to a test, and to its fixtures of every scope."""
    with pytest.MonkeyPatch.context() as patch:
        if ALWAYS_EXPORTING.isdisjoint(item.path.parts[-2:]) and not item.get_closest_marker("exports"):
            patch.setenv(STORE_VARIABLE, item.config.stash[_STORE])
        if "monkeypatch" in item.fixturenames:  # it may patch the compiler, which no key of the cache would show
            patch.setenv(cache_folder.VARIABLE, "0")
        return (yield)


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Keeps collections from going again and again over the million objects that imports and caches hold."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 50, 100)


def pytest_unconfigure():
    gc.unfreeze()  # or libraries report leaks at the exit


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["native", "standard"])
def native(request):
    """Runs a test on our kernels and again on standard operators."""
    if request.param == "native" and _native.library_path() is None:
        unavailable("the native kernels were not compiled")
    return request.param == "native"
