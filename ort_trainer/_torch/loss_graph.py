"""A loss_fn on top of a file. It is exported from PyTorch alone, as a function of the file's outputs and the label."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
from torch import Tensor, nn

from ort_trainer._base.nesting import Container
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.names import prepare_to_move
from ort_trainer._onnx.file import STATE, mark_as_state
from ort_trainer._onnx.outputs import Outputs
from ort_trainer._torch.capture.eager_run import run_eagerly
from ort_trainer._torch.capture.functional_model import Call, FunctionalModel, PythonState
from ort_trainer._torch.capture.module_state import ModuleState
from ort_trainer._torch.compat import own_buffers, own_parameters


class OnnxOutputs(nn.Module):
    """Stands in for the file: returns its arguments, or else its parameters."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = names

    def forward(self, *given: Tensor) -> Tensor | Outputs:
        values: Any = given or tuple(own_parameters(self).values())
        return (
            values[0] if len(values) == 1 else Outputs(values, {name: index for index, name in enumerate(self.names)})
        )


@dataclass
class LossGraph:
    loss_fn: Callable[[Any, Any], Tensor]
    outputs: list[str]  # those of the file that it takes
    label: Call  # the label alone, as a call without arguments

    def functional(self, examples: Sequence[Tensor], file: FunctionalModel) -> FunctionalModel:
        """`examples` are the outputs, then the label's tensors. Raises InputError if PyTorch cannot run them."""
        assert isinstance(self.label.layout, Container)
        _, keywords, label = self.label.layout.children
        layout = self.label.layout._replace(
            children=(Container(tuple, None, (None,) * len(self.outputs)), keywords, label)
        )
        return self._run_eagerly(
            OnnxOutputs(self.outputs), Call(layout, (*self.outputs, *self.label.names)), examples, file
        )

    def functional_to_check(self, examples: Sequence[Tensor], file: FunctionalModel) -> FunctionalModel:
        """Has the outputs for weights, so that a check against PyTorch covers their gradients."""
        model = OnnxOutputs(self.outputs)
        for name, example in zip(self.outputs, examples, strict=False):
            own_parameters(model)[name] = nn.Parameter(example.detach(), requires_grad=example.is_floating_point())
        trainable = file.trainable | {name for name, weight in model.named_parameters() if weight.requires_grad}
        file = replace(file, trainable=trainable, python=PythonState())
        return self._run_eagerly(model, self.label, examples[len(self.outputs) :], file)

    def _run_eagerly(
        self, model: nn.Module, call: Call, inputs: Sequence[Tensor], file: FunctionalModel
    ) -> FunctionalModel:
        module_state, own = ModuleState(model, self.loss_fn), {*own_parameters(file.model), *own_buffers(file.model)}
        state = {name: tensor for name, tensor in file.state.items() if name not in own} | module_state.tensors
        state = {name: tensor for name, tensor in state.items() if not name.startswith("outside.")}
        trainable = file.trainable.intersection(state)
        functional = FunctionalModel(model, self.loss_fn, None, module_state, call, file.training, state, trainable)
        return run_eagerly(replace(functional, python=PythonState(file.python.varying)), inputs)


def attach(graph: ir.Graph, head: ForwardGraph, outputs: Sequence[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
    """Moves the head into the file's graph, its inputs and written buffers too. Returns the loss and the label."""
    source, known = head.model.graph, {value.name: value for value in graph.inputs}
    prepare_to_move(source, graph, "loss_fn/")
    inputs, (loss, *results), nodes = list(source.inputs), list(source.outputs), list(source)
    source.inputs.clear()
    source.outputs.clear()
    source.remove(nodes)
    arguments = [value for value in inputs if str(value.name).startswith("input/")]
    for argument, output in zip(arguments, outputs, strict=False):
        # Each side keeps its own names for sizes.
        seam = ir.Value(name=f"loss_fn/{argument.name}", type=argument.type, shape=argument.shape)
        graph.append(ir.node("Identity", [output], outputs=[seam]))
        argument.replace_all_uses_with(seam)
    for value in inputs:
        if value.name in known and value not in arguments:
            value.replace_all_uses_with(known[value.name])
        elif value in arguments[len(outputs) :]:
            graph.inputs.append(value)
        elif str(value.name).startswith(STATE) and value.uses():
            mark_as_state(value, str(value.name).removeprefix(STATE))
            graph.inputs.append(value)
    _move_constants(source.initializers, graph)
    for value in (value for node in nodes for value in node.outputs):
        value.name = value.name if not value.name or value.name.startswith("next/") else f"loss_fn/{value.name}"
    graph.extend(nodes)
    graph.outputs.extend(value for value in results if str(value.name).startswith("next/"))
    graph.opset_imports.update(source.opset_imports)
    return loss, arguments[len(outputs) :]


def _move_constants(initializers: Mapping[str, ir.Value], graph: ir.Graph) -> None:
    """As nodes, so that in a saved file none is taken for a weight."""
    for name, value in initializers.items():
        result = ir.Value(name=f"loss_fn/{name}", type=value.type, shape=value.shape)
        graph.append(ir.node("Constant", [], {"value": value.const_value}, outputs=[result]))
        value.replace_all_uses_with(result)
