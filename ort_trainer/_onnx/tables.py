"""Finds the fixed tables among the tensors of a file that look like weights."""

import re
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ort_trainer._graph import operands, produced_by
from ort_trainer._onnx.dependence import LAYERS, upstream
from ort_trainer._onnx.torch_notes import declared_tensors, folded_from

_LOW_MASK_FILL = -1e4
_ROTARY_NAME = re.compile(r"inv_freq|(cos|sin)_cache")


def known_tables(graph: ir.Graph, tensors: Sequence[ir.Value]) -> set[ir.Value]:
    """Those that surely are no weights: the exported module's buffers, masks, and the 1 in 1 - p."""
    parameters = tuple(declared_tensors(graph, "PARAMETER"))
    buffers = declared_tensors(graph, "BUFFER|CONSTANT_TENSOR")

    def was_no_parameter(value: ir.Value) -> bool:
        sources = folded_from(value)
        is_folded_constant = parameters and sources and not any(name.startswith(parameters) for name in sources)
        if value.name not in buffers and not is_folded_constant:
            return False
        return len(value.uses()) == 1 or bool(np.ptp(_array(value)))  # or a new parameter was merged into it

    return {value for value in tensors if was_no_parameter(value) or _is_mask(value) or _is_unity(value)}


def likely_tables(graph: ir.Graph, weights: Sequence[ir.Value]) -> list[str]:
    """The names of those that look fixed, though a model could learn them: scales of its input, and positions."""
    if declared_tensors(graph, "PARAMETER"):
        return []
    found = [v for v in weights if _scales_input(v) or _is_sinusoidal(_array(v)) or _ROTARY_NAME.search(str(v.name))]
    return [str(value.name) for value in found]


def _array(value: ir.Value) -> np.ndarray:
    assert value.const_value is not None
    return value.const_value.numpy()


def _is_mask(value: ir.Value) -> bool:
    if any(node.op_type in LAYERS for node in value.consumers()):
        return False
    array = _array(value)
    low, high = float(array.min()), float(array.max())
    if high == 0 and low <= _LOW_MASK_FILL:
        return bool(((array == low) | (array == 0)).all())
    if (low, high) != (0, 1) or array.ndim < 2 or min(array.shape[-2:]) < 3:
        return False
    ones = np.ones(array.shape[-2:])
    return any((array == triangle).all() for triangle in (np.tril(ones), np.triu(ones), np.triu(ones, 1)))


def _is_unity(value: ir.Value) -> bool:
    array, uses = _array(value), value.uses()
    is_minuend = bool(uses) and all(node.op_type == "Sub" and index == 0 for node, index in uses)
    return is_minuend and array.size == 1 and array.item() == 1


def _scales_input(value: ir.Value) -> bool:
    """Whether it is the mean or the deviation in (x - mean) / deviation, before any layer."""
    for node, index in value.uses():
        x = operands(node)[0]
        is_scaling = node.op_type in ("Sub", "Div") or (node.op_type == "Mul" and produced_by(x, "Sub") is not None)
        if is_scaling and index == 1:
            earlier = {source.op_type for found in upstream([x]) if (source := found.producer())}
            return earlier.isdisjoint((*LAYERS, "Gather", "ReduceMean"))
    return False


def _is_sinusoidal(array: np.ndarray) -> bool:
    """Each row has pairs of a sine and a cosine, and the first row those of the angle 0."""
    width = array.shape[-1]
    rows = array.reshape(-1, width)[:8]
    if width < 4 or len(rows) < 2 or set(rows[0].tolist()) != {0, 1} or set(rows[1].tolist()) == {0, 1}:
        return False
    return bool(np.allclose(np.square(rows).sum(1), width / 2, rtol=1e-3))
