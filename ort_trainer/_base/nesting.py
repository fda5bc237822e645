"""Splits nested inputs and outputs into their tensors and a hashable layout, and joins them again."""

import dataclasses
import enum
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple


class Opaque:
    """Holds any object, and compares by that object's identity."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is Opaque and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class Constant(NamedTuple):
    kind: type  # keeps 1, 1.0 and True apart
    value: Any


class Named(NamedTuple):
    """A part that is kept elsewhere, under this name."""

    name: str


class Container(NamedTuple):
    kind: type
    keys: tuple[Hashable, ...] | None  # None for a sequence
    children: tuple["Layout", ...]


# None stands for a leaf that was taken out.
Layout = Container | Constant | Named | None


def children_of(value: Any) -> tuple[tuple[Hashable, ...] | None, Iterable[Any]] | None:
    """Returns a container's keys and children, or None for a leaf."""
    if isinstance(value, list | tuple):
        return None, value
    if isinstance(value, Mapping):
        return tuple(value), value.values()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        keys = tuple(field.name for field in dataclasses.fields(value))
        return keys, [getattr(value, key) for key in keys]
    return None


def split(
    value: Any, leaves: list[Any], sort_leaf: Callable[[Any], Constant | Named | None], opened: tuple[type, ...] = ()
) -> Layout:
    """Returns the value's layout, and appends to `leaves` whatever `sort_leaf` returns None for.

    An instance of an `opened` class counts as a container of its attributes.
    """
    if (contents := children_of(vars(value) if isinstance(value, opened) else value)) is not None:
        children = tuple([split(child, leaves, sort_leaf, opened) for child in contents[1]])
        return Container(type(value), contents[0], children)
    if (layout := sort_leaf(value)) is None:
        leaves.append(value)
    return layout


def join(layout: Layout, leaves: Iterator[Any], look_up: Callable[[str], Any] | None = None) -> Any:
    """Builds the value of a layout from its leaves. `look_up` returns the named parts."""
    if layout is None:
        return next(leaves)
    if isinstance(layout, Constant):
        return layout.value.value if layout.kind is Opaque else layout.value
    if isinstance(layout, Named):
        assert look_up is not None
        return look_up(layout.name)
    kind = layout.kind
    children = [join(child, leaves, look_up) for child in layout.children]
    if layout.keys is None:
        return tuple.__new__(kind, children) if hasattr(kind, "_fields") else kind(children)
    items: dict[Any, Any] = dict(zip(layout.keys, children, strict=True))
    if not issubclass(kind, Mapping):
        instance: Any = object.__new__(kind)
        for key, child in items.items():
            object.__setattr__(instance, key, child)
        return instance
    mapping: Any = kind
    try:
        return mapping(**items) if dataclasses.is_dataclass(kind) else mapping(items)
    except TypeError:
        return items  # a mapping with a constructor of its own, such as defaultdict


def leaf_paths(layout: Layout, prefix: str) -> Iterator[str]:
    """Names each leaf that was taken out, as in `batch['ids'][0]`."""
    if layout is None:
        yield prefix
    elif isinstance(layout, Container):
        for key, child in zip(layout.keys or range(len(layout.children)), layout.children, strict=True):
            yield from leaf_paths(child, f"{prefix}[{key!r}]")


def to_json(layout: Layout) -> Any:
    """Describes a layout in what JSON can hold. Raises ValueError if `from_json` could not restore it."""
    if layout is None:
        return None
    if isinstance(layout, Container):
        keys = None if layout.keys is None else list(map(_constant_to_json, layout.keys))
        return {"class": _name_of(layout.kind), "keys": keys, "children": list(map(to_json, layout.children))}
    if isinstance(layout, Named) or layout.kind is Opaque:
        raise ValueError(f"{layout} exists only in this process.")
    return {"constant": _constant_to_json(layout.value)}


def from_json(data: Any) -> Layout:
    """Restores a layout. Raises ValueError if it names a class of a module that is not loaded."""
    if data is None:
        return None
    if "constant" in data:
        value = _constant_from_json(data["constant"])
        return Constant(type(value), value)
    keys = None if data["keys"] is None else tuple(map(_constant_from_json, data["keys"]))
    return Container(_class_named(data["class"]), keys, tuple(map(from_json, data["children"])))


def _constant_to_json(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return {"enum": _name_of(type(value)), "member": value.name}
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise ValueError(f"JSON cannot hold the {type(value).__name__} {value!r}.")


def _constant_from_json(data: Any) -> Any:
    return getattr(_class_named(data["enum"]), data["member"]) if isinstance(data, dict) else data


def _name_of(kind: type) -> str:
    name = f"{getattr(kind, '__module__', None)}:{getattr(kind, '__qualname__', None)}"
    if _class_named(name) is not kind:
        raise ValueError(f"{name} is the name of another class by now.")
    return name


def _class_named(name: str) -> type:
    module, _, path = name.partition(":")
    found = sys.modules.get(module)
    for attribute in path.split("."):
        found = getattr(found, "__dict__", {}).get(attribute)
    if not isinstance(found, type):
        raise ValueError(f"No loaded module has the class {name}.")
    return found
