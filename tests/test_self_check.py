"""`ort-trainer info --check` holds on a sound machine, and fails where training is wrong."""

import dataclasses

import pytest
import torch
from click.testing import CliRunner

from ort_trainer import ORTTrainer
from ort_trainer._cli import cli
from ort_trainer._cli.self_check import behaviours, comparison, trials

CPU = torch.device("cpu")


def check(device):
    return CliRunner().invoke(cli, ["info", "--check", device])


def verdicts(result):
    return [line.split()[0] for line in result.output.splitlines() if line.startswith(("held", "FAILED"))]


@pytest.fixture
def perceptron(monkeypatch):
    """Leaves only this model to be trained, and times it briefly."""
    monkeypatch.setattr(comparison, "_ROUND_SECONDS", 0.01)
    monkeypatch.setattr(trials, "IN_FLOAT32", {"perceptron": trials.IN_FLOAT32["perceptron"]})
    return trials.IN_FLOAT32["perceptron"]


def test_a_sound_machine_holds(perceptron):
    result = check("cpu")
    assert (result.exit_code, verdicts(result)) == (0, ["held"] * 4), result.output
    assert "4 of 4 held on cpu" in result.output


@pytest.mark.slow
def test_every_model_holds():
    result = check("cpu")
    assert (result.exit_code, verdicts(result)) == (0, ["held"] * 7), result.output


def test_one_bias_that_learns_too_fast_is_noticed(perceptron):
    rates = iter([1.05e-3, 1e-3])

    def optimizer(weights):
        *others, bias = weights
        return torch.optim.AdamW([{"params": others}, {"params": [bias], "lr": next(rates)}], eps=1e-6)

    finding = comparison.compare(dataclasses.replace(perceptron, optimizer=optimizer), CPU)
    assert not finding.held
    assert "weights 5e-02" in finding.detail


def test_a_checkpoint_that_is_not_loaded_is_noticed(monkeypatch):
    monkeypatch.setattr(ORTTrainer, "load_checkpoint", lambda self, path: {})
    assert not behaviours.resume(CPU).held


def test_an_error_is_reported_and_the_other_checks_run(perceptron, monkeypatch):
    def fail(self, *batch):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(ORTTrainer, "train_step", fail)
    result = check("cpu")
    assert (result.exit_code, verdicts(result)) == (1, ["FAILED"] * 4)
    assert "no kernel image is available" in result.output
    assert "Do not rely on training on cpu" in result.output


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", ""])
def test_an_unknown_device_is_refused(device):
    result = check(device)
    assert result.exit_code == 2
    assert "is not cpu, cuda or cuda:N" in result.output


def test_without_a_gpu_it_says_what_is_missing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = check("cuda")
    assert result.exit_code == 1
    assert "Cannot train on CUDA" in result.output
    assert "Providers:" in result.output
