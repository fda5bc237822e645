"""Splits nested inputs and outputs into their tensors and a hashable layout, and joins them again."""

import dataclasses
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
    """A container's keys and children. None for a leaf."""
    if isinstance(value, list | tuple):
        return None, value
    if isinstance(value, Mapping):
        return tuple(value), value.values()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        keys = tuple(field.name for field in dataclasses.fields(value))
        return keys, [getattr(value, key) for key in keys]
    return None


def split(value: Any, leaves: list[Any], sort_leaf: Callable[[Any], Constant | Named | None]) -> Layout:
    """Appends to `leaves` whatever `sort_leaf` gives None for."""
    if (contents := children_of(value)) is not None:
        return Container(type(value), contents[0], tuple([split(child, leaves, sort_leaf) for child in contents[1]]))
    if (layout := sort_leaf(value)) is None:
        leaves.append(value)
    return layout


def join(layout: Layout, leaves: Iterator[Any], look_up: Callable[[str], Any] | None = None) -> Any:
    """`look_up` gives the named parts."""
    if layout is None:
        return next(leaves)
    if isinstance(layout, Constant):
        return layout.value.value if layout.kind is Opaque else layout.value
    if isinstance(layout, Named):
        assert look_up is not None
        return look_up(layout.name)
    kind, children = layout.kind, [join(child, leaves, look_up) for child in layout.children]
    if layout.keys is None:
        return kind(*children) if hasattr(kind, "_fields") else kind(children)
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
