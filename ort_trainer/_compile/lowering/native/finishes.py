"""Has a kernel do the addition, ReLU or ReLU's gradient that follows it, while its result is in cache."""

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import for_float32, is_absent, is_kernel, kernel
from ort_trainer._compile.lowering.views import RESHAPES, has_shape_of, readers, unreshaped
from ort_trainer._graph import attribute, operands, passes
from ort_trainer._graph.builder import Builder

_HOSTS = ("Product", "Conv", "ConvInputGrad", "BatchNormTraining", "LayerNormGrad", "Drop")
# Positions among a host's inputs. It adds, then applies ReLU, then the gate.
_ADDEND, _GATE = -2, -1
_BIAS = 2


def absorb(model: ir.Model) -> None:
    places = {node: index for index, node in enumerate(model.graph)}

    def give(host: ir.Node, slot: int, value: ir.Value) -> bool:
        source = unreshaped(value)
        producer = source.producer()
        is_ready = producer is None or places.get(producer, len(places)) < places[host]
        if is_ready:
            host.replace_input_with(slot % len(host.inputs), source)
        return is_ready

    def add(op: Builder, node: ir.Node) -> ir.Value | None:
        for x, other in (operands(node), operands(node)[::-1]):
            host = _host(x)
            if not host or not is_absent(host.inputs[_ADDEND]) or attribute(host, "ints")[0]:
                continue
            if has_shape_of(x, other) and give(host, _ADDEND, other):
                return x
            is_bare_product = is_kernel(host, "Product") and all(map(is_absent, host.inputs[_BIAS:]))
            if is_bare_product and op.dims(other) == op.dims(x)[-1:] and x is host.outputs[0]:
                return x if give(host, _BIAS, other) else None
        return None

    def relu(op: Builder, node: ir.Node) -> ir.Value | None:
        if (host := _host(operands(node)[0])) is None:
            return None
        host.attributes.add(ir.AttrInt64s("ints", [1, *attribute(host, "ints")[1:]]))
        return node.inputs[0]

    def relu_grad(op: Builder, node: ir.Node) -> ir.Value:
        grad, y = operands(node)
        host = _host(grad)
        return grad if host and give(host, _GATE, y) else kernel(op, "Finish", [grad, None, y], ints=[0])[0]

    def detached(rule: passes.Rewrite) -> passes.Rewrite:
        def apply(op: Builder, node: ir.Node) -> object:
            result = rule(op, node)
            if result is not None:  # or the replaced node would still count as a reader
                node.resize_inputs(0)
            return result

        return apply  # type: ignore[return-value]

    passes.rewrite(model, for_float32({"Add": detached(add), "Relu": detached(relu), "ReluGrad": detached(relu_grad)}))


def _host(value: ir.Value) -> ir.Node | None:
    """The kernel that computes this value for one reader alone, if it has no gate yet."""
    while len(readers(value)) == 1 and not value.is_graph_output() and (node := value.producer()) is not None:
        if is_kernel(node, *_HOSTS):
            return node if value is node.outputs[0] and is_absent(node.inputs[_GATE]) else None
        if node.op_type not in RESHAPES:
            break
        value = operands(node)[0]
    return None
