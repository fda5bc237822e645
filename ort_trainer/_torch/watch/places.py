"""The places that hold Python state: each can be read again, written, and named in a message."""

import contextlib
import functools
import types
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

MISSING: Any = type("Missing", (), {})()

# The steps from a root. It names the same place after the objects on the way have been replaced.
Path = tuple[Hashable, ...]


class UnwritableError(Exception):
    pass


class Place:
    """A root, or the base of the other kinds."""

    __slots__ = ("fact", "first", "holder", "key", "parent", "path", "title", "value")

    def __init__(self, parent: "Place | None", holder: Any, key: Any, step: Hashable = None, title: str = "") -> None:
        self.parent, self.holder, self.key = parent, holder, key
        self.path: Path = (*(parent.path if parent else ()), key if step is None else step)
        self.title = title  # as in "the variable {} of loss_fn", for names that begin here
        self.value = self.read()  # as it was found
        self.fact: Any = None  # equal for values that a model cannot tell apart, leaving aside the places inside
        self.first = self  # where the walk first met this very object

    def read(self) -> Any:
        return self.holder

    def write(self, value: Any) -> None:
        raise UnwritableError(self.describe())

    def describe(self) -> str:
        place, name = self, ""
        while not place.title and place.parent is not None:
            place, name = place.parent, place.spelling() + name
        name = (place.spelling() + name).removeprefix(".")
        return place.title.replace("{}", f'"{name}"' if "'" in name else f"'{name}'")

    def spelling(self) -> str:
        return ""


def listed(descriptions: Iterable[str]) -> str:
    names = list(dict.fromkeys(descriptions))
    return " and ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


class Item(Place):
    """In a list or a dict."""

    __slots__ = ()

    def read(self) -> Any:
        return self.holder[self.key]

    def write(self, value: Any) -> None:
        try:
            self.holder[self.key] = value
        except TypeError as error:
            raise UnwritableError(self.describe()) from error

    def spelling(self) -> str:
        return f"[{self.key!r}]" if isinstance(self.key, str | int) else "[...]"


class Entry(Place):
    """In the `vars` of an object, a class or a Python module."""

    __slots__ = ()

    def read(self) -> Any:
        return self.holder.get(self.key, MISSING)

    def write(self, value: Any) -> None:
        if isinstance(self.holder, types.MappingProxyType):
            assert self.parent is not None
            owner = self.parent.value
            type.__delattr__(owner, self.key) if value is MISSING else type.__setattr__(owner, self.key, value)
        elif value is MISSING:
            del self.holder[self.key]
        else:
            self.holder[self.key] = value

    def spelling(self) -> str:
        return f".{self.key}"


class Slot(Place):
    """An attribute that no dict holds: one of `__slots__`, a closure's cell, or a function's defaults."""

    __slots__ = ()

    def read(self) -> Any:
        with contextlib.suppress(AttributeError, ValueError):  # it is empty
            return object.__getattribute__(self.holder, self.key)
        return MISSING

    def write(self, value: Any) -> None:
        try:
            if value is MISSING:
                object.__delattr__(self.holder, self.key)
            else:
                object.__setattr__(self.holder, self.key, value)
        except (AttributeError, TypeError) as error:
            raise UnwritableError(self.describe()) from error

    def spelling(self) -> str:
        return f".{self.path[-1]}"


class Part(Place):
    """In something that cannot change, such as a tuple. Writing it replaces the whole."""

    __slots__ = ()

    def read(self) -> Any:
        assert self.parent is not None
        whole = self.parent.read() if hasattr(self, "value") else self.holder
        return tuple.__getitem__(whole, self.key) if isinstance(self.key, int) else getattr(whole, self.key)

    def write(self, value: Any) -> None:
        assert self.parent is not None
        whole = self.parent.read()
        if isinstance(whole, tuple) and (type(whole) is tuple or hasattr(whole, "_fields")):
            self.parent.write(tuple.__new__(type(whole), (*whole[: self.key], value, *whole[self.key + 1 :])))
        elif isinstance(whole, functools.partial) and self.key == "args":
            self.parent.write(functools.partial(whole.func, *value, **whole.keywords))
        elif isinstance(whole, types.BuiltinMethodType):
            self.parent.write(getattr(value, whole.__name__))
        else:
            raise UnwritableError(self.describe())

    def spelling(self) -> str:
        return f"[{self.key}]" if isinstance(self.key, int) else ""


class Answer(Place):
    """What a function returns, as for an environment variable."""

    __slots__ = ()

    def read(self) -> Any:
        return self.holder()


class Referent(Place):
    """Takes over from a place that holds a weak proxy, which would pass for its object in some tests and not others."""

    __slots__ = ()

    def __init__(self, place: Place) -> None:
        super().__init__(place.parent, place, place.key, place.path[-1], place.title)

    def read(self) -> Any:
        value = self.holder.read()
        if type(value) not in weakref.ProxyTypes:
            return value
        with contextlib.suppress(ReferenceError):
            return value.__repr__.__self__  # a method is bound to the object itself
        return MISSING

    def spelling(self) -> str:
        return str(self.holder.spelling())
