"""The memory that programs write their gradients to."""

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import onnx_ir as ir

from ort_trainer._graph.half_ports import computed_in
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.device import Device


class GradientMemory:
    """All programs of a trainer share it, so that the update stays bound when the program changes."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._gradients: dict[str, TensorRef] = {}
        # On several ranks, gives the places in the buckets that travel between them.
        self.places: Callable[[], Mapping[str, TensorRef]] | None = None

    def allocate(self, weights: Mapping[str, TensorRef]) -> dict[str, TensorRef]:
        """Returns the place of each weight's gradient."""
        if self.places is not None and weights:
            self._gradients = dict(self.places())
        for name, weight in weights.items():
            known = self._gradients.get(name)
            dtype = computed_in(weight.dtype)
            if known is None or (known.shape, known.dtype) != (weight.shape, dtype):
                self._gradients[name] = self._device.empty(weight.shape, dtype)
        return {name: self._gradients[name] for name in weights}


def has_doubles(tensors: Iterable[TensorRef]) -> bool:
    """Graphs measure a norm in float32, which is too coarse to clip these by."""
    return any(tensor.dtype == ir.DataType.DOUBLE for tensor in tensors)


def exact_norm(tensors: Iterable[TensorRef], device: Device) -> float:
    """Computes a norm in float64, which tells huge gradients from non-finite ones."""
    vectors = (device.to_host(tensor).reshape(-1) for tensor in tensors)
    return math.sqrt(sum(np.einsum("i,i->", vector, vector, dtype=np.float64) for vector in vectors))
