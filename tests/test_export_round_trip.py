"""A saved file trains again as the model did, and a trainer of a file has all the ways out."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ort_trainer import ORTTrainer, UnsupportedModelError, optim
from tests.bundle.bundles import Runner, assert_states_close
from tests.support import Lambda


def forward(m, tokens):
    x = m.table(tokens)
    x = m.frozen(x * x.detach().sigmoid()).transpose(1, 2)
    x = m.still(F.relu6(m.norm(4 * x) * 4))
    return m.drop(x).mean(2) @ m.table.weight.T * (2 if tokens.shape[1] > 20 else 1)


def make_model(dropout):
    model = Lambda(
        forward,
        table=nn.Embedding(7, 4, padding_idx=0),
        frozen=nn.Linear(4, 4).requires_grad_(False),
        norm=nn.BatchNorm1d(4, momentum=0.3),
        still=nn.BatchNorm1d(4),
        drop=nn.Dropout(dropout),
    )
    model.still.eval()
    return model


def batches(count):
    return [(torch.randint(7, (3 + index, 5 + index)), torch.randint(7, (3 + index,))) for index in range(count)]


def initializers(path):
    onnx.checker.check_model(path, full_check=True)
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def test_a_file_saved_twice_over_trains_as_pytorch_does(tmp_path):
    model, data, path = make_model(0.0), batches(5), tmp_path / "model.onnx"
    twin, losses, expected = copy.deepcopy(model), [], []
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.05)
    for x, y in data:
        optimizer.zero_grad()
        (loss := F.cross_entropy(twin(x), y)).backward()
        optimizer.step()
        expected.append(loss.item())

    trainer = ORTTrainer(model, None, optim.SGDConfig(lr=0.05), F.cross_entropy)
    for part, opset in ((data[:1], 12), (data[1:3], None), (data[3:], 17)):
        losses += [trainer.train_step(batch)[0].item() for batch in part]
        trainer.save_as_onnx(path, opset=opset)
        trainer = ORTTrainer(path, None, optim.SGDConfig(lr=0.05))
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    saved = initializers(path)
    for name, tensor in twin.state_dict().items():
        if "num_batches" not in name:
            np.testing.assert_allclose(saved[name], tensor, rtol=1e-4, atol=1e-6, err_msg=name)
    trainer.save_as_onnx(path)  # a file with its own loss needs no batch
    np.testing.assert_equal(initializers(path), saved)


def test_a_trainer_of_a_file_exports_for_inference_and_as_a_bundle(tmp_path):
    model, data = make_model(0.25), batches(4)
    source = ORTTrainer(model, None, optim.SGDConfig(), "cross_entropy")
    source.eval_step(data[0])
    source.save_as_onnx(tmp_path / "saved.onnx")
    trainer, loaded = (ORTTrainer(tmp_path / "saved.onnx", None, optim.AdamConfig(lr=0.01)) for _ in range(2))
    trainer.train_step(data[0])
    trainer.export_training_bundle(tmp_path / "bundle")
    runner = Runner(tmp_path / "bundle")
    for batch in data[1:]:
        assert runner.step(*batch) == pytest.approx(trainer.train_step(batch)[0].item(), rel=1e-5)
    loaded.load_checkpoint(runner.save())
    assert_states_close(loaded, trainer)

    trainer.export_for_inference(path := tmp_path / "inference.onnx", opset=13)
    assert model.load_state_dict({k: torch.tensor(v) for k, v in initializers(path).items()}, strict=False)[1] == []
    session, x = onnxruntime.InferenceSession(path), torch.randint(7, (2, 9))
    (scores,) = session.run(None, {"input_0": x.numpy()})
    np.testing.assert_allclose(scores, model.eval()(x).detach(), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(scores, trainer.eval_step(x, torch.zeros(2).long())[1], rtol=1e-4, atol=1e-5)


def test_a_bundle_from_a_file_refuses_sizes_that_its_example_did_not_vouch_for(tmp_path):
    text = "g (float[n, 3] a, float[n, 3] b) => (float[n, 3] y) <float[3] w = {1, 2, 3}> {x = Mul(b, w) y = Add(a, x)}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    trainer, x = ORTTrainer(model, None, optim.SGDConfig(), "mse"), torch.randn(4, 3)
    trainer.train_step(x, x, x)
    trainer.export_training_bundle(tmp_path)
    runner = Runner(tmp_path)
    assert runner.step(x[:1], x[:1], x[:1]) == pytest.approx(trainer.train_step(x[:1], x[:1], x[:1])[0].item())
    with pytest.raises(Exception, match=r"other_sizes|Shape mismatch"):
        runner.step(x, x[:1], x)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


@pytest.mark.parametrize("layer", [Lambda(lambda m, x: Reversed.apply(x)), nn.BatchNorm1d(2, momentum=None)])
def test_a_file_that_would_train_otherwise_runs_but_is_refused(tmp_path, layer):
    model, x = nn.Sequential(nn.Linear(2, 2), layer), torch.randn(4, 2)
    trainer = ORTTrainer(model, None, optim.SGDConfig(), "mse")
    trainer.eval_step(x, x)
    trainer.save_as_onnx(path := tmp_path / "model.onnx")
    (output,) = onnxruntime.InferenceSession(path).run(["output"], {"input": x.numpy(), "label": x.numpy()})
    np.testing.assert_allclose(output, model.eval()(x).detach(), atol=1e-6)
    with pytest.raises(UnsupportedModelError, match=r"custom|statistics"):
        ORTTrainer(path, None, optim.SGDConfig()).train_step(x, x)
