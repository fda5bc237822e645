"""Saved files at the opset that the user asks for."""

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ort_trainer import ConfigError, ORTTrainer, optim
from tests.support import Lambda


def opset_of(path):
    onnx.checker.check_model(path, full_check=True)
    ((domain, version),) = [(entry.domain, entry.version) for entry in onnx.load(path).opset_import]
    assert domain == ""
    return version


def text_model():
    block = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    members = {"table": nn.Embedding(9, 8, padding_idx=0), "block": block, "head": nn.Linear(8, 3)}
    return Lambda(lambda m, x: m.head(m.block(m.table(x)).mean(1)), **members), lambda *s: torch.randint(9, s)


def image_model():
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Hardswish(), nn.MaxPool2d(2), nn.GroupNorm(2, 4)]
    layers += [nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(4, 3)]
    return nn.Sequential(*layers), lambda size, length: torch.randn(size, 2, length, 8)


@pytest.mark.parametrize(("make", "saved", "exported"), [(text_model, 12, 17), (image_model, 21, 12)])
def test_both_files_equal_pytorch_at_the_chosen_opset(tmp_path, make, saved, exported):
    model, sample = make()
    trainer = ORTTrainer(model, optim_config=optim.AdamConfig(lr=0.1), loss_fn="cross_entropy")
    trainer.eval_step(sample(4, 6), torch.randint(3, (4,)))
    trainer.save_as_onnx(tmp_path / "saved.onnx", opset=saved)
    trainer.export_for_inference(tmp_path / "exported.onnx", opset=exported)
    assert (opset_of(tmp_path / "saved.onnx"), opset_of(tmp_path / "exported.onnx")) == (saved, exported)
    sessions = [onnxruntime.InferenceSession(tmp_path / name) for name in ("saved.onnx", "exported.onnx")]
    name = sessions[0].get_inputs()[0].name
    for size in (1, 5):
        x, y = sample(size, 11), torch.randint(3, (size,))
        scores = model.eval()(x).detach()
        actual = sessions[0].run(None, {name: x.numpy(), "label": y.numpy()}) + sessions[1].run(None, {name: x.numpy()})
        expected = [F.cross_entropy(scores, y), scores, scores]
        torch.testing.assert_close(list(map(torch.from_numpy, actual)), expected)


def test_the_original_option_chooses_the_opset_and_old_runtimes_can_read_the_file(tmp_path):
    trainer = ORTTrainer(nn.Linear(2, 2), None, optim.SGDConfig(), "mse", {"_internal_use": {"onnx_opset_version": 12}})
    trainer.eval_step(*torch.randn(2, 3, 2))
    trainer.save_as_onnx(path := tmp_path / "model.onnx")
    assert (opset_of(path), onnx.load(path).ir_version) == (12, 7)
    assert b".py" not in path.read_bytes()
    trainer.export_for_inference(path, opset=14)
    assert opset_of(path) == 14
    for opset, message in [(11, "12 or later"), (0, "12 or later"), ("13", "12 or later"), (99, "no opset 99")]:
        with pytest.raises(ConfigError, match=message):
            trainer.save_as_onnx(path, opset=opset)


def test_an_operator_that_needs_a_later_opset_is_named_and_the_old_file_stays(tmp_path):
    def forward(m, x):
        return torch.zeros(3, 2).scatter_add(0, torch.tensor([[0, 1], [0, 1]]), m.linear(x))

    trainer = ORTTrainer(Lambda(forward, linear=nn.Linear(2, 2)), None, optim.SGDConfig(), "mse")
    trainer.eval_step(torch.randn(2, 2))
    (path := tmp_path / "model.onnx").write_bytes(b"earlier")
    with pytest.raises(ConfigError, match=r"ScatterElements.*needs opset 16"):
        trainer.export_for_inference(path, opset=13)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]
