"""Repeats a call of the forward without its arithmetic, where only the operators that it calls are in question.

An operator with the fingerprint of an earlier one has results of the same shapes. If they are large, a rehearsal
returns *hollow* tensors, whose values are arbitrary. It breaks off before such a value could reach Python.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ort_trainer._torch.capture.functional_model import FunctionalModel
from ort_trainer._torch.capture.observer import READS_INTO_PYTHON, Observer
from ort_trainer._torch.capture.operator_calls import OperatorCall, tensors_among
from ort_trainer._torch.compat import function_modes_off, storage_address

_LARGE = 1 << 14  # elements
# Besides the operators that return a number, these take values out of a tensor.
_EXPOSING = {
    *READS_INTO_PYTHON,
    *(Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__, Tensor.__deepcopy__, Tensor.__dlpack__),
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.apply_),
}

_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]


class _BrokenOff(BaseException):
    """The forward needs real values. It is no `Exception`, so that the model does not handle it."""


class RehearsingObserver(Observer):
    def __init__(self, functional: FunctionalModel, state: Mapping[str, Tensor], inputs: Sequence[Tensor]) -> None:
        super().__init__(functional, state, inputs)
        self.is_broken_off = False  # noted here as well, since the model may catch anything
        self._layouts: dict[int, _Layout | list[_Layout]] = {}  # of large results, by their operator's fingerprint
        self._is_rehearsing = False
        # The storages that the rehearsal has made, each with whether it is hollow, or was filled from one that is.
        self._made: dict[int, bool] = self._new_table()

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Surrounds a call that follows a real one. It changes no tensor but its own."""
        self._is_rehearsing = True
        try:
            with _Exposures(self._refuse_if_hollow):
                yield
        except (Exception, _BrokenOff):  # arbitrary values may cause any error
            self.is_broken_off = True
            self.failure = None
        finally:
            self._is_rehearsing = False

    def _evaluate(self, call: OperatorCall, fingerprint: int) -> Any:
        if self._is_rehearsing:
            with function_modes_off():
                return self._rehearse(call, fingerprint)
        result = super()._evaluate(call, fingerprint)
        first = result[0] if type(result) is tuple and result else result
        if type(first) is Tensor and not call.operator.writes:
            with function_modes_off():
                if first.numel() >= _LARGE and first.is_floating_point():
                    self._note(fingerprint, result)
        return result

    def _note(self, fingerprint: int, result: Tensor | tuple[Any, ...]) -> None:
        tensors = result if isinstance(result, tuple) else (result,)
        if not all(type(t) is Tensor and t.layout is torch.strided and not t.is_nested and t.is_cpu for t in tensors):
            return
        storages = set(map(storage_address, tensors))
        if len(storages) == len(tensors) and not any(map(self.knows, storages)):  # none is a view
            layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
            self._layouts[fingerprint] = layouts if isinstance(result, tuple) else layouts[0]

    def _rehearse(self, call: OperatorCall, fingerprint: int) -> Any:
        written = set(map(storage_address, call.written))
        is_hollow = any(map(self._made.get, map(storage_address, call.operands)))
        tags = call.operator.func.tags
        if not written <= self._made.keys() or (is_hollow and torch.Tag.dynamic_output_shape in tags):
            self._break_off()
        if (layouts := self._layouts.get(fingerprint)) is not None:
            result = tuple(map(_hollow, layouts)) if isinstance(layouts, list) else _hollow(layouts)
            is_hollow = True
        elif is_hollow and torch.Tag.pointwise in tags and call.operator.writes == [(0, "self")]:
            result = call.args[0]
        else:
            result = super()._evaluate(call, fingerprint)
        results = tensors_among(result)
        if is_hollow and not results and result is not None:
            self._break_off()
        new = {storage for storage in map(storage_address, results) if not self.knows(storage)}
        self._made |= dict.fromkeys(new | written, is_hollow)
        return result

    def _refuse_if_hollow(self, tensor: Tensor) -> None:
        if tensor.layout is not torch.strided or self._made.get(storage_address(tensor)):
            self._break_off()

    def _break_off(self) -> NoReturn:
        self.is_broken_off = True
        raise _BrokenOff


class _Exposures(TorchFunctionMode):
    def __init__(self, announce: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._announce = announce

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _EXPOSING:
            self._announce(args[0])
        return function(*args, **(kwargs or {}))


def _hollow(layout: _Layout) -> Tensor:
    shape, strides, dtype = layout
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
