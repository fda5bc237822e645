"""Recognizes the activations that `Normalize` can apply, also where they are written out."""

import math
from typing import Any

import onnx_ir as ir

from ort_trainer._compile.fusions.matching import either_order, inputs_of, number_of
from ort_trainer._graph import attribute, operands, produced_by, scalar_of
from ort_trainer._native.table import Activation


def _is_near(value: float | None, wanted: float) -> bool:
    return value is not None and math.isclose(value, wanted, rel_tol=1e-6)


def is_private(value: ir.Value | None) -> bool:
    return value is not None and len(value.uses()) == 1 and not value.is_graph_output()


def _bounds(node: ir.Node) -> tuple[float | None, float | None]:
    """Those of a Hardtanh or a Clip. One that is not constant is None."""
    if node.op_type == "Hardtanh":
        return attribute(node, "low"), attribute(node, "high")
    _, low, high = operands(node, 3)
    return -math.inf if low is None else scalar_of(low), math.inf if high is None else scalar_of(high)


def activation_of(node: ir.Node) -> dict[str, Any] | None:
    """Returns the attributes with which `Normalize` does what the node does."""
    if node.op_type in ("Hardtanh", "Clip"):
        low, high = _bounds(node)
        if low is None or high is None or not -math.inf < low < high < math.inf:
            return None
        return {"activation": int(Activation[node.op_type.upper()]), "low": float(low), "high": float(high)}
    if node.op_type == "LeakyRelu":
        return {"activation": int(Activation.LEAKY_RELU), "low": attribute(node, "alpha", 0.01)}
    uses_tanh = attribute(node, "approximate") == "tanh"
    return {"activation": int(Activation.TANH_GELU if uses_tanh else Activation[node.op_type.upper()])}


def ramp_input(ramp: ir.Value | None) -> Any:
    """Returns x, if the value is relu6(x + 3) and nothing else reads its parts."""
    node = produced_by(ramp, "Hardtanh")
    if node is None or not is_private(ramp) or _bounds(node) != (0, 6) or not is_private(node.inputs[0]):
        return None
    return next((x for x, three in either_order(node.inputs[0], "Add") if number_of(three) == 3), None)


def gate_of(gate: ir.Value) -> tuple[Any, Activation]:
    """Returns x and an activation, if the gate times x is that."""
    if (node := produced_by(gate, "HardSigmoid")) is not None:
        is_usual = _is_near(attribute(node, "alpha", 0.2), 1 / 6) and attribute(node, "beta", 0.5) == 0.5
        return node.inputs[0] if is_usual else None, Activation.HARDSWISH
    ramp, six = inputs_of(gate, "Div")
    if number_of(six) == 6:
        return ramp_input(ramp), Activation.HARDSWISH
    return inputs_of(gate, "Sigmoid")[0], Activation.SILU
