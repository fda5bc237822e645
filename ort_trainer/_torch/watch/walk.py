"""Finds every place that a forward may read, by following the recorded names from the model and the loss."""

import argparse
import functools
import os
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from ort_trainer._base.nesting import Opaque
from ort_trainer._torch.compat import (
    FORWARD_HOOK_TABLES,
    GLOBAL_FORWARD_HOOKS,
    TENSOR_AND_MODULE_TABLES,
    own_buffers,
    own_parameters,
)
from ort_trainer._torch.watch.libraries import is_library, is_library_class, is_pytorch
from ort_trainer._torch.watch.opaque import question_for
from ort_trainer._torch.watch.places import MISSING, Answer, Entry, Item, Part, Path, Place, Referent, Slot
from ort_trainer._torch.watch.reads import Reads
from ort_trainer._torch.watch.values import MAX_ITEMS, array_fact, is_plain, key_fact, plain_fact

CONTAINERS = (list, deque, dict, set)
# The inventory watches these for the model's own modules.
_IN_INVENTORY = frozenset({"training", *TENSOR_AND_MODULE_TABLES})
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    slice: ("start", "stop", "step"),
}


class _Attributes:
    """Shares those of a tensor. The tensor itself is the inventory's business."""

    def __init__(self, tensor: Tensor) -> None:
        self.__dict__ = vars(tensor)


# Library classes that hold nothing but attributes.
_BAGS = (types.SimpleNamespace, argparse.Namespace, nn.Module, _Attributes)


@dataclass
class Roots:
    modules: Mapping[nn.Module, str]  # the inventory's, with their paths
    loss_fn: Any
    arguments: dict[str, Any]


class Walk:
    """Goes breadth first, so each object is named by its shortest path. It does not look into the `closed` paths."""

    def __init__(self, roots: Roots, reads: Reads, closed: Collection[Path] = ()) -> None:
        self.places: dict[Path, Place] = {}
        self.containers: list[Place] = []
        self.namespaces: list[tuple[Place, Mapping[str, Any]]] = []  # each with its owner
        self._roots, self._reads, self._closed = roots, reads, closed
        self._seen: dict[int, Place] = {}
        self._in_modules: set[int] = set()  # the ids of their parameters and buffers
        self._queue: deque[Place] = deque()
        for module, path in roots.modules.items():
            owner = f"module {path!r}" if path else "the model"
            self._add(Place(None, module, ("module", path, id(module)), title=f"the attribute {{}} of {owner}"))
            self._add_tensor_attributes(module, path)
        self._add(Place(None, roots.loss_fn, "loss_fn", title="the attribute {} of loss_fn"))
        for name in roots.arguments:
            self._add(Entry(None, roots.arguments, name, ("argument", name), title="the argument {}"))
        for index, hooks in enumerate(GLOBAL_FORWARD_HOOKS):
            self._add(Place(None, hooks, ("global hooks", index), title="the global forward hooks"))
        self._add_globals()
        self._finish()

    def _postpone(self, owner: Place, unread: Iterable[Hashable]) -> None:
        """Hears of the names and code that would lead further from this place, if they were read."""

    def _add_tensor_attributes(self, module: nn.Module, path: str) -> None:
        for key, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
            if tensor is not None and id(tensor) not in self._in_modules:
                self._in_modules.add(id(tensor))
                name = f"{path}.{key}".removeprefix(".")
                self._add(Place(None, _Attributes(tensor), ("tensor", name), title=f"the attribute {{}} of {name!r}"))

    def _add_globals(self) -> None:
        for used in self._reads.globals.values():
            namespace = used.namespace
            if (owner := self.places.get((("globals", id(namespace)),))) is None:
                title = f"the global {{}} of {namespace.get('__name__')}"
                owner = Place(None, None, ("globals", id(namespace)), title=title)
                self._add(owner)
                self.namespaces.append((owner, namespace))
            for name in sorted(used.read):
                if (*owner.path, name) not in self.places:
                    self._add(Entry(owner, namespace, name))
        for name in sorted(self._reads.imports & sys.modules.keys()):
            self._add(Place(None, sys.modules[name], ("import", name), title=f"the global {{}} of {name}"))
        for name in sorted(self._reads.environment):
            look_up = functools.partial(os.environ.get, name)
            self._add(Answer(None, look_up, ("environment", name), title=f"the environment variable {name}"))

    def _add(self, place: Place) -> None:
        if type(place.value) in weakref.ProxyTypes:
            place = Referent(place)
        if self.places.setdefault(place.path, place) is not place:
            return
        value = place.value
        if is_plain(value):
            place.fact = plain_fact(value)
        elif place.path in self._closed or value is MISSING:
            place.fact = type(value)
        elif (first := self._first_place_of(place)) is place:
            self._queue.append(place)
        else:
            place.first, place.fact = first, first.path

    def _first_place_of(self, place: Place) -> Place:
        if isinstance(place.value, tuple) or type(place.value) in _PARTS:
            return place  # whether these are shared makes no difference
        return self._seen.setdefault(id(place.value), place)

    def _finish(self) -> None:
        while self._queue:
            self._open(self._queue.popleft())

    def _open(self, place: Place) -> None:
        """Sets the place's fact, and adds the places inside its value."""
        value, kind = place.value, type(place.value)
        if issubclass(kind, Tensor):
            place.fact = kind
            if id(value) not in self._in_modules:
                self._add_entries(place, vars(value))
        elif issubclass(kind, np.ndarray):
            place.fact = array_fact(value)
        elif kind in _PARTS:
            place.fact = kind
            for name in _PARTS[kind]:
                self._add(Part(place, value, name))
        elif kind is types.FunctionType:
            self._open_function(place)
        elif kind is types.BuiltinMethodType and isinstance(value.__self__, (*CONTAINERS, type)):
            place.fact = kind, value.__name__
            self._add(Part(place, value, "__self__"))
        elif (question := question_for(value)) is not None:
            place.fact = kind
            self._add(Answer(place, question, "target"))
        elif issubclass(kind, type | types.ModuleType):
            self._open_class_or_module(place)
        elif issubclass(kind, (tuple, frozenset, *CONTAINERS)):
            self._open_container(place)
            self._open_attributes(place)
        else:
            place.fact = kind if _is_all_attributes(kind) else _whole_fact(value)
            self._open_attributes(place)

    def _open_container(self, place: Place) -> None:
        value = place.value
        place.fact = type(value), len(value)
        if isinstance(value, CONTAINERS):
            self.containers.append(place)
        if len(value) > MAX_ITEMS:
            place.fact = Opaque(value), len(value)
        elif isinstance(value, set | frozenset):
            place.fact = type(value), frozenset(map(key_fact, value))
        elif not isinstance(value, dict):
            for index in range(len(value)):
                self._add((Part if isinstance(value, tuple) else Item)(place, value, index))
        elif is_hook_table(place):  # a hook gets a new key each time that it is registered
            for index, key in enumerate(value):
                self._add(Item(place, value, key, index))
        else:
            steps = tuple(map(key_fact, value))
            place.fact = type(value), steps
            for key, step in zip(list(value), steps, strict=True):
                self._add(Item(place, value, key, step))

    def _open_function(self, place: Place) -> None:
        function = place.value
        place.fact = Opaque(function.__code__), id(function.__globals__)
        if id(function.__code__) not in self._reads.code:
            place.fact = Opaque(function)
            self._postpone(place, [id(function.__code__)])
        else:
            title = f"the variable {{}} of {function.__qualname__}"
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                self._add(Slot(place, cell, "cell_contents", name, title))
        if not is_library(function.__globals__) and not is_pytorch(function.__globals__):
            if id(function.__code__) in self._reads.code:
                for name in ("__code__", "__defaults__", "__kwdefaults__"):
                    self._add(Slot(place, function, name))
            self._add_entries(place, vars(function))

    def _open_class_or_module(self, place: Place) -> None:
        value = place.value
        place.fact = Opaque(value)
        if isinstance(value, types.ModuleType):
            self._add_entries(place, vars(value))
        elif not is_library_class(value):
            self._add_entries(place, vars(value))
            for base in value.__mro__[1:]:
                self._add_class(base)

    def _add_class(self, kind: type) -> None:
        if id(kind) not in self._seen and not is_library_class(kind):
            self._add(Place(None, kind, ("class", id(kind)), title=f"the attribute {{}} of class {kind.__name__}"))

    def _open_attributes(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        self._add_class(kind)
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            self._add_entries(place, value.__dict__)
        for name in _slots_of(kind):
            self._add(Slot(place, value, name))

    def _add_entries(self, owner: Place, namespace: Mapping[str, Any]) -> None:
        value, names = owner.value, self._reads.attributes
        self.namespaces.append((owner, namespace))
        wanted = list(namespace) if self._is_read_whole(type(value)) else [key for key in namespace if key in names]
        self._postpone(owner, [type(value), *(namespace.keys() - names)])
        if isinstance(value, types.ModuleType) and is_library(namespace):
            # Only a patch matters here, as of `F.gelu`. The rest is the library's own business.
            wanted = [name for name in wanted if _is_code(namespace[name])]
        elif isinstance(value, nn.Module) and value in self._roots.modules:
            wanted = [name for name in wanted if name not in _IN_INVENTORY]
        elif isinstance(value, nn.Module):
            wanted += [name for name in TENSOR_AND_MODULE_TABLES if name in namespace]
        for name in wanted:
            if (*owner.path, name) not in self.places:
                self._add(Entry(owner, namespace, name))

    def _is_read_whole(self, kind: type) -> bool:
        return kind in self._reads.whole or _computes_attributes(kind)


def is_argument(path: Path) -> bool:
    """Whether it leads to an argument of the step, or into one."""
    return isinstance(path[0], tuple) and path[0][0] == "argument"


def is_hook_table(place: Place) -> bool:
    is_global = any(place.value is hooks for hooks in GLOBAL_FORWARD_HOOKS)
    return is_global or (isinstance(place, Entry) and place.key in FORWARD_HOOK_TABLES)


def _is_code(value: Any) -> bool:
    return isinstance(
        value, types.ModuleType | types.FunctionType | types.BuiltinFunctionType | type | functools.partial
    )


def _is_all_attributes(kind: type) -> bool:
    """Whether two objects of this class act alike if the attributes that we follow are equal."""
    return kind in _BAGS or (kind.__new__ is object.__new__ and kind is not object and not is_library_class(kind))


def _whole_fact(value: Any) -> Any:
    """A path, a date or a device is compared by value, and anything else by identity."""
    return (type(value), value) if is_library_class(type(value)) and isinstance(value, Hashable) else Opaque(value)


def _computes_attributes(kind: type) -> bool:
    """As a configuration does that knows one setting by two names."""
    if issubclass(kind, nn.Module | types.ModuleType | type) or is_library_class(kind):
        return False
    return any(
        isinstance(getattr(kind, name, None), types.FunctionType) for name in ("__getattr__", "__getattribute__")
    )


def _slots_of(kind: type) -> list[str]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base) and not is_library_class(base)]
    return [name for base in bases for name, slot in vars(base).items() if type(slot) is types.MemberDescriptorType]
