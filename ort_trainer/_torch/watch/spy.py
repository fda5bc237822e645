"""A stand-in that has no value. If the forward computes the same with it, the real value does not matter."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from torch import Tensor

from ort_trainer._torch.watch.places import MISSING
from ort_trainer._torch.watch.stand_ins import StandIn, is_formatted_for_a_message
from ort_trainer._torch.watch.values import is_number
from ort_trainer._torch.watch.walk import CONTAINERS

_WRITERS = ("append", "appendleft", "extend", "add", "insert", "update", "clear", "discard")
# What a spy does to a tensor in place would not show in the result of the call.
_WRITING_FUNCTION = re.compile(r".*[^_]_|__i(?!nvert)[a-z]+__|__set(item)?__|.*(batch|instance)_norm|register_hook")


class ValueNeededError(Exception):
    pass


class Inquiry:
    """What the spies of one run share. They answer the first questions as told, and all later ones with no."""

    def __init__(self, answers: Sequence[bool], *, lenient: bool = False) -> None:
        """With `lenient`, whatever is taken out of a spy is a spy too."""
        self._planned, self.lenient = answers, lenient
        self.answers: list[bool] = []
        self.needed_value = False  # noted here as well, since the model may catch the exception

    def answer(self) -> bool:
        index = len(self.answers)
        self.answers.append(index < len(self._planned) and self._planned[index])
        return self.answers[-1]

    def alternatives(self) -> Iterator[list[bool]]:
        """The answers that lead down the branches which this run has found."""
        for index in range(len(self._planned), len(self.answers)):
            yield [*self.answers[:index], True]


class Spy(StandIn):
    """Arithmetic on it gives another spy, and a list or dict that it stands for may be written to."""

    def __init__(self, inquiry: Inquiry, original: Any = MISSING) -> None:
        vars(self).update(_inquiry=inquiry, _original=original, _appended=[])

    def _apply(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        if function is isinstance:
            return bool(self) if self._original is MISSING else isinstance(self._original, operands[1])
        return Spy(self._inquiry)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        spies = (leaf for part in (*args, *(kwargs or {}).values()) for leaf in _flat(part) if isinstance(leaf, Spy))
        spy, name = next(spies), getattr(function, "__name__", "")
        writes = _WRITING_FUNCTION.fullmatch(name) or (kwargs or {}).get("out") is not None
        writes = writes or (kwargs or {}).get("inplace") is True
        return spy._need() if writes and not isinstance(args[0] if args else None, Spy) else Spy(spy._inquiry)

    def __bool__(self) -> bool:
        answer: bool = self._inquiry.answer()
        return answer

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if isinstance(self._original, CONTAINERS) and name in _WRITERS:
            self._appended[:] = self._appended if name == "append" else []
            return self._appended.append if name == "append" else lambda *_, **__: None
        return Spy(self._inquiry) if self._is_arithmetic() else self._need()

    def __call__(self, *_: Any, **__: Any) -> Any:
        return Spy(self._inquiry) if self._original is MISSING else self._need()

    def __getitem__(self, index: Any) -> Any:
        start = index.start if isinstance(index, slice) else index
        if type(start) is int and -len(self._appended) <= start < 0:  # what this very run has added
            return self._appended[index]
        return Spy(self._inquiry) if self._is_arithmetic() else self._need()

    def __setitem__(self, index: Any, value: Any) -> None:
        """Whoever reads the item back needs the value."""

    def __format__(self, specification: str) -> str:
        # An integer or a text may become part of a name. A fraction is only ever printed.
        may_be_name = self._original is not MISSING and not isinstance(self._original, float | Tensor)
        return self._need() if may_be_name and not (self._inquiry.lenient or is_formatted_for_a_message()) else "..."

    def __iter__(self) -> Iterator["Spy"]:
        if not self._inquiry.lenient:
            self._need()
        return iter([Spy(self._inquiry), Spy(self._inquiry)] if self else [])

    def __next__(self) -> "Spy":
        return Spy(self._inquiry) if self._inquiry.lenient else self._need()

    def __contains__(self, item: Any) -> bool:
        return bool(self) if self._inquiry.lenient else self._need()

    def __repr__(self) -> str:
        return format(self)

    def _is_arithmetic(self) -> bool:
        original = self._original
        return self._inquiry.lenient or original is MISSING or is_number(original) or isinstance(original, Tensor)

    def _need(self, *_: Any, **__: Any) -> NoReturn:
        self._inquiry.needed_value = True
        raise ValueNeededError

    _as_output = __setattr__ = __hash__ = __len__ = __enter__ = _need
    __index__ = __int__ = __float__ = __array__ = __fspath__ = __reduce_ex__ = _need


def _flat(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]
