"""Finds keys and values whose heads are repeated for groups of queries, so that attention can read the originals."""

import onnx_ir as ir

from ort_trainer._compile.fusions.matching import inputs_of
from ort_trainer._compile.views import View, view_of
from ort_trainer._graph import produced_by
from ort_trainer._graph.builder import Builder


def unrepeated(op: Builder, flipped_k: ir.Value, v: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Returns the two with each head once, if both repeat their heads alike."""
    keys, values = _original(op, flipped_k), _original(op, v)
    if keys is None or values is None or op.dims(keys)[1] != op.dims(values)[1]:
        return flipped_k, v
    return keys, values


def _original(op: Builder, x: ir.Value) -> ir.Value | None:
    merged, order = _behind_transposes(x)
    copies = inputs_of(merged, "Reshape")[0] or merged
    single = inputs_of(copies, "Expand")[0]
    if single is None or any(value.shape is None for value in (merged, copies, single)):
        return None
    dims = op.dims(merged)
    axis = order[1]
    before, after = dims[:axis], dims[axis + 1 :]
    if copies is merged:  # one head for all
        return op.transpose(single, order) if op.dims(single) == [*before, 1, *after] else None
    if op.rank(copies) != len(dims) + 1:
        return None
    heads, group = op.dims(copies)[axis : axis + 2]
    if not isinstance(heads, int) or not isinstance(group, int) or not heads * group:
        return None
    if op.dims(copies) != [*before, heads, group, *after] or op.dims(single) != [*before, heads, 1, *after]:
        return None
    wanted = [*before, heads, *after]
    source = inputs_of(single, "Unsqueeze")[0] or single
    return op.transpose(op.reshape(source, wanted), order)


def _behind_transposes(x: ir.Value) -> View:
    view = view_of(x)
    while produced_by(view.source, "Transpose") and view.source.shape is not None:
        inner = view_of(view.source)
        view = View(inner.source, tuple(inner.order[axis] for axis in view.order))
    return view
