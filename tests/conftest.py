import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # idle threads would spin on the other workers' cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

from ort_trainer import _native
from tests.support import unavailable


def pytest_addoption(parser):
    parser.addoption("--kernels", metavar="LIBRARY", help="Another build of the native kernels, for tests/native.")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["native", "standard"])
def native(request):
    """Runs a test on our kernels and again on standard operators."""
    if request.param == "native" and _native.library_path() is None:
        unavailable("the native kernels were not compiled")
    return request.param == "native"
