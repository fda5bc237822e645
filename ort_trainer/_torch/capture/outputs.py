"""Sorts what a model returns into the outputs of its graph and the constants around them."""

import enum
import types
from typing import Any, NoReturn

import torch
from torch import Tensor, distributions

from ort_trainer._base import nesting
from ort_trainer._base.errors import NotReturnedError
from ort_trainer._base.nesting import Constant, Layout, Opaque
from ort_trainer._torch.capture.caller import Caller
from ort_trainer._torch.watch.proxies import Proxy

# For a `Caller`, these are made anew from their attributes.
_REBUILT = (distributions.Distribution, distributions.Transform, types.SimpleNamespace)


def sort_output(value: Any) -> Constant | None:
    if isinstance(value, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
        return None
    if isinstance(value, Proxy):
        return Constant(Opaque, value._as_output())
    # Anything but plain data, such as a cache object, comes back as None.
    is_plain = isinstance(value, bool | int | float | str | bytes | enum.Enum)
    return Constant(type(value), value) if is_plain else Constant(type(None), None)


def split_outputs(caller: Caller, returned: Any, stored: list[Any]) -> tuple[list[Any], Layout, tuple[int, ...]]:
    """Returns the outputs, the layout of the pair (returned, stored), and the outputs that are to be seeded."""

    def sort_for_caller(value: Any) -> Constant | None:
        found = sort_output(value)
        is_dropped = value is not None and found == Constant(type(None), None)
        return _placeholder_for(value, caller.is_grad_enabled) if is_dropped else found

    outputs: list[Any] = []
    of_returned = nesting.split(returned, outputs, sort_for_caller, _REBUILT)
    seeded = caller.choose_seeded(returned, outputs)
    of_stored = nesting.split(stored, outputs, sort_output)
    return outputs, nesting.Container(tuple, None, (of_returned, of_stored)), seeded


class NotReturned:
    """Stands for any other object. With None for a cache, a decoding loop would go on without its context."""

    def __init__(self, class_name: str) -> None:
        self._class_name = class_name

    def __repr__(self) -> str:
        return f"<{self._class_name}, not returned by ONNX Runtime>"

    def __getattr__(self, name: str) -> NoReturn:
        raise NotReturnedError(
            f"The forward's {vars(self).get('_class_name')} is not returned from ONNX Runtime, so it has no {name!r}. "
            "Return tensors in tuples, lists, dicts or dataclasses, or call the original, `model.module`."
        )


def _placeholder_for(value: Any, is_grad_enabled: bool) -> Constant:
    """A cache that nobody has asked for comes with each training call of a language model. That one is None."""
    name = type(value).__name__
    if is_grad_enabled and name.endswith("Cache"):
        return Constant(type(None), None)
    return Constant(NotReturned, NotReturned(name))
