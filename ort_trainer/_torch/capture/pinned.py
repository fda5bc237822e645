"""Has PyTorch sample from the draws that a graph is fed when it is checked."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._runtime.noise import pinned_noise
from ort_trainer._torch.compat import TorchDispatchMode
from ort_trainer._torch.operators.randomness import IN_PLACE_SAMPLERS, SAMPLERS


def _pinned_draw(distribution: Any, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(pinned_noise(distribution, math.prod(shape))).reshape(tuple(shape))


class PinnedRandomness(TorchDispatchMode):
    """PyTorch's generators stay as they are."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in SAMPLERS:
            return SAMPLERS[func](_pinned_draw, *args, **kwargs)
        if func in IN_PLACE_SAMPLERS:
            return args[0].copy_(IN_PLACE_SAMPLERS[func](_pinned_draw, *args, **kwargs))
        return func(*args, **kwargs)
