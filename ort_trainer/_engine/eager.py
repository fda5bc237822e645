"""Updates by an optimizer that has no graph: it gets the gradients, and runs its own step."""

import abc
from collections.abc import Callable, Mapping
from typing import Any

from ort_trainer._engine.accumulation import Gradients

Entries = dict[str, dict[str, Any]]  # the part `optimizer` of a state dict


class EagerUpdate(abc.ABC):
    """The optimizer's own step, and its state, which may hold anything."""

    @abc.abstractmethod
    def step(self, gradients: Gradients, scales: list[float], rates: list[float | None]) -> None:
        """Updates from the gradients times their group's scale, at that group's rate. It keeps none of their memory."""

    @abc.abstractmethod
    def save(self, *, copy: bool) -> Entries:
        """Returns the state. Without `copy`, its arrays may be views of the live tensors."""

    @abc.abstractmethod
    def prepare_load(self, entries: Mapping[str, Any], strict: bool) -> Callable[[], None]:
        """Returns a function that loads what `save` gave. Raises CheckpointError if that does not fit."""

    @abc.abstractmethod
    def prepare_reset(self) -> Callable[[], None]:
        """Returns a function that brings back the first state. Raises CheckpointError if that is not known."""
