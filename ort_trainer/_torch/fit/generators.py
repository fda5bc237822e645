"""Saves and restores the random number generators that decide what a loader yields."""

import functools
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ort_trainer._fit.protocols import GeneratorStates
from ort_trainer._torch.fit.generator_search import search


class _Access(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


class TorchGenerators:
    """The global generators of PyTorch, NumPy and Python, and those that the loaders hold."""

    def __init__(self, loaders: Mapping[str, object]) -> None:
        found = search(loaders, lambda value: _access_to(value) is not None)
        self._held = {f"{path}:{_kind(generator)}": generator for path, generator in found}
        self._access = {
            "torch": _torch_access(torch.default_generator),
            "numpy": _numpy_access(np.random),
            "python": _Access(random.getstate, random.setstate),
        }
        for index, generator in enumerate(torch.cuda.default_generators):  # none until CUDA is in use
            self._access[f"cuda:{index}"] = _torch_access(generator)
        self._access |= {name: access for name, held in self._held.items() if (access := _access_to(held))}

    def state(self) -> GeneratorStates:
        return {name: access.get_state() for name, access in self._access.items()}

    def restore(self, states: GeneratorStates) -> None:
        for name, access in self._access.items():
            if name in states:
                access.set_state(states[name])

    def are_at(self, states: GeneratorStates) -> bool:
        return _are_equal(self.state(), states)

    def take_over(self, earlier: "TorchGenerators", states: GeneratorStates) -> None:
        shared = self._held.keys() & earlier._held.keys() & states.keys()
        self.restore({name: states[name] for name in shared if self._held[name] is not earlier._held[name]})


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(key in second and _are_equal(value, second[key]) for key, value in first.items())
    if isinstance(first, np.ndarray | torch.Tensor):
        return np.array_equal(first, second)
    return bool(first == second)


def _kind(generator: object) -> str:
    """Returns the end of its name, which keeps a changed script from giving it the state of another kind."""
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    return type(generator).__name__


def _access_to(value: object) -> _Access | None:
    """Returns None for what is no generator."""
    if isinstance(value, torch.Generator):
        return _torch_access(value)
    if isinstance(value, np.random.Generator):
        return _attribute_access(value.bit_generator, "state")
    if isinstance(value, np.random.RandomState):
        return _numpy_access(value)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _Access(value.getstate, value.setstate)
    if hasattr(type(value), "__iter__") and not hasattr(type(value), "set_epoch"):
        for name in ("epoch", "_epoch"):  # a sampler that counts its passes seeds each shuffle with that count
            if type(getattr(value, "__dict__", {}).get(name)) is int:
                return _attribute_access(value, name)
    return None


def _torch_access(generator: torch.Generator) -> _Access:
    return _Access(generator.get_state, lambda state: generator.set_state(torch.as_tensor(state, device="cpu").clone()))


def _numpy_access(generator: Any) -> _Access:
    return _Access(functools.partial(generator.get_state, legacy=False), generator.set_state)


def _attribute_access(owner: object, name: str) -> _Access:
    return _Access(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))
