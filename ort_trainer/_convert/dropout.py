"""Puts every Dropout under one switch, or removes them all. The model is at opset 12 or later."""

from collections import Counter

import numpy as np
import onnx_ir as ir

from ort_trainer._convert.rewriter import Rewriter, release
from ort_trainer._graph import add_input, is_used, operands, produced_by
from ort_trainer._graph.names import Names, all_values
from ort_trainer._graph.notes import TRAINING_MODE
from ort_trainer._graph.tensor_types import evaluate, rank_of

_DEFAULT_RATIO = 0.5
_FLOAT = ir.DataType.FLOAT
_BOOL = ir.DataType.BOOL


def drive_dropouts(model: ir.Model) -> Counter[str]:
    """Gives each Dropout a scalar ratio, and makes it drop only when an input that defaults to false says so."""
    changes = Counter[str]()
    names = Names(model.graph)
    for node in _dropouts(model):
        op = Rewriter(node, names, model.opset_imports[""])
        data, ratio, mode = operands(node, 3)
        ratio = _scalar_ratio(op, ratio)
        switch = _switch(op, model.graph, mode)
        inputs = [data, ratio, switch]
        guarded = len(node.outputs) > 1 and is_used(node.outputs[1])
        if _default_to_false(model.graph, switch) and switch is mode:
            changes[f"Input {mode.name!r}: now defaults to false"] += 1
        if inputs == list(node.inputs) and guarded:
            continue
        output, mask = op.like(inputs, outputs=2)
        if not guarded:
            # This changes nothing, but ONNX Runtime removes a Dropout whose mask is unused, even in training mode.
            output = op.Where(mask, output, output if data.dtype is None else 0.0)
        op.finish([output, mask])
        changes[f"Dropout: now switched by the input {_flag_of(switch).name!r}"] += 1
    return changes


def remove_guards(model: ir.Model) -> None:
    """Removes the nodes that only keep a Dropout's mask in use."""
    names = Names(model.graph)
    for node in _dropouts(model):
        for guard in _guards(node):
            Rewriter(guard, names).finish(node.outputs[0])


def switches_of(model: ir.Model) -> list[ir.Value]:
    """Returns the inputs that turn dropout on, in a converted model."""
    flags = {_flag_of(operands(node, 3)[2]) for node in _dropouts(model)}
    return [value for value in model.graph.inputs if value in flags]


def remove_dropouts(model: ir.Model) -> Counter[str]:
    """Removes each Dropout, and the inputs that only they read."""
    changes = Counter[str]()
    names = Names(model.graph)
    dropouts = _dropouts(model)
    data_inputs = {node.inputs[0] for node in dropouts}
    used = [value for value in model.graph.inputs if is_used(value) and value not in data_inputs]
    remove_guards(model)
    for node in dropouts:
        changes["Dropout: removed"] += 1
        if node.graph is not None:
            op = Rewriter(node, names)
            data = node.inputs[0]
            op.finish([data, op.ConstantOfShape(op.Shape(data), value=ir.tensor([True]))])
    for value in used:
        if not is_used(value):
            model.graph.inputs.remove(value)
            release([value])
            changes[f"Input {value.name!r}: removed, as only Dropout read it"] += 1
    return changes


def _scalar_ratio(op: Rewriter, ratio: ir.Value | None) -> ir.Value:
    if ratio is None:
        return op.constant(_DEFAULT_RATIO, _FLOAT)
    allowed = ratio.dtype in (_FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE, None)
    if allowed and rank_of(ratio) == 0:
        return ratio
    if (known := evaluate(ratio)) is not None and known.size == 1:
        return op.constant(float(known.item()), _FLOAT)
    return op.Reshape(op.cast(ratio, _FLOAT), [])


def _dropouts(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if (node.domain, node.op_type) == ("", "Dropout")]


def _guards(dropout: ir.Node) -> list[ir.Node]:
    """Returns the nodes that apply the mask a second time."""
    output = dropout.outputs[0]
    return [
        reader
        for reader in output.consumers()
        if reader.op_type == "Where"
        and list(reader.inputs[:2]) == list(reversed(dropout.outputs))
        and (reader.inputs[2] is output or _is_zero(operands(reader)[2]))
    ]


def _is_zero(value: ir.Value) -> bool:
    known = evaluate(value)
    return known is not None and known.ndim == 0 and not known


def _switch(op: Rewriter, graph: ir.Graph, mode: ir.Value | None) -> ir.Value:
    """Returns a Dropout's new mode. An input stays, a constant gives way to the flag, and any other needs both."""
    if mode is not None and (mode in graph.inputs or _flag_of(mode) is _find_flag(graph)):
        return mode
    flag = _find_flag(graph) or _add_flag(graph, op.names)
    return flag if mode is None or evaluate(mode) is not None else op.And(mode, flag)


def _flag_of(mode: ir.Value) -> ir.Value:
    both = produced_by(mode, "And")
    return mode if both is None else operands(both)[1]


def _find_flag(graph: ir.Graph) -> ir.Value | None:
    flags = (value for value in graph.inputs if value.dtype == _BOOL and rank_of(value) == 0)
    return next((flag for flag in flags if str(flag.name).rstrip("_0123456789") == TRAINING_MODE), None)


def _add_flag(graph: ir.Graph, names: Names) -> ir.Value:
    """Adds the input that turns dropout on. It has another name only if an input or output has the usual one."""
    if any(value.name == TRAINING_MODE for value in (*graph.inputs, *graph.outputs)):
        return add_input(graph, names.new(TRAINING_MODE), _BOOL, [])
    for value in list(all_values(graph)):
        if value.name == TRAINING_MODE:
            value.name = names.new(f"former_{TRAINING_MODE}")
    return add_input(graph, TRAINING_MODE, _BOOL, [])


def _default_to_false(graph: ir.Graph, mode: ir.Value) -> bool:
    """Makes false the flag's initializer, which is its default. Returns whether that is a change."""
    flag = _flag_of(mode)
    if flag.const_value is not None and not flag.const_value.numpy().any():
        return False
    flag.const_value = ir.tensor(np.zeros([1] * (rank_of(flag) or 0), bool), name=flag.name)
    graph.register_initializer(flag)
    return True
