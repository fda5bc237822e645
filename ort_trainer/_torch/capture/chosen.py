"""Turns a loop over the chosen experts into one over all of them, which asks of each whether it is chosen.

A loop over `mask.nonzero()` or `choices.unique()` would fix the number of its turns and each expert in it. The
questions give the same turns, and `tracing/skips.py` gets one graph for all their answers.
"""

import dis
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.tracing.askers import nearest_user
from ort_trainer._torch.tracing.symbols import example_of

_MAX_EXPERTS = 512

_POSITIONS = frozenset({torch.nonzero, Tensor.nonzero, torch.argwhere, Tensor.argwhere, torch.where})
_DISTINCT = frozenset({torch.unique, Tensor.unique})
_RANKINGS = frozenset({torch.topk, Tensor.topk, torch.argmax, Tensor.argmax, torch.max, Tensor.max})
# If they give a vector, it has the same elements.
_KEEPING = frozenset({torch.flatten, Tensor.flatten, Tensor.squeeze, Tensor.view, Tensor.reshape, Tensor.cpu})


class ChosenLoops:
    """Sees each call of one run of the forward, eager or traced."""

    def __init__(self) -> None:
        # By the id of a tensor of experts' numbers: itself, and a function that asks the questions and yields those.
        self._chosen: dict[int, tuple[Tensor, Callable[[], Iterator[int]]]] = {}
        self._expert_count: Any = None  # a guess: how many candidates the latest ranking has had

    def turns(self, function: Any, args: Any, caller: FrameType) -> Iterator[Any] | None:
        """Returns what to loop over in the place of the call's result, if a loop over the chosen is starting."""
        if not args or id(args[0]) not in self._chosen:
            return None
        tensor, numbers = self._chosen[id(args[0])]
        is_column = tensor.dim() == 2
        items = ([number] if is_column else number for number in _lazily(numbers))
        if function is Tensor.unbind and caller.f_code is Tensor.__iter__.__code__:
            return (torch.tensor(item, dtype=tensor.dtype, device=tensor.device) for item in items)
        return items if function is Tensor.tolist and _loops_over_result(nearest_user(caller)) else None

    def note(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        x = args[0] if args else None
        if not isinstance(x, Tensor) or function is Tensor.dim:
            return
        if id(x) in self._chosen:
            _, numbers = self._chosen.pop(id(x))  # the call may have changed it
            if function in _KEEPING and result.dim() == 1 and result.dtype == x.dtype:
                self._chosen[id(result)] = result, numbers
        elif function in _RANKINGS and x.dim():
            self._expert_count = x.shape[-1]
        elif function in _POSITIONS and len(args) == 1 and kwargs.keys() <= {"as_tuple"}:
            if x.dim() == 1 and _is_few(x.shape[0]):
                flags = x.detach().clone()
                positions = result if isinstance(result, Tensor) else result[0]
                self._chosen[id(positions)] = positions, lambda: (i for i in range(len(flags)) if flags[i])
        elif function in _DISTINCT and isinstance(result, Tensor) and result.dim() == 1:
            count = self._expert_count
            if x.dtype == torch.int64 and _is_few(count):
                choices = x.clone()
                self._chosen[id(result)] = result, lambda: _distinct(choices, int(count))


def _lazily(numbers: Callable[[], Iterator[int]]) -> Iterator[int]:
    """Starts only in the loop, where the questions are the forward's own."""
    yield from numbers()


def _is_few(size: Any) -> bool:
    example = example_of(size)
    return example is not None and example <= _MAX_EXPERTS


def _distinct(choices: Tensor, count: int) -> Iterator[int]:
    # They may not be what was ranked. This asks for a float, and so does not pass for a skip.
    if ((choices < 0) | (choices >= count)).any().float():
        numbers: list[int] = choices.unique().tolist()
        return iter(numbers)
    return (number for number in range(count) if (choices == number).any())


def _loops_over_result(frame: FrameType) -> bool:
    later = (found for found in dis.get_instructions(frame.f_code) if found.offset > frame.f_lasti)
    return next(found.opname for found in later if found.opname != "CALL") == "GET_ITER"
