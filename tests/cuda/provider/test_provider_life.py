"""All that a trainer does, on CUDA tensors that the host cannot read. Kernels compute nothing, but copies are real."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ort_trainer import ExportMismatchError, ORTTrainer, optim
from ort_trainer._cli import cli
from ort_trainer._torch import check
from tests.cuda.helpers import OPTIMIZERS, STRICT, sgd, unchecked
from tests.support import Lambda, assert_identical, classification_batches, mlp

pytestmark = [pytest.mark.cuda_mock, STRICT]


@pytest.fixture
def unjudged(monkeypatch):
    """The check against PyTorch runs, and its verdict is ignored."""
    monkeypatch.setattr(check, "_mismatches", lambda *results: iter(()))


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))


def adamw(model, device="cuda:1", **options):
    optimizer = torch.optim.AdamW(model.parameters())
    return ORTTrainer(model, None, optimizer, "cross_entropy", unchecked(device, **options))


def test_the_check_against_pytorch_notices_kernels_that_compute_nothing():
    with pytest.raises(ExportMismatchError):
        sgd(mlp().cuda()).train_step(*classification_batches(1))


def test_a_checkpoint_goes_to_the_gpu_and_back_unchanged(tmp_path):
    windows = {"batch": {"gradient_accumulation_steps": 2}}
    first, there, back = (adamw(network(), device, **windows) for device in ("cpu", "cuda:1", "cpu"))
    for batch in classification_batches(3):
        first.train_step(batch)
    first.save_checkpoint(tmp_path / "from_cpu.ckpt")
    there.load_checkpoint(tmp_path / "from_cpu.ckpt")
    there.load_state_dict(there.state_dict())
    there.save_checkpoint(tmp_path / "from_gpu.ckpt", {"extra": torch.arange(3.0).cuda()})
    assert back.load_checkpoint(tmp_path / "from_gpu.ckpt")["extra"].tolist() == [0, 1, 2]
    for batch in classification_batches(3):
        assert_identical(back.train_step(batch), first.train_step(batch))


def test_fit_resumes(tmp_path):
    loader = DataLoader(TensorDataset(*classification_batches(1, size=16)[0]), batch_size=8, pin_memory=True)
    for epochs in (1, 2):
        trainer = adamw(network(), utils={"max_grad_norm": 1.0})
        trainer.fit(loader, epochs=epochs, eval_loader=loader, checkpoint_dir=tmp_path, progress=False)
        assert trainer.train_step_info.optimization_step == 2 * epochs


def test_exports_hold_the_gpus_weights(tmp_path, unjudged):
    model, (batch,) = mlp(), classification_batches(1)
    expected = model(batch[0]).detach()
    trainer = sgd(model, {"device": {"id": "cuda:1"}})
    trainer.train_step(batch)
    trainer.export_for_inference(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    torch.testing.assert_close(torch.from_numpy(session.run(None, {"input": batch[0].numpy()})[0]), expected)
    trainer.export_training_bundle(tmp_path / "bundle")
    trainer.load_checkpoint(tmp_path / "bundle")
    trainer.save_as_onnx(tmp_path / "trainable.onnx")
    options = unchecked("cuda:1", mixed_precision={"enabled": True, "dtype": "bfloat16"})
    again = ORTTrainer(tmp_path / "trainable.onnx", None, optim.LambConfig(), None, options)
    assert str(again.train_step(batch)[0].device) == "cuda:1"


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_update_stays_on_the_gpu(name):
    model = nn.Linear(6, 3)
    options = unchecked("cuda", batch={"gradient_accumulation_steps": 2}, utils={"max_grad_norm": 1.0})
    trainer = ORTTrainer(model, None, OPTIMIZERS[name](model.parameters()), "cross_entropy", options)
    for batch in classification_batches(4):
        trainer.train_step(batch)
    assert trainer.train_step_info.optimization_step == 2


def test_a_model_and_a_loss_that_keep_their_own_cuda_tensors(unjudged):
    def forward(m, x):
        return m.linear(x) * m.gain + torch.ones(3).to(m.place) + torch.arange(3).type_as(x)

    model, weights = Lambda(forward, linear=nn.Linear(6, 3)).cuda(1), torch.ones(3).cuda(1)
    model.place, model.gain = torch.device("cuda:1"), torch.ones(3).cuda(1)
    batch = classification_batches(1)[0]
    with torch.device("cuda:1"):
        trainer = sgd(model, loss_fn=lambda logits, labels: F.cross_entropy(logits, labels, weight=weights))
        loss, _ = trainer.train_step(batch)
    assert {str(tensor.device) for tensor in (loss, weights, model.gain, model.linear.weight)} == {"cuda:1"}


def test_the_self_check_runs_to_its_end_and_fails(unjudged):
    """No exception stops any of its checks, and it does not take a GPU that computes nothing for a sound one."""
    result = CliRunner().invoke(cli, ["info", "--check", "cuda"])
    assert result.exit_code == 1
    assert "GPU: Mock A100, compute capability 8.0" in result.output
    assert "Error" not in result.output
    assert "Warning" not in result.output
    compared = [line for line in result.output.splitlines() if " speed " in line]
    assert [line.split()[0] for line in compared] == ["FAILED"] * 6


@pytest.mark.parametrize("kind", ["fused", "capturable"])
def test_pytorch_and_the_trainer_take_turns_with_one_optimizer(kind):
    model, ((x, y),) = mlp().cuda(), classification_batches(1)
    optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
    trainer = ORTTrainer(model, None, optimizer, "cross_entropy", unchecked("cuda"))
    for _ in range(2):
        trainer.train_step(x, y)
        model(x.cuda()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert all(state["step"].is_cuda for state in optimizer.state.values())
