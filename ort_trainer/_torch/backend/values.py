"""The values of a graph, with what Dynamo has found out about each."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ort_trainer._torch import compat
from ort_trainer._torch.tracing.symbols import example_of, expression_of


@dataclass(eq=False)
class Value:
    """Holds no data. One of this very class is neither a tensor nor a number, but a generator, say."""


@dataclass(eq=False)
class NumberValue(Value):
    formula: str | None  # of an integer, in Dynamo's symbols
    depends_on_data: bool


@dataclass(eq=False)
class TensorValue(Value):
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_parameter: bool
    is_plain: bool  # dense, and of no subclass
    is_written: bool  # whether an operation may have edited its storage
    memory: int | None  # equal for tensors that share their storage
    # Sizes, or the formulas of those that vary. None if an operation changes the tensor's shape in place.
    sizes: tuple[int | str, ...] | None
    order: tuple[int, ...] | None  # of the axes in memory, from the outermost. None if it is the usual one

    def free_axes(self, rank: int) -> tuple[int, ...]:
        """Returns the axes that vary, once the tensor is permuted into its `order`."""
        if self.sizes is None:
            return tuple(range(rank))
        return tuple(place for place, axis in enumerate(self.order or range(rank)) if isinstance(self.sizes[axis], str))


def describe(example: Any) -> Value:
    """Reads one of Dynamo's examples without leaving a guard."""
    if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
        is_integer = type(example) in (torch.SymInt, int)
        return NumberValue(str(expression_of(example)) if is_integer else None, example_of(example) is None)
    if not isinstance(example, Tensor):
        return Value()
    is_plain = compat.is_plain_example(example)
    sizes = map(expression_of, example.shape) if is_plain else ()
    return TensorValue(
        dtype=example.dtype,
        device=example.device,
        requires_grad=example.requires_grad,
        is_parameter=isinstance(example, nn.Parameter),
        is_plain=is_plain,
        is_written=example.is_inference() or compat.write_count(example) > 0,
        memory=compat.storage_address(example) if is_plain else None,
        sizes=tuple(size if isinstance(size, int) else str(size) for size in sizes),
        order=_memory_order(example) if is_plain else None,
    )


def _memory_order(example: Tensor) -> tuple[int, ...] | None:
    sizes = list(map(example_of, example.shape))
    strides = list(map(example_of, example.stride()))
    if None in sizes or None in strides:
        return None
    # An axis that has one element or repeats it may stand anywhere, so it stays where it is.
    placed = [axis for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)) if size > 1 and stride]
    by_stride = sorted(placed, key=lambda axis: -strides[axis])
    if by_stride == placed:
        return None
    moved = dict(zip(placed, by_stride, strict=True))
    return tuple(moved.get(axis, axis) for axis in range(example.dim()))


def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))
