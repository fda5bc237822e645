"""The builder's names and inference, and the walks, on small graphs made by hand."""

import dataclasses

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ort_trainer._compile.step import compile_step
from ort_trainer._graph import add_input, new_model, passes, traits
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.dataflow import decided_by, downstream, upstream
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.guards import ShapeGuards
from ort_trainer._graph.names import all_values, prepare_to_move
from ort_trainer._graph.ports import Port, Role
from ort_trainer._graph.target import Recompute, Target

FLOAT = ir.DataType.FLOAT


def started(*dims):
    model = new_model()
    x = add_input(model.graph, Port(Role.BATCH, 0).name, FLOAT, dims)
    return model, Builder(model.graph), x


def recurrent_model():
    """Its backward pass has a subgraph, and it holds the builder's own names for values, constants and sizes."""
    model, op, x = started(5, "n", 3)
    shapes = {"w": [1, 4, 3], "r": [1, 4, 4], "b": [1, 8], "head": [4, 2]}
    w, r, b, head = (add_input(model.graph, Port(Role.STATE, name).name, FLOAT, dims) for name, dims in shapes.items())
    hidden = op.RNN(x, w, r, b, None, op.zeros([1, op.dims(x)[1], 4], FLOAT), hidden_size=4)
    rows = op.Gelu(op.Reshape(hidden, [-1, 4]))
    op.dims(rows)
    op.output(Port(Role.OUTPUT, 0).name, op.ReduceSum(op.Mul(op.MatMul(rows, head), 0.5), keepdims=0))
    weights = frozenset(shapes)
    guards = ShapeGuards(shapes=((5, "n", 3),), example=((5, 2, 3),), dims={"n": "n"})
    return ForwardGraph(model, guards, output_count=1, loss_index=0, trainable=weights, parameters=weights)


@pytest.mark.parametrize("target", [Target(), Target(cuda=True), Target(recompute=Recompute(gelu=True))])
def test_a_forward_graph_always_compiles_to_the_same_bytes(target):
    forward = recurrent_model()
    clone = dataclasses.replace(forward, source=forward.model.clone())
    copies = [forward, forward, clone, ForwardGraph.from_bytes(forward.to_bytes()), recurrent_model()]
    first, *others = (ir.to_proto(compile_step(copy, target).model) for copy in copies)
    assert {proto.SerializeToString() for proto in others} == {first.SerializeToString()}
    assert "Scan" in {node.op_type for node in first.graph.node}
    onnx.checker.check_model(first)  # it refuses a name that a graph or its subgraph gives twice


def test_a_builder_passes_over_the_names_that_a_graph_has():
    model, op, x = started(None)
    op.output("y", op.Neg(op.Mul(x, 2.0)))
    graph = model.clone().graph
    first, second = Builder(graph), Builder(graph)
    other = add_input(graph, "other", FLOAT, [None])
    assert first.dims(other) != first.dims(graph.inputs[0])
    for builder in (first, second, first.subgraph("body")):
        builder.Neg(builder.Mul(other, 2.0))
    names = [value.name for value in (*all_values(graph), *all_values(builder.graph))]
    assert len(set(names)) == len(names)
    assert len({node.name for node in graph}) == len(graph)


def test_two_graphs_share_no_node_name_or_made_up_size_after_a_move():
    (source, source_op, x), (target, target_op, y) = started(None, "n"), started(None, "n")
    moved, staying = source_op.Neg(x), target_op.Neg(y)
    assert moved.shape == staying.shape
    prepare_to_move(source.graph, target.graph, "loss_fn/")
    assert moved.producer().name != staying.producer().name
    assert moved.shape == x.shape
    assert moved.shape[0] != staying.shape[0]
    assert moved.shape[1] == staying.shape[1]


def test_nodes_that_differ_in_a_constant_or_an_attribute_get_their_own_shapes():
    _, op, x = started(2, 3)
    results = [op.Reshape(x, [3, 2]), op.Reshape(x, [1, 6]), op.Flatten(x, axis=0), op.Flatten(x, axis=2)]
    assert [result.shape.numpy() for result in results] == [(3, 2), (1, 6), (1, 6), (6, 1)]


def test_changing_one_result_leaves_an_equal_node_alone():
    _, op, x = started(2, 3)
    changed = op.Neg(x)
    changed.dtype = ir.DataType.DOUBLE
    changed.shape[0] = 7
    later = op.Neg(x)
    assert (later.dtype, later.shape.numpy()) == (FLOAT, (2, 3))


def test_a_walk_stops_at_operators_and_at_values():
    model, op, x = started("n")
    size = op.Shape(x)
    doubled = op.Add(x, x)
    result = op.Reshape(doubled, size)
    assert downstream(model.graph, [x]) == {x, size, doubled, result}
    assert downstream(model.graph, [x], stop_at=traits.SIZE_READERS) == {x, doubled, result}
    assert upstream([result], stop_at={"Shape", "Add"}) == {result, size, doubled}
    assert upstream([result], only=lambda value: value.dtype == FLOAT) == {result, doubled, x}


def test_a_node_reads_what_its_subgraphs_read():
    model, op, x = started("n")
    branch = op.subgraph("branch")
    branch.graph.outputs.append(branch.Neg(x))
    choice = ir.node("If", [op.constant(np.True_, ir.DataType.BOOL)], {"then_branch": branch.graph})
    model.graph.append(choice)
    assert x in upstream(choice.outputs)
    assert x not in upstream(choice.outputs, subgraphs=False)
    assert choice.outputs[0] in downstream(model.graph, [x])


def test_elements_decide_a_shape_only_through_an_input_that_sizes():
    model, op, x = started("n")
    reshaped = op.Reshape(x, op.Shape(x))
    found = op.NonZero(x)
    count = op.Shape(found)
    assert decided_by(model.graph, [x]) == ({x, reshaped, found, count}, {found, count})


def test_pruning_does_what_onnx_irs_pass_does():
    model, op, x = started(5, "n", 3)
    weights = [op.constant(np.ones(shape), FLOAT) for shape in ([1, 16, 3], [1, 16, 4])]
    hidden = op.node("LSTM", [x, *weights, None, None], {"hidden_size": 4}, outputs=3)[1]
    op.Mul(op.Neg(hidden), 7.0)
    first, _ = op.node("Split", [hidden], {"axis": 2, "num_outputs": 2}, outputs=2)
    branches = {name: op.subgraph(name) for name in ("then_branch", "else_branch")}
    for branch in branches.values():
        branch.Exp(op.Sin(first))
        branch.graph.outputs.append(branch.Abs(first))
    graphs = {name: branch.graph for name, branch in branches.items()}
    op.output("result", op.node("If", [op.constant(True, ir.DataType.BOOL)], graphs)[0])
    expected = model.clone()
    RemoveUnusedNodesPass()(expected)
    passes.prune(model)
    assert [node.op_type for node in model.graph.all_nodes()] == ["LSTM", "Split", "If", "Abs", "Abs"]
    assert ir.to_proto(model) == ir.to_proto(expected)
