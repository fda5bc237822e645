"""The sources of Python values that move on with each use: random generators and iterators."""

import random
from collections.abc import Iterator
from io import IOBase
from typing import Any

import numpy as np


def hides_its_state(value: Any) -> bool:
    """Whether it can move on without a change that a walk would see."""
    is_iterator = issubclass(type(value), Iterator) and not isinstance(value, IOBase)
    return is_iterator or issubclass(type(value), random.Random | np.random.Generator | np.random.RandomState)


class GlobalGenerators:
    """The states of Python's and NumPy's own generators."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def drawn_from(self) -> list[str]:
        numpy_moved = any(not np.array_equal(a, b) for a, b in zip(self._numpy, np.random.get_state(), strict=True))
        moved = {"Python's random module": random.getstate() != self._python, "numpy.random": numpy_moved}
        return [name for name, has_moved in moved.items() if has_moved]

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
