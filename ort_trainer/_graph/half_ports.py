"""The ports of a forward graph whose tensors have 16 bits outside it. Inside it, they are float32 like all else.

They are noted in the model's metadata, so they survive a copy or a file. A stage that ignores them gets float32.
"""

import json
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

# With a weight of so many elements, products and casts are much of a step. Smaller ones gain nothing from 16 bits.
LARGE_WEIGHT = 1 << 16

_KEY = "ort_trainer.half_ports"


def note(model: ir.Model, types: Mapping[str, ir.DataType]) -> None:
    """Takes the type for the name of each such port."""
    if types:
        model.metadata_props[_KEY] = json.dumps(types)


def noted(model: ir.Model) -> dict[str, ir.DataType]:
    return {name: ir.DataType(number) for name, number in json.loads(model.metadata_props.get(_KEY, "{}")).items()}


def forget(model: ir.Model) -> None:
    model.metadata_props.pop(_KEY, None)


def computed_in(dtype: ir.DataType) -> ir.DataType:
    """Returns the type in which graphs compute with such a tensor, and in which a trainer keeps its gradient."""
    return ir.DataType.FLOAT if dtype in HALVES else dtype


def widened(array: np.ndarray) -> np.ndarray:
    """Returns an array as a graph without 16-bit ports takes it."""
    return array.astype(np.float32) if any(array.dtype == half.numpy() for half in HALVES) else array
