"""What the loop asks of the trainer, and of the framework that the user's loaders and tensors belong to."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from ort_trainer._base.model_desc import ModelDesc
from ort_trainer._engine.train_state import TrainState

GeneratorStates = dict[str, Any]  # by the generator's name
SettingKey = tuple[str, Any, str]  # the kind of owner, which one, and the setting's name
SettingTable = dict[SettingKey, Any]
Pair = tuple[Any, Any]  # the output and the label of one batch


class Trainer(Protocol):
    """The loop calls the public methods, so those of a subclass take effect."""

    @property
    def model_desc(self) -> ModelDesc | None: ...

    @property
    def loss_fn(self) -> object: ...

    def train_step(self, batch: Any, /) -> Any: ...

    def _train_for_loss(self, batch: Any, /) -> Any:
        """Calls `train_step`, whose results may lack the logits."""

    def eval_step(self, batch: Any, /) -> Any: ...

    def save_checkpoint(self, path: Path, *, overwrite: bool) -> None: ...

    def load_checkpoint(self, *paths: Path, restore_optimizer: bool = True, restore_lr: bool = True) -> Any: ...


class Loader(Protocol):
    """The user's loader, and what can be told of it without reading it."""

    source: Any  # the user's object
    is_one_shot: bool  # whether it can be read only once
    has_state: bool  # whether its `state_dict` is worth saving
    has_sufficient_state: bool  # whether loading that puts it in place, with no need to read the epoch again
    has_lagging_state: bool  # whether an epoch must start from the state at the last batch of the one before
    has_stateful_part: bool  # whether a sampler or the dataset has a state, which may outlast an epoch

    def length(self) -> int | None: ...

    def set_epoch(self, epoch: int) -> None: ...

    def has_workers(self) -> bool: ...

    def keeps_workers(self) -> bool: ...

    def may_remember_passes(self) -> bool:
        """Tells whether one pass can leave something behind that changes the next."""

    def why_inexact(self, loads_state: bool) -> str | None:
        """Returns a warning if a resume may not repeat its batches. `loads_state` is for one inside an epoch."""


class Generators(Protocol):
    """The random number generators that decide what the loaders yield."""

    def state(self) -> GeneratorStates: ...

    def restore(self, states: GeneratorStates) -> None:
        """Sets those that `states` names."""

    def are_at(self, states: GeneratorStates) -> bool: ...

    def take_over(self, earlier: Any, states: GeneratorStates) -> None:
        """Sets only those that have replaced one of `earlier`'s, as the generators of a loader made anew have."""


class Settings(Protocol):
    """What a script sets and a run may change, beyond the trainer's state, as one flat table of plain values."""

    def read(self) -> SettingTable: ...

    def difference(self, before: SettingTable, after: SettingTable) -> tuple[SettingTable, SettingTable]:
        """Returns the entries of each table that the other does not share, unless every checkpoint has them anyway."""

    def change(self, before: SettingTable, after: SettingTable) -> None:
        """Gives each setting its later value if it has the earlier one. Any other value is an edit to the script."""


class Board(Protocol):
    """A writer of TensorBoard's events."""

    def add_scalar(self, tag: str, value: float, step: int, /) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class Scoring(Protocol):
    """Runs the user's metrics. A `key` is the metric's in the history, for messages."""

    def recording(self) -> AbstractContextManager[None]:
        """Surrounds an evaluation step, and the call of `recorded_pair` after it."""

    def recorded_pair(self, trainer: Trainer) -> Pair: ...

    def apply(self, key: str, function: Callable[[Any, Any], Any], pair: Pair) -> float:
        """Returns the function's result, or the mean of its results."""

    def update(self, metric: Any, pair: Pair) -> None: ...

    def as_number(self, key: str, value: Any) -> float:
        """Raises ConfigError unless the value is one number."""

    def merges_ranks(self, metric: Any) -> bool:
        """Tells whether the object's `compute` takes in what it has seen on the other ranks."""

    def on_host(self, pair: Pair) -> Pair: ...

    def gather(self, pairs: list[Pair]) -> list[list[Pair]]:
        """Returns each rank's pairs. All ranks must be known to be making this call."""


class Framework(Protocol):
    @property
    def scoring(self) -> Scoring: ...

    @property
    def settings(self) -> Settings: ...

    def check_loader(self, name: str, loader: object, passes: int) -> None:
        """Raises ConfigError unless the argument `name` can give batches that many times."""

    def wrap_loader(self, loader: Iterable[Any]) -> Loader: ...

    def find_generators(self, loader: Iterable[Any], eval_loader: Iterable[Any] | None) -> Generators: ...

    def is_worker_failure(self, error: Exception) -> bool:
        """Tells whether a loader has raised this because one of its worker processes failed."""

    def count_samples(self, batch: Any) -> int: ...

    def checksum(self, batch: Any) -> int:
        """Returns a CRC of a batch that is cheap enough for every step. Checkpoints hold it, so it must not change."""

    def loss_in(self, results: Any, trainer: Trainer) -> float:
        """Returns what training takes for the loss among a step's results. Raises ConfigError if they have none."""

    def open_checkpoint(self, paths: Sequence[Path]) -> AbstractContextManager[Any]: ...

    def load_weights(self, state: TrainState, saved: Any) -> None:
        """Loads the weights and buffers of a state dict, and leaves all else as it is."""

    def open_board(self, folder: Path, first_step: int) -> Board:
        """Returns a writer that hides what an earlier run logged from `first_step` on."""
