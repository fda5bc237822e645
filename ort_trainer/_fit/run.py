"""One call of `fit`: restore, then step, evaluate and save until the goal is reached or a signal comes."""

import contextlib
import functools
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ort_trainer._base.errors import ConfigError, ORTTrainerError
from ort_trainer._base.interrupts import point_of_no_return, undisturbed
from ort_trainer._base.step_info import TrainStepInfo
from ort_trainer._base.turns import in_turn, turn
from ort_trainer._base.validation import warn
from ort_trainer._fit import resuming
from ort_trainer._fit.batches import loss_of, sample_count
from ort_trainer._fit.catalog import Saved
from ort_trainer._fit.config import FitConfig, Position
from ort_trainer._fit.display import Display
from ort_trainer._fit.evaluation import evaluate
from ort_trainer._fit.folder import RunFolder
from ort_trainer._fit.metrics import Metrics, Row
from ort_trainer._fit.resumable_loader import END, ResumableLoader
from ort_trainer._fit.resuming import FitCache, LoopState
from ort_trainer._fit.signals import Interrupted, StopSignals
from ort_trainer._fit.starting_model import check_starting_model, note_starting_model
from ort_trainer._fit.team import Team
from ort_trainer._torch.loaders import generators_for, length_of

if TYPE_CHECKING:
    from ort_trainer._engine.train_state import TrainState
    from ort_trainer._trainer import ORTTrainer

_SECONDS_BETWEEN_SAVES = 600.0  # without `checkpoint_every`
_MAX_SKIPPED_UPDATES = 100


def fit(trainer: "ORTTrainer", progress: "TrainState", memory: FitCache, plan: FitConfig) -> list[Row]:
    team = Team(progress.ranks)
    with StopSignals() as stop, contextlib.ExitStack() as stack:
        try:
            run = _Run(trainer, progress, memory, plan, team, stop, stack)
        except Exception as error:
            team.abandon(error)
            raise
        history = run.run()
    stop.end_as_asked()
    return history


class _Run:
    def __init__(
        self,
        trainer: "ORTTrainer",
        progress: "TrainState",
        memory: FitCache,
        plan: FitConfig,
        team: Team,
        stop: StopSignals,
        stack: contextlib.ExitStack,
    ) -> None:
        self._trainer, self._progress, self._info, self._memory = trainer, progress, progress.info, memory
        self._plan, self._team, self._stop = plan, team, stop
        self._display = stack.enter_context(contextlib.closing(Display(plan.progress and team.leads)))
        self._folder = RunFolder(plan.folder, plan.keep, team) if plan.folder else None
        if progress.loop is not memory.state:  # the script has loaded another run's state
            memory.changes.made = []
        self._is_passing = False  # on the way to a later call of the script, which goes on from the checkpoint
        self._newest = None if self._folder is None else self._resume_from(self._folder, stack)
        with turn():
            memory.changes.begin_call()
            self._take_position()
        stack.callback(self._feed.pause)
        team.each(lambda: self._open_metrics(stack))
        self._length = int(-team.maxima(-(length_of(plan.loader) or 0))[0]) or None  # the shortest
        self._first_counters = self._counters
        self._is_saved = self._newest is not None and self._newest.order == self._counters
        self._save_is_due, self._saved_at = False, time.monotonic()
        self._is_savable = True  # false while a step is half noted, and after a failed save
        self._samples, self._clock, self._skipped = 0, time.perf_counter(), 0

    @property
    def _counters(self) -> tuple[int, int]:
        return int(self._info.step), int(self._info.optimization_step)

    @property
    def _position(self) -> Position:
        place = self._feed.place
        return (int(self._info.optimization_step), self._progress.window.count), (place["epoch"], place["batch"])

    def _resume_from(self, folder: RunFolder, stack: contextlib.ExitStack) -> Saved | None:
        stack.enter_context(folder.opened(self._plan.resume))
        if (fingerprint := self._memory.fingerprint) is not None:
            self._team.leader(lambda: check_starting_model(folder.path, fingerprint))
        newest, memory = folder.newest_whole(), self._memory
        must_load = newest != memory.newest or self._progress.loop is not memory.state
        if newest is not None and self._team.maxima(must_load)[0]:
            load = functools.partial(resuming.load, self._trainer, newest, self._plan, memory.changes, self._team)
            self._is_passing = any(self._team.each(load))
            self._display.say(f"Resumed from step {self._info.optimization_step} ({newest.parts[0]}).")
        folder.clear_leftovers()
        if fingerprint is not None:
            self._team.leader(lambda: note_starting_model(folder.path, fingerprint))
        return newest

    def _take_position(self) -> None:
        state, memory, plan = self._progress.loop, self._memory, self._plan
        generators = generators_for(plan.loader, plan.eval_loader)
        place = None if state is None else resuming.place_for(state, generators, self._team)
        self._feed = ResumableLoader(plan.loader, generators, self._stop, place)
        if memory.feed is not None and state is memory.state:
            self._feed.succeed(memory.feed, rewinds=memory.was_cut_short)
        else:
            generators.restore(self._feed.place["now"]["generators"])
        current = state if state and state["counters"] == self._counters else {}
        self._losses: list[float] = current.get("losses", [])
        self._eval_loss: float | None = current.get("eval_loss")
        self._owes_evaluation = current.get("owes_evaluation", False) and plan.eval_loader is not None
        memory.feed, memory.newest, memory.was_cut_short = self._feed, None, True
        self._publish()

    def _open_metrics(self, stack: contextlib.ExitStack) -> None:
        plan, step = self._plan, self._info.optimization_step
        self._metrics = Metrics(plan.folder, plan.tensorboard_folder, step, writes=self._team.leads)
        stack.callback(self._metrics.close)

    def _publish(self, *, saved_by_fit: bool = False) -> None:
        """Keeps the trainer's state whole at all times, since `on_step` may save it too."""
        self._memory.state = self._progress.loop = LoopState(  # type: ignore[assignment]
            place=self._feed.place,
            rank=self._team.rank,
            ranks=self._team.size,
            counters=self._counters,
            losses=self._losses,
            eval_loss=self._eval_loss,
            owes_evaluation=self._owes_evaluation,
            changes=self._memory.changes.made,
            saved_by_fit=saved_by_fit,
        )

    def run(self) -> list[Row]:
        try:
            self._begin()
            if not self._is_passing:
                self._train()
            self._stop.request(int(self._team.maxima(self._stop.number)[0]))  # all ranks end alike
        except Interrupted:
            self._end_early()
        except (Exception, SystemExit) as error:
            self._end_in_error(error)
            raise
        else:
            self._memory.was_cut_short = False
        finally:
            # A bad setting has raised already, or will at the next step.
            with turn(), contextlib.suppress(ORTTrainerError):
                self._memory.changes.note(self._position)
        # A script with several calls passes the earlier ones on its way back. What it does between those is old.
        self._memory.newest = None if self._plan.is_passed_at(self._position) else self._newest
        return self._metrics.rows

    def _begin(self) -> None:
        step = self._info.optimization_step
        if self._is_passing or (self._is_done() and not self._owes_evaluation and not self._seems_last()):
            self._display.say(f"Nothing to do at step {step}: epochs and max_steps count from the start of the run.")
        else:
            self._feed.warn_if_inexact(is_saved=self._folder is not None)
            self._display.start(step, self._total_steps())

    def _train(self) -> None:
        while True:
            # After an epoch's last batch, its end is taken in before the save. A resume then has nothing to replay.
            is_last = self._seems_last()
            if not is_last and self._settle():
                return
            if (batch := self._read()) is END:
                self._end_epoch()
            elif is_last and self._settle():
                return
            else:
                self._train_on(batch)

    def _seems_last(self) -> bool:
        """A loader's length is only a hint: that of an iterable dataset may be wrong."""
        return self._feed.place["batch"] == self._length

    def _read(self) -> Any:
        """The ranks take a step only if all have a batch for it."""
        batch, number = END, 0
        try:
            self._feed.open_epoch(lambda count: self._display.say(f"Reading up to batch {count:,} of the epoch again."))
            batch = self._feed.read()
        except Interrupted:
            number = self._stop.number
        is_time = self._plan.checkpoint_every is None and time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
        votes = self._team.maxima(number, batch is END, is_time)
        if votes[0]:
            self._stop.request(int(votes[0]))
            raise Interrupted
        self._save_is_due |= bool(votes[2])
        if votes[1] and batch is not END:
            warn("Another rank has run out of batches, so the rest of this rank's epoch is left out.")
        return END if votes[1] else batch

    def _train_on(self, batch: Any) -> None:
        plan, loss = self._plan, self._step(batch)
        if plan.on_step is not None:
            self._call_back(plan.on_step, loss)
        if self._skipped >= _MAX_SKIPPED_UPDATES and plan.epochs is None:
            raise ORTTrainerError(
                f"{self._skipped} updates in a row were skipped for non-finite gradients, so max_steps is out of "
                "reach. Look for NaN in the data, or lower the learning rate."
            )

    @undisturbed
    def _step(self, batch: Any) -> float:
        """Moves the trainer and the place in the data together, as another thread may save them."""
        info, updates = self._info, self._info.optimization_step
        fetches, info.fetches = info.fetches, []
        try:
            loss = self._loss(self._trainer.train_step(batch))
        finally:
            info.fetches = fetches
        self._is_savable = False
        self._feed.advance(batch)
        self._losses, self._samples = [*self._losses, loss], self._samples + sample_count(batch)
        self._eval_loss, self._is_saved = None, False
        if info.optimization_step > updates:
            self._note_update()
        elif not self._progress.window.count:
            self._losses, self._skipped = [], self._skipped + 1
        self._publish()
        self._is_savable = True
        return loss

    def _call_back(self, on_step: Callable[[TrainStepInfo, float], object], loss: float) -> None:
        try:
            on_step(self._info, loss)
        except KeyboardInterrupt:
            self._stop.request(signal.SIGINT)
        finally:
            self._feed.note_draws()
            self._publish()

    def _loss(self, results: Any) -> float:
        return loss_of(results, self._trainer.model_desc, self._trainer.loss_fn is not None)

    def _note_update(self) -> None:
        plan, info, step = self._plan, self._info, self._info.optimization_step
        total, count, samples = self._team.sums(sum(self._losses), len(self._losses), self._samples)
        seconds = max(time.perf_counter() - self._clock, 1e-9)
        loss = total / self._progress.divisor(int(count))
        figures = {"loss": loss, "epoch": self._feed.place["epoch"], "lr": info.lr}
        self._metrics.record(step, figures | {"grad_norm": info.grad_norm, "samples_per_second": samples / seconds})
        self._display.updated(self._metrics.rows[-1], samples, seconds)
        self._losses, self._samples, self._clock, self._skipped = [], 0, self._clock + seconds, 0
        self._save_is_due |= plan.checkpoint_every is not None and step % plan.checkpoint_every == 0
        self._ask_for_evaluation(plan.eval_every is not None and step % plan.eval_every == 0)

    @undisturbed
    def _end_epoch(self) -> None:
        if not self._feed.place["batch"]:
            epoch = self._feed.place["epoch"] + 1
            raise ConfigError(f"loader gave no batches in epoch {epoch}. It must give them each time it is iterated.")
        point_of_no_return()
        self._is_savable = False
        self._progress.schedule.end_epoch()
        self._feed.close_epoch()
        self._ask_for_evaluation(self._plan.eval_every is None)
        self._publish()
        self._is_saved, self._is_savable = False, True

    def _ask_for_evaluation(self, is_due: bool) -> None:
        if self._plan.eval_loader is not None and self._eval_loss is None:
            self._owes_evaluation |= is_due or self._is_done()

    def _is_done(self) -> bool:
        return self._plan.is_reached_at(self._position)

    def _settle(self) -> bool:
        """Evaluates and saves as is due. Returns whether the run has reached its goal."""
        if self._owes_evaluation:
            self._evaluate()
        is_done = self._is_done()
        if self._save_is_due or is_done:
            self._save()
        return is_done

    def _evaluate(self) -> None:
        def loss_on(batch: Any) -> float:
            return self._loss(self._trainer.eval_step(batch))

        started, step = time.perf_counter(), self._info.optimization_step
        loss = evaluate(self._plan.eval_loader, loss_on, self._feed.generators, self._stop, self._team)
        if loss is None:
            raise Interrupted
        self._eval_loss, self._owes_evaluation, self._is_saved = loss, False, False
        self._publish()
        if step:
            self._metrics.record(step, {"eval_loss": loss})
        self._display.say(f"step {step}  eval loss {loss:.4g}")
        self._save_is_due |= self._folder is not None and self._folder.improves(loss)
        self._clock += time.perf_counter() - started

    def _save(self) -> None:
        started = time.perf_counter()
        if self._folder is not None and not self._is_saved:
            self._team.wait()
            self._is_savable = False
            self._metrics.sync()
            self._newest = self._folder.add(self._counters, self._eval_loss, self._write)
            self._is_saved = self._is_savable = True
        self._save_is_due, self._saved_at = False, time.monotonic()
        self._clock += time.perf_counter() - started

    @in_turn
    def _write(self, path: Path) -> None:
        self._memory.changes.note(self._position)
        try:
            self._publish(saved_by_fit=True)
            self._trainer.save_checkpoint(path, overwrite=True)
        finally:
            self._publish()

    def _end_early(self) -> None:
        self._save()
        self._display.close()
        saved = f" Saved {self._newest.parts[0]}; run again to go on." if self._newest else ""
        self._display.say(f"Interrupted at step {self._info.optimization_step}.{saved}")

    def _end_in_error(self, error: BaseException) -> None:
        """A bad batch, or a fault in the loader or in `on_step`, must not cost the training before it."""
        self._team.abandon(error)
        try:
            has_work = self._counters != self._first_counters
            if self._folder is not None and not self._team.maxima(not (has_work and self._is_savable))[0]:
                self._save()
                error.add_note(f"The run was saved at step {self._info.optimization_step}, in {self._folder.path}.")
        except ORTTrainerError as failure:
            error.add_note(f"The run could not be saved: {failure}")
        if self._progress.loop is not None and self._progress.loop["counters"] == self._counters:
            self._memory.newest = self._newest

    def _total_steps(self) -> int | None:
        plan, place, progress = self._plan, self._feed.place, self._progress
        totals = [] if plan.max_steps is None else [plan.max_steps]
        if plan.epochs is not None and self._length:
            batches = (plan.epochs - place["epoch"]) * self._length - place["batch"] + progress.window.count
            totals.append(self._info.optimization_step + batches // progress.window_length)
        return min(totals, default=None)
