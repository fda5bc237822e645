"""Finds the layers that older opsets had to spell out, so that they get the kernels of a module's layers."""

import onnx_ir as ir

from ort_trainer._compile.fusions.matching import averaged, either_order, first_match, inputs_of, number_of
from ort_trainer._graph import passes
from ort_trainer._graph.builder import Builder


def fuse_layers(model: ir.Model) -> None:
    """Makes LayerNormalization and Gemm nodes of their formulas. Equal computations must have been merged."""
    passes.rewrite(model, {"Add": first_match([_layer_norm, _linear])})


def _layer_norm(op: Builder, node: ir.Node) -> ir.Value | None:
    for scaled, bias in either_order(node.outputs[0], "Add"):
        for normal, scale in either_order(scaled, "Mul"):
            centered, deviation = inputs_of(normal, "Div")
            x, mean = inputs_of(centered, "Sub")
            variance, epsilon = inputs_of(inputs_of(deviation, "Sqrt")[0], "Add")
            base, power = inputs_of(averaged(variance), "Pow")
            is_norm = x is not None and averaged(mean) is x and base is centered and number_of(power) == 2
            if is_norm and number_of(epsilon) and op.dims(scale) == op.dims(bias) == op.dims(x)[-1:]:
                return op.LayerNormalization(x, scale, bias, axis=-1, epsilon=number_of(epsilon))
    return None


def _linear(op: Builder, node: ir.Node) -> ir.Value | None:
    for product, bias in either_order(node.outputs[0], "Add"):
        x, weight = inputs_of(product, "MatMul")
        if x is None or x.dtype != ir.DataType.FLOAT or len(product.uses()) > 1 or product.is_graph_output():
            continue
        if op.rank(weight) == 2 <= op.rank(x) and op.dims(bias) == op.dims(weight)[1:]:
            rows = op.reshape(x, [op.product(op.dims(x)[:-1]), op.dims(weight)[0]])
            return op.reshape(op.Gemm(rows, weight, bias), op.dims(x)[:-1] + op.dims(bias))
    return None
