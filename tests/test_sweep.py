"""The sweep of architectures tells its four outcomes apart, and its page lists the whole catalog."""

import os
import time
from unittest import mock

import pytest
import torch
from click.testing import CliRunner

from ort_trainer import ORTTrainer
from tests.support import Lambda
from tools.sweep import report
from tools.sweep.__main__ import main
from tools.sweep.architecture import Architecture
from tools.sweep.catalog import ARCHITECTURES
from tools.sweep.comparison import Result, compare, crashed
from tools.sweep.isolation import in_a_fork


def scaling(forward):
    return Architecture(
        "scaling",
        lambda: Lambda(forward, weight=torch.ones(4)),
        lambda config, shape: {"x": torch.randn(shape.rows, 4), "label": torch.randn(shape.rows, 4)},
        torch.nn.functional.mse_loss,
    )


def test_a_model_with_a_state_space_matches():
    result = compare(ARCHITECTURES["mamba2"])
    assert (result.outcome, result.detail, result.builds) == ("match", "", 1)


@pytest.mark.parametrize("fault", [1.002, float("nan")])
def test_a_slightly_wrong_gradient_in_the_second_batch_is_found(fault):
    train_step = ORTTrainer.train_step

    def faulty(trainer, **batch):
        results = train_step(trainer, **batch)
        if trainer.train_step_info.step == 2:
            for state in trainer.optim_config.state.values():
                state["momentum_buffer"] *= fault
        return results

    with mock.patch.object(ORTTrainer, "train_step", faulty):
        result = compare(scaling(lambda m, x: x * m.weight))
    assert result.outcome == "wrong"
    assert "batch 2: the gradient of weight" in result.detail


def test_a_refusal_has_its_cause():
    result = compare(scaling(lambda m, x: x * m.weight * torch.rand((), generator=torch.Generator())))
    assert result.outcome == "refused"
    assert "torch.Generator" in result.detail


@pytest.mark.parametrize(
    ("trial", "detail"),
    [(lambda: os._exit(3), "status 3"), (lambda: time.sleep(60), "no result after"), (lambda: 1 / 0, "ZeroDivision")],
)
def test_a_crash_or_a_hang_ends_one_trial(trial, detail):
    result = in_a_fork(trial, 0.5 if detail == "no result after" else 60, crashed)
    assert result.outcome == "crashed"
    assert detail in result.detail


def test_the_page_is_written_from_a_log(tmp_path, monkeypatch):
    rows = {name: report.Row(name, Result("match", error=1e-6), None) for name in ARCHITECTURES}
    rows["bert"] = report.Row("bert", Result("wrong", "at /a/b/model.py:3", 2.0), None)
    (tmp_path / "log").write_text("".join(row.to_json() + "\n" for row in rows.values()))
    (tmp_path / "page").write_text(report.PAGE.read_text())
    monkeypatch.setattr(report, "PAGE", tmp_path / "page")
    monkeypatch.setattr(report, "version", lambda library: "1")
    assert CliRunner().invoke(main, ["--log", str(tmp_path / "log"), "--write"]).exit_code == 1
    assert f"{len(rows) - 1} of {len(rows)} match" in report.PAGE.read_text()
    assert "| `bert` | off | wrong | 2.0 | at model.py:3 |" in report.PAGE.read_text()


def test_the_page_has_every_architecture():
    page = report.PAGE.read_text()
    assert [name for name in ARCHITECTURES if f"`{name.removeprefix('timm/')}`" not in page and name not in page] == []
