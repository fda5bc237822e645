"""Decides when the run is saved, and saves it."""

import time
from pathlib import Path

from ort_trainer._base.turns import in_turn
from ort_trainer._fit.catalog import Checkpoint
from ort_trainer._fit.context import FitContext
from ort_trainer._fit.folder import RunFolder
from ort_trainer._fit.metrics import Metrics
from ort_trainer._fit.tracker import SaveStatus, Tracker

_SECONDS_BETWEEN_SAVES = 600.0  # without `checkpoint_every`


class Saver:
    def __init__(
        self,
        context: FitContext,
        tracker: Tracker,
        metrics: Metrics,
        folder: RunFolder | None,
        newest: Checkpoint | None,
    ) -> None:
        self._context = context
        self._tracker = tracker
        self._metrics = metrics
        self.folder = folder
        self.newest = newest
        self.is_due = False
        self._saved_at = time.monotonic()

    def is_due_by_clock(self) -> bool:
        """Tells what this rank's clock says. The ranks have to agree on it before they act."""
        has_interval = self._context.config.checkpoint_every is not None
        return not has_interval and time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES

    def save(self) -> None:
        """Adds a checkpoint to the folder, if there is a folder and its newest is out of date."""
        tracker = self._tracker
        if self.folder is not None and tracker.status is not SaveStatus.SAVED:
            self._context.ranks.poll()  # raises if another rank has failed
            tracker.status = SaveStatus.UNSAVABLE
            self._metrics.sync()
            self.newest = self.folder.add(self._context.counters, tracker.figures, tracker.monitor, self._write)
            tracker.status = SaveStatus.SAVED
        self.is_due = False
        self._saved_at = time.monotonic()

    @in_turn
    def _write(self, path: Path) -> None:
        self._context.cache.changes.note(self._tracker.position)
        try:
            self._tracker.publish(saved_by_fit=True)
            self._context.trainer.save_checkpoint(path, overwrite=True)
        finally:
            self._tracker.publish()
