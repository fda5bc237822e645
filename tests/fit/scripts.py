"""What the processes of the signal tests run. Their parent imports this once, so that each starts in no time."""

import gc
import os
import pickle
import signal
import time

from ort_trainer._fit import folder as run_folder
from tests.fit.fitting import BATCHES, Average, early_stopping, restart, shuffled, untimed

SETTINGS = {"epochs": 3, "checkpoint_every": 2, "keep": 2, "progress": False}


def train(folder, pipe, workers=0, pause=None, seed=0):
    """Reports where it pauses, and there waits for a word from the test."""

    def wait(place):
        if place == pause:
            pipe.send(place)
            pipe.recv()

    class Evaluation:
        def __iter__(self):
            yield BATCHES[0]
            wait("evaluation")
            yield BATCHES[1]

    def before(function, place):
        def wrapper(*args):
            wait(place(*args))
            return function(*args)

        return wrapper

    os.setpgid(0, 0)
    os.replace = before(os.replace, lambda source, target: f"renaming {target.name}")
    run_folder.RunFolder._prune = before(run_folder.RunFolder._prune, lambda _: f"pruning at {info.step}")
    trainer = restart(accumulation=2, seed=seed)
    info = trainer.train_step_info
    trainer._programs.step = before(trainer._programs.step, lambda *_: f"computing {info.step + 1}")
    trainer._state.commit = before(trainer._state.commit, lambda *_: f"inside {info.step + 1}")
    try:
        trainer.fit(
            shuffled(workers),
            eval_loader=Evaluation(),
            checkpoint_dir=folder,
            on_step=lambda info, loss: wait(f"after {info.step}"),
            **SETTINGS,
        )
    except KeyboardInterrupt:
        pipe.send("KeyboardInterrupt")


def train_on_a_stalled_loader(folder, pipe):
    def batches():
        yield from BATCHES
        pipe.send("stalled")
        time.sleep(600)

    os.setpgid(0, 0)
    restart().fit(batches(), max_steps=9, checkpoint_dir=folder, progress=False)


def train_with_a_handler(folder, pipe):
    def on_step(info, loss):
        signal.raise_signal(signal.SIGTERM)

    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, lambda *_: pipe.send(sorted(os.listdir(folder))))
    restart().fit(BATCHES, epochs=1, checkpoint_dir=folder, on_step=on_step, progress=False)


def stop_early(folder, pipe, number=None, at=None, seed=0):
    """Sends itself the signal `number` in the evaluation of step `at`."""
    os.setpgid(0, 0)
    trainer = restart(seed=seed)
    average = Average(trainer)

    def on_eval(row):
        average.on_eval(row)
        if row["step"] == at:
            signal.raise_signal(number)

    history = trainer.fit(shuffled(), checkpoint_dir=folder, **early_stopping(trainer, average) | {"on_eval": on_eval})
    pipe.send_bytes(pickle.dumps([untimed(history), trainer.state_dict()["model"], average.state]))


if os.environ.get("FIT_TESTS_PRELOAD"):
    # A process's first export is slow, so the forks start after it.
    restart().fit(shuffled(), max_steps=1, progress=False)
    gc.freeze()  # or each fork's first collection would copy the whole heap
