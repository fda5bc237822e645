import pytest

from ort_trainer import _native
from tests.support import unavailable


@pytest.fixture(autouse=True)
def kernels(request, monkeypatch):
    if other_build := request.config.getoption("--kernels"):
        monkeypatch.setattr(_native, "library_path", lambda: other_build)
    if _native.library_path() is None:
        unavailable("the native kernels were not compiled")
