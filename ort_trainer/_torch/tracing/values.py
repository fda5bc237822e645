"""What a trace is made of: values, their types, and the calls that compute them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

Size = Any  # an int or a torch.SymInt
SYMBOLIC_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
HALVES = (torch.float16, torch.bfloat16)


@dataclass(eq=False, slots=True)
class TensorType:
    """A tracer has one of these for each dtype and shape, so they are compared by identity."""

    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]  # of a contiguous tensor


@dataclass(eq=False, slots=True)
class Value:
    """A tensor's contents at one moment."""

    type: TensorType
    is_differentiable: bool = False
    constant: torch.Tensor | None = None
    is_input: bool = False
    is_leaf: bool = False  # to autograd: an input, or what has been made to require a gradient


class Number(Value):
    """A Python number that is known only at run time: a size, an `item()`, or a function of such numbers."""


class Origin(NamedTuple):
    """Says where in the user's code a call comes from."""

    label: str
    is_in_loss_fn: bool
    was_bfloat16: bool = False  # its result, before the trace was widened
    checkpoint: str = ""  # names the call of `torch.utils.checkpoint` that it lies in


@dataclass(eq=False, slots=True)
class Call:
    target: Any  # an operator of PyTorch, or the name of a function of sizes
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: Sequence[Value]
    origin: Origin

    def operands(self) -> Iterator[Any]:
        return leaves((self.args, *self.kwargs.values()))


# An operator's arguments and results nest in lists and tuples only, and PyTorch's general helpers are slow.


def leaves(nest: Any) -> Iterator[Any]:
    if not isinstance(nest, list | tuple):
        yield nest
        return
    for item in nest:
        if isinstance(item, list | tuple):
            yield from leaves(item)
        else:
            yield item


def mapped(kind: Any, function: Callable[[Any], Any], nest: Any) -> Any:
    """Returns a copy of the nest, with the function applied to each leaf of this kind."""
    if isinstance(nest, kind):
        return function(nest)
    if isinstance(nest, list | tuple):
        return [mapped(kind, function, item) for item in nest]
    if isinstance(nest, dict):
        return {name: mapped(kind, function, item) for name, item in nest.items()}
    return nest


def as_key(nest: Any, key_of_object: Callable[[Any], Hashable]) -> Hashable:
    """Returns a key that tells 1 from 1.0 and True, and 0.0 from -0.0. The function describes all other objects."""
    kind = type(nest)
    if kind is int or nest is None:
        return nest
    if isinstance(nest, list | tuple):
        return tuple([as_key(item, key_of_object) for item in nest])
    if kind is dict:
        return tuple([(name, as_key(item, key_of_object)) for name, item in nest.items()])
    if isinstance(nest, float | complex | bool | str | torch.dtype | torch.device | torch.layout | torch.memory_format):
        return repr(nest)
    return key_of_object(nest)
