"""The gradients of the micro-batches since the last update."""

import math
from collections.abc import Mapping

from ort_trainer._graph.half_ports import computed_in
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.device import Device
from ort_trainer._runtime.update import UpdatePrograms

Gradients = Mapping[str, TensorRef]


class Accumulator:
    def __init__(self, device: Device) -> None:
        self._device = device
        # One for each direction, or a program would be bound anew at every turn.
        self._into_sums = UpdatePrograms(device)
        self._into_gradients = UpdatePrograms(device)
        self._memory: dict[str, TensorRef] = {}  # kept from one update to the next
        self.clear()

    def clear(self) -> None:
        self.count = 0  # of micro-batches
        self.nonfinite = False  # whether a gradient of one of them was
        self.sums: dict[str, TensorRef] = {}
        self.norm_bound = 0.0  # the sum of their norms, which the norm of `sums` cannot exceed

    def add(self, gradients: Gradients, norm: float, varies: bool = False) -> None:
        """Takes in a micro-batch. From one whose norm is not finite, they are only counted."""
        self.nonfinite |= not math.isfinite(norm)
        if not self.nonfinite:
            known = shared_names(gradients, self.sums)
            if known:
                self._into_sums.add([self.sums[name] for name in known], [gradients[name] for name in known], varies)
            # A copy is half the traffic of adding to zeros.
            if new := [name for name, gradient in gradients.items() if not _fits(self.sums.get(name), gradient)]:
                starts = [self.sum_for(name, gradients[name]) for name in new]
                self._device.copy(starts, [gradients[name] for name in new])
            self.norm_bound += norm
        self.count += 1

    def sum_for(self, name: str, like: TensorRef) -> TensorRef:
        """Returns a weight's running sum, for the caller to fill if it is new. `like` is the weight or its gradient."""
        if not _fits(self.sums.get(name), like):
            if not _fits(self._memory.get(name), like):
                self._memory[name] = self._device.empty(like.shape, computed_in(like.dtype))
            self.sums[name] = self._memory[name]
        return self.sums[name]

    def add_to(self, gradients: Gradients, varies: bool = False) -> dict[str, TensorRef]:
        """Adds the sums to these gradients, and keeps them as they are. Returns the total for each weight of either."""
        if names := shared_names(gradients, self.sums):
            self._into_gradients.add([gradients[name] for name in names], [self.sums[name] for name in names], varies)
        return {**self.sums, **gradients}


def shared_names(gradients: Gradients, sums: Gradients) -> list[str]:
    """Returns the weights that are in both. The sum for a layer that has been replaced does not count."""
    return [name for name, gradient in gradients.items() if _fits(sums.get(name), gradient)]


def _fits(total: TensorRef | None, like: TensorRef) -> bool:
    return total is not None and total.shape == like.shape and total.dtype == computed_in(like.dtype)
