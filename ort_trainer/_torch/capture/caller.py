"""What a capture has to know of a caller that computes the loss and starts the backward pass itself."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ort_trainer._runtime.noise import trial_cotangent
from ort_trainer._torch.compat import dispatch_modes_off
from ort_trainer._torch.tensors import as_real, complex_like


class Declared(NamedTuple):
    """What a compiler knows of a call, and would otherwise be guessed. `Caller` explains the fields."""

    weights: tuple[int, ...]
    free_axes: tuple[tuple[int, ...], ...]
    seeds_all: bool
    unedited: frozenset[int]
    cloned: tuple[int, ...]


class Caller(NamedTuple):
    is_grad_enabled: bool
    differentiated: tuple[int, ...]  # the inputs that require gradients, by position
    weights: tuple[int, ...]  # the inputs that are parameters, whose sizes stay fixed
    seeded: tuple[int, ...] | None = None  # the results that get gradients, once that is known
    free_axes: tuple[tuple[int, ...], ...] | None = None  # for each input, the axes that vary, if those are known
    repeats_stores: bool = True  # see stores.py
    seeds_all: bool = False  # whether every differentiable output is expected to get a gradient
    unedited: frozenset[int] = frozenset()  # the inputs that are only read, and that a build need not copy
    cloned: tuple[int, ...] = ()  # those that the forward clones, so that they may be edited before the backward pass
    autocast: torch.dtype | None = None  # the type of the caller's, if the module is to run under it

    def leaves(self, inputs: Sequence[Tensor]) -> dict[int, Tensor]:
        """Returns a tensor that requires a gradient for each `differentiated` input."""
        given = {index: inputs[index] for index in self.differentiated}
        return {index: x if x.requires_grad else x.detach().requires_grad_() for index, x in given.items()}

    def choose_seeded(self, returned: Any, outputs: Sequence[Any]) -> tuple[int, ...]:
        """Guesses, unless it is known: the output that is called "loss", or else the scalars, or else all."""
        if self.seeded is not None:
            return self.seeded
        candidates = {index: x for index, x in enumerate(outputs) if isinstance(x, Tensor) and x.requires_grad}
        if self.seeds_all:
            return tuple(candidates)
        loss = returned.get("loss") if isinstance(returned, Mapping) else getattr(returned, "loss", None)
        named = [index for index, output in candidates.items() if output is loss]
        scalars = [index for index, output in candidates.items() if output.dim() == 0]
        return tuple(named[:1] or scalars or candidates)

    @staticmethod
    def cotangent(rank: int, result: Tensor) -> Tensor:
        """Returns the gradient that the check's run of a graph gives to the seeded result of this rank, too."""
        with dispatch_modes_off():  # or a `WideRun` would not round it
            values = torch.from_numpy(trial_cotangent(rank, as_real(result.detach()).shape))
            return complex_like(values, result).to(result.dtype)
