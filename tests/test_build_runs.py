"""How often a build runs the batch, in PyTorch and in the runtime, and that the runs it saves were not needed."""

import collections
import copy
import subprocess
import sys
import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ort_trainer import ExportMismatchError, ORTTrainer, optim
from ort_trainer._compile.autodiff.rules import RULES
from ort_trainer._engine.programs import Programs
from ort_trainer._engine.trial import Trial
from ort_trainer._runtime.program import Program
from ort_trainer._torch import check, frontend
from ort_trainer._torch.capture.functional_model import FunctionalModel
from tests.support import ROOT, Lambda, assert_identical, classification_batches, mlp


@pytest.fixture
def runs(monkeypatch):
    """Counts the forward passes outside the export, the backward passes, and the runs of programs."""
    counts = collections.Counter()

    def count(owner, method, name):
        function = getattr(owner, method)

        def counted(*args, **kwargs):
            counts.update([name])
            return function(*args, **kwargs)

        # As a library's code, or the watch would take the counting for a part of the model.
        monkeypatch.setattr(
            owner, method, types.FunctionType(counted.__code__, {"__name__": "types"}, closure=counted.__closure__)
        )

    def uncounted_capture(*args, capture=frontend.capture):
        before = counts["forward"]
        graph = capture(*args)
        counts["forward"] = before
        return graph

    count(FunctionalModel, "run", "forward")
    count(FunctionalModel, "run_backward", "backward")
    count(Program, "run", "program")
    monkeypatch.setattr(frontend, "capture", uncounted_capture)
    return counts


def trainer_for(model, *, checked=True, **options):
    options = {"utils": {"seed": 3}, "debug": {"check_model_export": checked}, **options}
    return ORTTrainer(model, None, optim.SGDConfig(lr=0.1), "cross_entropy", options)


def around(function):
    return Lambda(lambda m, x: m.last(function(m, m.first(x).tanh())), first=nn.Linear(6, 8), last=nn.Linear(8, 3))


def takes_an_id(m, y):
    return y * (id(m) > 0)


TABLE = torch.arange(8.0)

# Each with the forward passes, the backward passes and the program's runs of its first step.
MODELS = {
    "plain": (lambda m, y: y, (1, 1, 1)),
    "dropout": (lambda m, y: F.dropout(y, 0.3) + F.dropout(y.T, 0.6).T, (1, 1, 1)),
    "the id of no tensor": (takes_an_id, (1, 1, 1)),
    "a tensor from outside": (lambda m, y: y * TABLE, (1, 1, 1)),
    "noise before dropout": (lambda m, y: F.dropout(y + torch.randn_like(y), 0.3), (1, 1, 2)),
    "noise after dropout": (lambda m, y: F.dropout(y, 0.3) + torch.randn_like(y), (2, 1, 2)),
    "a mask of its own": (lambda m, y: y * torch.empty_like(y).bernoulli_(0.5), (2, 2, 2)),
    "an unused mask": (lambda m, y: [F.dropout(y[0], 0.5), F.dropout(y, 0.3)][1], (2, 2, 2)),
    "checkpointing": (lambda m, y: checkpoint(F.dropout, y, 0.3, use_reentrant=False), (2, 2, 2)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_first_step_is_the_same_with_the_check_and_without(name, runs):
    function, expected_runs = MODELS[name]
    model, batches = around(function), classification_batches(2)
    checked, unchecked = trainer_for(model), trainer_for(copy.deepcopy(model), checked=False)
    first = checked.train_step(batches[0])
    assert (runs["forward"], runs["backward"], runs["program"]) == expected_runs
    runs.clear()
    assert_identical(first, unchecked.train_step(batches[0]))
    assert runs == {"forward": 1, "program": 1}
    assert_identical(checked.train_step(batches[1]), unchecked.train_step(batches[1]))
    assert_identical(checked.state_dict()["model"], unchecked.state_dict()["model"])
    assert all(weight.grad is None for weight in model.parameters())


def test_the_first_evaluation_runs_once_on_each_side(runs):
    trainer_for(nn.Sequential(mlp(), nn.Dropout(), nn.BatchNorm1d(3))).eval_step(*classification_batches(1))
    assert runs == {"forward": 1, "program": 1}


def test_a_step_that_rounds_is_not_the_one_that_is_checked(runs):
    trainer = trainer_for(around(MODELS["dropout"][0]), mixed_precision={"enabled": True, "dtype": "bfloat16"})
    trainer.train_step(*classification_batches(1))
    assert runs == {"forward": 1, "backward": 1, "program": 2}


@pytest.mark.parametrize("name", MODELS)
def test_a_wrong_gradient_is_found(name, monkeypatch):
    right = RULES["Tanh"]
    monkeypatch.setitem(RULES, "Tanh", lambda op, node, grad: right(op, node, op.Mul(grad, 1.01)))
    with pytest.raises(ExportMismatchError, match=r"'first\.weight'"):
        trainer_for(around(MODELS[name][0])).train_step(*classification_batches(1))


def test_masks_in_another_order_than_pytorchs_are_no_mismatch(monkeypatch):
    model, (batch,) = around(lambda m, y: [F.dropout(y, 0.5), F.dropout(y, 0.3)][1]), classification_batches(1)
    expected = trainer_for(copy.deepcopy(model), checked=False).train_step(batch)
    monkeypatch.setattr(Trial, "can_run_step", lambda self, stream=None, mask_sizes=(): bool(mask_sizes))
    assert_identical(trainer_for(model).train_step(batch), expected)


def test_a_check_that_was_broken_off_compares_the_next_batch(monkeypatch, runs):
    def interrupt(*_):
        raise KeyboardInterrupt

    trainer, batches = trainer_for(mlp()), classification_batches(2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Programs, "_check", interrupt)
        trainer.train_step(batches[0])
    trainer.train_step(batches[1])
    assert runs == {"forward": 2, "backward": 2, "program": 1}


def test_one_nudge_is_enough_if_it_explains_the_difference(monkeypatch, runs):
    for name in ("_VALUE_TOLERANCE", "_VALUE_FLOOR", "_GRADIENT_TOLERANCE", "_GRADIENT_FLOOR"):
        monkeypatch.setattr(check, name, 0)
    trainer_for(mlp()).train_step(*classification_batches(1))
    assert runs == {"forward": 2, "backward": 2, "program": 1}


def test_the_eager_run_does_not_import_dynamo():
    script = """
import sys, torch
from ort_trainer import ORTTrainer, optim
from ort_trainer._torch import frontend

frontend.capture = lambda *_: sys.exit(10 + ("torch._dynamo" in sys.modules))
ORTTrainer(torch.nn.Linear(2, 2), None, optim.SGDConfig(), "mse").train_step(torch.ones(3, 2), torch.ones(3, 2))
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 10, result.stderr
