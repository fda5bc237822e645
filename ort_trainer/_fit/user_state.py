"""The objects that the user has `fit` save and restore with the run."""

from collections.abc import Mapping
from typing import Any

from ort_trainer._base.errors import CheckpointError
from ort_trainer._base.validation import warn
from ort_trainer.checkpoint._tree import encode


class UserState:
    """It outlasts a call, so a later call that does not name an object still saves it."""

    def __init__(self) -> None:
        self._objects: dict[str, Any] = {}
        self._unclaimed: dict[str, Any] = {}  # loaded states, for which no call has given an object yet

    def note_load(self, saved: Mapping[str, Any]) -> None:
        self._unclaimed = dict(saved)

    def adopt(self, objects: Mapping[str, Any], *, expects_states: bool) -> None:
        """Gives each object the state that has been loaded for it. Refuses one that could not be saved later."""
        self._objects |= objects
        if expects_states and (lacking := [name for name in objects if name not in self._unclaimed]):
            warn(f"The checkpoint has no state for {', '.join(map(repr, lacking))}, which goes on as it is now.")
        for name in [name for name in self._objects if name in self._unclaimed]:
            try:
                self._objects[name].load_state_dict(self._unclaimed[name])
            except Exception as error:
                raise CheckpointError(
                    f"state[{name!r}] cannot load its saved state ({error!r}). Make it as before, or rename it."
                ) from error
            del self._unclaimed[name]
        encode({f"state[{name!r}].state_dict()": one.state_dict() for name, one in objects.items()})

    def states(self) -> dict[str, Any]:
        return self._unclaimed | {name: one.state_dict() for name, one in self._objects.items()}
