"""The saved file, as the ONNX checker and a plain ONNX Runtime session see it."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ort_trainer import ConfigError, ORTTrainer, optim
from ort_trainer._graph import files
from tests.support import Lambda, assert_identical, classification_batches, mlp


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 8, padding_idx=0)
        self.layers = nn.Sequential(nn.Conv1d(8, 32, 1), nn.BatchNorm1d(32), nn.ReLU6(), nn.Dropout(0.5))

    def forward(self, tokens):
        x = self.table(tokens)
        x = F.scaled_dot_product_attention(x, x.detach(), x, dropout_p=0.1 * self.training)
        return self.layers(x.transpose(1, 2))


def session_for(path):
    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def test_the_file_has_current_weights_and_a_switch_for_dropout(tmp_path):
    model, path = Tagger(), tmp_path / "new" / "model.onnx"
    trainer = ORTTrainer(model, optim_config=optim.AdamConfig(lr=0.1), loss_fn=F.cross_entropy)
    for _ in range(3):
        trainer.train_step(torch.randint(9, (4, 5)), torch.randint(32, (4, 5)))
    before = trainer.state_dict()
    trainer.save_as_onnx(path)
    assert_identical(trainer.state_dict(), before)

    proto = onnx.load(path)
    assert [(opset.domain, opset.version) for opset in proto.opset_import] == [("", 20)]
    assert [node.input[2] for node in proto.graph.node if node.op_type == "Dropout"] == ["training_mode"] * 2
    saved = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    for name, tensor in model.state_dict().items():
        assert "num_batches" in name or np.array_equal(saved[name], tensor)

    tokens, label = torch.randint(9, (20, 30)), torch.randint(32, (20, 30))
    session, feeds = session_for(path), {"tokens": tokens.numpy(), "label": label.numpy()}
    loss, output = session.run(["loss", "output"], feeds)
    expected = model.eval()(tokens).detach()
    np.testing.assert_allclose(output, expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(loss, F.cross_entropy(expected, label), rtol=1e-5)
    _, dropped = session.run(None, feeds | {"training_mode": np.array(True)})
    assert 0.45 < (dropped[output > 0.5] == 0).mean() < 0.55


def test_a_model_that_samples_in_training_is_saved_in_evaluation_mode(tmp_path):
    def forward(m, x):
        return m.drop(m.linear(x + torch.randn_like(x) if m.training else x)).sum()

    model, x = Lambda(forward, linear=nn.Linear(3, 2), drop=nn.Dropout()), torch.randn(4, 3)
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig())
    trainer.train_step(x)
    with pytest.warns(UserWarning, match="evaluation mode only"):
        trainer.save_as_onnx(tmp_path / "model.onnx")
    (loss,) = session_for(tmp_path / "model.onnx").run(None, {"input_0": x.numpy()})
    np.testing.assert_allclose(loss, model.eval()(x).detach(), rtol=1e-5)


@pytest.mark.parametrize("is_special", [lambda size: size % 2 == 1, lambda size: size == 1, lambda size: size > 5])
def test_the_file_refuses_sizes_on_the_other_side_of_a_branch(tmp_path, is_special):
    model = Lambda(lambda m, x: m.linear(x).sum() * (2 if is_special(x.shape[0]) else 1), linear=nn.Linear(3, 2))
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig())
    trainer.train_step(torch.randn(4, 3))
    trainer.save_as_onnx(tmp_path / "model.onnx")
    session = session_for(tmp_path / "model.onnx")
    for x in (torch.randn(size, 3) for size in range(1, 9)):
        if is_special(len(x)):
            with pytest.raises(Exception, match="exported_for"):
                session.run(None, {"input_0": x.numpy()})
        else:
            np.testing.assert_allclose(session.run(None, {"input_0": x.numpy()})[0], model(x).detach(), atol=1e-5)


def test_heavy_weights_go_into_a_file_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MAX_EMBEDDED_BYTES", 1000)
    model, (x, y) = mlp(100), classification_batches(1, inputs=100)[0]
    desc = {
        "inputs": [("input", ["batch", 100]), ("y", ["batch"])],
        "outputs": [("cost", [], True), ("scores", ["batch", 3])],
    }
    trainer = ORTTrainer(model, desc, optim.SGDConfig(), F.cross_entropy)
    for _ in range(2):
        trainer.train_step(x, y)
        trainer.save_as_onnx(tmp_path / "model.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    session = session_for(tmp_path / "model.onnx")
    assert [(value.name, value.shape) for value in session.get_inputs()] == desc["inputs"]
    (scores,) = session.run(["scores"], {"input": x.numpy(), "y": y.numpy()})
    np.testing.assert_allclose(scores, model(x).detach(), atol=1e-6)


def test_saving_needs_a_batch(tmp_path):
    with pytest.raises(ConfigError, match="train_step"):
        ORTTrainer(mlp(), optim_config=optim.SGDConfig()).save_as_onnx(tmp_path / "model.onnx")


@pytest.mark.slow
def test_files_over_two_gigabytes_are_exported_and_saved_over_themselves(tmp_path):
    model, path = nn.Embedding(560_000, 1024), tmp_path / "model.onnx"
    ids, label = torch.tensor([0, 559_999]), torch.zeros(2, 1024)
    trainer, expected = ORTTrainer(model, None, optim.SGDConfig(), "mse"), model(ids).detach()
    trainer.eval_step(ids, label)
    trainer.save_as_onnx(path, opset=13)
    del trainer, model
    ORTTrainer(path, None, optim.SGDConfig()).export_for_inference(path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    np.testing.assert_array_equal(session_for(path).run(None, {"input": ids.numpy()}), [expected])
