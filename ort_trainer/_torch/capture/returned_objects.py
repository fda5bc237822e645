"""Decides what a caller gets for an object among the outputs, which a graph cannot return."""

import types
from typing import Any, NoReturn

from torch import distributions

from ort_trainer._base.errors import NotReturnedError
from ort_trainer._base.nesting import Constant

# These are made anew from their attributes.
REBUILT = (distributions.Distribution, distributions.Transform, types.SimpleNamespace)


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


def placeholder_for(value: Any, is_grad_enabled: bool) -> Constant:
    """A cache that nobody has asked for comes with each training call of a language model. That one is None."""
    name = type(value).__name__
    if is_grad_enabled and name.endswith("Cache"):
        return Constant(type(None), None)
    return Constant(NotReturned, NotReturned(name))
