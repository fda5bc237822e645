"""Mends the calls that would lose a symbol, or look at strides, before any operator is reached."""

import builtins
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ort_trainer._torch import compat
from ort_trainer._torch.operators import fourier, spectrograms
from ort_trainer._torch.tracing.inner_gradients import traced_grad
from ort_trainer._torch.tracing.lengths import is_only_for_lengths
from ort_trainer._torch.tracing.symbols import example_of
from ort_trainer._torch.tracing.tensor import TracedTensor
from ort_trainer._torch.tracing.tracer import Tracer
from ort_trainer._torch.tracing.values import SYMBOLIC_NUMBERS, leaves

aten = torch.ops.aten

_GRADIENT_FUNCTION = object()  # enough for `x.grad_fn is None`


class PythonCalls(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._layouts = tracer.layouts
        self._rewrites: dict[Any, Callable[..., Any]] = {
            **_REWRITES,
            Tensor.data.__set__: tracer.set_data,  # type: ignore[attr-defined]
            torch.autograd.grad: functools.partial(traced_grad, tracer),
        }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.is_contiguous and isinstance(args[0], TracedTensor):
            args = self._layouts.example(args[0].alias), *args[1:]
        if function is Tensor.numpy and is_only_for_lengths():
            return args[0]
        return self._rewrites.get(function, function)(*args, **(kwargs or {}))


def _has_symbols(data: Any) -> bool:
    """Tells whether PyTorch would ask for a value to make a tensor of this, as it does of tensors in a list."""
    return not isinstance(data, Tensor) and _are_computed(*leaves(data))


def _tensor(data: Any, **options: Any) -> Tensor:
    return (compat.tensor_of_symbols if _has_symbols(data) else torch.tensor)(data, **options)


def _as_tensor(data: Any, *args: Any, **options: Any) -> Tensor:
    if not _has_symbols(data):
        return torch.as_tensor(data, *args, **options)
    return _tensor(data, **dict(zip(("dtype", "device"), args, strict=False)), **options)


def _as_number(index: Any) -> Any:
    """Reads an index that is a tensor of one integer. PyTorch would ask for the integer's value."""
    if isinstance(index, slice):
        return slice(*map(_as_number, (index.start, index.stop, index.step)))
    is_scalar = isinstance(index, Tensor) and index.dim() == 0
    return index.item() if is_scalar and index.dtype not in (torch.bool, torch.uint8) else index


def _is_symbolic(index: Any) -> bool:
    parts = (index.start, index.stop, index.step) if isinstance(index, slice) else (index,)
    return any(isinstance(part, torch.SymInt) for part in parts)


def _is_basic(index: Any) -> bool:
    return index is None or index is Ellipsis or type(index) in (int, slice, torch.SymInt)


def _symbolic_indices(index: Any) -> list[Any] | None:
    """Returns the index for each axis, if they make a view and one of them is a symbol."""
    indices = list(map(_as_number, index if isinstance(index, tuple) else (index,)))
    return indices if any(map(_is_symbolic, indices)) and all(map(_is_basic, indices)) else None


def _getitem(x: Tensor, index: Any) -> Tensor:
    indices = _symbolic_indices(index)
    return x[index] if indices is None else _view(x, indices)


def _setitem(x: Tensor, index: Any, value: Any) -> None:
    if (indices := _symbolic_indices(index)) is None:
        x[index] = value
    elif isinstance(value, Tensor) and value.dim() <= (view := _view(x, indices)).dim():
        view.copy_(value)  # an assignment in PyTorch 2.11 asks whether their sizes are equal
    else:
        _view(x, indices)[...] = value


def _view(x: Tensor, indices: list[Any]) -> Tensor:
    skipped = x.dim() - sum(part is not None and part is not Ellipsis for part in indices)
    axis = 0
    for part in indices:
        if part is None:
            x = x.unsqueeze(axis)
        elif isinstance(part, slice):
            x = aten.slice.Tensor(x, axis, part.start, part.stop, 1 if part.step is None else part.step)
        elif part is not Ellipsis:
            x = x.select(axis, part)
            continue
        axis += skipped if part is Ellipsis else 1
    return x


def _is_leaf(x: Tensor) -> bool:
    """Answers in the place of autograd, which is off."""
    value = x.alias.value if isinstance(x, TracedTensor) else None
    return not x.requires_grad or (value is not None and (value.is_leaf or not value.is_differentiable))


def _as_list(x: Tensor) -> Any:
    if isinstance(x, TracedTensor):
        return x.tolist()
    with compat.plain_tensors():
        return x.tolist()


def _as_array(x: Tensor, **options: Any) -> Any:
    contents: Tensor | None = getattr(x.alias.value, "constant", None) if isinstance(x, TracedTensor) else x
    if contents is None:
        raise NotImplementedError("the forward computes with the result of .numpy()")
    with compat.plain_tensors():
        return contents.clone().numpy(**options)


def _are_computed(*numbers: Any) -> bool:
    return any(isinstance(number, (TracedTensor, *SYMBOLIC_NUMBERS)) for number in numbers)


def _uniform(x: Tensor, *bounds: Any, **options: Any) -> Tensor:
    """Takes bounds that the forward computes, as NEFTune does from a length. PyTorch would ask for their values."""
    if len(bounds) != 2 or not _are_computed(*bounds):
        return x.uniform_(*bounds, **options)
    low, high = bounds
    return x.uniform_(**options).mul_(high - low).add_(low)


def _normal(x: Tensor, mean: Any = 0.0, std: Any = 1.0, **options: Any) -> Tensor:
    if not _are_computed(mean, std):
        return x.normal_(mean, std, **options)
    return x.normal_(**options).mul_(std).add_(mean)


def _are_equal(input: Tensor, other: Tensor) -> Tensor:
    return (input == other).all() if input.shape == other.shape else torch.tensor(False)


def _are_close(*args: Any, **options: Any) -> Tensor:
    return torch.isclose(*args, **options).all()


# For each function that answers with a bool, one that gives that answer as a tensor.
COMPARISONS_OF_WHOLES: dict[Any, Callable[..., Tensor]] = {
    torch.equal: _are_equal,
    Tensor.equal: _are_equal,
    torch.allclose: _are_close,
    Tensor.allclose: _are_close,
    Tensor.__contains__: lambda x, element: (x == element).any(),
}


def _asking(comparison: Callable[..., Tensor]) -> Callable[..., bool]:
    return lambda *args, **options: bool(comparison(*args, **options))


_REWRITES: dict[Any, Callable[..., Any]] = {
    **fourier.REWRITES,
    **spectrograms.REWRITES,
    **{function: _asking(comparison) for function, comparison in COMPARISONS_OF_WHOLES.items()},
    Tensor.is_leaf.__get__: _is_leaf,  # type: ignore[attr-defined]
    Tensor.grad_fn.__get__: lambda x: None if _is_leaf(x) else _GRADIENT_FUNCTION,  # type: ignore[union-attr]
    Tensor.tolist: _as_list,
    Tensor.numpy: _as_array,
    Tensor.__array__: lambda x, dtype=None: np.asarray(_as_array(x), dtype),
    torch.tensor: _tensor,
    torch.as_tensor: _as_tensor,
    Tensor.__getitem__: _getitem,
    Tensor.__setitem__: _setitem,
    Tensor.uniform_: _uniform,
    Tensor.normal_: _normal,
    Tensor.contiguous: aten.contiguous.default,  # PyTorch would believe that the tensor is contiguous already
}


def _extreme(original: Any, of_tensors: Any, of_numbers: Any, bound: str) -> Callable[..., Any]:
    def of_two(a: Any, b: Any) -> Any:
        if isinstance(b, Tensor) and not isinstance(a, Tensor):
            a, b = b, a
        if isinstance(a, TracedTensor) and isinstance(b, Tensor | int | float):
            return of_tensors(a, b) if isinstance(b, Tensor) else a.clamp(**{bound: b})
        are_numbers = {type(a), type(b)} <= {torch.SymInt, torch.SymFloat, int, float}
        return of_numbers(a, b) if are_numbers else original(a, b)

    def extreme(*args: Any, **options: Any) -> Any:
        if options:
            return original(*args, **options)
        items = list(args[0]) if len(args) == 1 else args
        return original(items) if _TRACED.isdisjoint(map(type, items)) else functools.reduce(of_two, items)

    return extreme


_TRACED = frozenset((TracedTensor, torch.SymInt, torch.SymFloat))


_RANGE = range


class _RangeType(type):
    """Makes the real ranges, and passes for their class."""

    def __call__(cls, *args: Any) -> Any:
        is_in_chunks = len(args) == 3 and tuple(map(type, args)) == (int, torch.SymInt, int) and args[2] > 1
        return _chunk_starts(*args) if is_in_chunks else _RANGE(*args)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, _RANGE)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, _RANGE)


def _chunk_starts(start: int, stop: Any, step: int) -> Any:
    """Fixes the number of chunks, where `range` would fix the size that they cover."""
    if (example := example_of(stop)) is None or example <= start:
        return _RANGE(start, stop, step)
    starts = _RANGE(start, example, step)
    are_as_many = bool(stop > starts[-1]) and bool(stop <= starts[-1] + step)  # asking leaves the guards
    assert are_as_many
    return starts


@contextlib.contextmanager
def symbolic_builtins() -> Iterator[None]:
    """Keeps `max`, `min`, `range` and `math.pow` from asking for the values of sizes and tensors."""
    largest = _extreme(max, torch.maximum, torch.sym_max, "min")
    least = _extreme(min, torch.minimum, torch.sym_min, "max")
    power = math.pow

    def symbolic_power(base: Any, exponent: Any) -> Any:
        is_traced = any(isinstance(x, (TracedTensor, *SYMBOLIC_NUMBERS)) for x in (base, exponent))
        return base**exponent if is_traced else power(base, exponent)

    with (
        mock.patch.multiple(builtins, max=largest, min=least, range=_RangeType("range", (), {})),
        mock.patch.object(math, "pow", symbolic_power),
    ):
        yield
