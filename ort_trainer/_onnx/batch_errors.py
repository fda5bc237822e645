"""Tells the user what is wrong with a batch that does not fit a file."""

import math
import re
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ort_trainer._base.errors import InputError
from ort_trainer._graph.dataflow import upstream
from ort_trainer._graph.guards import Shapes
from ort_trainer._onnx.file import PLACE, batch_inputs
from ort_trainer._onnx.shape_probe import brief


def check_shapes(graph: ir.Graph, shapes: Shapes) -> list[int]:
    """Returns the inputs whose first axis has another size than the file fixes. Raises InputError for other misfits."""
    inputs = batch_inputs(graph)
    differing: list[int] = []
    first_axes: dict[str, tuple[ir.Value, int]] = {}
    for index, (value, shape) in enumerate(zip(inputs, shapes, strict=True)):
        if value.shape is None:
            continue
        pairs = list(zip(value.shape, shape, strict=False))
        if len(value.shape) != len(shape) or any(isinstance(dim, int) and dim != size for dim, size in pairs[1:]):
            raise wrong_shape(value, shape)
        if not pairs:
            continue
        dim, size = pairs[0]
        if isinstance(dim, int) and dim != size:
            differing.append(index)
        elif isinstance(dim, int) or dim.value is None:
            continue
        other, known = first_axes.setdefault(str(dim), (value, size))
        if size != known:
            raise InputError(f"Input {value.name!r} has {size} samples, but {other.name!r} has {known}.")
        if isinstance(dim, int) and (not math.prod(shape) or inputs[differing[0]] is not other):
            raise wrong_shape(value, shape)
    return differing


def wrong_shape(value: ir.Value, shape: Sequence[int], remark: str = "") -> InputError:
    declared = ", ".join(str(dim) if isinstance(dim, int) else dim.value or "?" for dim in value.shape or ())
    return InputError(f"Input {value.name!r} has shape {list(shape)}, but the model takes [{declared}].{remark}")


def bad_batch(graph: ir.Graph, inputs: Sequence[np.ndarray], error: object) -> InputError:
    """Returns an error that names the node which failed, if the runtime does, and the inputs that reach it."""
    arrays = dict(zip(batch_inputs(graph), inputs, strict=False))
    found = re.search(r"Name:'(.*?)' Status", str(error))
    node = next((node for node in graph.all_nodes() if found and node.name == found[1]), None)
    suspects = []
    place = ""
    if node is not None:
        suspects = [value for value in node.inputs if value is not None]
        place = ". In " + node.meta.get(PLACE, f"node {node.name!r}")
    if is_about_indices(error):  # the fault of the indices, not of what they index
        suspects = [value for value in suspects or arrays if not value.dtype or value.dtype.is_integer()]
    blamed = upstream(suspects).intersection(arrays) or set(arrays)
    lines = "".join(input_line(str(value.name), array) for value, array in arrays.items() if value in blamed)
    return InputError(f"The model cannot run this batch{place}: {brief(error)}.{lines}")


def is_about_indices(error: object) -> bool:
    return re.search(r"out of (data )?(bounds|range)|invalid indi|\blabel\b", brief(error), re.IGNORECASE) is not None


def describe(array: np.ndarray) -> str:
    return f"{array.dtype.name} {list(array.shape)}"


def input_line(name: str, array: np.ndarray) -> str:
    """Describes an input on a line of its own, with the range of its values if those may be indices."""
    line = f"\n  input {name!r} is {describe(array)}"
    if array.size and array.dtype in (np.int64, np.int32):
        line += f" with values from {array.min()} to {array.max()}"
    return line
