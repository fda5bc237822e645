"""The entry to `fit`: it restores the run, and puts together the loop for one call."""

import threading
from contextlib import ExitStack, closing
from typing import Any

from ort_trainer._base import progress
from ort_trainer._base.turns import turn
from ort_trainer._engine.train_state import TrainState
from ort_trainer._fit import resuming
from ort_trainer._fit.changes import Changes
from ort_trainer._fit.config import FitConfig
from ort_trainer._fit.context import FitCache, FitContext
from ort_trainer._fit.display import Display
from ort_trainer._fit.folder import RunFolder
from ort_trainer._fit.loop import Loop
from ort_trainer._fit.metrics import Metrics, Row
from ort_trainer._fit.protocols import Framework, Trainer
from ort_trainer._fit.saver import Saver
from ort_trainer._fit.signals import StopSignals
from ort_trainer._fit.tracker import Tracker


class Fitter:
    """Runs the calls of `fit` on one trainer, one at a time."""

    def __init__(self, state: TrainState, framework: Framework, fingerprint: str | None) -> None:
        """`fingerprint` is that of the ONNX model that the trainer was made from, if it was."""
        self._state = state
        self._framework = framework
        self._cache = FitCache(Changes(framework.settings), fingerprint)
        self._lock = threading.RLock()

    def fit(self, trainer: Trainer, config: FitConfig) -> list[Row]:
        config.check(self._framework)
        with self._lock, progress.silenced(not config.progress):
            with StopSignals(self._framework.is_worker_failure) as stop, ExitStack() as stack:
                context = FitContext(trainer, self._state, self._framework, config, self._cache, stop)
                try:
                    loop, is_past_goal = _prepare(context, stack)
                except Exception as error:
                    context.ranks.abandon(error)
                    raise
                history = loop.run(is_past_goal)
            stop.end_as_asked()
        return history

    def sample_batches(self) -> list[Any]:
        """Returns one batch from the loader of the latest call, or none if there is no such batch."""
        return [] if self._cache.loader is None else self._cache.loader.sample()


def _prepare(context: FitContext, stack: ExitStack) -> tuple[Loop, bool]:
    """Returns the loop, and whether the checkpoint that the trainer has loaded is past this call's goal."""
    config = context.config
    display = stack.enter_context(closing(Display(config.progress and context.ranks.rank == 0)))
    if not context.continues_last_call():
        context.cache.changes.made = []

    folder = newest = None
    is_past_goal = False
    if config.folder is not None:
        folder = RunFolder(config.folder, config.keep, context.ranks)
        stack.enter_context(folder.opened(config.resume))
        newest, is_past_goal = resuming.resume(context, folder, display)

    context.ranks.run_on_all(lambda: resuming.restore_user_state(context, is_past_goal))
    with turn():
        context.cache.changes.begin_call()
        tracker = Tracker(context, resuming.position_loader(context), newest)
    stack.callback(tracker.loader.pause)

    metrics = stack.enter_context(closing(Metrics()))
    context.ranks.run_on_all(lambda: _open_outputs(context, metrics))
    if not is_past_goal:
        tracker.follow_monitor(metrics.rows)
    saver = Saver(context, tracker, metrics, folder, newest)
    return Loop(context, tracker, saver, metrics, display), is_past_goal


def _open_outputs(context: FitContext, metrics: Metrics) -> None:
    config = context.config
    writes = context.ranks.rank == 0
    if writes and config.tensorboard_folder is not None:
        metrics.board = context.framework.open_board(config.tensorboard_folder, context.step + 1)
    if config.folder is not None:
        metrics.take_over(config.folder, context.step, writes=writes)
