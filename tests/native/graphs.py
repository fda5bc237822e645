"""Runs small graphs on the native kernels and on standard operators."""

import math

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ort_trainer import _native
from ort_trainer._compile.lowering import lower
from ort_trainer._compile.lowering.native.leftovers import replace_leftovers
from ort_trainer._compile.step import compile_step
from ort_trainer._graph import add_input, new_model, passes
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.guards import ShapeGuards
from ort_trainer._graph.noise import NOISE_KEYS
from ort_trainer._graph.target import Target
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.device import CpuDevice
from ort_trainer._runtime.noise import draw, site_keys


def normal(*shape):
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape, np.float32)


def build(emit, arrays):
    model = new_model()
    kinds = [(ir.DataType.from_numpy(array.dtype), array.shape) for array in arrays]
    inputs = [add_input(model.graph, f"state/{index}", *kind) for index, kind in enumerate(kinds)]
    op = Builder(model.graph)
    for index, result in enumerate(emit(op, *inputs)):
        op.output(f"output/{index}", result)
    return model, {value.name: array for value, array in zip(inputs, arrays, strict=True)}


def run(model, feeds, *, native, threads=2):
    """Returns the outputs, and the names of the native kernels that ran."""
    model = model.clone()
    target = Target(threads=threads, native=native, exact_masks=True)
    lower(model, target)
    if native:
        replace_leftovers(model)
    passes.remove_unused_inputs(model)
    options = ort.SessionOptions()
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # so that a sanitizer sees each tensor's ends
    session = CpuDevice(target, options).open(model)
    for value in model.graph.inputs:
        session.bind_input(value.name, TensorRef.of_array(feeds[value.name]))
    for value in model.graph.outputs:
        session.request_output(value.name)
    session.run()
    kernels = [node.op_type for node in model.graph if node.domain == _native.DOMAIN]
    return [output.numpy() for output in session.requested_outputs(len(model.graph.outputs))], kernels


def assert_agrees(model, feeds, threads=(1, 2, 5), standard=None):
    """Returns the native kernels that ran. `standard` is the same model, if it was compiled for standard operators."""
    expected, _ = run(standard or model, feeds, native=False)
    for count in threads:
        ours, kernels = run(model, feeds, native=True, threads=count)
        for actual, wanted in zip(ours, expected, strict=True):
            np.testing.assert_allclose(
                actual, wanted, rtol=2e-5, atol=2e-5 * np.abs(wanted).max(initial=1), strict=True, equal_nan=False
            )
    np.testing.assert_equal(run(model, feeds, native=True, threads=threads[-1])[0], ours)
    return kernels


def assert_trains_alike(forward, arrays, fixed=()):
    """Compares a forward's result, and its gradients with respect to all floating arrays but the `fixed` ones."""

    def emit(op, *inputs):
        y = forward(op, *inputs)
        weights = op.constant(normal(*op.dims(y)) / math.sqrt(max(1, math.prod(op.dims(y)))), y.dtype)
        return op.ReduceSum(op.Mul(y, weights), keepdims=0), y

    model, feeds = build(emit, arrays)
    trained = [str(index) for index, x in enumerate(arrays) if x.dtype == np.float32 and index not in fixed]
    graph = ForwardGraph(model, ShapeGuards(), output_count=2, loss_index=0, trainable=frozenset(trained))
    step = compile_step(graph, Target(native=True), last_pass="differentiate")
    standard = compile_step(graph, Target(), last_pass="differentiate")
    sites = step.noise
    feeds[NOISE_KEYS] = site_keys((7, 1), [1] * len(sites)).copy()
    for site, key in zip(sites, feeds[NOISE_KEYS].tolist(), strict=True):
        feeds[site.name] = draw("bits", key, math.prod(site.dims)).reshape(site.dims)
    return assert_agrees(step.model, feeds, standard=standard.model)


def dropout(op, x, ratio=0.3):
    return op.Dropout(x, ratio, op.constant(True, ir.DataType.BOOL))
