"""Finds every place that a forward may read, by following the recorded names from the model and the loss."""

import argparse
import builtins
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
from ort_trainer._torch import compat
from ort_trainer._torch.watch import values
from ort_trainer._torch.watch.libraries import is_library, is_library_class, is_model_code
from ort_trainer._torch.watch.places import (
    MISSING,
    Getter,
    ImmutablePart,
    Item,
    Path,
    Place,
    Referent,
    Slot,
    StoredItem,
    Variable,
)
from ort_trainer._torch.watch.reads import Reads
from ort_trainer._torch.watch.values import CONTAINERS, MAX_ITEMS, is_plain

# `ModuleState` follows these for the model's own modules.
_IN_MODULE_STATE = frozenset({"training", *compat.TENSOR_AND_MODULE_TABLES})
_BUILTINS = vars(builtins)  # any dict of globals leads to it, and a run patches it
_IMMUTABLE_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    slice: ("start", "stop", "step"),
}
_CODE = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type, functools.partial)


class _TensorAttributes:
    """Shows a walk the attributes of a module's tensor, without the tensor, which `ModuleState` follows."""

    def __init__(self, tensor: Tensor) -> None:
        self.__dict__ = vars(tensor)


# Library classes that hold nothing but attributes.
_ATTRIBUTE_BAGS = (types.SimpleNamespace, argparse.Namespace, nn.Module, _TensorAttributes)


class _Class:
    """What a walk asks of a class, for each of its many objects."""

    def __init__(self, kind: type) -> None:
        self.kind = kind  # which keeps its id from being used again
        self.is_library = is_library_class(kind)
        self.is_all_attributes = _is_all_attributes(kind)
        self.computes_attributes = _computes_attributes(kind)
        self.slots = _slots_of(kind)


@dataclass
class Roots:
    modules: Mapping[nn.Module, str]  # those of the model and of loss_fn, with their paths
    loss_fn: Any
    arguments: dict[str, Any]


class Walk:
    """Collects the places, breadth first, so that each is named by its shortest path. It opens no `ignored` one."""

    def __init__(self, roots: Roots, reads: Reads, ignored: Collection[Path] = ()) -> None:
        self.places: dict[Path, Place] = {}
        self.containers: list[Place] = []
        self.namespaces: list[tuple[Place, Mapping[str, Any]]] = []  # each with its owner
        self._roots = roots
        self._reads = reads
        self._ignored = ignored
        self._seen: dict[int, Place] = {}
        self._module_tensors: set[int] = set()  # the ids of their parameters and buffers
        self._queue: deque[Place] = deque()
        self._classes: dict[int, _Class] = {}  # by id
        for module, path in roots.modules.items():
            self._add_root(module, ("module", path, id(module)), f"module {path!r}" if path else "the model")
            self._add_tensor_attributes(module, path)
        self._add_root(roots.loss_fn, "loss_fn", "loss_fn")
        for name in roots.arguments:
            self._add(Variable(None, roots.arguments, name, ("argument", name), title="the argument {}"))
        for index, hooks in enumerate(compat.GLOBAL_FORWARD_HOOKS):
            self._add(Place(None, hooks, ("global hooks", index), title="the global forward hooks"))
        self._add_globals()
        self._open_queued()

    def _postpone(self, owner: Place, unread: Iterable[Hashable]) -> None:
        """Is told the names and code that would lead further from this place, if they were read. See `Undo`."""

    def _postpone_unread(self, owner: Place, namespace: Mapping[str, Any]) -> None:
        """Is told a namespace, whose other names would lead further if they were read."""

    def _variable(self, owner: Place, namespace: Mapping[str, Any], name: str) -> Variable:
        return Variable(owner, namespace, name)

    def _class(self, kind: type) -> _Class:
        return self._classes.get(id(kind)) or self._classes.setdefault(id(kind), _Class(kind))

    def _add_root(self, value: Any, key: Hashable, scope: str) -> None:
        self._add(Place(None, value, key, title="the attribute {}", scope=scope))

    def _add_tensor_attributes(self, module: nn.Module, path: str) -> None:
        for key, tensor in (*compat.own_parameters(module).items(), *compat.own_buffers(module).items()):
            if tensor is not None and id(tensor) not in self._module_tensors:
                self._module_tensors.add(id(tensor))
                name = f"{path}.{key}".removeprefix(".")
                self._add_root(_TensorAttributes(tensor), ("tensor", name), repr(name))

    def _add_globals(self) -> None:
        for used in self._reads.globals.values():
            namespace = used.namespace
            key = "globals", id(namespace)
            if (owner := self.places.get((key,))) is None:
                owner = Place(None, None, key, title="the global {}", scope=str(namespace.get("__name__")))
                self._add(owner)
                self.namespaces.append((owner, namespace))
            self._add_names(owner, namespace, sorted(used.read))
        for name in sorted(self._reads.imports & sys.modules.keys()):
            self._add(Place(None, sys.modules[name], ("import", name), title="the global {}", scope=name))
        for name in sorted(self._reads.environment):
            look_up = functools.partial(os.environ.get, name)
            self._add(Getter(None, look_up, ("environment", name), title=f"the environment variable {name}"))

    def _add(self, place: Place) -> None:
        if type(place.value) in weakref.ProxyTypes:
            place = Referent(place)
        if self.places.setdefault(place.path, place) is not place:
            return
        value = place.value
        if is_plain(value):
            place.summary = values.plain_summary(value)
        elif place.path in self._ignored or value is MISSING or value is _BUILTINS:
            place.summary = type(value)
        elif isinstance(value, tuple) or type(value) in _IMMUTABLE_PARTS:
            self._queue.append(place)  # whether these are shared makes no difference
        elif self._seen.setdefault(id(value), place) is place:
            self._queue.append(place)
        else:
            place.first = self._seen[id(value)]
            place.summary = place.first.path

    def _open_queued(self) -> None:
        while self._queue:
            self._open(self._queue.popleft())

    def _open(self, place: Place) -> None:
        """Sets the place's summary, and adds the places inside its value."""
        value = place.value
        kind = type(value)
        if issubclass(kind, Tensor):
            place.summary = kind
            if id(value) not in self._module_tensors:
                self._add_variables(place, vars(value))
        elif issubclass(kind, np.ndarray):
            place.summary = values.array_summary(value)
        elif value is vars(builtins):  # in any `globals()`. A trace patches it, and undoing that would empty it
            place.summary = Opaque(value)
        elif kind in _IMMUTABLE_PARTS:
            place.summary = kind
            for name in _IMMUTABLE_PARTS[kind]:
                self._add(ImmutablePart(place, value, name))
        elif kind is types.FunctionType:
            self._open_function(place)
        elif kind is types.BuiltinMethodType and isinstance(value.__self__, (*CONTAINERS, type)):
            place.summary = kind, value.__name__
            self._add(ImmutablePart(place, value, "__self__"))
        elif (getter := values.hidden_value_getter(value)) is not None:
            place.summary = kind
            self._add(Getter(place, getter, "target"))
        elif issubclass(kind, type | types.ModuleType):
            self._open_class_or_module(place)
        elif issubclass(kind, (tuple, frozenset, *CONTAINERS)):
            self._open_container(place)
            self._open_attributes(place)
        else:
            place.summary = kind if self._class(kind).is_all_attributes else _summary_of_whole(value)
            self._open_attributes(place)

    def _open_container(self, place: Place) -> None:
        value = place.value
        place.summary = type(value), len(value)
        if isinstance(value, CONTAINERS):
            self.containers.append(place)
        if len(value) > MAX_ITEMS:
            place.summary = Opaque(value), len(value)
        elif isinstance(value, set | frozenset):
            place.summary = type(value), frozenset(map(values.key_summary, value))
        elif not isinstance(value, dict):
            for index in range(len(value)):
                self._add((ImmutablePart if isinstance(value, tuple) else Item)(place, value, index))
        elif is_hook_table(place):  # a hook gets a new key each time that it is registered
            for index, key in enumerate(value):
                self._add(Item(place, value, key, index))
        else:
            steps = tuple(map(values.key_summary, value))
            place.summary = type(value), steps
            computes_items = type(value).__getitem__ is not dict.__getitem__
            for key, step in zip(list(value), steps, strict=True):
                is_stored = computes_items and dict.__contains__(value, key)
                self._add((StoredItem if is_stored else Item)(place, value, key, step))

    def _open_function(self, place: Place) -> None:
        function = place.value
        code = function.__code__
        has_run = id(code) in self._reads.code
        if has_run:
            place.summary = Opaque(code), id(function.__globals__)
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                self._add(Slot(place, cell, "cell_contents", name, "the variable {}", function.__qualname__))
        else:
            place.summary = Opaque(function)
            self._postpone(place, [id(code)])
        if is_model_code(function.__globals__):
            if has_run:
                for name in ("__code__", "__defaults__", "__kwdefaults__"):
                    self._add(Slot(place, function, name))
            self._add_variables(place, vars(function))

    def _open_class_or_module(self, place: Place) -> None:
        value = place.value
        place.summary = Opaque(value)
        if isinstance(value, types.ModuleType):
            self._add_variables(place, vars(value))
        elif not is_library_class(value):
            self._add_variables(place, vars(value))
            for base in value.__mro__[1:]:
                self._add_class(base)

    def _add_class(self, kind: type) -> None:
        if id(kind) not in self._seen and not self._class(kind).is_library:
            self._add_root(kind, ("class", id(kind)), f"class {kind.__name__}")

    def _open_attributes(self, place: Place) -> None:
        value = place.value
        kind = type(value)
        self._add_class(kind)
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            self._add_variables(place, value.__dict__)
        for name in self._class(kind).slots:
            self._add(Slot(place, value, name))

    def _add_variables(self, owner: Place, namespace: Mapping[str, Any]) -> None:
        value = owner.value
        names = self._reads.attributes
        self.namespaces.append((owner, namespace))
        is_read_whole = type(value) in self._reads.read_whole or self._class(type(value)).computes_attributes
        wanted = list(namespace if is_read_whole else filter(names.__contains__, namespace))
        self._postpone_unread(owner, namespace)
        if isinstance(value, types.ModuleType) and is_library(namespace):
            # Only a patch matters here, as of `F.gelu`. The rest is the library's own business.
            wanted = [name for name in wanted if isinstance(namespace[name], _CODE)]
        elif isinstance(value, nn.Module) and value in self._roots.modules:
            wanted = [name for name in wanted if name not in _IN_MODULE_STATE]
        elif isinstance(value, nn.Module):
            wanted += [name for name in compat.TENSOR_AND_MODULE_TABLES if name in namespace]
        self._add_names(owner, namespace, wanted)

    def _add_names(self, owner: Place, namespace: Mapping[str, Any], names: list[str]) -> None:
        for name in names:
            if (*owner.path, name) not in self.places:
                self._add(self._variable(owner, namespace, name))


def is_argument(path: Path) -> bool:
    """Tells whether the path leads to an argument of the step, or into one."""
    return isinstance(path[0], tuple) and path[0][0] == "argument"


def is_hook_table(place: Place) -> bool:
    is_global = any(place.value is hooks for hooks in compat.GLOBAL_FORWARD_HOOKS)
    return is_global or (isinstance(place, Variable) and place.key in compat.FORWARD_HOOK_TABLES)


def _is_all_attributes(kind: type) -> bool:
    """Tells whether two objects of this class act alike if the attributes that the walk follows are equal."""
    return kind in _ATTRIBUTE_BAGS or (
        kind.__new__ is object.__new__ and kind is not object and not is_library_class(kind)
    )


def _summary_of_whole(value: Any) -> Any:
    """Summarizes a library's object, such as a date or a device, by value, and any other by identity."""
    has_equality = is_library_class(type(value)) and isinstance(value, Hashable)
    return (type(value), value) if has_equality else Opaque(value)


def _computes_attributes(kind: type) -> bool:
    """Tells whether the class has a lookup of its own, like a configuration that has two names for a setting."""
    if issubclass(kind, nn.Module | types.ModuleType | type) or is_library_class(kind):
        return False
    lookups = (getattr(kind, name, None) for name in ("__getattr__", "__getattribute__"))
    return any(isinstance(lookup, types.FunctionType) for lookup in lookups)


def _slots_of(kind: type) -> list[str]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base) and not is_library_class(base)]
    return [name for base in bases for name, slot in vars(base).items() if type(slot) is types.MemberDescriptorType]
