"""Real signals, sent at every line of a step, a flush and a load, and all through a build."""

import contextlib
import gc
import itertools
import logging
import random
import signal
import sys
import threading
import time

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ort_trainer import ORTTrainer, amp, checkpoint
from tests.support import assert_identical

X, Y = torch.randn(8, 6, generator=torch.Generator().manual_seed(0)), torch.arange(8) % 3


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@pytest.fixture(autouse=True)
def usual_ctrl_c():
    with handling(signal.SIGINT, signal.default_int_handler):
        yield


def signalled(action, moment, number=signal.SIGINT, event="line"):
    """Runs the action, with a signal at that one of its lines or calls. Returns how many it came to."""
    count = 0

    def trace(frame, seen, _):
        nonlocal count
        if seen == event:
            count += 1
            if count == moment:
                sys.settrace(None)
                if event == "line":
                    signal.raise_signal(number)
                else:
                    signal.getsignal(number)(number, frame)
        return trace if event == "line" else None

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
    return count


def new_trainer(model=None, **options):
    torch.manual_seed(0)
    model = model or nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Dropout(0.2), nn.Linear(5, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    options["lr_scheduler"] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return model, ORTTrainer(model, optim_config=optimizer, loss_fn="cross_entropy", options=options)


@pytest.fixture(scope="module")
def run():
    """A trainer with all that a step can change, and its states after each of four micro-batches."""
    mixed = {"enabled": True, "loss_scaler": amp.DynamicLossScaler(loss_scale=8, up_scale_window=1)}
    _, trainer = new_trainer(batch={"gradient_accumulation_steps": 2}, mixed_precision=mixed)
    states = [(trainer.train_step(X, Y), trainer.state_dict())[1] for _ in range(4)]
    return trainer, states


@pytest.mark.parametrize("name", ["open a window", "close a window", "flush", "load"])
def test_ctrl_c_at_any_line_leaves_the_old_state_or_the_new(run, name):
    trainer, states = run
    old, action = {
        "open a window": (states[1], lambda: trainer.train_step(X, Y)),
        "close a window": (states[2], lambda: trainer.train_step(X, Y)),
        "flush": (states[2], trainer.flush),
        "load": (states[3], lambda: trainer.load_state_dict(states[0])),
    }[name]
    for _ in range(2):
        trainer.load_state_dict(old)
        lines = signalled(action, 0)
    new, outcomes = trainer.state_dict(), set()
    for moment in range(1, lines, 1 + lines // 150):
        trainer.load_state_dict(old)
        with pytest.raises(KeyboardInterrupt):
            signalled(action, moment)
        state = trainer.state_dict()
        outcomes.add(is_old := state["train_step_info"] == old["train_step_info"])
        assert_identical(state, old if is_old else new)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert sys.getprofile() is None
    assert outcomes == {True, False}


def other_thread_gets_a_turn(trainer):
    thread = threading.Thread(target=trainer.state_dict, daemon=True)
    thread.start()
    thread.join(30)
    return not thread.is_alive()


@pytest.mark.parametrize("name", ["step", "save", "load"])
def test_a_call_that_is_broken_off_as_it_begins_or_ends_keeps_no_thread_waiting(run, tmp_path, name):
    trainer, path = run[0], tmp_path / "run.ckpt"
    trainer.save_checkpoint(path)
    action = {
        "step": lambda: trainer.eval_step(X, Y),
        "save": lambda: trainer.save_checkpoint(path, overwrite=True),
        "load": lambda: trainer.load_checkpoint(path),
    }[name]
    assert other_thread_gets_a_turn(trainer)
    action()
    lines = signalled(action, 0)
    for moment in [*range(1, 30), *range(lines - 30, lines + 1)]:
        with contextlib.suppress(KeyboardInterrupt):
            signalled(action, moment)
        assert other_thread_gets_a_turn(trainer)


def test_a_handler_that_saves_sees_a_whole_step(run, tmp_path):
    trainer, states = run
    trainer.load_state_dict(states[2])
    lines = signalled(lambda: trainer.train_step(X, Y), 0)
    with handling(signal.SIGTERM, lambda *_: trainer.save_checkpoint(tmp_path / "last.ckpt", overwrite=True)):
        for moment in range(lines // 4, lines * 3 // 4, lines // 20):
            trainer.load_state_dict(states[2])
            signalled(lambda: trainer.train_step(X, Y), moment, signal.SIGTERM)
            assert_identical(checkpoint.load(tmp_path / "last.ckpt"), states[3])


def surroundings(model):
    return {
        "tensors": list(map(id, itertools.chain(model.parameters(), model.buffers()))),
        "modes": [module.training for module in model.modules()],
        "autograd": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.compiler.is_compiling()),
        "overrides": (torch._C._len_torch_function_stack(), _get_current_dispatch_mode_stack()),
        "patches": (nn.Module.__call__, nn.Module.__getattr__, torch.backends.mkldnn.enabled),
        "process": (sys.stderr, logging.root.manager.disable, gc.get_threshold(), signal.getsignal(signal.SIGINT)),
    }


def test_ctrl_c_breaks_off_a_build_and_leaves_the_module_whole(run):
    model, trainer = new_trainer(nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5).eval(), nn.Linear(5, 3)))
    calls = signalled(lambda: trainer.eval_step(X, Y), 0, event="call")
    state, draws = trainer.state_dict(), random.Random(0)
    with torch.no_grad():
        before = surroundings(model)
        # Evenly on a logarithmic scale, as the early phases are the short ones.
        for moment in [int(200 * (calls / 250) ** draws.random()) for _ in range(25)]:
            trainer.rebuild()
            with pytest.raises(KeyboardInterrupt):
                signalled(lambda: trainer.train_step(X, Y), moment, event="call")
            assert surroundings(model) == before
            assert_identical(trainer.state_dict(), state)
    expected = F.cross_entropy(model(X), Y).detach()
    torch.testing.assert_close(trainer.train_step(X, Y)[0], expected)


@pytest.mark.exports  # a build from the cache has no point to break off at, and the step would end first
def test_a_handler_that_saves_during_a_build_sees_the_real_weights(run, tmp_path):
    model, trainer = new_trainer(nn.Linear(6, 3))
    model.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
    state = trainer.state_dict()

    def save_and_exit(*_):
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        sys.exit(143)

    with handling(signal.SIGTERM, save_and_exit), pytest.raises(SystemExit):
        trainer.train_step(X, Y)
    assert_identical(checkpoint.load(tmp_path / "last.ckpt"), state)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs a signal that wakes a sleeping thread")
def test_ctrl_c_does_not_wait_for_a_slow_forward():
    class Slow(nn.Linear):
        def forward(self, x):
            threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
            time.sleep(30)
            pytest.fail("The forward ran to its end.")

    model, trainer = new_trainer(Slow(6, 3))
    before = surroundings(model)
    with pytest.raises(KeyboardInterrupt):
        trainer.train_step(X, Y)
    assert surroundings(model) == before
