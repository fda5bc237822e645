"""Notices what a forward does with the global random generators, and leaves Python's and NumPy's as they were."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from ort_trainer._torch.capture.rng import Draws

_CLOCK = 2**30  # a seed from here on may be the time


class _Generator(NamedTuple):
    name: str
    module: Any
    get_state: Callable[[], Any]
    set_state: Callable[[Any], None]

    def is_at(self, state: Any) -> bool:
        return all(map(np.array_equal, self.get_state(), state))


_GENERATORS = (
    _Generator("Python's random module", random, random.getstate, random.setstate),
    _Generator("numpy.random", np.random, np.random.get_state, np.random.set_state),
)


class GlobalGenerators:
    """The states of the generators, as they were when this was made.

    What a forward draws after it has set a fixed seed is the same in every call, as BigBird's pattern of attention is.
    """

    def __init__(self) -> None:
        self._states = {generator: generator.get_state() for generator in _GENERATORS}
        self._is_repeatable: dict[_Generator, bool] = {}  # for those that the forward has seeded
        self._draws_before_seed: int | None = None  # PyTorch's, if the forward has given that a fixed seed

    @contextlib.contextmanager
    def watching_seeds(self, draws: Callable[[], Draws]) -> Iterator[None]:
        def note_torch(is_fixed: bool) -> None:
            if is_fixed and self._draws_before_seed is None:
                self._draws_before_seed = draws().count

        with contextlib.ExitStack() as stack:
            for generator in _GENERATORS:
                seeding = _Seeding(generator.module.seed, functools.partial(self._note_seed, generator))
                stack.enter_context(mock.patch.object(generator.module, "seed", seeding))
            stack.enter_context(mock.patch.object(torch, "manual_seed", _Seeding(torch.manual_seed, note_torch)))
            yield

    def problems(self, draws: Draws) -> Iterator[str]:
        """Describes the draws since then that a graph would not make as the forward does."""
        for generator, state in self._states.items():
            if not self._is_repeatable.get(generator, generator.is_at(state)):
                yield (
                    f"the forward draws from {generator.name}, and the graph would repeat one draw for ever. "
                    "Use torch.rand instead."
                )
        if self._draws_before_seed is not None and draws.count > self._draws_before_seed:
            yield (
                "the forward samples after torch.manual_seed, and the graph would draw anew in every step. "
                "Leave the seed out, or draw once and keep the result in a buffer."
            )

    def restore(self) -> None:
        for generator, state in self._states.items():
            generator.set_state(state)

    def _note_seed(self, generator: _Generator, is_fixed: bool) -> None:
        so_far = self._is_repeatable.get(generator, generator.is_at(self._states[generator]))
        self._is_repeatable[generator] = so_far and is_fixed


class _Seeding:
    """Stands in for a function that sets a seed, and first tells whether the seed is a fixed one.

    It is no closure, since the watch on Python state would look into that.
    """

    def __init__(self, function: Callable[..., Any], announce: Callable[[bool], None]) -> None:
        self.__function = function
        self.__announce = announce

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        seed = next(iter((*args, *kwargs.values())), None)
        self.__announce(isinstance(seed, int | np.integer) and bool(seed < _CLOCK))
        return self.__function(*args, **kwargs)
