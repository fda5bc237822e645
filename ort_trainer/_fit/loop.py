"""The loop of one call of `fit`: step, evaluate and save until the goal is reached or a signal comes."""

import contextlib
import signal
from typing import Any

from ort_trainer._base.errors import ConfigError, ORTTrainerError
from ort_trainer._base.interrupts import point_of_no_return, undisturbed
from ort_trainer._base.turns import turn
from ort_trainer._base.validation import warn
from ort_trainer._fit.catalog import Counters
from ort_trainer._fit.context import FitContext
from ort_trainer._fit.display import Display
from ort_trainer._fit.evaluator import Evaluator
from ort_trainer._fit.metrics import Metrics, Row, Throughput
from ort_trainer._fit.resumable_loader import END
from ort_trainer._fit.saver import Saver
from ort_trainer._fit.signals import Interrupted
from ort_trainer._fit.tracker import SaveStatus, Tracker

_MAX_SKIPPED_UPDATES = 100


class Loop:
    """With several ranks, all make the same calls in the same order."""

    def __init__(self, context: FitContext, tracker: Tracker, saver: Saver, metrics: Metrics, display: Display) -> None:
        self._context = context
        self._tracker = tracker
        self._saver = saver
        self._metrics = metrics
        self._display = display
        self._evaluator = Evaluator(context, tracker, saver, metrics, display)
        self._epoch_length = _shortest_length(context, tracker.loader.length())
        self._throughput = Throughput()
        self._skipped_updates = 0  # in a row

    def run(self, is_past_goal: bool) -> list[Row]:
        """Returns the history. A run that `is_past_goal` is left for a later call of the script to go on with."""
        context = self._context
        first_counters = context.counters
        has_ended = False
        try:
            self._announce(is_past_goal)
            if not is_past_goal:
                self._train()
            (number,) = context.ranks.maxima(context.stop.number)
            context.stop.request(int(number))  # all ranks end alike
        except Interrupted:
            self._end_early()
        except (Exception, SystemExit) as error:
            self._end_in_error(error, first_counters)
            raise
        else:
            context.cache.was_cut_short = False
            has_ended = True
        finally:
            # A bad setting has raised already, or will at the next step.
            with turn(), contextlib.suppress(ORTTrainerError):
                context.cache.changes.note(self._tracker.position)
        # A resumed script with several calls passes the earlier ones. What it does between those is out of date, so
        # the next call has to load the checkpoint again.
        is_passed = self._tracker.is_past_goal()
        context.cache.newest = None if is_passed else self._saver.newest
        if has_ended:
            self._display.close()
            self._evaluator.conclude()
        return self._metrics.rows

    def _train(self) -> None:
        while True:
            # After an epoch's last batch, its end comes before the save. A resume then has nothing to read again.
            expects_end = self._seems_at_end_of_epoch()
            if not expects_end and self._evaluate_and_save():
                return
            batch = self._read()
            if batch is END:
                self._end_epoch()
                continue
            if expects_end and self._evaluate_and_save():
                return
            loss = self._step(batch)
            self._call_back(loss)
            self._check_goal_is_in_reach()

    def _evaluate_and_save(self) -> bool:
        """Does each if it is due. Returns whether the run has reached its goal."""
        if self._tracker.owes_evaluation:
            with self._throughput.paused():
                self._evaluator.evaluate()
        is_at_goal = self._tracker.is_at_goal()
        if self._saver.is_due or is_at_goal:
            with self._throughput.paused():
                self._saver.save()
        return is_at_goal

    def _seems_at_end_of_epoch(self) -> bool:
        """Tells what the loader's length suggests. That of an iterable dataset may be wrong."""
        return self._tracker.loader.position["batch"] == self._epoch_length

    def _read(self) -> Any:
        """Returns the next batch, or END if any rank has none. Raises Interrupted if any rank is to stop."""
        context = self._context
        batch = END
        own_signal = 0
        try:
            self._tracker.loader.open_epoch(self._announce_replay)
            batch = self._tracker.loader.read()
        except Interrupted:
            own_signal = context.stop.number
        number, has_ended, is_time = context.ranks.maxima(own_signal, batch is END, self._saver.is_due_by_clock())
        if number:
            context.stop.request(int(number))
            raise Interrupted
        self._saver.is_due |= bool(is_time)
        if has_ended and batch is not END:
            warn("Another rank has run out of batches, so the rest of this rank's epoch is left out.")
        return END if has_ended else batch

    @undisturbed
    def _step(self, batch: Any) -> float:
        """Moves the trainer and the position in the data together, as another thread may save them."""
        context = self._context
        tracker = self._tracker
        step_before = context.step
        loss = self._train_step(batch)
        with tracker.changing():
            tracker.loader.advance(batch)
            tracker.losses = [*tracker.losses, loss]
            tracker.figures = {}
            self._throughput.samples += context.framework.count_samples(batch)
            if context.step > step_before:
                self._end_update()
            elif not context.state.accumulator.count:  # the window has closed without an update
                tracker.losses = []
                self._skipped_updates += 1
        return loss

    def _train_step(self, batch: Any) -> float:
        context = self._context
        info = context.state.info
        fetches = info.fetches
        info.fetches = []  # they could leave the loss out of the results
        try:
            return context.framework.loss_in(context.trainer._train_for_loss(batch), context.trainer)
        finally:
            info.fetches = fetches

    def _end_update(self) -> None:
        self._record_update()
        self._tracker.losses = []
        self._skipped_updates = 0
        config = self._context.config
        self._saver.is_due |= _is_multiple(self._context.step, config.checkpoint_every)
        self._ask_for_evaluation(_is_multiple(self._context.step, config.eval_every))

    def _record_update(self) -> None:
        state = self._context.state
        losses = self._tracker.losses
        total, count, samples = state.ranks.sums(sum(losses), len(losses), self._throughput.samples)
        seconds = self._throughput.lap()
        figures = {
            "loss": total / state.divisor(int(count)),
            "epoch": self._tracker.loader.position["epoch"],
            "lr": state.info.lr,
            "grad_norm": state.info.grad_norm,
            "samples_per_second": samples / seconds,
        }
        self._metrics.record(self._context.step, figures)
        self._display.show_update(self._metrics.rows[-1], samples, seconds)

    def _call_back(self, loss: float) -> None:
        if (on_step := self._context.config.on_step) is None:
            return
        try:
            on_step(self._context.state.info, loss)
        except KeyboardInterrupt:
            self._context.stop.request(signal.SIGINT)
        finally:
            self._tracker.loader.note_draws()
            self._tracker.publish()

    def _check_goal_is_in_reach(self) -> None:
        if self._skipped_updates >= _MAX_SKIPPED_UPDATES and self._context.config.epochs is None:
            raise ORTTrainerError(
                f"{self._skipped_updates} updates in a row were skipped for non-finite gradients, so max_steps is out "
                "of reach. Look for NaN in the data, or lower the learning rate."
            )

    @undisturbed
    def _end_epoch(self) -> None:
        loader = self._tracker.loader
        if not loader.position["batch"]:
            epoch = loader.position["epoch"] + 1
            raise ConfigError(f"loader gave no batches in epoch {epoch}. It must give them each time it is iterated.")
        point_of_no_return()
        with self._tracker.changing():
            self._context.state.schedule.end_epoch()
            loader.close_epoch()
            self._ask_for_evaluation(self._context.config.eval_every is None)

    def _ask_for_evaluation(self, is_due: bool) -> None:
        """Owes an evaluation if one is due or the run is at its goal, unless these weights have had one."""
        tracker = self._tracker
        if self._context.config.eval_loader is not None and not tracker.figures:
            tracker.owes_evaluation |= is_due or tracker.is_at_goal()

    def _end_early(self) -> None:
        self._saver.save()
        self._display.close()
        newest = self._saver.newest
        saved = f" Saved {newest.parts[0]}; run again to go on." if newest else ""
        self._display.say(f"Interrupted at step {self._context.step}.{saved}")

    def _end_in_error(self, error: BaseException, first_counters: Counters) -> None:
        """Saves the steps before a bad batch, or before a fault in the loader or in `on_step`."""
        context = self._context
        folder = self._saver.folder
        context.ranks.abandon(error)
        is_unchanged = context.counters == first_counters and not self._evaluator.has_evaluated
        declines = is_unchanged or self._tracker.status is SaveStatus.UNSAVABLE
        try:
            if folder is not None and not any(context.ranks.maxima(declines)):
                self._saver.save()
                error.add_note(f"The run was saved at step {context.step}, in {folder.path}.")
        except ORTTrainerError as failure:
            error.add_note(f"The run could not be saved: {failure}")
        if context.state.loop is not None and context.state.loop["counters"] == context.counters:
            context.cache.newest = self._saver.newest

    def _announce(self, is_past_goal: bool) -> None:
        tracker = self._tracker
        step = self._context.step
        is_finished = tracker.is_at_goal() and not tracker.owes_evaluation and not self._seems_at_end_of_epoch()
        if is_past_goal or is_finished:
            limits = "epochs, max_steps and patience" if self._context.config.patience else "epochs and max_steps"
            self._display.say(f"Nothing to do at step {step}: {limits} count from the start of the run.")
        else:
            tracker.loader.warn_if_inexact(is_saved=self._saver.folder is not None)
            self._display.start(step, self._last_step())

    def _announce_replay(self, batches: int) -> None:
        self._display.say(f"Reading up to batch {batches:,} of the epoch again.")

    def _last_step(self) -> int | None:
        """Returns the step at which the run will end, if that is known."""
        config = self._context.config
        limits = [] if config.max_steps is None else [config.max_steps]
        if config.epochs is not None and self._epoch_length:
            (step, accumulated), (epoch, batch) = self._tracker.position
            batches_left = (config.epochs - epoch) * self._epoch_length - batch
            limits.append(step + (accumulated + batches_left) // self._context.state.accumulation_steps)
        return min(limits, default=None)


def _shortest_length(context: FitContext, own_length: int | None) -> int | None:
    """Returns the length of the ranks' shortest loader, or None if one has no length."""
    (negated,) = context.ranks.maxima(-(own_length or 0))
    return -int(negated) or None


def _is_multiple(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
