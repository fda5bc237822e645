"""Runs a stretch of a graph in the runtime, and hands its results on as PyTorch would have made them."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ort_trainer._base.errors import ConfigError, ExportMismatchError, UnsupportedModelError
from ort_trainer._torch import compat
from ort_trainer._torch.backend.graph import Environment, tensors_among
from ort_trainer._torch.backend.piece_module import Piece, in_memory_order, in_own_order
from ort_trainer._torch.backend.stretches import Stretch
from ort_trainer._torch.backend.values import TensorValue, Value
from ort_trainer._torch.capture.caller import Declared
from ort_trainer._torch.module.runner import Runner
from ort_trainer._torch.tracing.values import HALVES

# Makes the runner of a module on a device, with products in the 16-bit type if one is given.
NewRunner = Callable[[Piece, torch.device, torch.dtype | None], Runner]

_MAX_LENGTH = 1 << 24  # of the vector that stands for an integer
# Refusals, and faults of a build. Running out of memory is neither, nor is what a checkpoint raises to stop a call.
_FAILURES = (
    UnsupportedModelError,
    AssertionError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    NotImplementedError,
)


class PieceFailure(Exception):
    """A piece has not run, and has changed nothing."""

    def __init__(self, error: Exception, blamed: dict[Hashable, str]) -> None:
        super().__init__(str(error))
        self.blamed = blamed  # kinds of operation, each with the reason. It is empty if the error names none
        self.may_be_the_batch = not isinstance(error, UnsupportedModelError | ExportMismatchError)


@dataclass
class _Programs:
    """Those of all equal stretches, in one state of PyTorch."""

    module: Piece
    runner: Runner
    needs_grad: bool  # whether any of its operations runs with gradients
    place: Hashable


class Pieces:
    """Keeps the programs for as long as a graph uses them. The layers of a model share theirs."""

    def __init__(self, new_runner: NewRunner) -> None:
        self.refusals: dict[
            Hashable, str
        ] = {}  # by the place in the code, so that later graphs need not fail there too
        self._new_runner = new_runner
        self._programs = weakref.WeakValueDictionary[Hashable, _Programs]()

    def programs_for(
        self, stretch: Stretch, device: torch.device, is_grad_enabled: bool, half: torch.dtype | None
    ) -> _Programs:
        key = stretch.key(), device, is_grad_enabled, half
        if (programs := self._programs.get(key)) is None:
            self._release_earlier(stretch)
            module = Piece(stretch, is_grad_enabled, widens=half is not None)
            runner = self._new_runner(module, device, half)
            programs = self._programs[key] = _Programs(
                module, runner, _needs_grad(stretch, is_grad_enabled), stretch.place
            )
        return programs

    def _release_earlier(self, stretch: Stretch) -> None:
        """Dynamo has compiled this code again, most likely for more sizes. Then the earlier programs stay idle."""
        for programs in list(self._programs.values()):
            if programs.place == stretch.place:
                programs.runner.release()


class PieceCall:
    def __init__(self, stretch: Stretch, device: torch.device, pieces: Pieces) -> None:
        self._stretch = stretch
        self._device = device
        self._pieces = pieces
        self._tensors = tensors_among(stretch.inputs)
        self._numbers = stretch.inputs[len(self._tensors) :]
        self._permuted = [(index, value) for index, value in enumerate(self._tensors) if value.order]
        self._narrow = [index for index, value in enumerate(self._tensors) if value.dtype in HALVES]
        # On the CPU, its runner then captures it under autocast, which spares a float32 copy of each weight.
        self._keeps_autocast = device.type == "cpu" and any(self._tensors[i].is_parameter for i in self._narrow)
        self._by_state: dict[tuple[bool, torch.dtype | None], _Programs] = {}
        self._declared: dict[int, Declared] = {}  # by the number of vectors that stand for integers

    def run(self, values: Environment) -> None:
        """Raises PieceFailure."""
        kind = self._device.type
        widens = torch.is_autocast_enabled(kind) and not self._keeps_autocast
        half = torch.get_autocast_dtype(kind) if widens else None
        state = torch.is_grad_enabled(), half
        if state not in self._by_state:
            self._by_state[state] = self._pieces.programs_for(self._stretch, self._device, *state)
        programs = self._by_state[state]
        with torch.set_grad_enabled(programs.needs_grad):
            tensors = list(map(values.__getitem__, self._tensors))
            for index, permuted in self._permuted:
                tensors[index] = in_memory_order(permuted, tensors[index])
            numbers = [self._passed(values[value]) for value in self._numbers]
            if half is None:
                results = self._call(programs, tensors, numbers)
            else:
                results = self._call_widened(programs, tensors, numbers)
            for value, result in zip(self._stretch.outputs, results, strict=True):
                values[value] = in_own_order(value, result)
        for operation in self._stretch.afterwards:
            operation.run(values)

    def _call(self, programs: _Programs, tensors: list[Tensor], numbers: list[Any]) -> Any:
        lengths = sum(isinstance(number, Tensor) for number in numbers)
        if lengths not in self._declared:
            self._declared[lengths] = self._declare(tensors, lengths)
        try:
            return programs.runner((*tensors, *numbers), {}, self._declared[lengths])
        except ConfigError:
            raise
        except _FAILURES as error:
            raise PieceFailure(error, programs.module.kinds_named_in(str(error))) from error

    def _declare(self, tensors: list[Tensor], lengths: int) -> Declared:
        values = self._tensors
        weights = {index: value for index, value in enumerate(values) if value.is_parameter}
        free_axes = [value.free_axes(tensor.dim()) for value, tensor in zip(values, tensors, strict=True)]
        written = self._stretch.written_memory()
        cloned = self._stretch.cloned_memory()
        return Declared(
            weights=tuple(weights),
            free_axes=(*free_axes, *[(0,)] * lengths),
            seeds_all=not self._stretch.leads_to_a_loss(),
            # A vector may be a running statistic, whose edits PyTorch does not count.
            unedited=frozenset(
                i for i, value in weights.items() if tensors[i].dim() > 1 and value.memory not in written
            ),
            cloned=tuple(index for index, value in enumerate(values) if value.memory in cloned),
        )

    def _call_widened(self, programs: _Programs, tensors: list[Tensor], numbers: list[Any]) -> list[Any]:
        """Under autocast, only the runtime's products have 16 bits. Its inputs and results are float32."""
        wide = list(tensors)
        with torch.inference_mode(False), torch.set_grad_enabled(programs.needs_grad):  # or writes are not counted
            for index in self._narrow:
                wide[index] = tensors[index].float()
        with torch.autocast(self._device.type, enabled=False):
            results = self._call(programs, wide, numbers)
        for index in self._narrow:
            if compat.write_count(wide[index]):
                tensors[index].copy_(wide[index])
        return list(map(_narrowed, self._stretch.outputs, results))

    def _passed(self, number: Any) -> Any:
        if type(number) is int and 0 < number <= _MAX_LENGTH:
            return torch.zeros(number, dtype=torch.uint8, device=self._device)
        return number


def _narrowed(value: Value, result: Any) -> Any:
    return result.to(value.dtype) if isinstance(value, TensorValue) else result


def _needs_grad(stretch: Stretch, is_enabled: bool) -> bool:
    for operation in stretch.inside:
        if operation.function is compat.set_grad_mode:
            is_enabled = operation.args[0]
        elif is_enabled:
            return True
    return False
