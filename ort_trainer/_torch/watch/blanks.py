"""Blanks: proxies without a value. If the forward computes the same with one, the real value does not matter."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from torch import Tensor

from ort_trainer._torch.watch.places import MISSING
from ort_trainer._torch.watch.proxies import Proxy, is_formatted_for_a_message
from ort_trainer._torch.watch.values import CONTAINERS, is_number

_CONTAINER_WRITES = ("append", "appendleft", "extend", "add", "insert", "update", "clear", "discard")
# What a blank does to a tensor in place would not show in the result of the call.
_TENSOR_WRITES = re.compile(r".*[^_]_|__i(?!nvert)[a-z]+__|__set(item)?__|.*(batch|instance)_norm|register_hook")


class ValueNeededError(Exception):
    """The forward does something with a blank that only the real value could do."""


class BlankRun:
    """What the blanks of one run share. At a branch on one of them, it answers as planned, and after that False."""

    def __init__(self, planned: Sequence[bool], *, lenient: bool = False) -> None:
        self._planned = planned
        self.lenient = lenient  # whatever is taken out of a blank is a blank too
        self.branches: list[bool] = []  # as they were taken
        self.needed_value = False  # noted here as well, since the model may catch the exception

    def branch(self) -> bool:
        index = len(self.branches)
        self.branches.append(index < len(self._planned) and self._planned[index])
        return self.branches[-1]

    def other_plans(self) -> Iterator[list[bool]]:
        """Yields a plan for the other side of each branch that this run has discovered."""
        for index in range(len(self._planned), len(self.branches)):
            yield [*self.branches[:index], True]


class Blank(Proxy):
    """Gives another blank in arithmetic. In the place of a container, it may be written to but not read."""

    def __init__(self, run: BlankRun, original: Any = MISSING) -> None:
        vars(self).update(_blank_run=run, _original=original, _appended=[])

    def _apply(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        if function is isinstance:
            return bool(self) if self._original is MISSING else isinstance(self._original, operands[1])
        return Blank(self._blank_run)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        blank = next(leaf for part in (*args, *kwargs.values()) for leaf in _flat(part) if isinstance(leaf, Blank))
        is_asked_to_write = kwargs.get("out") is not None or kwargs.get("inplace") is True
        writes = is_asked_to_write or _TENSOR_WRITES.fullmatch(getattr(function, "__name__", ""))
        if writes and not (args and isinstance(args[0], Blank)):
            blank._need_value()
        return Blank(blank._blank_run)

    def __bool__(self) -> bool:
        return bool(self._blank_run.branch())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if not isinstance(self._original, CONTAINERS) or name not in _CONTAINER_WRITES:
            return self._take_part()
        if name == "append":
            return self._appended.append
        self._appended.clear()  # what comes last is unknown after any other write
        return lambda *_, **__: None

    def __call__(self, *_: Any, **__: Any) -> Any:
        return Blank(self._blank_run) if self._original is MISSING else self._need_value()

    def __getitem__(self, index: Any) -> Any:
        start = index.start if isinstance(index, slice) else index
        if type(start) is int and -len(self._appended) <= start < 0:  # what this very run has added
            return self._appended[index]
        return self._take_part()

    def __setitem__(self, index: Any, value: Any) -> None:
        """Drops the item. Whoever reads it back needs the value."""

    def __format__(self, specification: str) -> str:
        # An integer or a string may become part of a name. A float is only ever printed.
        may_be_name = self._original is not MISSING and not isinstance(self._original, float | Tensor)
        if may_be_name and not self._blank_run.lenient and not is_formatted_for_a_message():
            self._need_value()
        return "..."

    def __iter__(self) -> Iterator["Blank"]:
        if not self._blank_run.lenient:
            self._need_value()
        return iter([next(self), next(self)] if self else [])

    def __next__(self) -> "Blank":
        return Blank(self._blank_run) if self._blank_run.lenient else self._need_value()

    def __contains__(self, item: Any) -> bool:
        return bool(self) if self._blank_run.lenient else self._need_value()

    def __repr__(self) -> str:
        return format(self)

    def _take_part(self) -> "Blank":
        """Returns an attribute or an item. For a number or a tensor, taking one counts as arithmetic."""
        is_numeric = self._original is MISSING or is_number(self._original) or isinstance(self._original, Tensor)
        return Blank(self._blank_run) if is_numeric or self._blank_run.lenient else self._need_value()

    def _need_value(self, *_: Any, **__: Any) -> NoReturn:
        self._blank_run.needed_value = True
        raise ValueNeededError

    _as_output = __setattr__ = __hash__ = __len__ = __enter__ = _need_value
    __index__ = __int__ = __float__ = __array__ = __fspath__ = __reduce_ex__ = _need_value


def _flat(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]
