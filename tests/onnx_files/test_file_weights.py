"""Which of a file's tensors train: layers that are frozen by their path, and tables that are no weights."""

import numpy as np
import pytest
import torch
from torch import nn

from ort_trainer import ConfigError
from ort_trainer._onnx.file import OnnxFile
from tests.onnx_files.files import exported, initializers_of, parsed, sgd, weights_of
from tests.support import Lambda


def stack():
    """Each matrix has a size of its own, by which it is known whatever the exporter calls it."""
    layers = [nn.Sequential(nn.Linear(n, n + 1, bias=n % 2 == 0), nn.Tanh()) for n in range(2, 13)]
    return nn.Sequential(nn.Sequential(*layers)).eval()


def sizes_under(model, *patterns):
    file = OnnxFile(model)
    return [sorted(file.arrays[name].size for name in file.weights_under(given)) for given in patterns]


def test_a_layer_is_found_by_the_paths_of_the_older_exporter():
    model = exported(Lambda(lambda m, x: m.body(x), body=stack()[0]), [torch.randn(1, 3, 2)], 17)
    assert any(name.startswith("onnx::MatMul") for name in initializers_of(model))
    found = sizes_under(model, "body.0", "body.1", "body/1", "body.1.0.weight", "body.0.*.bias", "body.1*", "bod")
    assert found == [[3, 6], [12], [12], [12], [3], [12, 13, 156], []]
    assert sizes_under(model, "body.[01]") == [[3, 6, 12]]


def test_a_layer_is_found_by_the_notes_of_the_newer_exporter():
    model = torch.onnx.export(stack(), (torch.randn(1, 3, 2),), verbose=False).model_proto
    assert sizes_under(model, "0.0", "0.1", "0.1.0.weight") == [[3, 6], [12], [12]]


def test_the_option_freezes_a_layer():
    module = Lambda(lambda m, x: m.head(m.body(x)).square().mean(), body=nn.Linear(2, 3), head=nn.Linear(3, 5))
    x = torch.randn(1, 3, 2)
    trainer = sgd(exported(module, [x], 17), utils={"frozen_weights": ["body"]})
    before = weights_of(trainer)
    trainer.train_step(x)
    assert sorted(w.numel() for name, w in weights_of(trainer).items() if torch.equal(w, before[name])) == [3, 6]
    with pytest.raises(ConfigError, match="bodies"):
        sgd(exported(module, [x], 17), utils={"frozen_weights": ["bodies"]})


def test_weights_without_a_known_layer_are_mentioned():
    text = '(float[n, 4] x) => (float[n, 4] y) { h = MatMul(x, "onnx::MatMul_7") y = Mul(h, "body.gain") }'
    with pytest.warns(UserWarning, match="does not tell the layer of 1 weights"):
        sizes_under(parsed(text, **{"onnx::MatMul_7": (4, 4), "body.gain": (4,)}), "body")


@pytest.mark.parametrize("mask", [np.tril(np.ones((4, 4))), np.triu(np.full((4, 4), -1e4), 1)])
def test_a_mask_does_not_train(mask):
    text = "(float[4, 4] x) => (float loss) { h = MatMul(x, w) y = Add(h, mask) loss = ReduceMean<keepdims=0>(y) }"
    trainer = sgd(parsed(text, w=(4, 4), mask=mask))
    trainer.train_step(torch.randn(4, 4))
    np.testing.assert_array_equal(weights_of(trainer)["mask"], mask)


def test_an_inputs_mean_is_mentioned():
    text = "(float[n, 4] x) => (float[n, 2] y) { centered = Sub(x, mean) y = MatMul(centered, w) }"
    with pytest.warns(UserWarning, match=r"\['mean'\] will train, but look like fixed tables"):
        sgd(parsed(text, mean=(4,), w=(4, 2)), "mse")


def test_a_buffer_of_the_exported_module_does_not_train():
    module = Lambda(lambda m, x: (m.linear(x) * m.gain).square().mean(), linear=nn.Linear(2, 3)).eval()
    module.register_buffer("gain", torch.rand(3))
    x = torch.randn(4, 2)
    trainer = sgd(torch.onnx.export(module, (x,), verbose=False).model_proto)
    trainer.train_step(x)
    assert torch.equal(weights_of(trainer)["gain"], module.gain)
    assert not torch.equal(weights_of(trainer)["linear.bias"], module.linear.bias)
