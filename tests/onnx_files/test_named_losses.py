"""The named losses of a file are graphs of our own, and must equal PyTorch's in every form of label."""

import logging

import pytest
import torch
import torch.nn.functional as F

from ort_trainer import ExportMismatchError, InputError
from ort_trainer._compile.autodiff import RULES
from tests.onnx_files.files import initializers_of, parsed, run, sgd, weights_of


def classes(*shape):
    return torch.randint(3, shape).index_fill(0, torch.tensor([0]), -100)


# The loss, the shape of one sample's output, its label for n samples, and the same loss in PyTorch.
FORMS = {
    "classes": ("cross_entropy", (3,), classes, F.cross_entropy),
    "a column of classes": ("cross_entropy", (3,), lambda n: classes(n, 1), lambda y, t: F.cross_entropy(y, t[:, 0])),
    "classes first": ("cross_entropy", (3, 4), lambda n: classes(n, 4), F.cross_entropy),
    "classes last": ("cross_entropy", (4, 3), lambda n: classes(n, 4), lambda y, t: F.cross_entropy(y.mT, t)),
    "after a convolution": ("cross_entropy", (3, 1, 1), classes, lambda y, t: F.cross_entropy(y.flatten(1), t)),
    "probabilities": (
        "cross_entropy",
        (4, 3),
        lambda n: torch.randn(n, 4, 3).softmax(2),
        lambda y, t: F.cross_entropy(y.mT, t.mT),
    ),
    "mse": ("mse", (3,), lambda n: torch.randn(n, 3), F.mse_loss),
    "l1 of a column": ("l1", (), lambda n: torch.randn(n, 1), lambda y, t: F.l1_loss(y, t[:, 0])),
    "flat binary labels": (
        "bce_with_logits",
        (1,),
        torch.rand,
        lambda y, t: F.binary_cross_entropy_with_logits(y[:, 0], t),
    ),
}


def scaling(shape):
    dims = ", ".join(["n", *map(str, shape)])
    return parsed(f"(float[{dims}] x) => (float[{dims}] y) {{ y = Mul(x, gain) }}", gain=shape or (1,))


@pytest.mark.parametrize("form", FORMS)
def test_one_build_follows_pytorch_for_any_batch_size(form, caplog):
    name, shape, label_for, expected_loss = FORMS[form]
    model = scaling(shape)
    trainer = sgd(model, name)
    gain = torch.tensor(initializers_of(model)["gain"], requires_grad=True)
    with caplog.at_level(logging.DEBUG, "ort_trainer"):
        for size in (6, 2):
            x, label = torch.randn(size, *shape), label_for(size)
            loss = expected_loss(x * gain, label)
            gain = gain - 0.1 * torch.autograd.grad(loss, gain)[0]
            torch.testing.assert_close(trainer.train_step(x, label)[0], loss)
            torch.testing.assert_close(weights_of(trainer)["gain"], gain)
    assert caplog.text.count("Building") == caplog.text.count("The gradients agree") == 1


@pytest.mark.parametrize(
    ("form", "operator"),
    [
        ("classes", "SoftmaxCrossEntropyLoss"),
        ("classes first", "LogSoftmax"),
        ("probabilities", "LogSoftmax"),
        ("mse", "Pow"),
        ("l1 of a column", "Abs"),
        ("flat binary labels", "ReduceMean"),
    ],
)
def test_a_wrong_gradient_inside_a_named_loss_is_caught(form, operator, monkeypatch):
    name, shape, label_for, _ = FORMS[form]
    rule = RULES[operator]
    monkeypatch.setitem(RULES, operator, lambda op, node, grad, *rest: rule(op, node, op.Mul(grad, 1.2), *rest))
    with pytest.raises(ExportMismatchError, match="The gradient of 'gain' is wrong"):
        sgd(scaling(shape), name).train_step(torch.randn(6, *shape), label_for(6))


def test_a_bad_batch_is_described_in_the_terms_of_the_file_and_its_loss():
    trainer = sgd(scaling((3,)), "cross_entropy")
    x = torch.randn(2, 3)
    message = r"^cross_entropy cannot take this batch. Target 3 is out of bounds for 3 classes.\n  input 'label'"
    with pytest.raises(InputError, match=message):
        trainer.train_step(x, torch.tensor([0, 3]))
    trainer.train_step(x, torch.tensor([0, 2]))
    with pytest.raises(InputError, match=message):
        trainer.train_step(x, torch.tensor([0, 3]))
    with pytest.raises(InputError, match=r"Input 'x' has the dtype torch\.bits8"):
        trainer.train_step(torch.empty(2, 3, dtype=torch.bits8), torch.tensor([0, 2]))


@pytest.mark.parametrize("form", ["classes first", "classes last"])
def test_a_saved_file_refuses_a_transposed_label(form, tmp_path):
    name, shape, label_for, _ = FORMS[form]
    trainer = sgd(scaling(shape), name)
    x, label = torch.randn(2, *shape), label_for(2)
    loss = trainer.eval_step(x, label)[0]
    trainer.save_as_onnx(tmp_path / "model.onnx")
    assert run(tmp_path / "model.onnx", x, label)[0] == pytest.approx(loss.item())
    with pytest.raises(Exception, match="exported_for_other_sizes"):
        run(tmp_path / "model.onnx", x, label.T.contiguous())
