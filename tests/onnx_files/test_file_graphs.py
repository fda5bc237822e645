"""The forward graph of a file is self-contained: restored from bytes, it judges batches and computes alike."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._onnx.shape_probe import ShapeProbe
from ort_trainer._runtime.gradient_memory import GradientMemory
from ort_trainer._runtime.program import Program
from ort_trainer._runtime.runs import Conditions
from tests.onnx_files.files import parsed, sgd

HEADER = "(float[n, 4] x) => (float[n, 3] y)"
NOISY = "t = Gemm(x, w) u = BatchNormalization(t, s, s, mean, var) y = Dropout(u, ratio)"
BRANCHING = """total = ReduceSum<keepdims=0>(x) positive = Greater(total, zero)
    y = If(positive) <then_branch = a () => (float[n, 3] p) { p = MatMul(x, w) },
                      else_branch = b () => (float[n, 3] q) { t = MatMul(x, w) q = Tanh(t) }>"""
SELECTING = """(float[n, 4] x) => (float[m] kept, float loss) {
    y = MatMul(x, v) is_positive = Greater(y, zero) places = NonZero(is_positive) rows = Squeeze(places, first)
    picked = Gather(y, rows) kept = Dropout(picked, ratio) loss = ReduceMean<keepdims=0>(kept) }"""


def noisy():
    return parsed(f"{HEADER} {{ {NOISY} }}", w=(4, 3), s=(3,), mean=(3,), var=np.ones(3), ratio=0.25)


def branching():
    return parsed(f"{HEADER} {{ {BRANCHING} }}", w=(4, 3), zero=0.0)


def selecting():
    return parsed(SELECTING, v=np.array([1.0, -1.0, 1.0, -1.0]), zero=0.0, first=[0], ratio=0.25)


def labelled(size):
    return torch.rand(size, 4), torch.randint(3, (size,))


class Restored:
    """A trainer's first capture, and the graph that comes back from its bytes."""

    def __init__(self, model, loss_fn, batch):
        self.frontend = sgd(model, loss_fn)._frontend
        self.capture = next(self.frontend.captures(self.read(batch), True, None, None))
        self.graph = ForwardGraph.from_bytes(self.capture.graph.to_bytes())

    def read(self, batch):
        return self.frontend.read(batch, {}, True)

    def sizes_for(self, batch):
        batch = self.read(batch)
        probe = ShapeProbe.for_guards(self.graph.probe)
        return probe.admit(self.graph.probe, self.frontend.feeds(batch), [label.shape for label in batch.tensors[1:]])

    def run(self, graph, batch, sizes):
        """Returns the bits of all that a step computes."""
        device = self.frontend.device
        program = Program(graph, self.capture.state, device, GradientMemory(device))
        outcome = program.run(self.read(batch).tensors, program.noise_shapes(sizes), Conditions((7, 3, 0)))
        tensors = [*enumerate(outcome.outputs), *outcome.gradients.items(), *outcome.buffers.items()]
        return {name: tensor.numpy().tobytes() for name, tensor in tensors}


@pytest.mark.parametrize(
    ("model", "loss_fn", "state"),
    [
        (noisy, "cross_entropy", {"w", "s", "mean", "var"}),
        (branching, lambda y, label: F.cross_entropy(F.dropout(y), label, label_smoothing=0.1), {"w"}),
        (selecting, None, {"v"}),
    ],
)
def test_a_restored_graph_gives_the_same_bits_on_another_batch(model, loss_fn, state):
    first, second = (labelled(size)[: 1 if loss_fn is None else 2] for size in (16, 23))
    restored = Restored(model(), loss_fn, first)
    original = restored.capture.graph
    sizes = restored.sizes_for(second)
    assert sizes == restored.capture.sizes_for(restored.read(second))
    bits = restored.run(restored.graph, second, sizes)
    assert set(bits) == {0, 1, *state}
    assert bits == restored.run(original, second, sizes)
    assert (restored.graph.layout, restored.graph.named_outputs) == (original.layout, original.named_outputs)
    assert restored.graph.probe.follows_shapes == (model is noisy)


def test_restored_guards_refuse_another_branch_and_a_label_of_another_size():
    x, label = labelled(5)
    restored = Restored(branching(), "cross_entropy", (x, label))
    assert restored.sizes_for((x[:3], label[:3])) is not None
    assert restored.sizes_for((-x, label)) is None
    assert restored.sizes_for((x, label[:3])) is None


def test_restored_guards_refuse_one_sample_for_batch_statistics():
    restored = Restored(noisy(), "cross_entropy", labelled(5))
    assert restored.sizes_for(labelled(2)) is not None
    assert restored.sizes_for(labelled(1)) is None
