"""The shapes of the commonest operators' results. PyTorch's own rules are slow on symbols.

A rule takes the operator's arguments, with each tensor's type in its place. It returns a shape, or None to leave the
call to PyTorch. The eager run has shown that the call is valid for the example, so a rule only has to guard what other
sizes could break.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ort_trainer._torch.compat import assume, statically_known_true
from ort_trainer._torch.operators import markers
from ort_trainer._torch.tracing.symbols import example_of, is_same, require_same
from ort_trainer._torch.tracing.values import Size, TensorType, leaves

aten = torch.ops.aten

Shape = Sequence[Size]
_UNBOUNDED = 2**63 - 1


def product(sizes: Shape) -> Size:
    """Multiplies sizes in as few symbolic steps as possible."""
    result = math.prod(size for size in sizes if isinstance(size, int))
    for size in sizes:
        if not isinstance(size, int):
            result = size if is_same(result, 1) else result * size
    return result


def _broadcast_size(a: Size, b: Size) -> Size:
    if is_same(b, 1) or is_same(a, b):
        return a
    if is_same(a, 1):
        return b
    for one, other in ((a, b), (b, a)):
        if example_of(one) == 1 != example_of(other):
            require_same(one, 1)
            return other
    require_same(a, b)
    return b if example_of(a) is None or isinstance(b, int) else a


def _broadcast(a: Shape, b: Shape) -> Shape:
    if len(a) < len(b):
        a, b = b, a
    extra = len(a) - len(b)
    return (*a[:extra], *map(_broadcast_size, a[extra:], b))


def elementwise(*args: Any, **kwargs: Any) -> Shape:
    shape: Shape = ()
    for operand in leaves((args, *kwargs.values())):
        if isinstance(operand, TensorType):
            shape = _broadcast(shape, operand.shape)
    return shape


def _unchanged(x: TensorType, *_: Any, **__: Any) -> Shape:
    return x.shape


def _replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _view(x: TensorType, shape: Shape) -> Shape:
    free_axis = next((axis for axis, size in enumerate(shape) if is_same(size, -1)), None)
    # The sizes that both shapes have cancel.
    old, new = list(x.shape), []
    for size in shape if free_axis is None else _replaced(shape, free_axis):
        twin = next((axis for axis, other in enumerate(old) if is_same(size, other)), None)
        if twin is None:
            new.append(size)
        else:
            del old[twin]
    common = math.gcd(*(math.prod(size for size in sizes if isinstance(size, int)) for sizes in (old, new))) or 1
    total, given = (_product_over(sizes, common) for sizes in (old, new))
    if free_axis is None:
        require_same(total, given)
        return shape
    if not is_same(given, 1):
        require_same(total % given, 0)
        total //= given
    return _replaced(shape, free_axis, total)


def _product_over(sizes: Shape, divisor: int) -> Size:
    known = math.prod(size for size in sizes if isinstance(size, int))
    return product([known // divisor, *(size for size in sizes if not isinstance(size, int))])


def _expand(x: TensorType, shape: Shape, implicit: bool = False) -> Shape:
    extra = len(shape) - len(x.shape)
    sizes = [old if is_same(new, -1) else new for old, new in zip(x.shape, shape[extra:], strict=True)]
    for old, new in zip(x.shape, sizes, strict=True):
        if not is_same(old, 1):
            require_same(old, 1 if example_of(old) == 1 != example_of(new) else new)
    return (*shape[:extra], *sizes)


def _transpose(x: TensorType, first: int = 0, second: int = -1) -> Shape:
    shape = list(x.shape)
    if shape:
        shape[first], shape[second] = shape[second], shape[first]
    return shape


def _unsqueeze(x: TensorType, axis: int) -> Shape:
    axis %= len(x.shape) + 1
    return (*x.shape[:axis], 1, *x.shape[axis:])


def _select(x: TensorType, axis: int, index: Size) -> Shape:
    size = x.shape[axis]
    if example_of(index) is not None:
        assume(index < size if index >= 0 else index >= -size, lambda: "an index is out of range")
    return _replaced(x.shape, axis)


def _slice(x: TensorType, axis: int = 0, start: Size = None, end: Size = None, step: Size = 1) -> Shape | None:
    size = x.shape[axis]
    if any(bound is not None and example_of(bound) is None for bound in (size, start, end, step)):
        return None

    def position(bound: Size) -> Size:
        if is_same(bound, 0) or is_same(bound, size):
            return bound
        if bound < 0:
            return bound + size if bound + size >= 0 else 0
        return bound if bound <= size else size

    length = size if end is None or is_same(end, _UNBOUNDED) else position(end)
    if start is not None and not is_same(start, 0):
        length = length - position(start)
        length = length if length >= 0 else 0
    return _replaced(x.shape, axis, length if is_same(step, 1) else (length + step - 1) // step)


def _cat(tensors: Sequence[TensorType], axis: int = 0) -> Shape:
    rank = max(len(x.shape) for x in tensors)
    first, *others = (x.shape for x in tensors if len(x.shape) == rank)  # empty vectors may stand among any tensors
    length = first[axis]
    for shape in others:
        for size, other in zip(_replaced(first, axis), _replaced(shape, axis), strict=True):
            require_same(size, other)
        length = length + shape[axis]
    return _replaced(first, axis, length)


def _linear(x: TensorType, weight: TensorType, bias: TensorType | None = None) -> Shape:
    require_same(x.shape[-1], weight.shape[-1])
    shape = (*x.shape[:-1], *weight.shape[:-1])
    return shape if bias is None else _broadcast(shape, bias.shape)


def _matmul(a: TensorType, b: TensorType) -> Shape | None:
    if min(len(a.shape), len(b.shape)) < 2:
        return None
    require_same(a.shape[-1], b.shape[-2])
    return (*_broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


def _addmm(addend: TensorType, a: TensorType, b: TensorType, **_: Any) -> Shape:
    require_same(a.shape[1], b.shape[0])
    return _expand(addend, (a.shape[0], b.shape[1]))


def _windows(sizes: Shape, *settings: Sequence[Size]) -> Shape:
    """Counts the places of a window along each axis, from its kernel, stride, padding and dilation."""
    counts = []
    per_axis = (list(setting) * (len(sizes) // len(setting)) for setting in settings)
    for size, kernel, stride, padding, dilation in zip(sizes, *per_axis, strict=True):
        shortfall = dilation * (kernel - 1) + 1 - 2 * padding
        if shortfall > 1:
            assume(size >= shortfall, lambda: "an input is smaller than its kernel")
        is_kept = is_same(shortfall, 1) and is_same(stride, 1)
        counts.append(size if is_kept else (size - shortfall) // stride + 1)
    return counts


def _convolution(
    x: TensorType,
    weight: TensorType,
    bias: Any = None,
    stride: Sequence[Size] = (1,),
    padding: Sequence[Size] = (0,),
    dilation: Sequence[Size] = (1,),
    groups: Size = 1,
) -> Shape | None:
    if len(x.shape) != len(weight.shape):  # it has no batch axis
        return None
    require_same(x.shape[1], weight.shape[1] * groups)
    require_same(weight.shape[0] % groups, 0)
    return (x.shape[0], weight.shape[0], *_windows(x.shape[2:], weight.shape[2:], stride, padding, dilation))


def _max_pool2d(
    x: TensorType,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Shape | None:
    return None if ceil_mode else (*x.shape[:-2], *_windows(x.shape[-2:], kernel, stride or kernel, padding, dilation))


def _layer_norm(x: TensorType, normalized: Shape, *_: Any) -> Shape:
    for size, wanted in zip(reversed(x.shape), reversed(normalized), strict=False):
        require_same(size, wanted)
    return x.shape


def _reduction(x: TensorType, axes: Sequence[int] | None, keepdim: bool = False, **_: Any) -> Shape | None:
    if not x.shape or not x.dtype.is_floating_point:  # integers are summed in a wider type
        return None
    reduced = {axis % len(x.shape) for axis in axes or range(len(x.shape))}
    return [1 if axis in reduced else size for axis, size in enumerate(x.shape) if keepdim or axis not in reduced]


def _per_channel(x: TensorType, scale: TensorType, *_: Any) -> Shape:
    require_same(x.shape[1], scale.shape[0])
    return x.shape


def _pad(x: TensorType, pads: Shape, mode: Any = "constant", value: Any = None) -> Shape | None:
    if isinstance(mode, str) and mode != "constant":
        return None
    shape = list(x.shape)
    for axis, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True), start=1):
        if cuts := [torch.sym_min(pad, 0) for pad in (before, after) if not statically_known_true(pad >= 0)]:
            assume(shape[-axis] + sum(cuts) >= 0, lambda: "a padding cuts off more than there is")
        shape[-axis] = shape[-axis] + before + after
    return shape


def _arange(end: Any, **_: Any) -> Shape | None:
    return (end,) if isinstance(end, torch.SymInt) and statically_known_true(end >= 0) else None


def _any(x: TensorType, axis: int, keepdim: bool = False) -> Shape | None:
    return _replaced(x.shape, axis, *[1] * keepdim) if x.shape and x.dtype == torch.bool else None


def _index_select(x: TensorType, axis: int, indices: TensorType) -> Shape | None:
    return _replaced(x.shape, axis, *indices.shape) if x.shape and indices.shape else None


def _index(x: TensorType, indices: Sequence[TensorType | None]) -> Shape | None:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return None
    kept = [size for axis, size in enumerate(x.shape) if axis not in given]
    are_adjacent = max(given) - min(given) < len(given)
    place = min(given) if are_adjacent else 0
    return (*kept[:place], *elementwise(*given.values()), *kept[place:])


def dtype_of(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.dtype:
    """Returns the dtype of the result of an operator that has a rule."""
    named: torch.dtype | None = kwargs.get("dtype")
    if named is not None:
        return named
    if operator is aten.arange.default:
        return torch.int64
    given = [x.dtype for x in leaves(args[0]) if isinstance(x, TensorType)]
    return functools.reduce(torch.promote_types, given) if given else torch.get_default_dtype()


RULES: dict[Any, Callable[..., Shape | None]] = {
    **dict.fromkeys((markers.stop, markers.dropout, markers.dropout_bits, markers.cotangent), _unchanged),
    **dict.fromkeys((markers.uniform_like, markers.normal_like, aten.zeros_like.default), _unchanged),
    **dict.fromkeys((aten._to_copy.default, aten.hardtanh.default, aten.gelu.default), _unchanged),
    **dict.fromkeys((aten.softmax.int, aten.log_softmax.int), lambda x, axis, dtype=None: None if dtype else x.shape),
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default), _view),
    **dict.fromkeys((aten.transpose.int, aten.t.default), _transpose),
    **dict.fromkeys((aten.conv1d.default, aten.conv2d.default, aten.conv3d.default), _convolution),
    **dict.fromkeys((aten.mean.dim, aten.sum.dim_IntList), _reduction),
    **dict.fromkeys((markers.batch_norm, markers.frozen_batch_norm), _per_channel),
    aten.copy.default: lambda x, source, *_: _expand(source, x.shape) if isinstance(source, TensorType) else x.shape,
    markers.cross_entropy: lambda logits, labels, reduction, _: () if reduction else labels.shape,
    **dict.fromkeys((aten.pad.default, aten.constant_pad_nd.default), _pad),
    **dict.fromkeys((aten.zeros.default, aten.ones.default), lambda shape, **_: shape),
    **dict.fromkeys((aten.new_zeros.default, aten.new_ones.default), lambda x, shape, **_: shape),
    markers.join: _unchanged,
    aten.scalar_tensor.default: lambda number, **_: (),
    aten.arange.default: _arange,
    aten.any.dim: _any,
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    aten.expand.default: _expand,
    aten.permute.default: lambda x, order: [x.shape[axis] for axis in order],
    aten.unsqueeze.default: _unsqueeze,
    aten.squeeze.dim: lambda x, axis: _replaced(x.shape, axis),  # its decomposition has made sure of the size
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.cat.default: _cat,
    aten.linear.default: _linear,
    aten.matmul.default: _matmul,
    aten.addmm.default: _addmm,
    aten.max_pool2d.default: _max_pool2d,
    aten.layer_norm.default: _layer_norm,
    aten.embedding.default: lambda table, indices, *_: (*indices.shape, table.shape[1]),
}
