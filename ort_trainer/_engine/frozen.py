"""Finds the weights that are as the trainer got them, of which a checkpoint may hold only a fingerprint."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ort_trainer._base.validation import warn
from ort_trainer._engine.weights import Weights
from ort_trainer.checkpoint._dtypes import as_bytes

Fingerprint = dict[str, Any]


def fingerprint_of(array: np.ndarray) -> Fingerprint:
    digest = hashlib.sha256(as_bytes(array).data).hexdigest()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "bytes": array.nbytes, "sha256": digest}


class FrozenWeights:
    """Goes by the values, since an edit through `.data` leaves no other trace."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._first: dict[str, Fingerprint] | None = None  # of the parameters that have neither trained nor changed
        self._has_begun = False  # whether a step or a load may have changed a weight
        self._trainable: object = None  # as of the latest step
        self._maybe_omitted: set[str] = set()  # those that a checkpoint of this run may lack
        self._originals: dict[str, np.ndarray] = {}  # of those among them that have changed, for a load to go back to
        self._start()

    def note_step(self) -> None:
        """Comes before a step changes anything."""
        trainable = self._weights.trainable
        if trainable is not self._trainable:
            self.note_changes(trainable)
            self._trainable = trainable

    def note_changes(self, names: Iterable[str]) -> None:
        """Comes before these weights change. From now on they are saved."""
        self._start()
        self._has_begun = True
        if self._first is None:
            return
        for name in names:
            first = self._first.pop(name, None)
            if first is not None and name in self._maybe_omitted:
                array = self._array(name)
                if fingerprint_of(array) == first:
                    self._originals[name] = array.copy()

    def to_omit(self) -> dict[str, Fingerprint] | None:
        """Returns the weights that a checkpoint leaves out now, or None if it is to hold all."""
        weights = self._weights
        if weights.settings().saves_frozen_weights:
            return None
        self._start()
        if self._first is None:
            warn(
                "The option utils.save_frozen_weights was turned off after a step or a load, so it is not known which "
                "weights have changed, and all are saved. Set it when you make the trainer."
            )
            return None
        candidates = set(weights.saved.values()).intersection(weights.parameters).difference(weights.trainable)
        for name in candidates.intersection(self._first):
            if fingerprint_of(self._array(name)) != self._first[name]:
                del self._first[name]
        omitted = {name: dict(first) for name, first in self._first.items() if name in candidates}
        self._maybe_omitted.update(omitted)
        return omitted

    def compare(self, wanted: Mapping[str, Fingerprint]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
        """Returns the first values of the weights that have to go back to them, and how each of the others differs."""
        originals = {}
        differences = {}
        for name, theirs in wanted.items():
            ours = fingerprint_of(self._array(name))
            if ours == theirs:
                continue
            if name in self._originals and fingerprint_of(self._originals[name]) == theirs:
                originals[name] = self._originals[name]
            else:
                keys = [key for key in ("shape", "dtype") if ours[key] != theirs[key]]
                differences[name] = f"{ours[keys[0]]}, not {theirs[keys[0]]}" if keys else "other values"
        return originals, differences

    def _start(self) -> None:
        weights = self._weights
        if self._first is None and not self._has_begun and not weights.settings().saves_frozen_weights:
            names = [name for name in weights.refs() if name in weights.parameters]
            self._first = {name: fingerprint_of(self._array(name)) for name in names}
            self._maybe_omitted = set(names).difference(weights.trainable)

    def _array(self, name: str) -> np.ndarray:
        return self._weights.device.to_host(self._weights.refs()[name])
