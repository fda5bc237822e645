"""`fold` and `unfold` of patches that lie side by side, as rearrangements. Others are scatters and gathers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.compat import decomposition_table

aten = torch.ops.aten


def _are_tiles(
    kernel_size: Sequence[int], dilation: Sequence[int], padding: Sequence[int], stride: Sequence[int]
) -> bool:
    is_fixed = all(isinstance(size, int) for size in (*kernel_size, *dilation, *padding, *stride))
    return is_fixed and (*stride, *dilation, *padding) == (*kernel_size, 1, 1, 0, 0)


def _unfold(x: Tensor, kernel_size: Sequence[int], *spacing: Sequence[int]) -> Any:
    if not _are_tiles(kernel_size, *spacing):
        return decomposition_table[aten.im2col.default](x, kernel_size, *spacing)
    for axis, width in zip((-2, -1), kernel_size, strict=True):
        count = x.shape[axis] // width
        x = x.index_select(axis, torch.arange(count * width)).unflatten(axis, (count, width))
    return x.movedim((-3, -1), (-4, -3)).flatten(-2).flatten(-4, -2)


def _fold(x: Tensor, output_size: Sequence[int], kernel_size: Sequence[int], *spacing: Sequence[int]) -> Any:
    if not _are_tiles(kernel_size, *spacing) or not all(isinstance(size, int) for size in output_size):
        return decomposition_table[aten.col2im.default](x, output_size, kernel_size, *spacing)
    (rows, below), (columns, beside) = map(divmod, output_size, kernel_size)
    tiles = x.unflatten(-1, (rows, columns)).unflatten(-3, (-1, *kernel_size))
    image = tiles.movedim((-4, -3), (-3, -1)).flatten(-4, -3).flatten(-2)
    return torch.nn.functional.pad(image, (0, beside, 0, below)) if below or beside else image


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {aten.col2im.default: _fold, aten.im2col.default: _unfold}
