"""Rewrites calls while the model is traced, wherever their operators would lose what they mean for training."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ort_trainer._torch import compat
from ort_trainer._torch.capture.module_state import ModuleState
from ort_trainer._torch.compat import redispatch_function, statically_known_true
from ort_trainer._torch.operators import ctc, losses, markers, packing, recurrent

_NESTED_BACKWARD = "it calls backward() inside the forward, which is not built. Use torch.autograd.grad there"
_REFUSED: dict[Any, str] = {
    **dict.fromkeys((torch.autograd.backward, Tensor.backward), _NESTED_BACKWARD),
    Tensor.register_hook: "its gradient hook would never run. Use a torch.autograd.Function instead",
}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def is_python_functional(function: Any) -> bool:
    return inspect.isfunction(function) and function.__module__ == "torch.nn.functional"


class TrainingSemantics(TorchFunctionMode):
    """Keeps dropout, batch statistics and recurrent layers, and reports what cannot train."""

    def __init__(self, module_state: ModuleState, *, batch_statistics: bool = True) -> None:
        super().__init__()
        self.problems: list[str] = []
        self._module_state = module_state
        self._batch_statistics = batch_statistics

    def report(self, reason: str) -> None:
        self.problems.append(f"{self._module_state.running_label()}: {reason}.")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_python_functional(function) and function not in _REWRITES:
            with self:  # look inside: attention drops out
                return redispatch_function(function, types, args, kwargs)
        if function in _REFUSED:
            self.report(_REFUSED[function])
        if function == _SET_DATA and args[0] is args[1]:
            return None  # as in a `module.to(dtype)` that has nothing to convert
        if (function is Tensor.detach_ and args[0].requires_grad) or (function == _SET_DATA and not args[0].is_leaf):
            self.report("it detaches or replaces a tensor in place. Write x = x.detach() instead")
        if function in (torch.batch_norm, torch.instance_norm) and not self._batch_statistics:
            has_running_statistics = args[3] is not None
            args = (*args[:5], args[5] and not has_running_statistics, *args[6:])
        return _REWRITES.get(function, function)(*args, **kwargs)


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    if not train or p == 0:
        return input
    return input * 0 if p == 1 else markers.dropout(input, p)


def _feature_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return with_channel_mask(_dropout, input, p) if train and p != 0 else input


def with_channel_mask(dropout: Callable[..., Tensor], input: Tensor, p: Any) -> Tensor:
    """Drops whole channels, by applying `dropout` to one element for each."""
    return input * dropout(input.new_ones(*input.shape[:2], *[1] * (input.dim() - 2)), p, True)


class _CumulativeAverage(float):
    """Takes the place of `momentum=None`, for which BatchNorm would read its batch count into Python."""

    module: Any


@contextlib.contextmanager
def traceable_momentum(module_state: ModuleState) -> Iterator[None]:
    batch_norms = [module for module in module_state.modules if isinstance(module, compat.BatchNormBase)]
    cumulative = [module for module in batch_norms if module.momentum is None]
    try:
        for module in cumulative:
            module.momentum = _CumulativeAverage()
            module.momentum.module = module
        yield
    finally:
        for module in cumulative:
            module.momentum = None


def _update_running_statistics(
    running_mean: Tensor, running_var: Tensor, mean: Tensor, variance: Tensor, count: int, momentum: Any
) -> None:
    if isinstance(momentum, _CumulativeAverage):
        momentum = 1 / momentum.module.num_batches_tracked
    samples = torch.scalar_tensor(count, dtype=variance.dtype)
    running_mean.copy_(running_mean + momentum * (mean.detach() - running_mean))
    running_var.copy_(running_var + momentum * (variance.detach() * (samples / (samples - 1)) - running_var))


def _batch_norm(x: Tensor, scale: Any, bias: Any, *rest: Any) -> Tensor:
    running_mean, running_var, training, momentum, epsilon = rest[:5]
    scale = x.new_ones(x.shape[1]) if scale is None else scale
    bias = x.new_zeros(x.shape[1]) if bias is None else bias
    if not training:
        return markers.frozen_batch_norm(x, scale, bias, running_mean, running_var, epsilon)
    y, mean, variance = markers.batch_norm(x, scale, bias, epsilon)
    if running_mean is not None:
        count = math.prod(x.shape[2:], start=x.shape[0])
        _update_running_statistics(running_mean, running_var, mean, variance, count, momentum)
    return y


def _instance_norm(x: Tensor, scale: Any, bias: Any, *rest: Any) -> Tensor:
    running_mean, running_var, from_input, momentum, epsilon = rest[:5]
    if not from_input:
        return _batch_norm(x, scale, bias, *rest)
    if running_mean is not None:
        planes = x.flatten(2)
        mean, variance = planes.mean(2).mean(0), planes.var(2, correction=0).mean(0)
        _update_running_statistics(running_mean, running_var, mean, variance, planes.shape[2], momentum)
    return torch.group_norm(x.contiguous(), x.shape[1], scale, bias, epsilon)


def _max_pool1d(
    input: Tensor, kernel_size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Tensor:
    # The idiom max_pool1d(x, x.size(2)) would otherwise fix the length.
    is_global = isinstance(kernel_size, torch.SymInt) and statically_known_true(kernel_size == input.shape[-1])
    if is_global and (padding, dilation) == (0, 1):
        return input.max(-1, keepdim=True).values
    # PyTorch's own operator fixes the length, too.
    return torch.max_pool1d_with_indices(input, kernel_size, stride, padding, dilation, ceil_mode)[0]


_REWRITES: dict[Any, Callable[..., Any]] = {
    Tensor.data.__get__: Tensor.detach,  # type: ignore[attr-defined]
    **ctc.REWRITES,
    **packing.REWRITES,
    **recurrent.REWRITES,
    **losses.REWRITES,
    torch.dropout: _dropout,
    torch.dropout_: lambda x, *rest: x.copy_(_dropout(x, *rest)),
    torch.feature_dropout: _feature_dropout,
    torch.feature_dropout_: lambda x, *rest: x.copy_(_feature_dropout(x, *rest)),
    torch.batch_norm: _batch_norm,
    torch.instance_norm: _instance_norm,
    torch.max_pool1d: _max_pool1d,
}
