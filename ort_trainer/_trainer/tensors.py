"""The leaves of a batch: which are tensors, and how to make them fit for binding."""

import enum
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ort_trainer._errors import InputError
from ort_trainer._nesting import Constant
from ort_trainer._validation import warn

_PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, types.FunctionType)
TENSOR_TYPES = (Tensor, np.ndarray, np.number, np.bool_)


def sort_input(value: Any) -> Constant | None:
    """For the label of an ONNX file."""
    if isinstance(value, TENSOR_TYPES):
        return None
    if not isinstance(value, _PLAIN):
        raise InputError(
            f"A batch cannot hold a {type(value).__name__}. Pass tensors, NumPy arrays and plain constants, "
            "nested in lists, tuples, dicts or dataclasses if you like."
        )
    return Constant(type(value), value)


def is_bindable(tensor: Tensor) -> bool:
    is_dense = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and not tensor.requires_grad and tensor.is_contiguous() and not tensor.is_neg()


def bindable(value: Any, name: str, training: bool, device: str) -> Tensor:
    if not isinstance(value, Tensor):
        array = np.asarray(value)
        try:
            return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W"]))
        except TypeError:
            raise InputError(f"Input {name!r} has the dtype {array.dtype}, which PyTorch has no tensors of.") from None
    if not (value.is_cpu or value.is_cuda) or value.layout is not torch.strided or value.is_nested:
        raise InputError(f"Input {name!r} is a {value.layout} tensor on {value.device}. Pass a dense one on {device}.")
    if training and value.grad_fn is not None:
        warn(
            f"Input {name!r} was computed with gradients, but none flows back into it. To train what computed it, "
            "make that part of the model; otherwise detach it."
        )
    return value.detach().as_subclass(Tensor).resolve_neg().to(device).contiguous()
