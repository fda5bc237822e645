"""Translates one call of each kind, side by side in one model, and simplifies that."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript
import onnxscript.version_converter
import torch
from onnx_ir.passes import common

from ort_trainer._graph import DOMAIN, IR_VERSION, OPSET, dataflow, passes
from ort_trainer._torch import compat
from ort_trainer._torch.operators.decompositions import PREFER_DECOMPOSITION
from ort_trainer._torch.operators.emitting import new_value, op
from ort_trainer._torch.operators.stock import OTHER_OPERATIONS, has_translation, stock_translation
from ort_trainer._torch.operators.translations import TRANSLATIONS
from ort_trainer._torch.tracing.trace import Trace, contents_of
from ort_trainer._torch.tracing.values import Call, Number, Value, as_key
from ort_trainer._torch.translation.operands import onnx_dtype, prepare

# A translation is simplified with the constants up to this size in it, such as exponents, bounds and indices.
_MAX_INLINED_ELEMENTS = 16


@dataclass
class Template:
    inputs: list[ir.Value] = field(default_factory=list)  # for the call's `variable_operands`
    nodes: list[ir.Node] = field(default_factory=list)
    outputs: list[ir.Value] = field(default_factory=list)


def variable_operands(call: Call) -> list[Value]:
    return [operand for operand in call.operands() if isinstance(operand, Value) and not _is_inlined(operand)]


def _is_inlined(value: Value) -> bool:
    return value.constant is not None and value.constant.numel() <= _MAX_INLINED_ELEMENTS


def onnx_type(trace: Trace, value: Value) -> tuple[ir.TensorType, ir.Shape]:
    dtype, dims = value.type.dtype, trace.dims[value.type]
    if dtype.is_complex:  # its last axis holds the real and the imaginary part
        dtype, dims = dtype.to_real(), (*dims, 2)
    return ir.TensorType(onnx_dtype(dtype)), ir.Shape(dims)


def onnx_tensor(trace: Trace, value: Value) -> ir.TensorProtocol:
    assert value.constant is not None
    kind, shape = onnx_type(trace, value)
    return ir.Tensor(np.frombuffer(contents_of(value.constant), kind.dtype.numpy()).reshape(shape.numpy()), kind.dtype)


def templates_for(trace: Trace) -> list[Template]:
    """Returns a template for each call. Calls of one kind share it."""
    _require_translations(trace.calls)
    kinds = [_kind_of(trace, call) for call in trace.calls]
    examples = dict(zip(kinds, trace.calls, strict=True))
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 18, DOMAIN: 1}, name="catalog")
    model = ir.Model(graph, ir_version=IR_VERSION)
    templates = {kind: _translate(trace, call, model) for kind, call in examples.items()}
    _simplify(model)
    outputs = iter(graph.outputs)
    positions = {node: position for position, node in enumerate(graph)}
    for kind, template in templates.items():
        template.outputs = [_before_copies(next(outputs)) for _ in examples[kind].results]
        nodes = dataflow.producers(dataflow.upstream(template.outputs))
        template.nodes = sorted(nodes & positions.keys(), key=positions.__getitem__)
    return [templates[kind] for kind in kinds]


def _kind_of(trace: Trace, call: Call) -> Hashable:
    def describe(value: Any) -> Hashable:
        if not isinstance(value, Value):
            return repr(value)
        contents = contents_of(value.constant) if value.constant is not None and _is_inlined(value) else None
        return isinstance(value, Number), value.type.dtype, trace.dims[value.type], contents

    return call.target, as_key((call.args, call.kwargs, call.results), describe)


def _require_translations(calls: Sequence[Call]) -> None:
    missing = [call for call in calls if not _is_translated(call.target)]
    if missing and all(isinstance(call.target, str) for call in missing):
        # Not a refusal: a trace with fixed sizes leaves that arithmetic to Python.
        raise NotImplementedError(f"{missing[0].target} has no ONNX translation")
    passes.refuse(
        (f"{call.origin.label}: {call.target} has no ONNX translation." for call in missing),
        OTHER_OPERATIONS,
    )


def _is_translated(target: Any) -> bool:
    if target in TRANSLATIONS or isinstance(target, str):
        return target in TRANSLATIONS
    return target not in PREFER_DECOMPOSITION and has_translation(target)


def _translate(trace: Trace, call: Call, model: ir.Model) -> Template:
    """Adds the call's translation to the model, with inputs and outputs of its own."""
    template = Template()

    def given(operand: Value) -> ir.Value:
        value = op.Constant(value=onnx_tensor(trace, operand)) if _is_inlined(operand) else new_value()
        value.type, value.shape = onnx_type(trace, operand)
        if not _is_inlined(operand):
            template.inputs.append(value)
        return value

    recorder = compat.onnx_exporter().Recorder(onnxscript.opset18, {})
    with onnxscript.evaluator.default_as(recorder):
        target, args, kwargs = prepare(call, given)
        translation = TRANSLATIONS.get(target) or stock_translation(target)
        results = _as_list(translation(*args, **kwargs), call)
        outputs = [_as_output(trace, *pair) for pair in zip(results, call.results, strict=False)]
    model.graph.inputs.extend(template.inputs)
    model.graph.extend(recorder.nodes)
    model.graph.outputs.extend(outputs)
    _add_functions(model, recorder.functions)
    return template


def _as_list(results: Any, call: Call) -> Sequence[Any]:
    if isinstance(results, Sequence):
        return results
    returns_list = not isinstance(call.target, str) and "List" in str(compat.schema_of(call.target).returns[0].type)
    return [op.SequenceAt(results, index) for index in range(len(call.results))] if returns_list else [results]


def _as_output(trace: Trace, result: Any, traced: Value) -> ir.Value:
    """Gives a result the type that the trace has for it."""
    kind, shape = onnx_type(trace, traced)
    # PyTorch's `any` and `all` keep uint8.
    if isinstance(traced, Number) or traced.type.dtype == torch.uint8 or result.dtype not in (None, kind.dtype):
        result = op.Cast(result, to=kind.dtype)
    if result.producer() is not None:
        result.type, result.shape = kind, shape
    output: ir.Value = op.Identity(result)
    output.type, output.shape = onnx_type(trace, traced)
    return output


def _add_functions(model: ir.Model, functions: Mapping[Any, Any]) -> None:
    for identifier, function in functions.items():
        if identifier not in model.functions:
            model.functions[identifier] = ir.serde.deserialize_function(function.to_function_proto())
            model.opset_imports.setdefault(identifier[0], 1)


def _simplify(model: ir.Model) -> None:
    common.NameFixPass()(model)
    onnxscript.version_converter.convert_version(model, OPSET)
    passes.fold_constants(model)


def _before_copies(value: ir.Value) -> ir.Value:
    """Returns the value that an output is a copy of, with the output's type."""
    source = value
    while (node := source.producer()) is not None and node.op_type == "Identity":
        source = node.inputs[0]  # type: ignore[assignment]
    if source.producer() is not None:
        source.type, source.shape = value.type, value.shape
    return source
