"""Finds and saves the sources of randomness that decide what a loader yields."""

import functools
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ort_trainer._torch.compat import LOADER_ITERATOR

State = dict[str, Any]
_Access = tuple[Callable[[], Any], Callable[[Any], Any]]  # gets and sets a state

# The search is for a loader's settings, and must not wander into its data.
_MAX_OBJECTS, _MAX_DEPTH, _MAX_ITEMS = 2000, 7, 64
_OPAQUE = (type, types.ModuleType, torch.Tensor, np.ndarray, str, bytes, int, float, type(None))


class Generators:
    """The global generators of PyTorch, NumPy and Python, and those that the loaders hold in their attributes."""

    def __init__(self, **loaders: Any) -> None:
        self._access: dict[str, _Access] = {
            "torch": _torch_access(torch.default_generator),
            "numpy": (functools.partial(np.random.get_state, legacy=False), np.random.set_state),
            "python": (random.getstate, random.setstate),
        }
        for index, generator in enumerate(torch.cuda.default_generators):  # none until CUDA is in use
            self._access[f"cuda:{index}"] = _torch_access(generator)
        self._found: dict[str, Any] = {}
        for path, value in _walk(loaders):
            if (access := _access_to(value)) is not None:
                name = f"{path}:{_kind(value)}"
                self._access[name], self._found[name] = access, value

    def state(self) -> State:
        return {name: get() for name, (get, _) in self._access.items()}

    def restore(self, state: State) -> None:
        for name, (_, put) in self._access.items():
            if name in state:
                put(state[name])

    def are_at(self, state: State) -> bool:
        return _are_equal(self.state(), state)

    def succeed(self, earlier: "Generators", state: State) -> None:
        """Gives the generators of a loader that was made anew the `state` of those that they replace."""
        replaced = [name for name, value in self._found.items() if value is not earlier._found.get(name, value)]
        self.restore({name: state[name] for name in replaced if name in state})


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(key in second and _are_equal(value, second[key]) for key, value in first.items())
    return np.array_equal(first, second) if isinstance(first, np.ndarray | torch.Tensor) else bool(first == second)


def _kind(value: Any) -> str:
    """Part of the name, so that a changed script never gives one kind of generator the state of another."""
    return type(value.bit_generator if isinstance(value, np.random.Generator) else value).__name__


def _torch_access(generator: torch.Generator) -> _Access:
    return generator.get_state, lambda state: generator.set_state(torch.as_tensor(state, device="cpu").clone())


def _access_to(value: Any) -> _Access | None:
    if isinstance(value, torch.Generator):
        return _torch_access(value)
    if isinstance(value, np.random.Generator):
        return _attribute_access(value.bit_generator, "state")
    if isinstance(value, np.random.RandomState):
        return functools.partial(value.get_state, legacy=False), value.set_state
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if hasattr(type(value), "__iter__") and not hasattr(type(value), "set_epoch"):
        for name in ("epoch", "_epoch"):  # a sampler that counts its passes seeds each shuffle with that count
            if type(getattr(value, "__dict__", {}).get(name)) is int:
                return _attribute_access(value, name)
    return None


def _attribute_access(owner: Any, name: str) -> _Access:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _walk(roots: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Breadth first, so that an object has the same path in every process."""
    queue: list[tuple[str, Any, int]] = [(name, root, 0) for name, root in roots.items()]
    seen = {id(root) for root in roots.values()}
    for path, value, depth in queue:
        yield path, value
        for key, member in _members(value) if depth < _MAX_DEPTH else ():
            if id(member) not in seen and not isinstance(member, _OPAQUE) and len(queue) < _MAX_OBJECTS:
                seen.add(id(member))
                queue.append((f"{path}.{key}", member, depth + 1))


def _members(value: Any) -> list[tuple[object, Any]]:
    if isinstance(value, types.FunctionType):
        return _used_by(value)
    if isinstance(value, types.MethodType):
        return [("self", value.__self__)]
    if isinstance(value, functools.partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    attributes = getattr(value, "__dict__", {})
    members = [(key, item) for key, item in attributes.items() if key != LOADER_ITERATOR]  # a pass under way
    methods = ("__iter__", "__getitem__", "__call__")
    return _items(value) + members + [(name, method) for name in methods if (method := vars(type(value)).get(name))]


def _items(value: Any) -> list[tuple[object, Any]]:
    """Through the built-in type, since the methods of a subclass may load data."""
    kind: Any = next((kind for kind in (list, tuple, dict) if isinstance(value, kind)), None)
    if kind is None or kind.__len__(value) > _MAX_ITEMS:
        return []
    items = dict.items(value) if kind is dict else enumerate(kind.__iter__(value))
    return [(key, item) for key, item in items if isinstance(key, str | int)]


def _used_by(function: types.FunctionType) -> list[tuple[object, Any]]:
    """The generators that a function takes from its closure or its module."""
    code = function.__code__
    named = {name: function.__globals__.get(name) for name in code.co_names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            named[name] = cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    return [(name, value) for name, value in named.items() if _access_to(value) is not None]
