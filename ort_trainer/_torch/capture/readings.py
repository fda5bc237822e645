"""Follows the numbers that a forward takes out of tensors, under keys that eager runs and traces share."""

import collections
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ort_trainer._graph.assumptions import Readings, place_of
from ort_trainer._torch.capture.chosen import ChosenLoops
from ort_trainer._torch.capture.module_state import ModuleState
from ort_trainer._torch.tracing.askers import nearest_user
from ort_trainer._torch.tracing.python_calls import COMPARISONS_OF_WHOLES
from ort_trainer._torch.tracing.questions import Questions, Reading
from ort_trainer._torch.tracing.values import SYMBOLIC_NUMBERS, leaves

_ITEM = "item"  # in a key, where that of a size has the function that has made the tensor


def _truth(number: Any) -> bool:
    return bool(number != 0 if isinstance(number, torch.SymFloat) else number)  # or it would ask for the fraction


_CONVERSIONS: dict[Any, Callable[[Any], Any]] = {
    **dict.fromkeys((Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero), _truth),
    Tensor.__int__: int,
    Tensor.__index__: operator.index,
    Tensor.__float__: float,
}
READERS = frozenset({*_CONVERSIONS, *COMPARISONS_OF_WHOLES, Tensor.item, Tensor.tolist})


@functools.lru_cache(maxsize=1024)
def _columns(code: CodeType) -> list[str]:
    """Tells the expressions of a line apart. The instruction of one call depends on its callee, and on warming up."""
    return [f"{start}-{end}" for _, _, start, end in code.co_positions()]


def _possible_sizes(operands: Any) -> Iterator[Tensor]:
    """Yields the tensors of one integer in lists and slices, as in `pad(x, (0, extra))`. PyTorch reads those itself."""
    for leaf in leaves([operand for operand in operands if isinstance(operand, list | tuple | slice)]):
        for part in (leaf.start, leaf.stop, leaf.step) if isinstance(leaf, slice) else (leaf,):
            if isinstance(part, Tensor) and part.dim() == 0 and part.dtype in (torch.int32, torch.int64):
                yield part


class _Following(TorchFunctionMode):
    """It must be the innermost mode, so that it sees the forward's own calls and no others."""

    def __init__(self, module_state: ModuleState, *, follows_sizes: bool) -> None:
        super().__init__()
        self._module_state = module_state
        self._follows_sizes = follows_sizes
        self._counts = collections.Counter[str]()
        self._loops = ChosenLoops()

    def _take(self, key: str, number: Any) -> Any:
        """Returns the number that the forward gets."""
        raise NotImplementedError

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in COMPARISONS_OF_WHOLES:
            return bool(self._read(COMPARISONS_OF_WHOLES[function](*args, **kwargs).item()))
        if function in _CONVERSIONS and args[0].numel() == 1:
            return _CONVERSIONS[function](self._read(args[0].item()))
        if (turns := self._loops.turns(function, args, sys._getframe(1))) is not None:
            return turns
        if self._follows_sizes and function not in READERS:
            for scalar in _possible_sizes((*args, *kwargs.values())):
                self._take(self._next_key("operand"), scalar.item())
        result = function(*args, **kwargs)
        self._loops.note(function, args, kwargs, result)
        if function in READERS:
            return self._read(result)
        if self._follows_sizes and (tensors := [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]):
            key = self._next_key(function.__name__)
            for index, size in enumerate(size for tensor in tensors for size in tensor.shape):
                self._take(f"{key}.{index}", size)
        return result

    def _read(self, result: Any) -> Any:
        if isinstance(result, list):
            return list(map(self._read, result))
        return result if isinstance(result, complex) else self._take(self._next_key(_ITEM), result)

    def _next_key(self, kind: str) -> str:
        frame = nearest_user(sys._getframe())
        place = f"{self._module_state.running_label()} at {frame.f_code.co_filename}:{frame.f_lineno}"
        site = f"{place} #{_columns(frame.f_code)[frame.f_lasti // 2]}.{kind}"
        self._counts[site] += 1
        return f"{site}.{self._counts[site]}"


class Forcing(_Following):
    """Gives an eager run these readings in the place of its own, so that it goes a graph's way. Sizes stay true."""

    def __init__(self, module_state: ModuleState, forced: Readings, *, follows_sizes: bool = False) -> None:
        super().__init__(module_state, follows_sizes=follows_sizes)
        self.readings = dict(forced)  # grows by those of the run

    @staticmethod
    def can_force(key: str) -> bool:
        return f".{_ITEM}." in key.removeprefix(place_of(key))

    def _take(self, key: str, number: Any) -> Any:
        return type(number)(self.readings.setdefault(key, number))


class Hinting(_Following):
    """Tells a trace's `questions` what each symbol has been in an eager run."""

    def __init__(self, module_state: ModuleState, readings: Readings, questions: Questions) -> None:
        super().__init__(module_state, follows_sizes=True)
        self._readings = readings
        self._questions = questions
        questions.has_readings = True

    def _take(self, key: str, number: Any) -> Any:
        if isinstance(number, SYMBOLIC_NUMBERS):  # a wrong guess costs a build, since the graph's run corrects it
            self._questions.note(number, Reading(key, self._readings.get(key, 1)))
        return number
