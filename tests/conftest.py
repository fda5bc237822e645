import os
import tempfile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # idle threads would spin on the other workers' cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

from ort_trainer import _native
from tests import STORE_VARIABLE, stored_graphs
from tests.support import ROOT, unavailable

# The folders and files whose subject is not the export. Their tests share graphs, unless they are marked `exports`.
ON_STORED_GRAPHS = (
    "bundle",
    "checkpoint",
    "cuda",
    "distributed",
    "fit",
    "native",
    "original",
    "resume",
    "test_mixed_precision.py",
    "test_optimizers.py",
    "test_recompute.py",
    "test_reduction.py",
)
_STORE = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption("--kernels", metavar="LIBRARY", help="Another build of the native kernels, for tests/native.")


def pytest_collection_modifyitems(items):
    places = [ROOT / "tests" / name for name in ON_STORED_GRAPHS]
    for item in items:
        if any(map(item.path.is_relative_to, places)):
            item.add_marker("stored_graphs")


def pytest_configure(config):
    """Makes the store's folder, which lasts for this run. The workers of xdist are told of it."""
    stored_graphs.install()
    if hasattr(config, "workerinput"):
        config.stash[_STORE] = config.workerinput["graphs"]
    else:
        folder = tempfile.TemporaryDirectory(prefix="ort-trainer-graphs-")
        config.add_cleanup(folder.cleanup)
        config.stash[_STORE] = folder.name


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["graphs"] = node.config.stash[_STORE]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Opens the store to a test, and to its fixtures of every scope."""
    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("stored_graphs") and not item.get_closest_marker("exports"):
            patch.setenv(STORE_VARIABLE, item.config.stash[_STORE])
        return (yield)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["native", "standard"])
def native(request):
    """Runs a test on our kernels and again on standard operators."""
    if request.param == "native" and _native.library_path() is None:
        unavailable("the native kernels were not compiled")
    return request.param == "native"
