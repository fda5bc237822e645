"""Holds the Python state that a graph is right for, and finds the places that differ from it."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import chain
from typing import Any

from torch import Tensor

from ort_trainer._base.nesting import Opaque
from ort_trainer._torch.watch.places import MISSING, Path, Place
from ort_trainer._torch.watch.reads import Reads
from ort_trainer._torch.watch.tripwires import places_tripwire
from ort_trainer._torch.watch.values import is_number, tensor_summary
from ort_trainer._torch.watch.walk import Roots, Walk


class Baseline:
    """Compares each place by its summary, except in three cases.

    A varying place may hold any number. An ignored place may hold anything of its type. The place of a tensor that
    the graph takes as an input may hold any tensor of that shape and type.
    """

    def __init__(
        self, roots: Roots, reads: Reads, weights: Mapping[str, Tensor], varying: list[Path], ignored: Iterable[Path]
    ) -> None:
        self._roots = roots
        self.reads = reads
        self._varying = varying
        self._ignored = set(ignored)
        self.set_weights(weights)

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        self._weight_names = {id(tensor): name for name, tensor in weights.items()}

    def walk(self) -> Walk:
        """Finds the places as they are at this moment."""
        return Walk(self._roots, self.reads, self._ignored)

    def accept(self, walk: Walk, inputs: Mapping[str, Tensor]) -> None:
        """Takes this state as the one to compare with. `inputs` are the graph's tensors other than the weights."""
        names = {id(tensor): name for name, tensor in inputs.items()}
        places = walk.places
        self._inputs = {path: names[id(place.value)] for path, place in places.items() if id(place.value) in names}
        self._summaries = self._summarize(walk)
        self.varying_places = [places.get(path) for path in self._varying]
        unbound = [place.value for place in places.values() if self._is_unbound_tensor(place)]
        self.tripwire = places_tripwire(walk, self._varying, self._ignored, unbound)

    def numbers(self) -> list[Any]:
        """Reads the varying places again. That is right only while the tripwire is intact."""
        return [MISSING if place is None else place.read() for place in self.varying_places]

    def numbers_in(self, walk: Walk) -> list[Any]:
        return [walk.places[path].value if path in walk.places else MISSING for path in self._varying]

    def inputs_in(self, walk: Walk) -> dict[str, Tensor]:
        found = {name: walk.places[path].value for path, name in self._inputs.items() if path in walk.places}
        return {name: value for name, value in found.items() if isinstance(value, Tensor)}

    def differences(self, walk: Walk) -> dict[Path, Place | None]:
        """Returns the outermost places that differ, with None for one that is gone."""
        now = self._summarize(walk)
        before = self._summaries
        if now == before:
            return {}
        paths = {path for path in now.keys() | before.keys() if now.get(path, MISSING) != before.get(path, MISSING)}
        outermost = [path for path in chain(now, before) if path in paths and path[:-1] not in paths]
        return {path: walk.places.get(path) for path in outermost}

    def type_before(self, path: Path) -> type | None:
        return self._summaries[path][0] if path in self._summaries else None

    def is_settled(self) -> bool:
        """Tells whether every place is compared by its summary."""
        return not self._varying and not self._ignored

    def ignore(self, paths: Iterable[Path], reads: Reads) -> None:
        """Stops comparing these places. `reads` are those of the runs which showed that they do not matter."""
        self._ignored.update(paths)
        self.reads = reads
        self._summaries = self._summarize(self.walk())

    def _is_unbound_tensor(self, place: Place) -> bool:
        is_bound = place.path in self._inputs or id(place.value) in self._weight_names
        return isinstance(place.value, Tensor) and not is_bound and place.path not in self._ignored

    def _summarize(self, walk: Walk) -> dict[Path, tuple[Any, Hashable]]:
        summaries = {path: (type(place.value), place.summary) for path, place in walk.places.items()}
        for path, place in walk.places.items():
            if path in self._ignored:
                summaries[path] = type(place.value), None
            elif isinstance(place.value, Tensor) and place.first is place:
                summaries[path] = type(place.value), self._summarize_tensor(place)
        for path in self._varying:
            if path in summaries and is_number(walk.places[path].value):
                summaries[path] = float, None
        return summaries

    def _summarize_tensor(self, place: Place) -> Hashable:
        tensor = place.value
        if id(tensor) in self._weight_names:
            return self._weight_names[id(tensor)]
        if place.path in self._inputs:
            return tensor.dtype, tensor.shape, tensor.device, tensor.layout, tensor.requires_grad
        return Opaque(tensor), tensor_summary(tensor)  # no operator took it, but `tolist` may have
