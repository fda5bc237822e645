"""Has a kernel do the addition, ReLU or ReLU's gradient that follows it, while its result is in cache."""

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import add_kernel, for_float32, input_of, is_kernel, set_input
from ort_trainer._compile.views import has_shape_of, unreshaped
from ort_trainer._graph import attribute, operands, passes, traits
from ort_trainer._graph.builder import Builder
from ort_trainer._native.table import EPILOGUE, KERNELS

_PRODUCERS = [name for name, kernel in KERNELS.items() if EPILOGUE in kernel.fields.values()]


def absorb(model: ir.Model) -> None:
    """Moves each such node into its producer's epilogue, if that can take it. Afterwards, ReluGrad is a kernel."""
    places = {node: index for index, node in enumerate(model.graph)}
    rules = {"Add": _add, "Relu": _relu, "ReluGrad": _relu_grad}

    def rewrite(op: Builder, node: ir.Node) -> ir.Value | None:
        result = rules[node.op_type](op, node, places)
        if result is not None:
            node.resize_inputs(0)  # or the replaced node would still count as a reader
        return result

    passes.rewrite(model, for_float32(dict.fromkeys(rules, rewrite)))


def _add(op: Builder, node: ir.Node, places: dict[ir.Node, int]) -> ir.Value | None:
    for x, other in (operands(node), operands(node)[::-1]):
        producer = _producer_of(x)
        if producer is None or input_of(producer, "addend") or attribute(producer, "relu"):
            continue
        if has_shape_of(x, other) and _try_to_give(producer, "addend", other, places):
            return x
        if _can_take_bias(producer) and op.dims(other) == op.dims(x)[-1:] and x is producer.outputs[0]:
            return x if _try_to_give(producer, "bias", other, places) else None
    return None


def _relu(op: Builder, node: ir.Node, places: dict[ir.Node, int]) -> ir.Value | None:
    if (producer := _producer_of(operands(node)[0])) is None:
        return None
    producer.attributes.add(ir.AttrInt64("relu", 1))
    return node.inputs[0]


def _relu_grad(op: Builder, node: ir.Node, places: dict[ir.Node, int]) -> ir.Value | None:
    grad, y = operands(node)
    producer = _producer_of(grad)
    if producer is not None and _try_to_give(producer, "gate", y, places):
        return grad
    return add_kernel(op, "ReluGrad", grad=grad, y=y).outputs[0]


def _can_take_bias(node: ir.Node) -> bool:
    return is_kernel(node, "Gemm") and not input_of(node, "bias") and not input_of(node, "live_rows")


def _try_to_give(producer: ir.Node, name: str, value: ir.Value, places: dict[ir.Node, int]) -> bool:
    """Makes the value an input of the producer, if it is computed before that. Tells whether it has."""
    source = unreshaped(value)
    node = source.producer()
    is_ready = node is None or places.get(node, len(places)) < places[producer]
    if is_ready:
        set_input(producer, name, source)
    return is_ready


def _producer_of(value: ir.Value) -> ir.Node | None:
    """Returns the kernel that computes the value for one reader alone, if its epilogue has no gate yet."""
    while _has_one_reader(value) and (node := value.producer()) is not None:
        if is_kernel(node, *_PRODUCERS):
            return node if value is node.outputs[0] and not input_of(node, "gate") else None
        if node.op_type not in traits.VIEWS:
            break
        value = operands(node)[0]
    return None


def _has_one_reader(value: ir.Value) -> bool:
    return not value.is_graph_output() and sum(use.node.op_type != "Shape" for use in value.uses()) == 1
