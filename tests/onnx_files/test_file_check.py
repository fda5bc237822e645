"""A file's first step is compared with the file itself: its outputs, and its gradients by finite differences."""

import logging

import pytest
import torch

from ort_trainer import ExportMismatchError, register_gradient
from ort_trainer._compile.autodiff import rules
from tests.onnx_files.files import initializers_of, parsed, sgd, weights_of

NETWORK = """(float[n, 4] x) => (float[n, 3] y, float loss) {{
    a = MatMul(x, first) b = Atan(a) {} d = MatMul(c, second) y = Add(d, bias)
    squares = Mul(y, y) loss = ReduceMean<keepdims=0>(squares) }}"""
WRONG_RULES = {
    "a tenth too large": lambda op, x, grad: op.Mul(op.Div(grad, op.Add(op.Mul(x, x), 1.0)), 1.1),
    "of the wrong sign": lambda op, x, grad: op.Neg(op.Div(grad, op.Add(op.Mul(x, x), 1.0))),
    "of another function": lambda op, x, grad: op.Mul(grad, op.Cos(x)),
    "zero": lambda op, x, grad: op.Mul(grad, 0.0),
    "missing": lambda op, x, grad: None,
}


@pytest.fixture(autouse=True)
def restored_table():
    before = dict(rules.RULES)
    yield
    rules.RULES.clear()
    rules.RULES.update(before)


def network(middle="c = Identity(b)", **constants):
    return parsed(NETWORK.format(middle), first=(4, 6), second=(6, 3), bias=(3,), **constants)


def use_rule(name):
    register_gradient("Atan")(lambda op, node, grad: [WRONG_RULES[name](op, node.inputs[0], grad)])


@pytest.mark.parametrize("rule", WRONG_RULES)
def test_a_wrong_gradient_is_refused_and_nothing_trains(rule):
    use_rule(rule)
    model = network()
    trainer = sgd(model)
    with pytest.raises(ExportMismatchError, match="The gradient of 'first' is wrong"):
        trainer.train_step(torch.randn(8, 4))
    torch.testing.assert_close(weights_of(trainer), {n: torch.tensor(w) for n, w in initializers_of(model).items()})


@pytest.mark.parametrize("middle", ["c = Relu(b)", "c = Dropout(b, ratio)"])
def test_kinks_and_dropout_hide_no_wrong_gradient(middle):
    use_rule("of another function")
    with pytest.raises(ExportMismatchError, match="'first'"):
        sgd(network(middle, ratio=0.5)).train_step(torch.randn(8, 4))


@pytest.mark.parametrize("loss_fn", ["mse", lambda outputs, label: (outputs["y"] - label).abs().mean()])
def test_the_check_reaches_through_an_added_loss(loss_fn):
    use_rule("a tenth too large")
    with pytest.raises(ExportMismatchError, match="'first'"):
        sgd(network(), loss_fn).train_step(torch.randn(8, 4), torch.randn(8, 3))


def test_the_check_can_be_turned_off():
    use_rule("zero")
    model = network()
    trainer = sgd(model, debug={"check_model_export": False})
    trainer.train_step(torch.randn(8, 4))
    assert torch.equal(weights_of(trainer)["first"], torch.tensor(initializers_of(model)["first"]))


@pytest.mark.parametrize(
    "middle",
    [
        "c = Abs(b)",
        "c = Clip(b, zero, ratio)",
        "r = Round(b) c = Add(r, b)",
        "m = ReduceMax<axes=[1]>(b) c = Sub(b, m)",
        "is_high = Greater(b, ratio) c = Where(is_high, zero, b)",
        "noise = RandomNormalLike(b) c = Mul(b, noise)",
    ],
)
def test_right_gradients_pass_at_kinks_and_steps(middle, caplog):
    x = torch.randn(64, 4)
    x[:8] = 0  # exactly on the kinks
    with caplog.at_level(logging.DEBUG, "ort_trainer"):
        sgd(network(middle, zero=0.0, ratio=0.5)).train_step(x)
    assert "The gradients agree" in caplog.text
