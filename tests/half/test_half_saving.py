"""Checkpoints, exported files, bundles and ranks, for 16-bit weights."""

import copy

import onnxruntime
import pytest
import torch
from torch import nn

from ort_trainer import ConfigError, ORTTrainer, UnsupportedModelError, optim
from tests.bundle.bundles import Runner
from tests.distributed.ranks import joined_batches, run_ranks, share, trainer_for
from tests.half.half_models import each_half
from tests.support import mlp


def new_trainer(dtype, window=1, kind=torch.optim.AdamW):
    model = nn.Sequential(nn.Linear(6, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Dropout(0.2), nn.Linear(7, 3)).to(dtype)
    model[0].requires_grad_(False)
    optimizer = kind(model.parameters(), lr=0.01, eps=1e-3)
    return model, optimizer, trainer_for(model, optimizer, window=window, utils={"seed": 1})


def batches(count, dtype):
    return [(x.to(dtype), y) for x, y in joined_batches(count)]


@each_half
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.NAdam])
def test_a_run_resumes_exactly_inside_a_window(dtype, kind, tmp_path):
    data = batches(8, dtype)
    model, optimizer, trainer = new_trainer(dtype, 3, kind)
    for batch in data[:5]:
        trainer.train_step(batch)
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    other_model, other_optimizer, resumed = new_trainer(dtype, 3, kind)
    resumed.load_checkpoint(tmp_path / "run.ckpt")
    for batch in data[5:]:
        torch.testing.assert_close(resumed.train_step(batch), trainer.train_step(batch), rtol=0, atol=0)
    torch.testing.assert_close(other_model.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(other_optimizer.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


@each_half
def test_exported_files_compute_the_float32_model(dtype, tmp_path):
    model, _, trainer = new_trainer(dtype)
    ((x, y),) = batches(1, dtype)
    trainer.train_step(x, y)
    trainer.export_for_inference(tmp_path / "model.onnx", opset=12)
    trainer.save_as_onnx(tmp_path / "trainable.onnx")
    expected = copy.deepcopy(model).float().eval()(x.float())
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (actual,) = session.run(None, {session.get_inputs()[0].name: x.float().numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), expected)
    again = ORTTrainer(tmp_path / "trainable.onnx", optim_config=optim.SGDConfig(lr=0.1))
    torch.testing.assert_close(again.eval_step(x.float(), y)[1], expected)


@each_half
def test_a_bundle_trains_on_and_loads_back(dtype, tmp_path):
    model, optimizer, trainer = new_trainer(dtype)
    first, (x, y) = batches(2, dtype)
    trainer.train_step(first)
    with pytest.warns(UserWarning, match="float32 copies"):
        trainer.export_training_bundle(tmp_path / "bundle")
    runner = Runner(tmp_path / "bundle")
    assert torch.tensor(runner.step(x.float(), y)).to(dtype) == trainer.train_step(x, y)[0]
    other_model, other_optimizer, loaded = new_trainer(dtype)
    loaded.load_checkpoint(runner.save())
    torch.testing.assert_close(other_model.state_dict(), model.state_dict())
    torch.testing.assert_close(other_optimizer.state_dict()["state"], optimizer.state_dict()["state"])


def test_a_bundle_of_float64_weights_is_refused(tmp_path):
    _, _, trainer = new_trainer(torch.float64)
    trainer.train_step(batches(1, torch.float64)[0])
    with pytest.raises(ConfigError, match=r"model\.float\(\)"):
        trainer.export_training_bundle(tmp_path / "bundle")


def on_a_rank(rank, size, stage):
    torch.manual_seed(0)
    model = mlp().bfloat16()
    trainer = trainer_for(model, stage=stage, window=2)
    for batch in batches(4, torch.bfloat16):
        trainer.train_step(share(batch, rank, size))
    if size > 1:
        with pytest.raises(UnsupportedModelError, match="float64"):
            trainer_for(mlp().double()).train_step(batches(1, torch.float64)[0])
    return model.state_dict()


@pytest.mark.parametrize("stage", [0, 1])
def test_two_ranks_equal_one_process(stage):
    first, second = run_ranks(2, on_a_rank, stage)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, on_a_rank(0, 1, 0))
