"""The places that hold Python state: each can be read again, written, and named in a message."""

import contextlib
import functools
import types
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

MISSING: Any = type("Missing", (), {})()  # what an empty place holds

# The steps from a root to a place. It names the same place after the objects on the way have been replaced.
Path = tuple[Hashable, ...]


class UnwritableError(Exception):
    """The place cannot take another value."""


class Place:
    """A root, which holds one object for good. It is also the base of the other kinds of place."""

    __slots__ = ("first", "holder", "key", "parent", "path", "scope", "summary", "title", "value")

    def __init__(
        self, parent: "Place | None", holder: Any, key: Any, step: Hashable = None, title: str = "", scope: str = ""
    ) -> None:
        """The value lies in `holder` under `key`. The path ends in `step`, or else in the key."""
        self.parent = parent
        self.holder = holder
        self.key = key
        self.path: Path = (*(parent.path if parent else ()), key if step is None else step)
        self.title = title  # as in "the variable {}", for the names that begin here
        self.scope = scope  # whose variable it is, as in "loss_fn"
        self.value = self.read()  # as the walk found it
        self.summary: Any = None  # of the value, leaving aside the places inside it
        self.first = self  # where the walk first met this very object

    def read(self) -> Any:
        return self.holder

    def write(self, value: Any) -> None:
        raise UnwritableError(self.describe())

    def describe(self) -> str:
        """Names the place for the user, as in "the attribute 'config.scale' of the model"."""
        place = self
        name = self.spelling()
        while not place.title and place.parent is not None:
            place = place.parent
            name = place.spelling() + name
        name = name.removeprefix(".")
        title = place.title.replace("{}", f'"{name}"' if "'" in name else f"'{name}'")
        return f"{title} of {place.scope}" if place.scope else title

    def spelling(self) -> str:
        """Returns the last step of the path as Python would write it."""
        return ""


def listed(descriptions: Iterable[str]) -> str:
    """Joins the first three descriptions for a message, and counts the rest."""
    names = list(dict.fromkeys(descriptions))
    return " and ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


class Item(Place):
    """An item of a list or a dict."""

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


class StoredItem(Item):
    """An item as a dict stores it, where its class has a `__getitem__` that may make a new object for every read."""

    __slots__ = ()

    def read(self) -> Any:
        return dict.__getitem__(self.holder, self.key)

    def write(self, value: Any) -> None:
        dict.__setitem__(self.holder, self.key, value)


class Variable(Place):
    """A name in the `vars` of an object, a class or a Python module."""

    __slots__ = ()

    def read(self) -> Any:
        return self.holder.get(self.key, MISSING)

    def write(self, value: Any) -> None:
        if isinstance(self.holder, types.MappingProxyType):  # the `vars` of a class are read-only
            assert self.parent is not None
            _assign(type, self.parent.value, self.key, value)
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
            _assign(object, self.holder, self.key, value)
        except (AttributeError, TypeError) as error:
            raise UnwritableError(self.describe()) from error

    def spelling(self) -> str:
        return f".{self.path[-1]}"


class ImmutablePart(Place):
    """A part of something that cannot change, such as a tuple or a bound method. Writing it replaces the whole."""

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


class Getter(Place):
    """A value that is read by calling a function, such as an environment variable."""

    __slots__ = ()

    def read(self) -> Any:
        return self.holder()


class Referent(Place):
    """The object behind a `weakref.proxy`, which would itself pass for that object in some tests and not in others."""

    __slots__ = ()

    def __init__(self, place: Place) -> None:
        super().__init__(place.parent, place, place.key, place.path[-1], place.title, place.scope)

    def read(self) -> Any:
        value = self.holder.read()
        if type(value) not in weakref.ProxyTypes:
            return value
        with contextlib.suppress(ReferenceError):
            return value.__repr__.__self__  # a method is bound to the object itself
        return MISSING

    def spelling(self) -> str:
        return str(self.holder.spelling())


def _assign(base: Any, owner: Any, name: str, value: Any) -> None:
    """Sets or deletes an attribute with the methods of `base`, so that none of the user's runs."""
    if value is MISSING:
        base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, value)


Written = Sequence[tuple[Place, Any]]  # each place with a value for it


def write_all(written: Written) -> None:
    for place, value in written:
        place.write(value)
