"""Hands the numbers that vary to PyTorch's functions as tensors, wherever a tensor means the same as a number.

Any other function gets the number's value, and the graph is then right for that value alone.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ort_trainer._graph.noise import MASK_LEVELS
from ort_trainer._torch import compat
from ort_trainer._torch.capture.semantics import is_python_functional, with_channel_mask
from ort_trainer._torch.compat import redispatch_function, tree_leaves
from ort_trainer._torch.operators import decompositions, losses, markers
from ort_trainer._torch.watch.numbers import SYMBOLIC_SIZES, NumberProxy, SizeArithmetic, Tape, call_with_fixed, fixed
from ort_trainer._torch.watch.proxies import COMPARISONS, Proxy

_OPERATORS = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow")
_METHODS = (
    *("add", "sub", "subtract", "rsub", "mul", "multiply", "div", "divide", "true_divide", "floor_divide"),
    *("remainder", "fmod", "pow", "lt", "le", "eq", "ne", "gt", "ge", "less", "greater", "less_equal"),
    *("greater_equal", "clamp", "clip", "clamp_min", "clamp_max", "where", "masked_fill", "fill", "lerp"),
    "broadcast_tensors",
)
_ELEMENTWISE = {
    *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i")),
    *(f"__{comparison.__name__}__" for comparison in COMPARISONS),
    *(f"{name}{in_place}" for name in _METHODS for in_place in ("", "_")),
}


class _Ratio(float):
    """Carries a dropout ratio that varies through code that takes only floats."""

    number: NumberProxy


class NumberInputs(TorchFunctionMode):
    """Replaces each proxy of a number by an element of `numbers`, the traced input that the tape feeds."""

    def __init__(self, tape: Tape, numbers: Tensor) -> None:
        super().__init__()
        self._tape = tape
        self._numbers = numbers

    def _as_tensor(self, number: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(number, NumberProxy):
            return self._numbers[self._tape.as_input(number)].to(dtype)
        if isinstance(number, SizeArithmetic):
            exact: Tensor = number.function(*(self._as_tensor(operand, torch.float64) for operand in number.operands))
            return exact.to(dtype)
        return torch.full((), number, dtype=dtype)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is markers.dropout and isinstance(args[1], _Ratio):
            return self._dropout(args[0], args[1].number, True)
        if not any(isinstance(leaf, Proxy) for leaf in tree_leaves((args, kwargs))):
            return function(*args, **kwargs)
        with self:
            if function in _AS_ARITHMETIC and (result := _AS_ARITHMETIC[function](*args, **kwargs)) is not None:
                return result
            if is_python_functional(function) and function not in losses.REWRITES:
                return redispatch_function(function, types, args, kwargs)
            if function in _WITH_TENSOR and (result := _WITH_TENSOR[function](self, *args, **kwargs)) is not None:
                return result
        if getattr(function, "__name__", "") in _ELEMENTWISE:
            return self._elementwise(function, args, kwargs)
        return call_with_fixed(function, args, kwargs)

    def _is_floating(self, number: Any) -> bool:
        """Tells whether the number is no integer, and ties the graph to the answer."""
        if isinstance(number, NumberProxy):
            return bool(fixed(self._tape.record(_is_float_value, number)))
        if isinstance(number, SizeArithmetic):
            return number.function is operator.truediv or any(map(self._is_floating, number.operands))
        return _is_float_value(number)

    def _elementwise(self, function: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(kwargs.get("alpha"), Proxy) and len(args) == 2:
            with self:
                return function(args[0], args[1] * kwargs["alpha"])
        operands = [*args, *(value for name, value in kwargs.items() if name not in ("alpha", "rounding_mode"))]
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        numbers = [operand for operand in operands if _is_scalar(operand)]
        floating = [tensor for tensor in tensors if tensor.is_floating_point()]
        if floating:
            dtype = functools.reduce(torch.promote_types, [t.dtype for t in floating if t.dim()] or [floating[0].dtype])
        elif any(map(self._is_floating, numbers)):
            dtype = torch.get_default_dtype()
        else:
            dtype = torch.int64

        def convert(operand: Any) -> Any:
            return self._as_tensor(operand, dtype) if any(operand is number for number in numbers) else operand

        return function(*map(convert, args), **{name: convert(value) for name, value in kwargs.items()})

    def _filled(self, like: Tensor, number: Any) -> Tensor | None:
        return like + self._as_tensor(number, like.dtype) if isinstance(number, Proxy) else None

    def _with_default_dtype(self, number: Any, options: dict[str, Any]) -> dict[str, Any]:
        if options.get("dtype") is None and isinstance(number, Proxy):
            return options | {"dtype": torch.get_default_dtype() if self._is_floating(number) else torch.int64}
        return options

    def _tensor(self, data: Any, **options: Any) -> Tensor | None:
        if options.get("dtype") is None and any(map(self._is_floating, tree_leaves(data))):
            options["dtype"] = torch.get_default_dtype()
        if isinstance(data, list | tuple):
            return torch.stack([torch.tensor(item, **options) for item in data])
        return self._full((), data, **options)

    def _full(self, size: Any, fill_value: Any, **options: Any) -> Tensor | None:
        return self._filled(torch.zeros(size, **self._with_default_dtype(fill_value, options)), fill_value)

    def _full_like(self, input: Tensor, fill_value: Any, **options: Any) -> Tensor | None:
        return self._filled(torch.zeros_like(input, **options), fill_value)

    def _new_full(self, input: Tensor, size: Any, fill_value: Any, **options: Any) -> Tensor | None:
        return self._filled(input.new_zeros(size, **options), fill_value)

    def _new_tensor(self, input: Tensor, data: Any, **options: Any) -> Tensor | None:
        return self._tensor(data, **{"dtype": input.dtype, "device": input.device, **options})

    def _bernoulli(self, input: Tensor, p: Any, **options: Any) -> Tensor | None:
        return input.bernoulli_(self._as_tensor(p, torch.float32), **options)

    def _batch_norm(self, *args: Any) -> Tensor | None:
        if not isinstance(momentum := args[6], NumberProxy):
            return None
        with_tensor: tuple[Any, ...] = *args[:6], self._as_tensor(momentum, args[0].dtype), *args[7:]
        return torch.batch_norm(*with_tensor)

    def _dropout(self, input: Tensor, p: Any, train: bool) -> Tensor:
        """Draws what a dropout with a fixed ratio draws, so that a resumed run has the same masks."""
        if not train:
            return input
        bits = markers.dropout_bits(torch.zeros_like(input, dtype=torch.float32), self._tape.as_input(p))
        threshold = self._as_tensor(self._tape.record(_threshold, p), torch.float32)
        return torch.where(bits >= threshold, input * self._as_tensor(self._tape.record(_scale, p), input.dtype), 0.0)

    def _feature_dropout(self, input: Tensor, p: Any, train: bool) -> Tensor:
        return with_channel_mask(self._dropout, input, p) if train else input

    def _attention(self, *args: Any, **kwargs: Any) -> Tensor:
        given = inspect.signature(_ATTENTION).bind(*args, **kwargs).arguments
        if isinstance(number := given.get("dropout_p"), NumberProxy):
            given["dropout_p"] = ratio = _Ratio(0.5)
            ratio.number = number
        return _ATTENTION(**given)


def _is_float_value(number: Any) -> bool:
    return not isinstance(number, torch.SymInt) and not hasattr(number, "__index__")


def _is_scalar(operand: Any) -> bool:
    return isinstance(operand, (Proxy, int, float, *SYMBOLIC_SIZES))


def _threshold(ratio: float) -> int:
    return round(ratio * MASK_LEVELS)


def _scale(ratio: float) -> float:
    return 0.0 if ratio == 1 else 1 / (1 - ratio)


def _in_place(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda inputs, x, *args, **kwargs: x.copy_(method(inputs, x.clone(), *args, **kwargs))


_ATTENTION = decompositions.DECOMPOSITIONS[torch.ops.aten.scaled_dot_product_attention.default]

# Functions that take the number as a tensor in their own way. Each returns None if another argument varies.
_WITH_TENSOR: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys((torch.tensor, torch.as_tensor), NumberInputs._tensor),
    torch.full: NumberInputs._full,
    torch.full_like: NumberInputs._full_like,
    Tensor.new_full: NumberInputs._new_full,
    Tensor.new_tensor: NumberInputs._new_tensor,
    Tensor.bernoulli_: NumberInputs._bernoulli,
    torch.dropout: NumberInputs._dropout,
    torch.dropout_: _in_place(NumberInputs._dropout),
    torch.feature_dropout: NumberInputs._feature_dropout,
    torch.feature_dropout_: _in_place(NumberInputs._feature_dropout),
    torch.batch_norm: NumberInputs._batch_norm,
    functional.scaled_dot_product_attention: NumberInputs._attention,
}


def _leaky_relu(input: Tensor, negative_slope: Any) -> Tensor:
    return torch.where(input > 0, input, input * negative_slope)


def _softplus(input: Tensor, beta: Any = 1.0, threshold: Any = 20.0) -> Tensor:
    result: Tensor = functional.softplus(input * beta, 1.0, float(threshold)) / beta
    return result


def _cross_entropy(
    logits: Tensor, target: Tensor, weight: Any, reduction: Any, ignore_index: Any, smoothing: Any
) -> Tensor | None:
    """Interpolates between no label smoothing and full smoothing, since the loss is linear in it."""
    if isinstance(smoothing, int | float) or not 0 <= smoothing <= 1:
        return None
    plain, uniform = (
        compat.cross_entropy_loss(logits, target, weight, reduction, ignore_index, end) for end in (0.0, 1.0)
    )
    loss: Tensor = plain * (1 - smoothing) + uniform * smoothing
    return loss


def _huber(input: Tensor, target: Tensor, reduction: int, delta: Any) -> Tensor | None:
    if not delta > 0:
        return None
    distance = (input - target).abs()
    return losses.reduced(
        torch.where(distance < delta, distance.square() / 2, (distance - delta / 2) * delta), reduction
    )


def _smooth_l1(input: Tensor, target: Tensor, reduction: int, beta: Any) -> Tensor | None:
    loss = _huber(input, target, reduction, beta)
    return None if loss is None else loss / beta


def _ctc_loss(log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, **settings: Any) -> Any:
    lengths = (x if isinstance(x, Tensor) else torch.tensor(x) for x in (input_lengths, target_lengths))
    return call_with_fixed(functional.ctc_loss, (log_probs, targets, *lengths), settings)


def _margin_ranking(a: Tensor, b: Tensor, target: Tensor, margin: Any, reduction: int) -> Tensor:
    return losses.reduced((target * (b - a) + margin).clamp_min(0), reduction)


def _triplet_margin(anchor: Tensor, positive: Tensor, negative: Tensor, margin: Any, *rest: Any) -> Tensor:
    p, epsilon, swap, reduction = rest
    near, far = (torch.pairwise_distance(anchor, other, p, epsilon) for other in (positive, negative))
    if swap:
        far = torch.minimum(far, torch.pairwise_distance(positive, negative, p, epsilon))
    return losses.reduced((near + margin - far).clamp_min(0), reduction)


# Functions that take a number as a setting, written with arithmetic. Each returns None where that fails.
_AS_ARITHMETIC: dict[Any, Callable[..., Tensor | None]] = {
    compat.leaky_relu: _leaky_relu,
    functional.leaky_relu_: lambda x, slope: x.copy_(_leaky_relu(x.clone(), slope)),
    functional.softplus: _softplus,
    compat.cross_entropy_loss: _cross_entropy,
    compat.huber_loss: _huber,
    compat.smooth_l1_loss: _smooth_l1,
    functional.ctc_loss: _ctc_loss,
    torch.margin_ranking_loss: _margin_ranking,
    torch.triplet_margin_loss: _triplet_margin,
}
