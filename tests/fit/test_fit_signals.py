"""Real processes and real signals."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import random
import signal
import time

import pytest

from ort_trainer import CheckpointError, checkpoint
from tests.fit import scripts
from tests.fit.fitting import BATCHES, logged, restart, saved_steps, untimed
from tests.support import ROOT, assert_identical

PATIENCE = 300


@pytest.fixture(scope="module")
def context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([scripts.__name__])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIT_TESTS_PRELOAD", "1")
        patch.setenv("PYTHONPATH", str(ROOT))
        multiprocessing.forkserver.ensure_running()
    return context


class Process:
    def __init__(self, context, script, folder, **settings):
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=script, args=(folder, theirs), kwargs=settings)
        self.process.start()
        self.pid = self.process.pid
        theirs.close()

    def word(self):
        assert self.pipe.poll(PATIENCE)
        return self.pipe.recv()

    def go_on(self):
        self.pipe.send(None)

    def status(self):
        deadline = time.monotonic() + PATIENCE
        while self.process.exitcode is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return self.process.exitcode


@pytest.fixture(scope="module")
def start(context):
    started = []

    def start(folder, script=scripts.train, **settings):
        started.append(Process(context, script, folder, **settings))
        if "pause" in settings:
            assert started[-1].word() == settings["pause"]
        return started[-1]

    yield start
    for run in started:
        if run.process.is_alive():
            os.killpg(run.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def assert_ends_as_unbroken(start, tmp_path_factory):
    references = {}

    def check(folder, workers=0):
        if workers not in references:
            references[workers] = tmp_path_factory.mktemp("unbroken")
            assert start(references[workers], workers=workers).status() == 0
        assert start(folder, workers=workers, seed=5 if saved_steps(folder) else 0).status() == 0
        pair = folder, references[workers]
        assert_identical(*(checkpoint.load(run / "step-00000007-batch-00000015.ckpt") for run in pair))
        assert untimed(logged(folder)) == untimed(logged(references[workers]))
        assert [name for name in os.listdir(folder) if not name.endswith(".ckpt")] == ["metrics.jsonl"]

    return check


def newest_batch(folder):
    return max((checkpoint.load(path)["train_step_info"]["step"] for path in folder.glob("*.ckpt")), default=0)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
@pytest.mark.parametrize(
    ("pause", "batch", "workers"),
    [
        ("inside 7", 7, 0),
        ("inside 7", 7, 2),
        ("evaluation", 5, 0),
        ("renaming step-00000004-batch-00000008.ckpt", 8, 0),
    ],
)
def test_a_signal_to_the_group_finishes_the_batch_and_saves(
    number, pause, batch, workers, start, assert_ends_as_unbroken, tmp_path
):
    run = start(tmp_path, workers=workers, pause=pause)
    os.killpg(run.pid, number)
    time.sleep(0.3 if workers else 0)  # for their deaths to be reported in the middle of the step
    run.go_on()
    if number == signal.SIGINT:
        assert run.word() == "KeyboardInterrupt"
    assert run.status() == (143 if number == signal.SIGTERM else 0)
    assert newest_batch(tmp_path) == batch
    assert_ends_as_unbroken(tmp_path, workers)


@pytest.mark.parametrize(
    "pause", ["after 3", "inside 7", "evaluation", "renaming step-00000004-batch-00000008.ckpt", "pruning at 8"]
)
def test_sigkill(pause, start, assert_ends_as_unbroken, tmp_path):
    run = start(tmp_path, pause=pause)
    os.kill(run.pid, signal.SIGKILL)
    assert run.status() == -signal.SIGKILL
    assert bool(list(tmp_path.glob(".*.partial"))) == pause.startswith("renaming")
    assert_ends_as_unbroken(tmp_path)


def test_sigkill_at_any_moment(start, assert_ends_as_unbroken, tmp_path):
    delays = random.Random(0)
    for pause in ("after 1", "after 6", "after 11"):
        if newest_batch(tmp_path) >= int(pause.split()[1]):
            continue
        run = start(tmp_path, pause=pause)
        run.go_on()
        time.sleep(delays.uniform(0, 0.02))
        run.process.kill()
        assert run.status() in (0, -signal.SIGKILL)
    assert_ends_as_unbroken(tmp_path)


def test_a_second_ctrl_c_does_not_wait_and_saves_no_half_step(start, assert_ends_as_unbroken, tmp_path):
    run = start(tmp_path, pause="computing 7")
    deadline = time.monotonic() + PATIENCE
    while not run.pipe.poll(0.4) and time.monotonic() < deadline:
        os.kill(run.pid, signal.SIGINT)
    assert run.word() == "KeyboardInterrupt"
    assert run.status() is not None
    assert newest_batch(tmp_path) == 5
    assert_ends_as_unbroken(tmp_path)


def test_a_live_run_holds_its_folder_and_its_orphaned_workers_do_not(start, assert_ends_as_unbroken, tmp_path):
    run = start(tmp_path, workers=2, pause="after 7")
    try:
        with pytest.raises(CheckpointError, match="in use by another run"):
            restart().fit(BATCHES, epochs=1, checkpoint_dir=tmp_path)
        os.kill(run.pid, signal.SIGKILL)
        assert run.status() == -signal.SIGKILL
        os.killpg(run.pid, signal.SIGSTOP)  # before the workers notice the loss of their parent
        assert_ends_as_unbroken(tmp_path, workers=2)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(run.pid, signal.SIGKILL)


def test_a_stalled_loader_does_not_hold_up_the_save(start, tmp_path):
    run = start(tmp_path, scripts.train_on_a_stalled_loader)
    assert run.word() == "stalled"
    os.kill(run.pid, signal.SIGTERM)
    assert run.status() == 143
    assert saved_steps(tmp_path) == [3]


def test_the_scripts_own_handler_runs_after_the_save(start, tmp_path):
    run = start(tmp_path, scripts.train_with_a_handler)
    assert run.word() == ["metrics.jsonl", "step-00000001.ckpt"]
    assert run.status() == 143


def test_handlers_are_put_back():
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    restart().fit(BATCHES, epochs=1)
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before


def test_a_run_that_stops_early_ends_alike_after_signals_and_when_started_again(start, tmp_path):
    expected = start(tmp_path / "unbroken", scripts.stop_early).word()
    assert expected[0][-1]["step"] == 10
    folder = tmp_path / "broken"
    assert start(folder, scripts.stop_early, number=signal.SIGTERM, at=6).status() == 143
    assert start(folder, scripts.stop_early, number=signal.SIGKILL, at=10, seed=1).status() == -signal.SIGKILL
    for seed in (2, 3):
        assert_identical(start(folder, scripts.stop_early, seed=seed).word(), expected)
