"""Our kernels against their standard-operator forms, on awkward sizes, and on inputs that they must refuse."""

import logging

import numpy as np
import onnx_ir as ir
import pytest
import torch

from ort_trainer import DeviceError, ORTTrainer, _native, optim
from ort_trainer._graph import DOMAIN, add_input, new_model
from ort_trainer._graph.builder import Builder
from ort_trainer._lowering import lower
from ort_trainer._lowering.native import kernel
from ort_trainer._runtime.session import Session, SessionSettings
from ort_trainer._trainer import devices
from tests.support import classification_batches, mlp

pytestmark = pytest.mark.parametrize("native", ["native"], indirect=True)


def run(emit, arrays, native, threads=2):
    model = new_model()
    inputs = [add_input(model.graph, f"x{i}", ir.DataType.from_numpy(a.dtype), a.shape) for i, a in enumerate(arrays)]
    op = Builder(model.graph)
    for index, result in enumerate(emit(op, inputs)):
        op.output(f"y{index}", result)
    lower(model, native=native)
    session = Session(model, SessionSettings(threads, native))
    for value, array in zip(inputs, arrays, strict=True):
        session.bind_input(value.name, array.ctypes.data, array.shape)
    for value in model.graph.outputs:
        session.request_output(value.name)
    session.run()
    return session.requested_outputs(len(model.graph.outputs))


def node(op_type, *shapes, domain=DOMAIN, **attributes):
    def emit(op, inputs):
        results = op.node(op_type, inputs, attributes, outputs=len(shapes), domain=domain)
        return [op.typed_as(y, ir.val("", ir.DataType.FLOAT, shape)) for y, shape in zip(results, shapes, strict=True)]

    return emit


def cases(rows, width):
    random, shape = np.random.default_rng(rows + width), (rows, width)
    grad, x, scale = (random.standard_normal(size, np.float32) for size in (shape, shape, width))
    column, labels = random.random((rows, 1), np.float32), random.integers(-1, width, rows)
    loss = {"ignore_index": -1, "reduction": "none"}
    yield node("ReluGrad", shape), [grad, x.clip(0)]
    yield node("GeluGrad", shape, approximate="none"), [grad, 4 * x]
    yield node("GeluGrad", shape, approximate="tanh"), [grad, 4 * x]
    yield node("Drop", shape, threshold=9000, scale=1.5), [x, random.integers(1 << 16, size=shape, dtype=np.uint16)]
    yield node("SoftmaxGrad", shape, axis=-1), [grad, np.abs(x) / width]
    yield node("LayerNormGrad", shape, [width], [width], axis=1), [grad, x, scale, column, column + 1]
    planes, vector = (rows, width, 3), [width]
    images = random.standard_normal((2, *planes), np.float32)
    if rows:  # an empty batch has no statistics
        yield node("BatchNormTraining", planes, vector, vector, epsilon=0.1), [images[0] + 2, scale, -scale]
        yield node("BatchNormGrad", planes, vector, vector, epsilon=0.1), [*images, scale, -scale, scale**2]
    for mask_shape in (planes, (rows, 1, 3), (width, 1), ()):
        mask = np.asarray(random.random(mask_shape) < 0.5)
        yield node("Mask", planes), [images[0], mask]
        yield node("Where", planes, domain=""), [mask, np.array(-7, np.float32), images[0]]
    yield node("SquaredNorm", []), [grad, scale, x]
    yield node("SoftmaxCrossEntropyLoss", [rows], domain="", **loss), [30 * x, labels]
    yield node("CrossEntropyGrad", shape, **loss), [30 * x, labels, column[:, 0].copy()]


@pytest.mark.parametrize(("rows", "width"), [(0, 3), (1, 1), (3, 15), (2, 16), (77, 1031), (2, 40001), (40001, 2)])
def test_kernels_equal_their_standard_forms_on_any_number_of_threads(rows, width, native):
    for emit, arrays in cases(rows, width):
        ours = run(emit, arrays, native=True)
        np.testing.assert_equal(run(emit, arrays, native=True, threads=1), ours)
        for actual, expected in zip(ours, run(emit, arrays, native=False), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5 * np.abs(expected).max(initial=1))


def zeros(*shape):
    return np.zeros(shape, np.float32)


ONE = np.ones(1, np.int64)


@pytest.mark.parametrize(
    ("name", "arrays", "message"),
    [
        ("ReluGrad", [zeros(3)], "number of inputs"),
        ("ReluGrad", [zeros(3), zeros(4)], "shapes"),
        ("ReluGrad", [zeros(1), ONE], "type"),
        ("ReluGrad", [zeros(*[1] * 17)] * 2, "axes"),
        ("SoftmaxGrad", [zeros(), zeros()], "shapes"),
        ("LayerNormGrad", [zeros(2, 3), zeros(2, 3), zeros(4), zeros(2), zeros(2)], "shapes"),
        ("CrossEntropy", [zeros(1, 2), 2 * ONE, ONE, ONE], "label is out of range"),
        ("CrossEntropyGrad", [zeros(1, 2), ONE, ONE, ONE, zeros(1), zeros()], "shapes"),
        ("AdamUpdate", [zeros(8), *[zeros(2)] * 4], "shapes"),
        ("AdamUpdate", [zeros(9), *[zeros(2)] * 3], "number of inputs"),
        ("BatchNormTraining", [zeros(2, 3, 4), zeros(3), zeros(2), zeros()], "shapes"),
        ("MaskedFill", [zeros(2, 3), np.ones(2, bool), zeros(), ONE], "shapes"),
        ("Accumulate", [zeros(2), zeros(3)], "shapes"),
    ],
)
def test_kernels_check_their_inputs(name, arrays, message, native):
    with pytest.raises(Exception, match=message):
        run(lambda op, inputs: kernel(op, name, inputs), arrays, native=True)


def test_without_the_library_it_trains_and_says_so_once(native, monkeypatch, caplog):
    monkeypatch.setattr(_native, "library_path", lambda: None)
    devices._mention_missing_kernels.cache_clear()
    with pytest.raises(DeviceError, match="C compiler"):
        ORTTrainer(mlp(), optim_config=optim.SGDConfig(), options={"utils": {"native_kernels": True}})
    with caplog.at_level(logging.WARNING):
        trainers = [ORTTrainer(mlp(), optim_config=optim.SGDConfig(), loss_fn="cross_entropy") for _ in range(2)]
    assert caplog.text.count("no native kernels") == 1
    assert torch.isfinite(trainers[0].train_step(*classification_batches(1)[0])[0])
