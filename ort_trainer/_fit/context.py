"""What the parts of one call of `fit` share, and what that call leaves for the next."""

from dataclasses import dataclass, field

from ort_trainer._engine.ranks import Ranks
from ort_trainer._engine.train_state import TrainState
from ort_trainer._fit.best import WeightsCopy
from ort_trainer._fit.catalog import Checkpoint, Counters
from ort_trainer._fit.changes import Changes
from ort_trainer._fit.config import FitConfig
from ort_trainer._fit.protocols import Framework, Trainer
from ort_trainer._fit.resumable_loader import ResumableLoader
from ort_trainer._fit.signals import StopSignals
from ort_trainer._fit.user_state import UserState


@dataclass
class FitCache:
    """What one call of `fit` leaves for the next on the same trainer."""

    changes: Changes
    fingerprint: str | None  # of the ONNX model that the trainer was made from
    published: object = None  # what the call last put in `TrainState.loop`, which a load replaces
    loader: ResumableLoader | None = None
    newest: Checkpoint | None = None  # of the folder, if the trainer has grown from it and so need not load it
    was_cut_short: bool = False
    user_state: UserState = field(default_factory=UserState)
    best: WeightsCopy | None = None  # for `restore_best` without a folder


@dataclass(frozen=True)
class FitContext:
    trainer: Trainer
    state: TrainState
    framework: Framework
    config: FitConfig
    cache: FitCache
    stop: StopSignals

    @property
    def ranks(self) -> Ranks:
        return self.state.ranks

    @property
    def step(self) -> int:
        """The number of updates so far."""
        return int(self.state.info.optimization_step)

    @property
    def counters(self) -> Counters:
        return int(self.state.info.step), self.step

    def continues_last_call(self) -> bool:
        """Tells whether no state has been loaded into the trainer since `fit` last worked on it."""
        return self.state.loop is self.cache.published
