"""What the native rewrites share: adding a kernel's node, and telling the forward pass from the backward."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ort_trainer import _native
from ort_trainer._graph import add_input
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.noise import NOISE_KEYS
from ort_trainer._graph.passes import Rewrite

FLOAT = ir.DataType.FLOAT


def kernel(
    op: Builder,
    name: str,
    inputs: Sequence[Any],
    outputs: int = 1,
    *,
    ints: Sequence[int] = (),
    floats: Sequence[float] = (),
) -> Sequence[ir.Value]:
    """The C files say what each kernel takes. None leaves an optional input out."""
    settings = [ir.AttrInt64s("ints", list(map(int, ints))), ir.AttrFloat32s("floats", list(map(float, floats)))]
    given = [op.constant([], FLOAT) if value is None else value for value in inputs]
    attributes = {setting.name: setting for setting in settings if setting.value}
    results = op.node(name, given, attributes, outputs=outputs, domain=_native.DOMAIN)
    for result in results:
        result.type = ir.TensorType(FLOAT)
    return results


def finishing_kernel(
    op: Builder, name: str, inputs: Sequence[Any], outputs: int = 1, *, ints: Sequence[int] = (), **floats: Any
) -> Sequence[ir.Value]:
    """One that `finishes` may give more to do."""
    return kernel(op, name, [*inputs, None, None], outputs, ints=[0, *ints], **floats)


def is_kernel(node: ir.Node | None, *names: str) -> bool:
    return node is not None and node.domain == _native.DOMAIN and node.op_type in names


def is_absent(value: ir.Value | None) -> bool:
    return value is None or (value.is_initializer() and value.shape == [0])


def drop_absent_inputs(graph: ir.Graph) -> None:
    """The runtime refuses gaps among a kernel's inputs, and charges for each stand-in. So a setting marks the gaps."""
    for node in graph:
        if node.domain != _native.DOMAIN or node.op_type == "SquaredNorm":  # which takes any number, none optional
            continue
        if gaps := [index for index, value in enumerate(node.inputs) if index and is_absent(value)]:
            given = [value for index, value in enumerate(node.inputs) if index not in gaps]
            node.resize_inputs(len(given))
            for index, value in enumerate(given):
                node.replace_input_with(index, value)
            node.attributes.add(ir.AttrInt64("absent", sum(1 << index for index in gaps)))


def for_float32(rules: Mapping[str, Rewrite]) -> dict[str, Rewrite]:
    def guarded(rule: Rewrite) -> Rewrite:
        return lambda op, node: rule(op, node) if node.inputs[0] and _is_float32(node) else None

    return {op_type: guarded(rule) for op_type, rule in rules.items()}


def _is_float32(node: ir.Node) -> bool:
    results = [value for value in node.outputs if value.name]
    return all(value is None or value.shape is not None for value in node.inputs) and all(
        value.dtype == FLOAT and value.shape is not None for value in results
    )


def noise_site(bits: ir.Value | None) -> int | None:
    """The number of the site that feeds a Drop node, unless the graph computes these bits itself."""
    folder, _, number = str(bits and bits.name).partition("/")
    return int(number) if bits and bits.is_graph_input() and folder == "noise" else None


def noise_keys(graph: ir.Graph) -> ir.Value:
    last = graph.inputs[-1]
    return last if last.name == NOISE_KEYS else add_input(graph, NOISE_KEYS, ir.DataType.UINT64, ["noise sites"])


def forward_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Those that the model's own results need."""
    needed = {value for value in graph.outputs if not str(value.name).startswith(("gradient/", "status/"))}
    found = set()
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            found.add(node)
            needed.update(value for value in node.inputs if value is not None)
    return found
