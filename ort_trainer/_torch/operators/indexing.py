"""Indexing and ordering operators in terms of gathers and plain scatters."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.compat import assume
from ort_trainer._torch.operators import markers
from ort_trainer._torch.operators.embeddings import rows_for_bags

aten = torch.ops.aten
_MEAN, _LARGEST = 1, 2  # modes of embedding_bag


def along_axis(vector: Tensor, axis: int, of: Tensor) -> Tensor:
    """Shapes a vector so that it broadcasts along one axis of a tensor."""
    return vector.view([-1 if index == axis % of.dim() else 1 for index in range(of.dim())])


def failing_unless(is_valid: Tensor, integers: Tensor) -> Tensor:
    """Returns the integers. Where `is_valid` is false the run fails, as it does on an index out of range."""
    return integers + integers.new_zeros(1).index_select(0, (~is_valid).any().long().view(1))


def _with_position(find: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def pick(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
        # Of tied elements, only the one whose position is returned gets the gradient.
        position = find(x, dim, keepdim=True)
        value = x.gather(dim, position)
        return (value, position) if keepdim else (value.squeeze(dim), position.squeeze(dim))

    return pick


def _one_hot(classes: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes == -1:
        raise ValueError("one_hot needs num_classes, or its width would depend on the data")
    return classes.new_zeros(*classes.shape, num_classes).scatter(-1, classes.unsqueeze(-1), 1)


def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [part.squeeze(dim) for part in x.split_with_sizes([1] * int(x.shape[dim]), dim)]


def _repeat_each(x: Tensor, repeats: int, dim: int | None = None, *, output_size: int | None = None) -> Tensor:
    # The stock translation expands the wrong axis if `repeats` is a size, and fails on an empty tensor.
    if dim is None:
        x = x.flatten()
    axis = (dim or 0) % x.dim()
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = x.unsqueeze(axis + 1).expand(*before, length, repeats, *after)
    return copies.clone(memory_format=torch.contiguous_format).view(*before, length * repeats, *after)


def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    # The stock translation multiplies by an identity matrix, so an infinity anywhere would reach the diagonal.
    row, column = max(-offset, 0), max(offset, 0)
    rows, columns = x.shape[dim1], x.shape[dim2]
    steps = torch.arange(torch.sym_max(torch.sym_min(rows - row, columns - column), 0))
    return x.movedim((dim1, dim2), (-2, -1))[..., steps + row, steps + column]


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    # Through a mask, so that a repeated index passes the value its gradient once.
    hit = torch.zeros(x.shape[dim] if x.dim() else 1).index_put([index.reshape(-1)], torch.ones(())) > 0
    return torch.where(along_axis(hit, dim, x), value, x)


def _neutral_element(reduce: str, dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return {"amax": -math.inf, "amin": math.inf, "prod": 1}.get(reduce, 0)
    return {"amax": torch.iinfo(dtype).min, "amin": torch.iinfo(dtype).max, "prod": 1}.get(reduce, 0)


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if x.dim() == 0:
        return _scatter_reduce(x[None], 0, index.view(-1), source.view(-1), reduce, include_self=include_self)[0]
    source = source[tuple(map(slice, index.shape))]
    counts = x.new_zeros(x.shape).scatter_add(dim, index, torch.ones_like(source))
    neutral = x if include_self else x.masked_fill(counts > 0, _neutral_element(reduce, x.dtype))
    reduction = {"amax": "max", "amin": "min", "prod": "mul"}.get(reduce, "add")
    result: Tensor = markers.scatter(neutral, dim, index, source, reduction)
    if reduce == "mean":
        divisor = (counts + int(include_self)).clamp(min=1)
        return result.div(divisor, rounding_mode=None if x.is_floating_point() else "floor")
    if reduction in ("max", "min") and not include_self and x.is_floating_point():
        # PyTorch counts an old value that ties with the result as a winner, and then discards its share.
        fixed = markers.stop(result)
        winners = torch.zeros_like(x).scatter_add(dim, index, (source == fixed.gather(dim, index)).to(x.dtype))
        share = torch.where((x == fixed) & (counts > 0), winners / (winners + 1), 1.0)
        return torch.where(share == 1, result, fixed + (result - fixed) * share)
    return result


def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    column = along_axis(index, dim, source)
    return _scatter_reduce(x, dim, column.expand(source.shape), source, reduce, include_self=include_self)


def _embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """Returns each bag's sum, mean or maximum, by `mode`. The other three results only fill their places."""
    rows = rows_for_bags(table, ids, scale_grad_by_freq)
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(1)
    count = offsets.shape[0] - int(include_last_offset)
    starts = torch.zeros(ids.shape[0] + 1, dtype=torch.int64)
    starts = starts.scatter_add(0, offsets.long(), torch.ones_like(offsets).long())
    bags = starts.cumsum(0)[:-1] - 1
    if padding_idx is not None:  # into a spare bag
        bags = bags.masked_fill(ids == padding_idx % table.shape[0], count)
    if mode != _LARGEST:
        sums = table.new_zeros(count + 1, table.shape[1]).index_put([bags], rows, accumulate=True)
        if mode == _MEAN:
            sizes = bags.new_zeros(count + 1).scatter_add(0, bags, torch.ones_like(bags))
            sums = sums / sizes.clamp(min=1).unsqueeze(1)
        return sums[:count], bags, bags, bags
    return _bag_maxima(table, ids, markers.stop(rows), bags, count), bags, bags, bags


def _bag_maxima(table: Tensor, ids: Tensor, rows: Tensor, bags: Tensor, count: int) -> Tensor:
    """Finds the winners without gradients, and looks them up. Of tied rows the first wins, as in PyTorch."""
    total, width = rows.shape
    positions = torch.arange(total)
    starts = markers.scatter(positions.new_full((count + 1,), total), 0, bags, positions, "min")
    places = (positions - starts.index_select(0, bags)).float().unsqueeze(1)  # within the bag
    # PyTorch keeps a NaN that comes first, and passes over any other.
    rows = torch.where(rows == rows, rows, torch.where(places == 0, math.inf, -math.inf).to(rows.dtype))
    targets = bags.unsqueeze(1).expand(total, width)
    maxima = markers.scatter(rows.new_full((count + 1, width), -math.inf), 0, targets, rows, "max")
    candidates = torch.where(rows == maxima.index_select(0, bags), places, math.inf)
    firsts = markers.scatter(places.new_full((count + 1, width), math.inf), 0, targets, candidates, "min")
    is_filled = (starts < total).unsqueeze(1)
    winners = starts.unsqueeze(1) + torch.where(is_filled, firsts, 0.0).long()
    padded_ids = torch.nn.functional.pad(ids.long(), (0, 1))  # for the empty bags
    winning_ids = padded_ids.index_select(0, winners.flatten()).view(winners.shape)
    return torch.where(is_filled, table.gather(0, winning_ids), 0.0)[:count]


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = torch.broadcast_shapes(x.shape, mask.shape)
    return x.expand(shape)[mask.expand(shape)]


def _with_plain_indices(operator: Any, x: Tensor, indices: Sequence[Tensor | None], /, *args: Any) -> Any:
    """ONNX's GatherND and ScatterND take only int64, and the stock translations a mask only as the one index."""
    dtypes = {index.dtype for index in indices if index is not None}
    if torch.bool in dtypes and len(indices) > 1:
        return operator(x, _alike(_positions(x, indices)), *args)
    if operator is aten.index_put.default and not _are_alike(indices):
        return operator(x, _alike(indices), *args)
    if torch.int32 in dtypes:
        return operator(x, [None if index is None else index.long() for index in indices], *args)
    return NotImplemented


def _positions(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Replaces each mask by the positions that it selects."""
    positions: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype != torch.bool:
            positions.append(index)
            continue
        for size, masked in zip(index.shape, x.shape[len(positions) :], strict=False):
            assume(size == masked, lambda: "a mask must have the shape of the axes that it indexes")
        positions += index.nonzero().unbind(1)
    return positions


def _are_alike(indices: Sequence[Tensor | None]) -> bool:
    return len({str(index.shape) for index in indices if index is not None}) == 1  # comparing sizes would guard them


def _alike(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Broadcasts them. The stock translations would give an empty one the size 1."""
    shape = torch.broadcast_shapes(*(index.shape for index in indices if index is not None))
    return [None if index is None else index.expand(shape) for index in indices]


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate).view(x.shape)


def _filled(x: Tensor, value: Any = 0) -> Any:
    """As in PyTorch, what is overwritten gets a gradient of zeros, and so its weights still decay."""
    return x.masked_fill(torch.ones((), dtype=torch.bool), value) if x.requires_grad else NotImplemented


def _pairwise_distances(x: Tensor, p: float = 2.0) -> Tensor:
    rows = x.shape[0]
    count = rows * (rows - 1) // 2
    each = torch.arange(rows)
    starts = each * (2 * rows - 1 - each) // 2  # of the pairs in which that row comes first
    first = each.new_zeros(count + 1).scatter_add(0, starts, torch.ones_like(each)).cumsum(0).narrow(0, 0, count) - 1
    second = torch.arange(count) - starts[first] + first + 1
    distances: Tensor = torch.linalg.vector_norm(x.index_select(0, first) - x.index_select(0, second), p, 1)
    return distances


def _stable_sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    return aten.sort.default(x, dim, descending)  # which becomes a TopK, and that is stable


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.max.dim: _with_position(torch.argmax),
    aten.min.dim: _with_position(torch.argmin),
    aten.diagonal.default: _diagonal,
    aten.diagonal_copy.default: _diagonal,
    aten.one_hot.default: _one_hot,
    aten.repeat_interleave.self_int: _repeat_each,
    aten.sort.stable: _stable_sort,
    aten.unbind.int: _unbind,
    **{op: functools.partial(_with_plain_indices, op) for op in (aten.index.Tensor, aten.index_put.default)},
    aten.put.default: _put,
    **dict.fromkeys((aten.fill.Scalar, aten.zero.default), _filled),
    aten._pdist_forward.default: _pairwise_distances,
    aten.index_fill.int_Scalar: _index_fill,
    aten.index_fill.int_Tensor: _index_fill,
    aten.scatter_reduce.two: _scatter_reduce,
    aten.index_reduce.default: _index_reduce,
    aten.embedding_bag.default: _embedding_bag,
    aten.embedding_bag.padding_idx: _embedding_bag,
    aten.masked_select.default: _masked_select,
}
