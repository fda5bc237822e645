"""The pooling operators that ONNX lacks, in terms of simpler ones. They hold for any input size."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# Up to this many along an axis, a product with a matrix of all positions and windows is quicker than gathering.
_FEW_WINDOWS = 256


def _adaptive_average(x: Tensor, output_size: Sequence[int]) -> Tensor:
    axes = range(-len(output_size), 0)
    if all(isinstance(count, int) and count == 1 for count in output_size):
        return x.mean(list(axes), keepdim=True)
    for axis, count in zip(reversed(axes), reversed(output_size), strict=True):  # so the largest is not transposed
        if isinstance(count, int) and count == 1:
            x = x.mean(axis, keepdim=True)
        elif str(count) != str(x.shape[axis]):  # comparing sizes would guard them
            has_many = isinstance(count, int) and count > _FEW_WINDOWS
            x = (_gathered_means if has_many else _multiplied_means)(x, axis, count)
    return x


def _multiplied_means(x: Tensor, axis: int, count: int) -> Tensor:
    # Window j covers the positions from floor(j * size / count) up to ceil((j + 1) * size / count).
    size = x.shape[axis]
    position = torch.arange(size).unsqueeze(1)
    window = torch.arange(count)
    inside = (((position + 1) * count > window * size) & (position * count < (window + 1) * size)).to(x.dtype)
    return (x.transpose(axis, -1) @ (inside / inside.sum(0))).transpose(axis, -1)


def _window_members(x: Tensor, axis: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns x with two axes for this one, along the places in a window and the windows, and their starts and lengths.

    A window that is shorter than the longest repeats its last member.
    """
    size = x.shape[axis]
    window = torch.arange(count)
    starts, stops = window * size // count, ((window + 1) * size + count - 1) // count
    longest = (size + 2 * count - 2) // count
    positions = torch.minimum(starts + torch.arange(longest).unsqueeze(1), stops - 1)
    return x.index_select(axis, positions.flatten()).unflatten(axis, (longest, count)), starts, stops - starts


def _gathered_means(x: Tensor, axis: int, count: int) -> Tensor:
    members, _, lengths = _window_members(x, axis, count)
    longest = members.shape[axis - 1]
    shares = (torch.arange(longest).unsqueeze(1) < lengths).to(x.dtype) / lengths.to(x.dtype)
    return (members * shares.view(longest, count, *[1] * (-1 - axis))).sum(axis - 1)


def _adaptive_max(x: Tensor, output_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    if all(isinstance(count, int) and count == 1 for count in output_size):
        largest, place = x.flatten(-len(output_size)).max(-1)
        return largest.view(*largest.shape, *output_size), place.view(*place.shape, *output_size)
    # From the last axis to the first, so that of tied elements the first wins, as in PyTorch.
    plane = x.shape[-len(output_size) :]
    places = torch.arange(math.prod(plane)).view(plane).expand(x.shape)
    for axis, count in zip(range(-1, -len(output_size) - 1, -1), reversed(output_size), strict=True):
        members, starts, _ = _window_members(x, axis, count)
        winners = members.argmax(axis - 1) + starts.view(count, *[1] * (-1 - axis))
        x = x.gather(axis, winners)
        places = places.gather(axis, winners)
    return x, places


def _fractional_max(x: Tensor, kernel: Sequence[int], output_size: Sequence[int], samples: Tensor) -> Any:
    """`samples` has a number for each axis of each plane, which decides where its windows start."""
    rank = len(kernel)
    planes, plane = x.shape[:-rank], x.shape[-rank:]
    shifts = samples.reshape(*planes, *[1] * rank, rank).unbind(-1)
    places: Any = 0  # of the chosen windows among all that fit
    for axis, (size, width, count) in enumerate(zip(plane, kernel, output_size, strict=True)):
        shift = shifts[1 - axis if rank == 2 else axis]
        step = torch.scalar_tensor(size - width, dtype=shift.dtype) / torch.sym_max(count - 1, 1)
        window = torch.arange(count).view([-1] + [1] * (rank - axis - 1))
        starts = torch.where(
            window == count - 1, size - width, ((window + shift) * step).long() - (shift * step).long()
        )
        places = places * (size - width + 1) + starts
    # Pooling every window and picking some is quicker than gathering the members of those.
    pool = torch.nn.functional.max_pool2d if rank == 2 else torch.nn.functional.max_pool3d
    dense = pool(x, list(kernel), 1), pool(x, list(kernel), 1, return_indices=True)[1]
    return tuple(part.flatten(-rank).gather(-1, places.flatten(-rank)).view(places.shape) for part in dense)


def _average_with_divisor(
    operator: Any,
    rank: int,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if divisor_override is None:
        return NotImplemented  # the stock translation is right, but it would ignore a divisor
    result = operator(x, kernel, stride, padding, ceil_mode, False)
    kernel, stride, padding = (list(given) * (rank // len(given)) for given in (kernel, stride or kernel, padding))
    counts: Any = 1  # of each window's elements that lie in the input
    for axis, width, step, before in zip(range(-rank, 0), kernel, stride, padding, strict=True):
        starts = torch.arange(result.shape[axis]).view(-1, *[1] * (-1 - axis)) * step - before
        beyond = (starts + width - x.shape[axis]).clamp(min=0)
        counts = counts * (starts.clamp(max=0) + width - beyond)
    return result * (counts.to(x.dtype) / divisor_override)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.adaptive_avg_pool1d.default: _adaptive_average,
    aten.adaptive_avg_pool2d.default: _adaptive_average,
    aten.adaptive_avg_pool3d.default: _adaptive_average,
    aten.adaptive_max_pool1d.default: _adaptive_max,
    aten.adaptive_max_pool2d.default: _adaptive_max,
    aten.adaptive_max_pool3d.default: _adaptive_max,
    aten.fractional_max_pool2d.default: _fractional_max,
    aten.fractional_max_pool3d.default: _fractional_max,
    aten.avg_pool2d.default: functools.partial(_average_with_divisor, aten.avg_pool2d.default, 2),
    aten.avg_pool3d.default: functools.partial(_average_with_divisor, aten.avg_pool3d.default, 3),
}
