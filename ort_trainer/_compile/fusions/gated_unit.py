"""Finds SiLU, and the product of SiLU or GELU with a second tensor, as in SwiGLU and GeGLU. Each is a GatedUnit.

Its inputs are x and perhaps the factor. Where those are the halves of one tensor, it takes that tensor alone.
"""

import onnx_ir as ir

from ort_trainer._compile.fusions.matching import either_order, half_of, inputs_of, number_of, private_producer
from ort_trainer._compile.views import has_shape_of
from ort_trainer._graph import attribute, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._native.table import FactorPlace, GateCurve

OPERATORS = ("Mul", "Sigmoid", "Gelu", "Split", "Slice")


def match_silu(op: Builder, node: ir.Node) -> ir.Value | None:
    """Matches x * sigmoid(x), or x * sigmoid(k * x) for a constant k."""
    for x, gate in either_order(node.outputs[0], "Mul"):
        argument = inputs_of(gate, "Sigmoid")[0]
        multiples = [number_of(factor) for base, factor in either_order(argument, "Mul") if base is x]
        steepness = 1.0 if argument is x else next(iter(multiples), None)
        if steepness and x.shape and x.dtype == ir.DataType.FLOAT:
            return op.high_level("GatedUnit", x, like=x, curve=GateCurve.SILU.value, steepness=steepness)
    return None


def match_factor(op: Builder, node: ir.Node) -> ir.Value | None:
    """Matches the product of an activation with a tensor of its shape."""
    for activated, factor in either_order(node.outputs[0], "Mul"):
        activation = private_producer(activated, "GatedUnit", "Gelu")
        if activation is None or not activated.shape or not has_shape_of(factor, activated):
            continue
        x, first_factor = operands(activation, 2)
        if first_factor is not None or attribute(activation, "factor_place") or x.dtype != ir.DataType.FLOAT:
            continue
        gelu = GateCurve.TANH_GELU if attribute(activation, "approximate") == "tanh" else GateCurve.GELU
        curve = {"curve": attribute(activation, "curve", gelu.value), "steepness": attribute(activation, "steepness")}
        first, second = half_of(x), half_of(factor)
        if first and second and first.is_partner_of(second) and not first.is_interleaved:
            place = FactorPlace.SECOND_HALF if second.is_second else FactorPlace.FIRST_HALF
            return op.high_level("GatedUnit", first.whole, like=activated, factor_place=place.value, **curve)
        return op.high_level("GatedUnit", x, factor, like=activated, **curve)
    return None
