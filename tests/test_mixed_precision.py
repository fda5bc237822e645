"""Mixed precision on the CPU, where the kernels round to bfloat16 and casts emulate float16."""

import copy

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from models.workloads import Classifier, DecoderBlock
from ort_trainer import ExportMismatchError, ORTTrainer, _native, amp
from ort_trainer._compile.gradients import LOSS_SCALE
from ort_trainer._compile.lowering import elementwise
from tests.support import Lambda, assert_identical, classification_batches, mlp, unavailable

DTYPES = ["float16", "bfloat16"]


def make_trainer(model, loss_fn=None, lr=1.0, **mixed):
    options = {"mixed_precision": {"enabled": True, **mixed}}
    return ORTTrainer(model, None, torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5), loss_fn, options)


def first_gradients(trainer):
    return [state["momentum_buffer"] for state in trainer.optim_config.state_dict()["state"].values()]


def distance(actual, expected):
    return max(((a - b).norm() / b.norm()).item() for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_round_as_16_bit_hardware_does(dtype):
    """The reference rounds what enters and leaves each product. Autograd then rounds the gradients there too."""

    def forward(m, x, rounded=lambda tensor: tensor):
        y = rounded(F.conv2d(rounded(x), rounded(m.kernel), stride=2)).relu().flatten(2)
        y = F.layer_norm(rounded(rounded(y) @ rounded(m.matrix.T)), (8,))
        scores = rounded(rounded(y.sin()) @ rounded(y.cos().mT))
        return scores.softmax(-1).square().mean()

    model, x = Lambda(forward, kernel=torch.randn(4, 2, 3, 3), matrix=torch.randn(8, 9)), torch.randn(3, 2, 7, 7)
    weights = list(model.parameters())
    exact = torch.autograd.grad(model(x), weights)
    loss = model(x, rounded=lambda tensor: tensor.to(getattr(torch, dtype)).float())
    expected = [gradient / 1024 for gradient in torch.autograd.grad(1024 * loss, weights)]
    trainer = make_trainer(model, dtype=dtype, loss_scaler=amp.LossScaler(1024))
    torch.testing.assert_close(trainer.train_step(x), loss.detach())
    assert distance(first_gradients(trainer), expected) < distance(exact, expected) / 20
    assert {weight.dtype for weight in weights} == {torch.float32}


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_transformer_is_as_close_to_float32_as_autocast_is(dtype):
    model = Classifier(nn.Embedding(11, 16), DecoderBlock(16, 2), nn.Linear(16, 11))
    batch, weights = torch.randint(11, (2, 4, 6)), list(model.parameters())
    exact = torch.autograd.grad(model(*batch), weights)
    with torch.autocast("cpu", getattr(torch, dtype)):
        loss = model(*batch)
    theirs = [gradient / 1024 for gradient in torch.autograd.grad(1024 * loss, weights)]
    trainer = make_trainer(model, dtype=dtype, loss_scaler=amp.LossScaler(1024))
    trainer.train_step(*batch)
    assert 1e-5 < distance(first_gradients(trainer), exact) < 2 * distance(theirs, exact)


def test_bfloat16_needs_neither_casts_nor_a_scale(tmp_path):
    if _native.library_path() is None:
        unavailable("the native kernels were not compiled")
    model = Classifier(nn.Embedding(11, 16), DecoderBlock(16, 2), nn.Linear(16, 11))
    paths = {"model_with_training_graph_path": str(tmp_path / "step.onnx")}
    options = {"mixed_precision": {"enabled": True, "dtype": "bfloat16"}, "debug": {"graph_save_paths": paths}}
    ORTTrainer(model, None, torch.optim.SGD(model.parameters()), None, options).train_step(
        *torch.randint(11, (2, 4, 6))
    )
    graph = ir.load(tmp_path / "step.onnx").graph
    products = [node for node in graph if "bfloat16" in node.attributes]
    assert {"Gemm", "Attention", "AttentionGrad"} <= {node.op_type for node in products}
    assert all(node.attributes["bfloat16"].value for node in products)
    assert not [
        node for node in graph if node.op_type == "Cast" and node.attributes["to"].value == ir.DataType.BFLOAT16
    ]
    assert LOSS_SCALE not in {value.name for value in graph.inputs}


def test_a_real_overflow_skips_updates_until_the_scale_fits():
    """The output's gradient is -4. Times the scale, it fits float16's 65504 only from 8192 down."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    trainer, batch = make_trainer(model, "mse", lr=0.125), (torch.ones(1, 1, 1), torch.full((1, 1, 1), 2.0))
    info, scaler = trainer.train_step_info, trainer.options.mixed_precision.loss_scaler
    for scale in (65536, 32768, 16384):
        with pytest.warns(RuntimeWarning, match=f"at loss scale {scale}"):
            assert trainer.train_step(batch)[0] == 4
        assert (info.all_finite, info.optimization_step, model.weight.item()) == (False, 0, 0)
    trainer.train_step(batch)
    assert (info.all_finite, info.step, info.optimization_step, scaler.loss_scale) == (True, 4, 1, 8192)
    assert (model.weight.item(), info.grad_norm) == (0.5, 4)


def test_the_scale_saves_gradients_that_float16_would_flush_to_zero():
    model = Lambda(lambda m, x: 2.0**-30 * m.linear(x).sum(), linear=nn.Linear(2, 1, bias=False))
    trainer = make_trainer(model, loss_scaler=amp.LossScaler(1))
    trainer.train_step(torch.ones(1, 2))
    assert trainer.train_step_info.grad_norm == 0
    trainer.options.mixed_precision.loss_scaler.loss_scale = 2**16
    trainer.train_step(torch.ones(1, 2))
    assert trainer.train_step_info.grad_norm == pytest.approx(2**-29.5, rel=1e-6, abs=0)


def test_reductions_angles_and_the_loss_stay_in_float32():
    """Each of these passes 65504."""

    def forward(m, positions):
        angles = positions @ m.frequencies
        return m.gain * angles, F.adaptive_avg_pool1d(m.gain * angles, 2), (m.gain * angles).sum()

    def loss_fn(outputs, label):
        return (outputs[0] @ label).mean() + outputs[1].mean() + outputs[2]

    model = Lambda(forward, gain=torch.ones(3))
    model.register_buffer("frequencies", torch.tensor([[1.0, 3.0, 7.0]]))
    batch = torch.tensor([[1.0], [70001.0]]), torch.ones(3, 1)
    expected = loss_fn(model(batch[0]), batch[1]).detach()
    torch.testing.assert_close(make_trainer(model, loss_fn).train_step(batch)[0], expected)


def test_the_check_against_pytorch_is_as_strict_as_in_float32(monkeypatch):
    monkeypatch.setitem(
        elementwise.EXACT_MASKS,
        "ReluGrad",
        lambda op, node: op.Mul(op.Mul(node.inputs[0], op.Sign(node.inputs[1])), 1.003),
    )
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    options = {"mixed_precision": {"enabled": True, "dtype": "bfloat16"}, "utils": {"native_kernels": False}}
    trainer = ORTTrainer(model, None, torch.optim.SGD(model.parameters()), "cross_entropy", options)
    with pytest.raises(ExportMismatchError, match=r"0\.weight"):
        trainer.train_step(*classification_batches(1))


@pytest.mark.filterwarnings("ignore:Step .* non-finite gradient")
def test_a_run_with_overflows_resumes_exactly(tmp_path):
    model, batches = mlp(), classification_batches(24)
    first, second = (
        make_trainer(module, "cross_entropy", 0.1, loss_scaler=amp.DynamicLossScaler(True, 2.0**18, 2))
        for module in (model, copy.deepcopy(model))
    )
    for batch in batches[:9]:
        first.train_step(batch)
    first.save_checkpoint(tmp_path / "run.ckpt")
    second.load_checkpoint(tmp_path / "run.ckpt")
    updates = first.train_step_info.optimization_step
    assert_identical(*([trainer.train_step(batch) for batch in batches[9:]] for trainer in (first, second)))
    assert_identical(first.state_dict(), second.state_dict())
    assert 0 < first.train_step_info.optimization_step - updates < 15
