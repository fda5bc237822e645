"""Makes the eager runs of a build repeatable, and leaves the user's random generators as they were."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ort_trainer._runtime.noise import pinned_noise
from ort_trainer._torch.compat import TorchDispatchMode
from ort_trainer._torch.operators.randomness import IN_PLACE_SAMPLERS, SAMPLERS


class PinnedRandomness(TorchDispatchMode):
    """Has PyTorch sample from the draws that a graph is fed when it is checked, instead of from its generators."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in SAMPLERS:
            return SAMPLERS[func](_pinned_draw, *args, **kwargs)
        if func in IN_PLACE_SAMPLERS:
            return args[0].copy_(IN_PLACE_SAMPLERS[func](_pinned_draw, *args, **kwargs))
        return func(*args, **kwargs)


def _pinned_draw(distribution: Any, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(pinned_noise(distribution, math.prod(shape))).reshape(tuple(shape))


class GlobalGenerators:
    """The states of Python's and NumPy's global generators, as they were when this was made."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()

    def drawn_from(self) -> Iterator[str]:
        """Names the generators that have moved on since."""
        if random.getstate() != self._python:
            yield "Python's random module"
        if not all(map(np.array_equal, self._numpy, np.random.get_state())):
            yield "numpy.random"

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
