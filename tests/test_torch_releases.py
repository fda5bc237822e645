"""What happens on a release of PyTorch that is newer than those tested."""

import re
import tomllib
import warnings

import pytest
import torch
from packaging.requirements import Requirement

from ort_trainer import ExportMismatchError, ORTTrainer
from ort_trainer._compile.autodiff import rules
from ort_trainer._torch import releases
from ort_trainer._torch.releases import NEWEST_TESTED, must_check_export
from tests.support import ROOT, classification_batches, mlp

MAJOR, MINOR = NEWEST_TESTED


@pytest.fixture
def pretend_release(monkeypatch):
    releases._warn_once.cache_clear()
    yield lambda version: monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    releases._warn_once.cache_clear()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", ["2.11.0+cpu", f"{MAJOR}.{MINOR}.9+cu130"])
def test_a_tested_release_leaves_the_check_to_the_user(pretend_release, version):
    pretend_release(version)
    assert [must_check_export(asked) for asked in (False, True)] == [False, True]


@pytest.mark.parametrize("version", [f"{MAJOR}.{MINOR + 1}.0a0+git1234", f"{MAJOR}.100.0", f"{MAJOR + 1}.0.0.dev1"])
def test_a_newer_release_is_always_checked_and_warned_of_once(pretend_release, version):
    pretend_release(version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [must_check_export(asked) for asked in (True, False, False)] == [True, True, True]
    assert [version in str(warning.message) for warning in caught] == [True]


def test_a_gradient_that_a_newer_release_changed_is_found_with_the_check_off(pretend_release, monkeypatch):
    monkeypatch.setitem(rules.RULES, "Tanh", rules.RULES["Sigmoid"])
    model, (batch,) = mlp(), classification_batches(1)
    trainer = ORTTrainer(
        model,
        optim_config=torch.optim.SGD(model.parameters(), lr=0.1),
        loss_fn=torch.nn.functional.cross_entropy,
        options={"debug": {"check_model_export": False}},
    )
    pretend_release(f"{MAJOR}.{MINOR + 1}.0")
    with pytest.warns(UserWarning, match="is tested with PyTorch up to"), pytest.raises(ExportMismatchError):
        trainer.train_step(batch)


def test_the_range_that_is_declared_is_the_one_that_is_run():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (declared,) = [item for item in map(Requirement, project["dependencies"]) if item.name == "torch"]
    oldest, newest = re.findall(r"torch==(\d+\.\d+)", (ROOT / ".ci" / "versions").read_text(encoding="utf-8"))
    assert str(declared.specifier) == f">={oldest}"
    assert newest == f"{MAJOR}.{MINOR}"
