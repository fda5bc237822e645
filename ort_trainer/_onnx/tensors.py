"""Tells a file's weights from its running statistics and constants."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ort_trainer._base.errors import ConfigError
from ort_trainer._base.validation import warn
from ort_trainer._deploy.portable import TRAINABLE
from ort_trainer._graph import is_floating, is_used, operands, produced_by
from ort_trainer._onnx.tables import known_tables, likely_tables
from ort_trainer._onnx.torch_notes import declared_tensors

# The operands that are floating, but say how to compute.
_SETTINGS = {"Resize": (1, 2), "OneHot": (1, 2), "Range": (0, 1, 2), "Dropout": (1,), "Clip": (1, 2), "Pad": (2,)}
_SETTINGS |= {"SoftmaxCrossEntropyLoss": (2,), "NegativeLogLikelihoodLoss": (2,)}
# Where a tensor of one element stands for a scalar.
_SCALAR_PLACES = {"Pow": (1,), "Div": (1,), "Max": (0, 1), "Min": (0, 1), "Where": (1, 2)}
_GENERATED_NAME = re.compile(r"(val_|onnx::\w+_)?\d+|.*const.*", re.IGNORECASE)
_STATISTICS = {3: "running_mean", 4: "running_var"}
# Masks are filled with infinity, or with the lowest finite number.
_MASK_FILL = 1e30
# Larger integer tables are bound like weights, so that no graph has to hold them.
_MAX_CONSTANT_BYTES = 1 << 20


@dataclass
class Roles:
    """Of the initializers."""

    weights: list[ir.Value]
    statistics: list[ir.Value]
    fixed: list[ir.Value]  # saved with the state, and never changed by a step
    constants: list[ir.Value]  # part of the graph
    # Of the weights. Checkpoints have always held these among them, so tables are weights that are frozen.
    tables: set[ir.Value] = field(default_factory=set)
    likely_tables: list[str] = field(default_factory=list)


def assign_roles(model: ir.Model) -> Roles:
    """Changes the model so that each tensor with a state of its own is one initializer of the main graph."""
    graph = model.graph
    common.LiftSubgraphInitializersToMainGraphPass()(model)
    listed = _listed_weights(model)
    if listed is None:
        if not any(map(_may_train, graph.initializers.values())):
            _lift_constants(graph, filter(_may_train, _constant_results(graph)))
        if model.producer_name == "pytorch":
            _undo_merging(graph)
    tables = known_tables(graph, list(filter(_may_train, graph.initializers.values())))
    _separate_statistics(graph)
    roles = Roles([], [], [], [])
    for value in graph.initializers.values():
        if value.is_graph_input():
            continue
        if _is_statistic(value):
            roles.statistics.append(value)
        elif _may_train(value) if listed is None else value.name in listed and is_floating(value):
            roles.weights.append(value)
        else:
            is_table = _tensor(value).nbytes > _MAX_CONSTANT_BYTES and _tensor(value).dtype.numpy().kind in "biuf"
            (roles.fixed if is_table or _may_train(value) else roles.constants).append(value)
    if listed is None:
        roles.tables = tables
        roles.likely_tables = likely_tables(graph, roles.weights)
        if model.producer_name == "pytorch":
            _mention_merged([value for value in roles.weights if value not in tables])
            _mention_scalars(graph, roles.constants)
    return roles


def has_generated_name(name: str) -> bool:
    return _GENERATED_NAME.fullmatch(name) is not None


def _listed_weights(model: ir.Model) -> list[str] | None:
    if (note := model.metadata_props.get(TRAINABLE)) is None:
        return None
    try:
        return [str(name) for name in json.loads(note)]
    except (ValueError, TypeError):
        raise ConfigError(f"The model's metadata {TRAINABLE!r} is not a JSON list of names. Remove it.") from None


def _tensor(value: ir.Value) -> ir.TensorProtocol:
    tensor = ir.convenience.get_const_tensor(value)
    assert tensor is not None
    return tensor


def _readers(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """Looks through copies and casts."""
    for node, index in value.uses():
        if node.op_type in ("Identity", "Cast"):
            yield from _readers(node.outputs[0])
        else:
            yield node, index


def _may_train(value: ir.Value) -> bool:
    tensor = _tensor(value)
    if not tensor.dtype.is_floating_point() or not tensor.shape.rank() or not tensor.size:
        return False
    readers = list(_readers(value))
    if any(index in _SETTINGS.get(node.op_type, ()) for node, index in readers):
        return False
    if tensor.size == 1 and readers and all(_reads_scalar(*reader, str(value.name)) for reader in readers):
        return False
    return not float(tensor.numpy().min()) <= -_MASK_FILL


def _reads_scalar(node: ir.Node, index: int, name: str) -> bool:
    if node.op_type == "Mul":  # as by the scale of attention. A learned factor has a name
        return has_generated_name(name)
    is_epsilon = node.op_type == "Add" and any(after.op_type == "Sqrt" for after in node.successors())
    return is_epsilon or index in _SCALAR_PLACES.get(node.op_type, ())


def _is_statistic(value: ir.Value) -> bool:
    return any(node.op_type == "BatchNormalization" and index in _STATISTICS for node, index in value.uses())


def _constant_results(graph: ir.Graph) -> list[ir.Value]:
    return [node.outputs[0] for node in graph.all_nodes() if node.op_type == "Constant" and not node.domain]


def _lift_constants(graph: ir.Graph, values: Iterable[ir.Value]) -> None:
    for value in list(values):
        _into_initializer(graph, value, _tensor(value))


def _into_initializer(graph: ir.Graph, value: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Puts an initializer of the same name in the place of the value's node."""
    node = value.producer()
    assert node is not None and node.graph is not None
    if not value.is_graph_output():
        value.replace_all_uses_with(_add_initializer(graph, str(value.name), tensor))
        node.graph.remove(node, safe=True)


def _add_initializer(graph: ir.Graph, name: str, tensor: ir.TensorProtocol) -> ir.Value:
    value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=ir.tensor(tensor.numpy(), name=name))
    graph.register_initializer(value)
    return value


def _undo_merging(graph: ir.Graph) -> None:
    """PyTorch's older exporter stores equal parameters once, and names each of the others by an Identity."""
    for node in list(graph):
        source = operands(node, 1)[0]
        is_stand_in = node.op_type == "Identity" and re.fullmatch(r"Identity_\d+", node.name or "")
        if is_stand_in and source.is_initializer() and not source.is_graph_input():
            _into_initializer(graph, node.outputs[0], _tensor(source))


def _mention_merged(weights: list[ir.Value]) -> None:
    """The newer exporter merges them without a trace."""
    shared = [value for value in weights if len(value.uses()) > 1]
    if names := [value.name for value in shared if _tensor(value).size > 1 and not np.ptp(_tensor(value).numpy())]:
        warn(
            f"Several nodes read each of {names}, whose elements are all equal. If the exporter has merged equal "
            "weights of different layers, those now train as one: export again with optimize=False."
        )


def _mention_scalars(graph: ir.Graph, constants: list[ir.Value]) -> None:
    """A scalar that has kept its name from a module, such as a temperature, was a parameter or a buffer there."""
    parameters = declared_tensors(graph, "PARAMETER")
    names = [str(value.name) for value in constants if is_floating(value) and _tensor(value).size == 1]
    if names := [name for name in names if (name in parameters if parameters else not has_generated_name(name))]:
        warn(
            f"The scalars {names} stay constant, though they seem to be parameters. To train them, list the names of "
            f"all weights in the model's metadata {TRAINABLE!r}, as JSON."
        )


def _separate_statistics(graph: ir.Graph) -> None:
    """A statistic changes in training, so nothing else may read it that only happened to have the same values."""
    norms = [node for node in graph.all_nodes() if node.op_type == "BatchNormalization"]
    places = [(node, index) for node in norms for index in _STATISTICS]
    for node, index in places:
        if produced_by(node.inputs[index], "Constant"):
            _lift_constants(graph, [operands(node)[index]])
    for node, index in places:
        source = value = operands(node)[index]
        while copy := produced_by(source, "Identity"):
            source = operands(copy)[0]
        is_own = all(other.inputs[1:] == node.inputs[1:] and at == index for other, at in source.uses())
        if source.is_initializer() and not (source is value and is_own):
            name = f"{node.name or node.outputs[0].name}.{_STATISTICS[index]}"
            node.replace_input_with(index, _add_initializer(graph, name, _tensor(source)))
            if not is_used(source):
                del graph.initializers[str(source.name)]
