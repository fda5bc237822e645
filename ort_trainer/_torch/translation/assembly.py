"""Builds a trace's graph from copies of the templates."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from ort_trainer._graph import DOMAIN, IN_CHECKPOINT, ORIGIN, dataflow, new_model, passes, traits
from ort_trainer._graph.marks import Mark, add_mark
from ort_trainer._torch.tracing.trace import Trace
from ort_trainer._torch.tracing.values import Origin, Value
from ort_trainer._torch.translation import catalog
from ort_trainer._torch.translation.catalog import Template

_SEEDED = ("Dropout", "DropoutBits")


def translate(trace: Trace, input_names: Sequence[str], output_names: Sequence[str]) -> ir.Model:
    """Raises UnsupportedModelError if an operator has no translation."""
    assembly = _Assembly(trace)
    for value, name in zip(trace.inputs, input_names, strict=True):
        assembly.add_input(value, name)
    for call, template in zip(trace.calls, catalog.templates_for(trace), strict=True):
        assembly.add(template, catalog.variable_operands(call), call.results, call.origin)
    for value, name in zip(trace.outputs, output_names, strict=True):
        assembly.add_output(value, name)
    if assembly.has_subgraphs:
        common.NameFixPass()(assembly.model)
    passes.prune(assembly.model)
    return assembly.model


class _Assembly:
    """Shares equal constants and computations as it goes."""

    def __init__(self, trace: Trace) -> None:
        self.model = new_model()
        self.has_subgraphs = False
        self._trace = trace
        self._graph = self.model.graph
        self._values: dict[Value, ir.Value] = {}
        self._constants: dict[Hashable, ir.Value] = {}
        self._template_constants: dict[ir.Value, ir.Value] = {}
        self._operations: dict[ir.Node, Hashable] = {}
        self._nodes: dict[Hashable, ir.Node] = {}
        self._numbers = itertools.count()

    def add_input(self, value: Value, name: str) -> None:
        kind, shape = catalog.onnx_type(self._trace, value)
        self._values[value] = ir.Value(name=name, type=kind, shape=shape)
        self._graph.inputs.append(self._values[value])

    def add_output(self, value: Value, name: str) -> None:
        output = self._value_of(value)
        if output.producer() is None or output.is_graph_output():
            copy = ir.node("Identity", [output], graph=self._graph).outputs[0]
            copy.type, copy.shape = catalog.onnx_type(self._trace, value)
            output = copy
        output.name = name
        self._graph.outputs.append(output)

    def add(self, template: Template, operands: Sequence[Value], results: Sequence[Value], origin: Origin) -> None:
        copies: dict[Any, Any] = {None: None, **dict(zip(template.inputs, map(self._value_of, operands), strict=True))}

        def copy_of(value: ir.Value | None) -> Any:
            return copies[value] if value in copies else self._copy_of_constant(value)

        for node in template.nodes:
            inputs = list(map(copy_of, node.inputs))
            if node not in self._operations:
                self._operations[node] = _operation(node)
            key = self._operations[node], *inputs
            if key[0] is None or key not in self._nodes:
                self._nodes[key] = self._copy(node, inputs, copies, origin)
            copies.update(zip(node.outputs, self._nodes[key].outputs, strict=True))
        self._values.update(zip(results, map(copy_of, template.outputs), strict=True))

    def _copy(self, node: ir.Node, inputs: Sequence[Any], copies: dict[Any, Any], origin: Origin) -> ir.Node:
        name = f"{node.op_type}_{next(self._numbers)}"
        attributes = [self._copy_of_attribute(attribute, copies) for attribute in node.attributes.values()]
        if node.op_type in _SEEDED:  # the seed is never used. It keeps two sites with one input from being merged
            attributes.append(ir.AttrInt64("seed", next(self._numbers)))
        outputs = [_typed_like(value, f"{name}_{index}") for index, value in enumerate(node.outputs)]
        copy = ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=name, graph=self._graph)
        copy.metadata_props[ORIGIN] = origin.label + (origin.checkpoint and IN_CHECKPOINT + origin.checkpoint)
        if origin.is_in_loss_fn:
            add_mark(copy, Mark.IN_LOSS_FN)
        if origin.was_bfloat16 and node.op_type in traits.PRODUCTS:
            add_mark(copy, Mark.IN_BFLOAT16)
        if node.domain == DOMAIN:
            self._graph.opset_imports[DOMAIN] = 1
        return copy

    def _copy_of_attribute(self, attribute: ir.Attr, copies: dict[Any, Any]) -> ir.Attr:
        if attribute.type != ir.AttributeType.GRAPH:
            return attribute
        self.has_subgraphs = True
        graph = attribute.as_graph().clone(allow_outer_scope_values=True)
        for node in graph.all_nodes():
            for index, value in enumerate(node.inputs):
                if value is not None and value in copies:
                    node.replace_input_with(index, copies[value])
                elif value is not None and value.is_initializer():
                    node.replace_input_with(index, self._copy_of_constant(value))
        return ir.AttrGraph(attribute.name, graph)

    def _value_of(self, value: Value) -> ir.Value:
        if value not in self._values:
            self._values[value] = self._constant(catalog.onnx_tensor(self._trace, value))
        return self._values[value]

    def _copy_of_constant(self, value: Any) -> ir.Value:
        if value not in self._template_constants:
            self._template_constants[value] = self._constant(value.const_value)
        return self._template_constants[value]

    def _constant(self, tensor: ir.TensorProtocol) -> ir.Value:
        key = tensor.dtype, tensor.shape.numpy(), tensor.tobytes()
        if key not in self._constants:
            name = f"constant_{next(self._numbers)}"
            named = ir.Tensor(tensor.numpy(), tensor.dtype, name=name)
            self._constants[key] = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=named)
            self._graph.register_initializer(self._constants[key])
        return self._constants[key]


def _typed_like(value: ir.Value, name: str) -> ir.Value:
    kind = ir.TensorType(value.type.dtype) if isinstance(value.type, ir.TensorType) else value.type
    return ir.Value(name=name, type=kind, shape=None if value.shape is None else value.shape.copy())


def _operation(node: ir.Node) -> Hashable | None:
    """Returns a key that nodes share if they give equal outputs for equal inputs."""
    if node.op_type in traits.RANDOM or node.op_type in _SEEDED or dataflow.subgraphs_of(node):
        return None
    attributes = sorted(node.attributes.items())
    serialized = tuple(ir.serde.serialize_attribute(attribute).SerializeToString() for _, attribute in attributes)
    return node.domain, node.op_type, len(node.outputs), serialized
