"""Sampling at the points of a grid, and the grids of affine maps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._graph import DOMAIN
from ort_trainer._torch.compat import assume
from ort_trainer._torch.operators import markers, ranges
from ort_trainer._torch.operators.emitting import emit

aten = torch.ops.aten

_MODES = ("linear", "nearest", "cubic")
_PADDINGS = ("zeros", "border", "reflection")


def _sample(image: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    assume(image.shape[0] == grid.shape[0])
    assume(grid.shape[-1] == image.dim() - 2)
    sampled: Tensor = markers.grid_sample(image, grid, _MODES[mode], _PADDINGS[padding], align_corners)
    return sampled


def _affine_grid(theta: Tensor, size: Sequence[Any], align_corners: bool) -> Tensor:
    """Rounds as PyTorch's kernel does, since the identity map puts every point where `grid_sample` has a kink."""
    batch, _, *sizes = size
    assume(theta.shape[0] == batch)
    coordinates = []
    for axis, steps in enumerate(sizes):
        line = ranges.linspace(-1, 1, steps, theta.dtype)
        line = line * torch.sym_min(steps - 1, 1) if align_corners else line * (steps - 1) / steps
        coordinates.append(line.view(steps, *[1] * (len(sizes) - 1 - axis)).expand(sizes))
    points = torch.stack([*reversed(coordinates), theta.new_ones(sizes)], -1).flatten(0, -2)
    return (points @ theta.transpose(1, 2)).view(batch, *sizes, len(sizes))


def _grid_sample(image: Any, grid: Any, mode: str, padding: str, align_corners: bool) -> Any:
    attributes = {"mode": mode, "padding_mode": padding, "align_corners": int(align_corners)}
    return emit(DOMAIN, "GridSample", [image, grid], attributes)[0]


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.grid_sampler.default: _sample,
    aten.grid_sampler_2d.default: _sample,
    aten.grid_sampler_3d.default: _sample,
    aten.affine_grid_generator.default: _affine_grid,
}
TRANSLATIONS: dict[Any, Callable[..., Any]] = {markers.grid_sample: _grid_sample}
