"""Where programs write their gradients."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor


class GradientMemory:
    """All programs of a trainer share it, so that the update stays bound when the program changes."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        # On several ranks, gives the places in the buckets that travel between them.
        self.places: Callable[[], Mapping[str, Tensor]] | None = None

    def allocate(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.places is not None and weights:
            self._tensors = dict(self.places())
        for name, weight in weights.items():
            known = self._tensors.get(name)
            if known is None or (known.shape, known.device) != (weight.shape, weight.device):
                self._tensors[name] = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
        return {name: self._tensors[name] for name in weights}
