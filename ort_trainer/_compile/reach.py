"""Has a step report which weights its backward pass has reached. Behind closed gates, PyTorch gives no gradient."""

import functools
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from ort_trainer._compile.autodiff import differentiated_values
from ort_trainer._graph import attribute, dataflow, operands
from ort_trainer._graph.branches import GATE
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.ports import Port, Role

REACHED = Port(Role.REACHED, "gradients").name  # 1 or 0 for each of a step's `optional_gradients`

# A value is reached if any of these Boolean scalars is true. None stands for one that always is.
_Ways = dict[ir.Value | None, None]


def report_reach(graph: ir.Graph, results: Iterable[ir.Value], sources: Mapping[ir.Value, Port]) -> list[str]:
    """Adds the output REACHED to a forward graph. Returns the names of the gradients that it speaks of."""
    results = list(results)
    differentiated = differentiated_values(graph, results, sources)
    op = Builder(graph, find_sizes=False)
    any_of = functools.cache(lambda *flags: functools.reduce(op.Or, flags))
    ways: dict[ir.Value | None, _Ways] = {result: {None: None} for result in results}
    for node in reversed(list(graph)):
        found = {way: None for output in node.outputs if output in differentiated for way in ways.get(output, ())}
        if found and node.op_type == GATE:
            flag = operands(node)[1]
            is_open = flag if attribute(node, "side") else op.Not(flag)
            found = {is_open if None in found else op.And(is_open, any_of(*found)): None}
        for value in dataflow.read_by(node):
            ways.setdefault(value, {}).update(found)
    optional = [source for source in sources if source in differentiated and None not in ways[source]]
    if optional:
        flags = [op.Unsqueeze(op.cast(any_of(*ways[source]), ir.DataType.FLOAT), [0]) for source in optional]
        op.output(REACHED, op.Concat(*flags, axis=0))
    return [sources[source].name for source in optional]


def unreached(names: Iterable[str], reached: Iterable[float]) -> set[str]:
    """Returns those of the optional gradients that a run has not given, by its output REACHED."""
    return {name for name, is_reached in zip(names, reached, strict=True) if not is_reached}
