"""Forms that PyTorch never exports, against finite differences of the file in plain ONNX Runtime."""

import numpy as np
import onnx
import pytest
import torch

from tests.onnx_files.files import initializers_of, parsed, run, sgd, weights_of

IMAGES = "float[n, 2, h, w] x"
MIXED = "t = Conv(x, mix) "


def case(name, code, inputs=IMAGES, batches=None, opset=17, **initializers):
    """`code` computes y."""
    if "mix" in code:
        initializers["mix"] = (2, 2, 1, 1)
    text = f"({inputs}) => (float loss) {{ {code} wave = Sin(y) loss = ReduceSum<keepdims=0>(wave) }}"
    batches = batches or (lambda: [[torch.randn(shape)] for shape in [(2, 2, 7, 6), (1, 2, 4, 9)]])
    return pytest.param(text, opset, initializers, batches, id=name)


def classified():
    return [[torch.randn(n, 2, 3, w), torch.randint(2, (n, 3, w), dtype=torch.int32)] for n, w in [(2, 4), (3, 1)]]


def sequences():
    return [[torch.randn(5, 3, 2), torch.tensor([2, 5, 1], dtype=torch.int32)]]


LABELLED = {"inputs": f"{IMAGES}, int32[n, h, w] label", "batches": classified}
SEQUENCES = {"inputs": "float[t, n, 2] x, int32[n] lengths", "batches": sequences}
STATIC = {"inputs": "float[n, 2, 7, 6] x", "batches": lambda: [[torch.randn(2, 2, 7, 6)]]}

CASES = [
    *(
        case(
            f"{name} {mode}",
            MIXED + f'y = {name}<auto_pad="{mode}", strides=[2, 2], kernel_shape=[3, 2]>({operands})',
            **more,
        )
        for name, operands, more in [
            ("Conv", "t, kernel", {"kernel": (3, 2, 3, 2)}),
            ("ConvTranspose", "t, kernel", {"kernel": (2, 3, 3, 2)}),
            ("MaxPool", "t", {}),
            ("AveragePool", "t", {}),
        ]
        for mode in ("SAME_UPPER", "SAME_LOWER")
    ),
    case(
        "static Conv",
        MIXED + 'y = Conv<auto_pad="SAME_LOWER", strides=[2, 3]>(t, kernel)',
        kernel=(3, 2, 4, 4),
        **STATIC,
    ),
    case(
        "static MaxPool", MIXED + 'y = MaxPool<auto_pad="SAME_UPPER", strides=[2, 2], kernel_shape=[3, 3]>(t)', **STATIC
    ),
    case(
        "output_shape",
        MIXED + "y = ConvTranspose<output_shape=[14, 12], strides=[2, 2]>(t, kernel)",
        kernel=(2, 1, 3, 3),
        **STATIC,
    ),
    case("Resize axes", MIXED + 'y = Resize<axes=[3, 2], mode="linear">(t, , , sizes)', opset=18, sizes=[5, 8]),
    case("Resize scales", MIXED + 'y = Resize<mode="cubic">(t, , scales)', scales=[1.0, 1.0, 1.5, 2.0]),
    case("Upsample", MIXED + 'y = Upsample<mode="linear">(t, scales)', opset=9, scales=[1.0, 1.0, 2.0, 2.0]),
    case("old Softmax", MIXED + "u = Softmax<axis=1>(t) y = Mul(u, t)", opset=11),
    case("Squeeze of all", MIXED + "u = Squeeze(t) y = Softmax<axis=0>(u)"),
    case("cross-entropy", MIXED + 'y = SoftmaxCrossEntropyLoss<reduction="none">(t, label)', **LABELLED),
    case(
        "weighted cross-entropy",
        MIXED + "u, v = SoftmaxCrossEntropyLoss(t, label, shares) y = Add(u, v)",
        shares=[0.5, 2.0],
        **LABELLED,
    ),
    case("likelihood", MIXED + "y = NegativeLogLikelihoodLoss<ignore_index=0>(t, label)", **LABELLED),
    case(
        "GRU",
        'u, v = GRU<hidden_size=3, direction="bidirectional">(x, a, b, , lengths) y = Add(u, v)',
        a=(2, 9, 2),
        b=(2, 9, 3),
        **SEQUENCES,
    ),
    case(
        "LSTM cell",
        '"", "", y = LSTM<hidden_size=3, direction="reverse", activations=["Sigmoid", "Tanh", "Tanh"]>'
        "(x, a, b, c, lengths)",
        a=(1, 12, 2),
        b=(1, 12, 3),
        c=(1, 24),
        **SEQUENCES,
    ),
    *(
        case(equation, MIXED + f'y = Einsum<equation="{equation}">({operands})', **weights)
        for equation, operands, weights in [
            ("bchw,bdhw->bdc", "t, x", {}),
            ("bchw,cd", "t, a", {"a": (2, 3)}),
            ("bchw->bw", "t", {}),
            ("...hw, ...hv -> ...wv", "t, x", {}),
            ("bchw,ocd,ed->bwo", "t, a, b", {"a": (3, 2, 4), "b": (2, 4)}),
        ]
    ),
    case(
        "Loop",
        MIXED
        + """sizes = Shape(x) count = Gather(sizes, last)
        u, v = Loop(count, , t) <
            body = round (int64 i, bool on, float[] state) => (bool on2, float[] next, float[] row) {
            on2 = Identity(on) scaled = Mul(state, gain) next = Tanh(scaled) row = Gather<axis=3>(next, i) }>
        total = ReduceMean(v) y = Add(u, total)""",
        last=np.int64(3),
        gain=(2, 1, 1),
    ),
    case(
        "Scan",
        MIXED
        + """first = ReduceMean<axes=[3], keepdims=0>(t)
        u, v = Scan(first, t) <num_scan_inputs=1, scan_input_axes=[3], scan_input_directions=[1], scan_output_axes=[3],
            body = round (float[] state, float[] column) => (float[] next, float[] kept) {
            scaled = Mul(state, gain) sum = Add(scaled, column) next = Tanh(sum) kept = Identity(next) }>
        y = Mul(v, x)""",
        gain=(2, 1),
    ),
    case(
        "sequence of parts",
        MIXED + "parts = SplitToSequence<axis=1>(t, one) y = SequenceAt(parts, one)",
        one=np.int64(1),
    ),
]


@pytest.mark.parametrize(("text", "opset", "initializers", "batches"), CASES)
def test_gradients_are_the_slopes_of_the_file(text, opset, initializers, batches):
    model = parsed(text, opset, **initializers)
    trainer, start = sgd(model, lr=1.0), initializers_of(model)
    first_state = trainer.state_dict()
    assert list(weights_of(trainer)) == [name for name, given in initializers.items() if isinstance(given, tuple)]

    def loss_at(batch, name, change):
        moved = onnx.ModelProto.FromString(model.SerializeToString())
        moved.graph.initializer[list(start).index(name)].CopyFrom(
            onnx.numpy_helper.from_array(start[name] + change, name)
        )
        return run(moved, *batch)[0]

    for batch in batches():
        trainer.load_state_dict(first_state)
        np.testing.assert_allclose(trainer.train_step(*batch), run(model, *batch)[0], rtol=1e-4, atol=1e-4)
        for name, weight in weights_of(trainer).items():
            # Along the gradient itself, and along another direction.
            gradient = start[name] - weight.numpy()
            for direction in (gradient, torch.randn(weight.shape).numpy()):
                change = direction / np.linalg.norm(direction) * np.float32(3e-3)
                difference = (loss_at(batch, name, change) - loss_at(batch, name, -change)) / 2
                assert abs(difference - (gradient * change).sum()) < 1e-2 * 3e-3 * np.linalg.norm(gradient), name
