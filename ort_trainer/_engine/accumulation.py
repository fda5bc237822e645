"""The gradients of the micro-batches since the last update."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ort_trainer._compile.gradients import output_squared_norm
from ort_trainer._compile.lowering import lower
from ort_trainer._compile.update.multi_tensor import Job, Kernel, NativeKernel, Scalars, Sweep
from ort_trainer._graph import add_input, new_model
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.target import Target
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.device import Device
from ort_trainer._runtime.gradient_memory import exact_norm
from ort_trainer._torch.tensors import as_ref


@dataclass(frozen=True)
class _Accumulate(Kernel):
    @property
    def native(self) -> NativeKernel:
        return NativeKernel("Accumulate", {}, (0,))

    def emit(self, op: Builder, k: Scalars, *operands: ir.Value) -> Sequence[ir.Value | None]:
        return [op.Add(*operands), None]


class Window:
    def __init__(self, device: Device) -> None:
        self.count = 0
        self.spoiled = False  # by a non-finite gradient
        self.sums: dict[str, Tensor] = {}
        self._memory: dict[str, Tensor] = {}  # kept from one window to the next
        self._device = device
        self._adder_for = functools.lru_cache(maxsize=4)(functools.partial(_Adder, device))
        self._meter_for = functools.lru_cache(maxsize=4)(functools.partial(_NormMeter, device))

    def add(self, gradients: Mapping[str, Tensor]) -> None:
        self._add([(self.sum_for(name, grad.shape), grad) for name, grad in gradients.items() if grad.numel()])

    def add_to(self, totals: Mapping[str, Tensor]) -> None:
        """Adds the running sums of these weights to the given tensors."""
        self._add([(total, self.sums[name]) for name, total in totals.items() if total.numel()])

    def _add(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        if pairs:
            self._adder_for(tuple(grad.numel() for _, grad in pairs)).add(pairs)

    def sum_for(self, name: str, shape: Sequence[int]) -> Tensor:
        """The weight's running sum, started at zero if it has none."""
        if name not in self.sums or self.sums[name].shape != shape:
            if name not in self._memory or self._memory[name].shape != shape:
                with torch.inference_mode(False):
                    self._memory[name] = torch.empty(tuple(shape), dtype=torch.float32, device=self._device.name)
            self.sums[name] = total = self._memory[name]
            if total.is_cpu:
                total.numpy().fill(0)  # PyTorch's threads would go on spinning after this
            else:
                total.zero_()
        return self.sums[name]

    def norm_of(self, gradients: Mapping[str, Tensor]) -> float:
        # In the order of the names, so that the rounding does not depend on how the window came to be.
        sums = [gradients[name] for name in sorted(gradients)]
        norm = self._meter_for(tuple(map(Tensor.numel, sums))).measure(sums) if sums else 0.0
        return norm if math.isfinite(norm) else exact_norm(map(as_ref, sums), self._device)

    def clear(self) -> None:
        self.count, self.spoiled, self.sums = 0, False, {}


class _Adder:
    def __init__(self, device: Device, sizes: tuple[int, ...]) -> None:
        self._sweep = Sweep([Job(_Accumulate(), 2, sizes)], device)
        self._addresses: list[tuple[int, int]] = []

    def add(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        addresses = [(total.data_ptr(), grad.data_ptr()) for total, grad in pairs]
        if addresses != self._addresses:
            self._sweep.bind([[list(map(as_ref, pair)) for pair in pairs]])
            self._addresses = addresses
        self._sweep.run([])


class _NormMeter:
    def __init__(self, device: Device, sizes: tuple[int, ...]) -> None:
        model = new_model()
        inputs = [add_input(model.graph, str(index), ir.DataType.FLOAT, [size]) for index, size in enumerate(sizes)]
        output_squared_norm(Builder(model.graph), "squared_norm", inputs)
        lower(model, Target(native=device.target.native, contrib=device.target.contrib))
        self._session = device.open(model)
        self._squared_norm = np.zeros((), np.float32)
        self._session.bind_output("squared_norm", TensorRef.of_array(self._squared_norm))
        self._addresses: list[int] = []

    def measure(self, tensors: Sequence[Tensor]) -> float:
        if (addresses := list(map(Tensor.data_ptr, tensors))) != self._addresses:
            for index, tensor in enumerate(tensors):
                self._session.bind_input(str(index), as_ref(tensor.view(-1)))
            self._addresses = addresses
        self._session.run()
        return math.sqrt(self._squared_norm)
