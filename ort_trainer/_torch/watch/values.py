"""What counts as the same value, for the things that a walk does not look into."""

import enum
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ort_trainer._base.nesting import Opaque
from ort_trainer._torch.compat import write_count

# Beyond these, comparing everything in every step would cost more than a small model's step.
MAX_ITEMS, MAX_ARRAY_BYTES = 10_000, 1 << 20
_SAMPLES, _LISTED_ELEMENTS = 4096, 256

_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, range)
_NUMBERS = (int, float, np.integer, np.floating)


def is_plain(value: Any) -> bool:
    return issubclass(type(value), _PLAIN) and not isinstance(value, enum.Enum)


def is_number(value: Any) -> bool:
    return type(value) is float or is_number_type(type(value))


def is_number_type(kind: type | None) -> bool:
    return kind is not None and issubclass(kind, _NUMBERS) and not issubclass(kind, bool | enum.Enum)


def plain_fact(value: Any) -> Any:
    """Keeps 1, 1.0 and True apart, and 0.0 from -0.0. NaN equals itself."""
    return type(value), repr(value) if isinstance(value, float | complex | np.generic) else value


def key_fact(key: Any) -> Hashable:
    """For the keys of a dict and the members of a set."""
    if type(key) is tuple:
        return tuple(map(key_fact, key))
    return plain_fact(key) if is_plain(key) else Opaque(key)


def tensor_fact(tensor: Tensor) -> Hashable:
    """Writes through `.data` or NumPy are not counted, so a small tensor is known by its values."""
    is_readable = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided
    if is_readable and not tensor.is_nested and not tensor.is_quantized and tensor.numel() <= _LISTED_ELEMENTS:
        return repr(tensor.tolist())
    return None if tensor.is_inference() else write_count(tensor)


def array_fact(array: np.ndarray) -> Hashable:
    stride = 1 if array.nbytes <= MAX_ARRAY_BYTES else math.ceil(array.size / _SAMPLES) | 1
    return array.dtype, array.shape, (array if stride == 1 else array.flat[::stride]).tobytes()
