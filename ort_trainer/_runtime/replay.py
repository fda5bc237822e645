"""Keeps what a step has read, so that the logits which it has left out can be made after the weights have changed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ort_trainer._base.errors import ORTTrainerError
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.device import Device

# Takes the state and the batch. Returns a witness, by which the run is known to be the same as before, and the outputs.
Rerun = Callable[[Mapping[str, TensorRef], Sequence[TensorRef]], tuple[bytes, list[TensorRef]]]


class _Copies(NamedTuple):
    tensors: dict[str, TensorRef]
    fill: Callable[[], None]


class Snapshots:
    """Copies a program's state, apart from the frozen weights. Memory that has served is used again."""

    def __init__(self, state: Mapping[str, TensorRef], frozen: Collection[str], device: Device) -> None:
        self.state = state
        self.frozen = frozenset(frozen)
        self.device = device
        self._changing = {name: tensor for name, tensor in state.items() if name not in self.frozen}
        self.nbytes = sum(tensor.nbytes for tensor in self._changing.values())
        self._spare: _Copies | None = None

    def take(self) -> _Copies:
        copies, self._spare = self._spare, None
        if copies is None:
            tensors = {name: self.device.empty(tensor.shape, tensor.dtype) for name, tensor in self._changing.items()}
            copies = _Copies(tensors, self.device.copier(list(tensors.values()), list(self._changing.values())))
        copies.fill()
        return copies

    def give_back(self, copies: _Copies) -> None:
        self._spare = copies


class Replay:
    """One run that can be repeated. It is made before that run, and given its witness afterwards."""

    _copies: _Copies | None = None

    def __init__(self, snapshots: Snapshots, batch: Sequence[TensorRef], rerun: Rerun) -> None:
        self.frozen = snapshots.frozen  # the weights that must not change until it is done with
        self._snapshots = snapshots
        self._batch = [tensor.copied() for tensor in batch]
        self._rerun = rerun
        self._witness = b""
        self._outputs: list[TensorRef] | None = None
        self._copies = snapshots.take()

    def __del__(self) -> None:
        self._drop_copies()

    def expect(self, witness: bytes) -> None:
        self._witness = witness

    def outputs(self) -> list[TensorRef]:
        """Returns all outputs of the run."""
        if self._outputs is None:
            assert self._copies is not None
            witness, outputs = self._rerun({**self._snapshots.state, **self._copies.tensors}, self._batch)
            if witness != self._witness:
                raise ORTTrainerError(
                    "This step's logits are made when they are first used, but a frozen weight has been edited in "
                    "place since the step. Use them before the edit, as with `logits.clone()`."
                )
            self._outputs = outputs
            self._drop_copies()
        return self._outputs

    def _drop_copies(self) -> None:
        if self._copies is not None:
            self._snapshots.give_back(self._copies)
            self._copies = None
