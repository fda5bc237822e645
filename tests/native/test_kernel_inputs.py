"""The inputs that kernels must refuse, and training without the library."""

import logging

import numpy as np
import pytest
import torch

from ort_trainer import DeviceError, ORTTrainer, _native, optim
from ort_trainer._compile.lowering.native import kernel
from ort_trainer._torch import devices
from tests.native.graphs import build, run
from tests.support import classification_batches, mlp


def zeros(*shape):
    return np.zeros(shape, np.float32)


def whole(*values):
    return np.array(values, np.int64)


NONE, KEYS = zeros(0), np.zeros(1, np.uint64)
WINDOW = [1, 1, 3, *[1] * 6, *[0] * 6]
HEADS = zeros(1, 2, 3, 4)
ATTENTION = [0, 0, 0, -1, 0], [1, 1]


@pytest.mark.parametrize(
    ("name", "arrays", "ints", "floats", "message"),
    [
        ("GeluGrad", [zeros(3)], [0], [], "number of inputs"),
        ("GeluGrad", [zeros(3), zeros(4)], [0], [], "shapes"),
        ("GeluGrad", [zeros(1), whole(1)], [0], [], "type"),
        ("Gelu", [zeros(*[1] * 17)], [0], [], "axes"),
        ("Gelu", [zeros(3)], [], [], "settings"),
        ("Gelu", [zeros(3)], [0] * 99, [], "settings"),
        ("Finish", [zeros(3), zeros(2), NONE], [0], [], "shapes"),
        ("Drop", [zeros(3), KEYS, NONE, NONE], [0, 1, 5], [1], "settings"),
        ("SoftmaxGrad", [zeros(), zeros()], [], [], "shapes"),
        ("LayerNorm", [zeros(2, 3), zeros(2), NONE], [1], [1], "shapes"),
        ("LayerNormGrad", [zeros(2, 3), zeros(2, 3), zeros(4), zeros(2), zeros(2), NONE, NONE], [0], [], "shapes"),
        ("CrossEntropy", [zeros(1, 2), whole(2)], [1, 1], [], "label is out of range"),
        ("CrossEntropyGrad", [zeros(1, 2), whole(1), zeros(1), zeros()], [1, 1], [], "shapes"),
        ("AdamUpdate", [zeros(8), *[zeros(2)] * 4], [], [], "shapes"),
        ("AdamUpdate", [zeros(9), *[zeros(2)] * 3], [], [], "number of inputs"),
        ("LambUpdate", [zeros(12), *[zeros(2)] * 3, zeros(3)], [], [], "shapes"),
        ("Accumulate", [zeros(2), zeros(3)], [], [], "shapes"),
        ("BatchNormTraining", [zeros(2, 3, 4), zeros(3), zeros(2), NONE, NONE], [0], [1], "shapes"),
        ("MaskedFill", [zeros(2, 3), np.ones(2, bool), zeros()], [1], [], "shapes"),
        ("Product", [zeros(2, 3), zeros(4, 5), *[NONE] * 4], [0, 0, 0], [], "shapes"),
        ("Product", [zeros(2, 3), zeros(3, 5), NONE, zeros(3), NONE, NONE], [0, 0, 0], [], "shapes"),
        ("ColumnSums", [zeros(3)], [], [], "shapes"),
        ("Conv", [zeros(1, 2, 5), zeros(8, 3, 3), *[NONE] * 3], [0, 1, *WINDOW], [], "shapes"),
        ("Conv", [zeros(1, 2, 2), zeros(8, 2, 3), *[NONE] * 3], [0, 1, *WINDOW], [], "shapes"),
        ("Conv", [zeros(1, 2, 5), zeros(8, 2, 3), *[NONE] * 3], [0, 0, *WINDOW], [], "settings"),
        ("ConvInputGrad", [zeros(1, 8, 3), zeros(8, 2, 3), whole(2, 2, 5), *[NONE] * 3], [0, 1, *WINDOW], [], "shapes"),
        ("ConvWeightGrad", [zeros(2, 8, 3), zeros(1, 2, 5)], [1, *WINDOW], [], "shapes"),
        ("MaxPoolGrad", [zeros(1, 2, 3), zeros(1, 3, 5), zeros(1, 2, 3)], WINDOW, [], "shapes"),
        ("GatherGrad", [zeros(1, 2), whole(4), whole(4, 2)], [0], [], "index is out of range"),
        ("GatherGrad", [zeros(1, 2), whole(0), whole(4, 3)], [0], [], "shapes"),
        ("Attention", [HEADS, HEADS, zeros(1, 2, 4, 4), NONE, NONE, KEYS, NONE], *ATTENTION, "shapes"),
        ("Attention", [HEADS, HEADS, HEADS, zeros(2, 3), NONE, KEYS, NONE], *ATTENTION, "shapes"),
        ("AttentionGrad", [HEADS, HEADS, HEADS, NONE, NONE, KEYS, HEADS], *ATTENTION, "shapes"),
        ("VisibleKeys", [zeros(1, 1, 1, 1, 1)], [], [], "shapes"),
        ("Recurrence", [zeros(2, 1, 4), zeros(4, 1), NONE, zeros(1), zeros(4)], [0, 0], [], "shapes"),
        ("RecurrenceGrad", [zeros(2, 1, 1), zeros(1, 1), NONE, *[zeros(1)] * 4, NONE], [2, 0], [], "shapes"),
    ],
)
def test_kernels_check_their_inputs(name, arrays, ints, floats, message):
    with pytest.raises(Exception, match=message):
        run(*build(lambda op, *inputs: kernel(op, name, inputs, ints=ints, floats=floats), arrays), native=True)


def test_without_the_library_it_trains_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(_native, "library_path", lambda: None)
    devices._mention_missing_kernels.cache_clear()
    with pytest.raises(DeviceError, match="C compiler"):
        ORTTrainer(mlp(), optim_config=optim.SGDConfig(), options={"utils": {"native_kernels": True}})
    with caplog.at_level(logging.WARNING):
        trainers = [ORTTrainer(mlp(), optim_config=optim.SGDConfig(), loss_fn="cross_entropy") for _ in range(2)]
    assert caplog.text.count("no native kernels") == 1
    assert torch.isfinite(trainers[0].train_step(*classification_batches(1)[0])[0])
