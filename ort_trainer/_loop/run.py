"""One call of `fit`: restore, then step, evaluate and save until the goal is reached or a signal comes."""

import contextlib
import signal
import time
from typing import TYPE_CHECKING, Any

from ort_trainer._errors import ConfigError, ORTTrainerError
from ort_trainer._loop import resuming
from ort_trainer._loop.batches import loss_of, sample_count
from ort_trainer._loop.catalog import Saved
from ort_trainer._loop.display import Display
from ort_trainer._loop.evaluation import evaluate
from ort_trainer._loop.feed import END, Feed, generators_for, length_of
from ort_trainer._loop.folder import RunFolder
from ort_trainer._loop.metrics import Metrics, Row
from ort_trainer._loop.plan import Plan, is_one_shot
from ort_trainer._loop.resuming import LoopState, Memory
from ort_trainer._loop.signals import Interrupted, StopSignals
from ort_trainer._loop.team import Team
from ort_trainer._trainer.progress import Progress
from ort_trainer._validation import warn

if TYPE_CHECKING:
    from ort_trainer._trainer.trainer import ORTTrainer

_SECONDS_BETWEEN_SAVES = 600.0  # without `checkpoint_every`
_MAX_SKIPPED_UPDATES = 100


def fit(trainer: "ORTTrainer", progress: Progress, memory: Memory, plan: Plan) -> list[Row]:
    memory.team = team = memory.team or Team()
    folder = RunFolder(plan.folder, plan.keep, team) if plan.folder else None
    with StopSignals() as stop, contextlib.ExitStack() as stack:
        if folder is not None:
            stack.enter_context(folder.opened(plan.resume))
        history = _Run(trainer, progress, memory, plan, team, folder, stop, stack).run()
    stop.end_as_asked()
    return history


class _Run:
    def __init__(
        self,
        trainer: "ORTTrainer",
        progress: Progress,
        memory: Memory,
        plan: Plan,
        team: Team,
        folder: RunFolder | None,
        stop: StopSignals,
        stack: contextlib.ExitStack,
    ) -> None:
        self._trainer, self._progress, self._info, self._memory = trainer, progress, progress.info, memory
        self._plan, self._team, self._folder, self._stop = plan, team, folder, stop
        self._display = stack.enter_context(contextlib.closing(Display(plan.progress and team.leads)))
        self._generators = generators_for(plan.loader, plan.eval_loader)
        self._newest = self._load_newest()
        self._take_position()
        stack.callback(self._feed.release)
        team.each(lambda: self._open_metrics(stack))
        shortest = -team.maxima(-(length_of(plan.loader) or 0))[0]
        self._length = int(shortest) or None
        self._is_saved, self._save_is_due, self._saved_at = self._newest is not None, False, time.monotonic()
        self._samples, self._clock, self._skipped = 0, time.perf_counter(), 0

    def _load_newest(self) -> Saved | None:
        if self._folder is None:
            return None
        newest, ended_at = self._folder.newest_whole(), self._memory.ended_at
        is_ours = newest == ended_at and self._progress.loop is self._memory.state
        if newest is not None and not is_ours:
            loaded = self._team.each(lambda: self._load(newest))
            self._display.say(f"Resumed from step {loaded[0]} ({newest.parts[0]}).")
        self._folder.clear_leftovers()
        return newest

    def _load(self, saved: Saved) -> int:
        self._progress.loop = resuming.load(self._trainer, saved, self._team)  # type: ignore[assignment]
        return self._info.optimization_step

    def _take_position(self) -> None:
        state: LoopState | None = self._progress.loop  # type: ignore[assignment]
        memory, loader = self._memory, self._plan.loader
        place = None if state is None else resuming.place_for(state, self._generators, self._team)
        self._feed = feed = Feed(loader, self._generators, self._stop, place)
        self._losses = list(state["losses"]) if state and self._progress.window.count else []
        self._eval_loss = state["eval_loss"] if state else None
        self._owes_evaluation = bool(state and state["owes_evaluation"]) and self._plan.eval_loader is not None
        if state is not None and state is memory.state:
            feed.note_draws()  # no load since the last call, so what the script has drawn meanwhile stays drawn
            feed.carry_on(is_same_iterator=loader is memory.iterator)
        else:
            self._generators.restore(feed.place["now"]["generators"])
        memory.ended_at, memory.iterator = None, loader if is_one_shot(loader) else None
        self._publish()

    def _open_metrics(self, stack: contextlib.ExitStack) -> None:
        plan, step = self._plan, self._info.optimization_step
        self._metrics = Metrics(plan.folder, plan.tensorboard_folder, step, writes=self._team.leads)
        stack.callback(self._metrics.close)

    def _publish(self) -> None:
        """Keeps the trainer's state whole at all times, since `on_step` may save it too."""
        self._memory.state = self._progress.loop = LoopState(  # type: ignore[assignment]
            place=self._feed.place,
            rank=self._team.rank,
            ranks=self._team.size,
            losses=self._losses,
            eval_loss=self._eval_loss,
            owes_evaluation=self._owes_evaluation,
        )

    def run(self) -> list[Row]:
        if self._is_done() and not self._owes_evaluation and not self._seems_last():
            self._display.say(f"Nothing to do: step {self._info.optimization_step} is at or past the end of the run.")
        else:
            self._feed.warn_if_inexact(is_saved=self._folder is not None)
            self._display.start(self._info.optimization_step, self._total_steps())
        try:
            self._train()
        except Interrupted:
            self._end_early()
        if self._is_done(exactly=True):
            self._memory.ended_at = self._newest
        return self._metrics.rows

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
            self._feed.open_epoch(lambda count: self._display.say(f"Reading past {count:,} batches of the epoch."))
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
        plan, info, updates = self._plan, self._info, self._info.optimization_step
        fetches, info.fetches = info.fetches, []
        try:
            loss = self._loss(self._trainer.train_step(batch))
        finally:
            info.fetches = fetches
        self._feed.advance(batch)
        self._losses, self._samples = [*self._losses, loss], self._samples + sample_count(batch)
        self._eval_loss, self._is_saved = None, False
        if info.optimization_step > updates:
            self._note_update()
        elif not self._progress.window.count:
            self._note_skipped_update()
        self._publish()
        if plan.on_step is not None:
            try:
                plan.on_step(info, loss)
            except KeyboardInterrupt:
                self._stop.request(signal.SIGINT)
            self._feed.note_draws()
            self._publish()

    def _loss(self, results: Any) -> float:
        return loss_of(results, self._trainer.model_desc, self._trainer.loss_fn is not None)

    def _note_update(self) -> None:
        plan, info, step = self._plan, self._info, self._info.optimization_step
        total, count, samples = self._team.sums(sum(self._losses), len(self._losses), self._samples)
        seconds = max(time.perf_counter() - self._clock, 1e-9)
        figures = {"loss": total / count, "epoch": self._feed.place["epoch"], "lr": info.lr}
        self._metrics.record(step, figures | {"grad_norm": info.grad_norm, "samples_per_second": samples / seconds})
        self._display.updated(self._metrics.rows[-1], seconds)
        self._losses, self._samples, self._clock, self._skipped = [], 0, self._clock + seconds, 0
        self._save_is_due |= plan.checkpoint_every is not None and step % plan.checkpoint_every == 0
        self._ask_for_evaluation(plan.eval_every is not None and step % plan.eval_every == 0)

    def _note_skipped_update(self) -> None:
        self._losses, self._skipped = [], self._skipped + 1
        if self._skipped >= _MAX_SKIPPED_UPDATES and self._plan.epochs is None:
            raise ORTTrainerError(
                f"{self._skipped} updates in a row were skipped for non-finite gradients, so max_steps is out of "
                "reach. Look for NaN in the data, or lower the learning rate."
            )

    def _end_epoch(self) -> None:
        if not self._feed.place["batch"]:
            self._save()
            epoch = self._feed.place["epoch"] + 1
            raise ConfigError(f"loader gave no batches in epoch {epoch}. It must give them each time it is iterated.")
        self._progress.schedule.end_epoch()
        self._feed.close_epoch()
        self._is_saved = False
        self._ask_for_evaluation(self._plan.eval_every is None)
        self._publish()

    def _ask_for_evaluation(self, is_due: bool) -> None:
        if self._plan.eval_loader is not None and self._eval_loss is None:
            self._owes_evaluation |= is_due or self._is_done()

    def _is_done(self, *, exactly: bool = False) -> bool:
        place, plan = self._feed.place, self._plan
        steps, epochs = (self._info.optimization_step, self._progress.window.count), (place["epoch"], place["batch"])
        goals = [(steps, plan.max_steps), (epochs, plan.epochs)]
        reached = [at == (goal, 0) for at, goal in goals if goal is not None and at >= (goal, 0)]
        return bool(reached) and (all(reached) or not exactly)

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
        try:
            loss = evaluate(self._plan.eval_loader, loss_on, self._generators, self._stop, self._team)
        except Exception:
            self._save()  # a fault in the evaluation must not cost the training before it
            raise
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
            self._metrics.sync()
            order = int(self._info.step), int(self._info.optimization_step)
            self._newest = self._folder.add(
                order, self._eval_loss, lambda path: self._trainer.save_checkpoint(path, overwrite=True)
            )
            self._is_saved = True
        self._save_is_due, self._saved_at = False, time.monotonic()
        self._clock += time.perf_counter() - started

    def _end_early(self) -> None:
        self._save()
        self._generators.restore(self._feed.place["now"]["generators"])  # a batch may have been read in vain
        self._display.close()
        saved = f" Saved {self._newest.parts[0]}; run again to go on." if self._newest else ""
        self._display.say(f"Interrupted at step {self._info.optimization_step}.{saved}")

    def _total_steps(self) -> int | None:
        plan, place, progress = self._plan, self._feed.place, self._progress
        totals = [] if plan.max_steps is None else [plan.max_steps]
        if plan.epochs is not None and self._length:
            batches = (plan.epochs - place["epoch"]) * self._length - place["batch"] + progress.window.count
            totals.append(self._info.optimization_step + batches // progress.window_length)
        return min(totals, default=None)
