"""Splits nested inputs and outputs into their tensors and a hashable layout, and joins them again."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple


class Constant(NamedTuple):
    kind: type  # keeps 1, 1.0 and True apart
    value: Any


class Container(NamedTuple):
    kind: type
    keys: tuple[Hashable, ...] | None  # None for a sequence
    children: tuple["Layout", ...]


# None stands for a leaf that was taken out.
Layout = Container | Constant | None


def split(value: Any, leaves: list[Any], sort_leaf: Callable[[Any], Constant | None]) -> Layout:
    """Appends to `leaves` whatever `sort_leaf` does not turn into a constant."""
    if isinstance(value, Mapping):
        keys, children = tuple(value), value.values()
    elif isinstance(value, list | tuple):
        return Container(type(value), None, tuple([split(child, leaves, sort_leaf) for child in value]))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        keys = tuple(field.name for field in dataclasses.fields(value))
        children = {key: getattr(value, key) for key in keys}.values()
    else:
        if (constant := sort_leaf(value)) is None:
            leaves.append(value)
        return constant
    return Container(type(value), keys, tuple([split(child, leaves, sort_leaf) for child in children]))


def join(layout: Layout, leaves: Iterator[Any]) -> Any:
    if layout is None:
        return next(leaves)
    if isinstance(layout, Constant):
        return layout.value
    kind, children = layout.kind, [join(child, leaves) for child in layout.children]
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
