"""How often a build runs the batch, in PyTorch and in the runtime, and that the runs it saves were not needed."""

import collections
import contextlib
import copy
import subprocess
import sys
import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ort_trainer import ExportMismatchError, ORTTrainer, UnsupportedModelError, optim
from ort_trainer._compile.autodiff.rules import RULES
from ort_trainer._engine.programs import Programs
from ort_trainer._engine.trial import Trial
from ort_trainer._runtime.program import Program
from ort_trainer._torch import check, frontend
from ort_trainer._torch.capture.functional_model import FunctionalModel
from ort_trainer._torch.capture.rng import PinnedRandomness
from tests.support import ROOT, Lambda, assert_identical, classification_batches, mlp


def as_library_code(function):
    """Keeps the watch from taking the function for a part of the model, and undoing its counts."""
    return types.FunctionType(function.__code__, {"__name__": "types", "torch": torch}, closure=function.__closure__)


@pytest.fixture
def runs(monkeypatch):
    """Counts the forward passes outside the export, the backward passes, and the runs of programs."""
    counts = collections.Counter()

    def count(owner, method, name):
        function = getattr(owner, method)

        def counted(*args, **kwargs):
            counts.update([name])
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, method, as_library_code(counted))

    def uncounted_capture(*args, capture=frontend.capture, **kwargs):
        before = counts["forward"]
        graph = capture(*args, **kwargs)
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

frontend.capture = lambda *_, **__: sys.exit(10 + ("torch._dynamo" in sys.modules))
ORTTrainer(torch.nn.Linear(2, 2), None, optim.SGDConfig(), "mse").train_step(torch.ones(3, 2), torch.ones(3, 2))
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 10, result.stderr


def wide(function):
    """Its activations are large, and its first call stores a text, so that a build calls it twice."""

    def forward(m, x):
        m.kind = "stored"
        return m.last(function(m, m.first(x).relu_()))

    return Lambda(forward, first=nn.Linear(6, 4096), last=nn.Linear(4096, 3), kind=None)


@pytest.fixture
def products(monkeypatch):
    """Lists the large products that the eager run really computes."""
    computed, compute = [], PinnedRandomness._compute

    def listing(self, func, args, kwargs):
        result = compute(self, func, args, kwargs)
        if func is torch.ops.aten.addmm.default and result.shape[1] == 4096:
            computed.append(result.shape)
        return result

    monkeypatch.setattr(PinnedRandomness, "_compute", as_library_code(listing))
    return computed


def test_the_second_call_leaves_out_the_arithmetic(runs, products):
    trainer_for(wide(lambda m, y: F.batch_norm(y, None, None, training=True))).train_step(*classification_batches(1))
    assert (runs["forward"], len(products)) == (2, 1)


LOOKS = {
    "item": lambda y: y.sum().item(),
    "tolist": lambda y: y[0, :3].tolist(),
    "text": lambda y: repr(y.detach().mean()),
    "array": lambda y: y.detach().numpy().max(),
    "count": lambda y: len(y.nonzero()),
}


@pytest.mark.parametrize("name", LOOKS)
def test_the_forward_never_sees_the_values_that_were_left_out(name, capsys):
    def prints(m, y):
        with contextlib.suppress(BaseException):
            print(LOOKS[name](y))
        return y

    model, (batch,) = wide(prints), classification_batches(1)
    trainer = trainer_for(model)
    call = trainer._frontend.read(batch, {}, True).call
    trainer._frontend.functional_for(call, batch, True)
    model(batch[0])
    first, *others = capsys.readouterr().out.splitlines()
    assert others == [first, first]


def keeps_an_average(m, y):
    if not hasattr(m, "average"):
        m.average = torch.zeros_like(y)
    return y + m.average.lerp_(y.detach(), 0.1)


def keeps_the_last(m, y):
    last, m.kept = getattr(m, "kept", y), y.detach()
    return y + last


def is_warm_later(m, y):
    y, m.is_warm = y * 2 if hasattr(m, "is_warm") else y * 3, True
    return y


@pytest.mark.parametrize("function", [keeps_an_average, keeps_the_last, is_warm_later])
def test_large_carried_state_is_refused(function):
    with pytest.raises(UnsupportedModelError, match="computes with what its previous call kept"):
        trainer_for(wide(function)).train_step(*classification_batches(1))
