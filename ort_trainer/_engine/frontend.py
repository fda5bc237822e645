"""What the engine asks of a frontend: the part of the trainer that knows the user's kind of model."""

import enum
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from ort_trainer._base.nesting import Layout
from ort_trainer._base.profile import Module
from ort_trainer._engine.trial import Trial
from ort_trainer._graph.assumptions import Readings
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.sizes import Sizes
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.runs import Conditions, RunError
from ort_trainer._runtime.tripwire import Tripwire

# Each fact comes with the words for it, by which a message names the one that has changed.
Facts = tuple[tuple[str, Hashable], ...]


class RequiringGradient(NamedTuple):
    """A tensor of a trainer's batch that requires a gradient. It gets none, but the forward may ask for one."""

    position: int
    first: int  # the first position of this very tensor
    is_leaf: bool


@dataclass(frozen=True, eq=False)
class Call:
    """A batch without its tensors. Batches of one form share a call."""

    layout: Layout  # of (args, kwargs), followed by the label if there is one
    names: tuple[str, ...]  # of the tensors
    # The layout's named parts, as the latest batch had them. They are Python state, like the model's attributes.
    arguments: dict[str, Any] = field(default_factory=dict)
    flags: tuple[tuple[str, bool | None], ...] = ()  # the arguments that are a part of the layout
    requiring_gradients: tuple[RequiringGradient, ...] = ()


class Batch(NamedTuple):
    call: Call
    tensors: list[TensorRef]
    readings: Readings = MappingProxyType({})  # what runs on the wrong side of a branch have found out


class Verdict(enum.Enum):
    """The result of a check that has not raised."""

    AGREES = enum.auto()
    PROVES_NOTHING = enum.auto()  # the reference is not finite on this batch, so the next one is checked too
    CAPTURE_AGAIN = enum.auto()  # the graph is wrong, but the frontend's next one will assume less


class Capture(Protocol):
    """A forward graph, and its link to the live model that it was made from."""

    graph: ForwardGraph
    follows_shapes: bool  # whether `sizes_for` gives the same for all batches of the same shapes

    @property
    def state(self) -> Mapping[str, TensorRef]:
        """The tensors for the graph's STATE inputs. It is a new object whenever one has moved."""

    def adopt(self, batch: Batch) -> None:
        """Starts watching the model. It is called once, when the graph has compiled."""

    def keep_first_writes(self) -> None:
        """Stores in the model what its first call would have. It is called once, after the graph's first run."""

    def sizes_for(self, batch: Batch) -> Sizes | None:
        """Returns the values of the graph's size symbols, or None if the graph is not right for this batch."""

    def holds(self) -> bool:
        """Tells whether the model is certainly unchanged, and updates `state`. It runs in every step."""

    def review(self) -> bool:
        """Tells, where `holds` has failed, whether the model still acts the same."""

    def is_unaffected(self, batch: Batch) -> bool:
        """Tells, where `review` has failed, whether what has changed has no say in the results. It is slow."""

    def changes(self) -> str:
        """Names what has changed in the model, for a message. It is empty if nothing has."""

    def is_obsolete(self) -> bool:
        """Tells whether the graph can never serve again."""

    def check(self, batch: Batch, trial: Trial) -> Verdict:
        """Compares a run of the compiled graph with an independent one. Raises ExportMismatchError."""

    def explain(self, batch: Batch, error: RunError) -> Exception:
        """Returns the error that tells the user why the runtime has failed on this batch."""


class Frontend(Protocol):
    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool) -> Batch:
        """Sorts out the arguments of a step. Raises InputError."""

    def situation(self, training: bool) -> Facts:
        """Returns what a capture depends on, besides the batch and what `Capture.holds` watches."""

    def captures(
        self, batch: Batch, training: bool, outdated: Capture | None, check: Conditions | None
    ) -> Iterator[Capture]:
        """Yields captures from the most general to the least, until one compiles.

        `outdated` is the latest capture for the same situation and form of batch, if there is one. `check` has the
        conditions of the trial that follows, if one does, so that a run of the model can serve as its reference.
        """

    def tripwire(self, capture: Capture) -> Tripwire | None:
        """Returns one that is intact while `situation`, `capture.holds` and the weights all answer as they do now.

        Without one, every step asks them.
        """

    def way_out(self) -> str:
        """Returns advice for any refused build, which needs no change to the model. It may be empty."""

    def modules(self) -> Mapping[str, Module]:
        """Returns the parts of the model, by the origins that their nodes have."""

    def results(self, graph: ForwardGraph, outputs: list[TensorRef]) -> Any:
        """Returns a run's outputs as the user expects them from a step."""
