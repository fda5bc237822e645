"""What follows from an evaluation: its row, the user's callback, and the best weights."""

import signal

from ort_trainer._base.errors import CheckpointError
from ort_trainer._base.validation import warn
from ort_trainer._fit import best
from ort_trainer._fit.catalog import Checkpoint
from ort_trainer._fit.context import FitContext
from ort_trainer._fit.display import Display
from ort_trainer._fit.evaluation import evaluate
from ort_trainer._fit.metrics import Metrics, Row
from ort_trainer._fit.monitor import Figures, best_cost
from ort_trainer._fit.saver import Saver
from ort_trainer._fit.tracker import Tracker


class Evaluator:
    def __init__(self, context: FitContext, tracker: Tracker, saver: Saver, metrics: Metrics, display: Display) -> None:
        self._context = context
        self._tracker = tracker
        self._saver = saver
        self._metrics = metrics
        self._display = display
        self.has_evaluated = False  # in this call

    def evaluate(self) -> None:
        context = self._context
        step = context.step
        figures = evaluate(context, self._tracker.loader.generators)
        with context.ranks.in_unison():
            context.config.check_is_monitored_in(list(figures))
        with self._tracker.changing():
            self._tracker.note_evaluation(figures)
        self.has_evaluated = True
        if step:
            self._metrics.record(step, figures)
        self._display.show_evaluation(step, figures)
        self._keep_if_best(figures)
        self._call_back(self._metrics.rows[-1] if step else {"step": 0, "loss": None, **figures})

    def conclude(self) -> None:
        """Says why the call has stopped if it was early, and restores the best weights if that is wanted."""
        standing = self._tracker.standing
        if standing is None or self._tracker.monitor != self._context.config.monitor:
            return  # a resumed script is passing this call on its way to a later one
        if self._tracker.is_out_of_patience():
            self._display.say(
                f"Stopped at step {self._context.step}: {standing['monitor']} has had no new best in "
                f"the last {standing['misses']} of its evaluations. To go on, raise patience."
            )
        if self._context.config.restore_best:
            self._restore_best()

    def _best_held(self) -> best.WeightsCopy | Checkpoint | None:
        folder = self._saver.folder
        return self._context.cache.best if folder is None else folder.best(self._tracker.monitor)

    def _keep_if_best(self, figures: Figures) -> None:
        context = self._context
        if not best.beats(figures, self._best_held(), self._tracker.monitor):
            return
        if self._saver.folder is not None:
            self._saver.is_due = True
        elif context.config.restore_best:
            context.cache.best = None  # frees it before the next is made
            context.cache.best = best.copy_weights(context.state, figures)

    def _call_back(self, row: Row) -> None:
        if (on_eval := self._context.config.on_eval) is None:
            return
        generators = self._tracker.loader.generators
        before = generators.state()
        try:
            on_eval(dict(row))
        except KeyboardInterrupt:
            self._context.stop.request(signal.SIGINT)
        finally:
            generators.restore(before)

    def _restore_best(self) -> None:
        context = self._context
        tracker = self._tracker
        standing = tracker.standing
        assert standing is not None
        self._keep_if_best(tracker.figures)  # they may have been evaluated by a call that did not keep them
        held = self._best_held()
        name = tracker.monitor.name
        if held is None or not best.beats(held.figures, None, tracker.monitor):
            warn(f"No weights with a finite {name} have been kept, so restore_best leaves the model as it is.")
            return
        if best_cost(standing) < tracker.monitor.cost(held.figures):
            warn(
                f"The best weights, those of step {standing['best_step']}, have not been kept. "
                f"restore_best takes those of step {held.step}."
            )
        try:
            context.ranks.run_on_all(lambda: best.load_weights(context.state, context.framework, held))
        except CheckpointError as error:
            error.add_note("Training has ended and is saved. Only restore_best has failed.")
            raise
        tracker.figures = held.figures
        tracker.publish()
        self._display.say(f"The model has the weights of step {held.step}, with {name} {held.figures[name]:.4g}.")
