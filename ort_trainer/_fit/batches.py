"""What the loop needs to know of a batch and of a step's results, whatever their structure."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ort_trainer._base import nesting
from ort_trainer._base.errors import ConfigError
from ort_trainer._base.model_desc import ModelDesc

_NO_ARRAY = nesting.Constant(type(None), None)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    nesting.split(value, found, lambda leaf: None if isinstance(leaf, Tensor | np.ndarray) else _NO_ARRAY)
    return found


def sample_count(batch: Any) -> int:
    return next((int(leaf.shape[0]) for leaf in leaves(batch) if leaf.ndim), 1)


def fingerprint(batch: Any) -> int:
    """Of the shapes and a spread of the values, which is cheap enough for every step."""
    checksum = 0
    for leaf in leaves(batch):
        checksum = zlib.crc32(str(tuple(leaf.shape)).encode(), checksum)
        try:
            values = leaf.numpy() if isinstance(leaf, Tensor) else leaf
        except (TypeError, RuntimeError):  # on a GPU, or of a type that NumPy lacks
            continue
        if not values.dtype.hasobject:
            checksum = zlib.crc32(np.asarray(values).flat[:: values.size // 256 | 1].tobytes(), checksum)
    return checksum


def loss_of(results: Any, desc: ModelDesc | None, has_loss_fn: bool) -> float:
    """Picks what training takes for the loss."""
    outputs = leaves(results)
    named = results.get("loss") if isinstance(results, Mapping) else getattr(results, "loss", None)
    if desc is not None:
        candidates = [outputs[desc.loss_index]] if len(outputs) == len(desc.outputs) else []
    elif has_loss_fn:
        candidates = outputs[:1] if isinstance(results, list) or (outputs and not outputs[0].ndim) else []
    elif isinstance(named, Tensor):
        candidates = [named]
    else:
        candidates = outputs if len(outputs) == 1 else [output for output in outputs if not output.ndim]
    for candidate in candidates:
        if candidate.is_floating_point() and candidate.numel() == 1:
            return float(candidate.item())
    raise ConfigError("A batch of eval_loader gave no loss. Its batches need labels, as those for training do.")
