"""Makes PyTorch's draws in the eager runs of a build repeatable."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._runtime.noise import draw, pinned_noise, site_keys
from ort_trainer._torch.compat import UncompiledDispatchMode
from ort_trainer._torch.operators.randomness import IN_PLACE_SAMPLERS, SAMPLERS

_SAMPLER_IDS = frozenset(map(id, (*SAMPLERS, *IN_PLACE_SAMPLERS)))  # an operator's own hash runs in Python
_DROPOUT = (torch.ops.aten.bernoulli_.float, torch.ops.aten.native_dropout.default)


class Draws:
    """The random numbers of one run, as a graph is fed them when it is checked.

    Without a stream they are pinned. With one, the n-th mask of dropout is the one that a step on that stream gives
    to the n-th noise site, so that the step itself can be checked. A run that starts with another draw is pinned.
    """

    def __init__(self, stream: tuple[int, ...] | None = None) -> None:
        self.stream = stream
        self.mask_sizes: list[int] = []  # of those drawn from the stream
        self.count = 0  # of all draws so far
        self.is_mixed = False  # it has drawn masks and more, and no run of a graph draws like that

    def take(self, func: Any, distribution: Any, shape: Sequence[int]) -> Tensor:
        self.count += 1
        count = math.prod(shape)
        if self.stream is not None and func in _DROPOUT:
            self.mask_sizes.append(count)
            values = draw(distribution, int(site_keys(self.stream, self.mask_sizes)[-1]), count, pinned=True)
        else:
            self.is_mixed = bool(self.mask_sizes)
            self.stream = self.stream if self.is_mixed else None
            values = pinned_noise(distribution, count)
        return torch.from_numpy(values).reshape(tuple(shape))


class PinnedRandomness(UncompiledDispatchMode):
    """Has PyTorch sample from `draws` instead of from its generators."""

    def __init__(self, draws: Draws | None = None) -> None:
        super().__init__()
        self.draws = draws or Draws()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._compute(func, args, kwargs or {})

    def _compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if id(func) not in _SAMPLER_IDS:
            return func(*args, **kwargs)
        take = functools.partial(self.draws.take, func)
        if func in SAMPLERS:
            return SAMPLERS[func](take, *args, **kwargs)
        return args[0].copy_(IN_PLACE_SAMPLERS[func](take, *args, **kwargs))
