"""Prepares the Python state for a trace, and puts it back afterwards."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ort_trainer._torch.capture.functional_model import FunctionalModel
from ort_trainer._torch.capture.number_inputs import NumberInputs
from ort_trainer._torch.watch.blanks import Blank, BlankRun
from ort_trainer._torch.watch.numbers import NumberProxy, Tape
from ort_trainer._torch.watch.proxies import functions_accepting_proxies
from ort_trainer._torch.watch.undo import Undo
from ort_trainer._torch.watch.walk import Walk


@contextlib.contextmanager
def traced_state(functional: FunctionalModel) -> Iterator[None]:
    """Surrounds a trace. Numbers that vary get proxies, or else the idle hooks are left out."""
    python = functional.python
    with Undo(functional.roots(), python.reads) as undo:
        if python.numbers is None:
            undo.remove(path for path in python.idle_hooks if path in undo.places)
        else:
            places = [undo.places[path] for path in python.varying]
            python.tape = Tape([place.value for place in places], python.numbers)
            for index, place in enumerate(places):
                place.write(NumberProxy(python.tape, index))
        with functional.in_mode():  # last, since `train()` may read a number
            yield


@contextlib.contextmanager
def traced_forward(functional: FunctionalModel, state: Mapping[str, Tensor], reads_values: bool) -> Iterator[None]:
    """Surrounds the forward inside a trace, so that the proxies in it work, and `int(tensor)` stays a symbol."""
    python = functional.python
    with contextlib.ExitStack() as stack:
        if python.tape is not None or python.records or reads_values:
            stack.enter_context(functions_accepting_proxies(Walk(functional.roots(), python.reads), python.reads))
        if python.records:
            stack.enter_context(_ArraysForRecords())
        if python.tape is not None:
            name = next(name for name, tensor in functional.state.items() if tensor is python.numbers)
            stack.enter_context(NumberInputs(python.tape, state[name]))
        yield


class _ArraysForRecords(TorchFunctionMode):
    """Has `.numpy()` return a blank, since a trace has no values. That will do as long as it is only stored."""

    def __init__(self) -> None:
        super().__init__()
        self._run = BlankRun([])
        self._has_given_blank = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not Tensor.numpy:
            return function(*args, **(kwargs or {}))
        self._has_given_blank = True
        return Blank(self._run)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if self._has_given_blank and (isinstance(error, Exception) or self._run.branches or self._run.needed_value):
            raise NotImplementedError("the forward computes with the result of .numpy()")
