import pytest

from tests.cuda.helpers import run_on_cpu, run_on_gpu
from tests.cuda.stand_in import StandIn


@pytest.fixture
def stand_in(monkeypatch):
    return StandIn(monkeypatch)


@pytest.fixture(params=["stand_in", "real_gpu"])
def gpu(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["cpu_kernels", "real_gpu"])
def run_graph(request):
    """A function from a lowered graph and its inputs to its outputs."""
    if request.param == "cpu_kernels":
        return run_on_cpu
    request.getfixturevalue("real_gpu")
    return run_on_gpu
