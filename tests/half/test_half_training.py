"""ORTTrainer on weights that are not float32."""

import copy

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ort_trainer import ExportMismatchError, ORTTrainer, UnsupportedModelError, optim
from ort_trainer._runtime import session
from ort_trainer._torch.capture import semantics
from ort_trainer._torch.operators import markers
from tests.half.half_models import (
    assert_as_close,
    convolutional,
    each_half,
    images,
    in_float32,
    llama,
    text,
    with_adapters,
)
from tests.support import Lambda, assert_follows_pytorch, mlp


def momentum_sgd(model):
    return torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1, momentum=0.9)


def assert_steps_as_closely(model, batch, options=None):
    """Compares one step's results, buffers, gradients (the first momenta) and weights with a float32 twin's."""

    def step(model, batch, run=None):
        optimizer = momentum_sgd(model)
        if run is None:
            results = model(**batch)
            results[0].backward()
            optimizer.step()
        else:
            results = run(optimizer).train_step(**batch)
        momenta = [optimizer.state[weight]["momentum_buffer"] for weight in optimizer.param_groups[0]["params"]]
        return [results[0], results[1]], momenta, list(model.state_dict().values())

    exact = step(*in_float32(model, batch))
    theirs = step(copy.deepcopy(model), batch)
    addresses = [weight.data_ptr() for weight in model.parameters()]
    ours = step(model, batch, lambda optimizer: ORTTrainer(model, optim_config=optimizer, options=options))
    for tensors in zip(ours, theirs, exact, strict=True):
        assert_as_close(*tensors)
    assert [weight.data_ptr() for weight in model.parameters()] == addresses


@each_half
def test_float32_adapters_on_a_frozen_language_model(dtype):
    assert_steps_as_closely(with_adapters(llama().to(dtype)), text())


def test_a_whole_language_model_with_recompute():
    assert_steps_as_closely(llama().bfloat16(), text(), {"graph_transformer": {"transformer_layer_recompute": True}})


@each_half
@pytest.mark.parametrize("native", [True, False])
def test_inputs_buffers_and_the_loss_may_have_16_bits(dtype, native):
    assert_steps_as_closely(convolutional().to(dtype), images(dtype), {"utils": {"native_kernels": native}})


def test_autocast_in_the_forward():
    def forward(self, x, y):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.rounds):
            logits = self.net(x)
        return F.cross_entropy(logits.float(), y), logits

    model = Lambda(forward, net=convolutional().net, rounds=True)
    exact = Lambda(forward, net=copy.deepcopy(model.net), rounds=False)
    twin, batch = copy.deepcopy(model), images(torch.float32)
    ours = ORTTrainer(model, optim_config=momentum_sgd(model)).train_step(**batch)
    results = []
    for other in (twin, exact):
        results.append(other(**batch))
        results[-1][0].backward()
        momentum_sgd(other).step()
    assert_as_close(ours, *results)
    assert_as_close(*(list(one.parameters()) for one in (model, twin, exact)))


def test_a_conversion_that_only_rounds_still_does():
    model = Lambda(lambda self, x: (self.w * x).half().float().sum(), w=torch.ones(1))
    loss = ORTTrainer(model, optim_config=momentum_sgd(model)).train_step(torch.tensor([0.1]))
    assert loss == torch.tensor(0.1).half().float()


def test_pytorch_goes_on_with_the_optimizer_after_accumulation_and_clipping():
    model = nn.Sequential(mlp().bfloat16(), Lambda(lambda self, x: self.head(x.float()), head=nn.Linear(3, 3)))
    batches = [(torch.randn(16, 6).bfloat16(), torch.randint(3, (16,))) for _ in range(8)]
    models = model, copy.deepcopy(model), copy.deepcopy(model).float()
    optimizers = [torch.optim.AdamW(one.parameters(), lr=0.05) for one in models]
    options = {"batch": {"gradient_accumulation_steps": 2}, "utils": {"max_grad_norm": 0.1}}
    trainer = ORTTrainer(model, optim_config=optimizers[0], loss_fn="cross_entropy", options=options)
    for one, optimizer in zip(models, optimizers, strict=True):
        for index, (x, y) in enumerate(batches):
            if one is model and index < 6:
                trainer.train_step(x, y)
                continue
            (F.cross_entropy(one(x.to(one[0][0].weight.dtype)), y) / 2).backward()
            if index % 2:
                nn.utils.clip_grad_norm_(one.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
    for key in ("exp_avg", "exp_avg_sq"):
        assert_as_close(*([one.state[w][key] for w in one.param_groups[0]["params"]] for one in optimizers))
    assert_as_close(*(list(one.parameters()) for one in models))


@pytest.mark.parametrize("config", [optim.AdamConfig, optim.LambConfig, optim.SGDConfig])
def test_the_configs_update_as_in_float32_and_then_round(config):
    model, batch = convolutional().bfloat16(), images(torch.bfloat16)
    twin, wide = in_float32(model, batch)
    ORTTrainer(model, optim_config=config(lr=0.1)).train_step(**batch)
    ORTTrainer(twin, optim_config=config(lr=0.1)).train_step(**wide)
    torch.testing.assert_close(model.state_dict(), twin.bfloat16().state_dict(), rtol=0, atol=0)


def test_float64_keeps_its_digits():
    model = nn.Sequential(
        nn.Linear(6, 8), nn.LayerNorm(8), nn.ELU(), nn.LeakyReLU(), nn.Softplus(), nn.Linear(8, 3)
    ).double()
    batches = [(torch.randn(rows, 6).double(), torch.randint(3, (rows,))) for rows in (5, 4, 7)]
    assert_follows_pytorch(model, batches, F.cross_entropy, tolerance=1e-10)


def test_float64_operators_without_a_kernel_round_with_a_warning():
    recurrent = Lambda(lambda self, x: self.layer(x)[0].flatten(1), layer=nn.LSTM(2, 3, batch_first=True))
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.GELU(), nn.AvgPool1d(2), recurrent).double()
    batches = [(torch.randn(rows, 2, 6).double(), torch.randint(3, (rows,))) for rows in (5, 4)]
    with pytest.warns(UserWarning, match="no float64 kernel for .*Conv.*LSTM"):
        assert_follows_pytorch(model, batches, F.cross_entropy)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adamax])
def test_float64_accumulates_and_clips(kind):
    model = mlp().double()
    twin = copy.deepcopy(model)
    optimizer = kind(twin.parameters(), lr=0.05)
    options = {"batch": {"gradient_accumulation_steps": 2}, "utils": {"max_grad_norm": 0.1}}
    ours = kind(model.parameters(), lr=0.05)
    trainer = ORTTrainer(model, optim_config=ours, loss_fn=F.mse_loss, options=options)
    for index in range(6):
        x, y = torch.randn(5, 6).double(), torch.randn(5, 3).double()
        trainer.train_step(x, y)
        (F.mse_loss(twin(x), y) / 2).backward()
        if index % 2:
            nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-12, atol=1e-12)


def test_the_types_may_change_between_steps():
    model, batch = convolutional(), images(torch.float32)
    trainer = ORTTrainer(model, optim_config=torch.optim.SGD(model.parameters(), lr=0.1))
    trainer.train_step(**batch)
    model.bfloat16()
    before = model.net[0].weight.clone()
    loss, _ = trainer.train_step(batch["x"].bfloat16(), batch["y"])
    assert loss.dtype == torch.bfloat16
    assert not torch.equal(model.net[0].weight, before)


@pytest.mark.parametrize("native", [True, False])
def test_no_float32_copy_of_a_frozen_weight_outlives_its_reader(tmp_path, native):
    model = with_adapters(llama().bfloat16())
    path = tmp_path / "step.onnx"
    options = {"debug": {"graph_save_paths": {"model_with_training_graph_path": str(path)}}}
    options["utils"] = {"native_kernels": native}
    ORTTrainer(model, optim_config=momentum_sgd(model), options=options).train_step(**text())
    graph = ir.load(path).graph
    places = {node: index for index, node in enumerate(graph)}
    casts = [node for node in graph if node.op_type == "Cast" and node.inputs[0].dtype == ir.DataType.BFLOAT16]
    assert len(casts) > sum(not weight.requires_grad for weight in model.parameters())  # some are for the backward pass
    for cast in casts:
        (reader,) = cast.outputs[0].consumers()
        assert places[reader] - places[cast] <= len(reader.inputs)


@each_half
def test_the_check_catches_an_error_that_is_smaller_than_16_bit_rounding(dtype, monkeypatch):
    monkeypatch.setitem(semantics._REWRITES, torch.dropout, lambda x, p, train: markers.dropout(x, p) * 1.002)
    model = nn.Sequential(nn.Linear(6, 32), nn.Dropout(0.1), nn.Linear(32, 3)).to(dtype)
    trainer = ORTTrainer(model, optim_config=momentum_sgd(model), loss_fn=F.mse_loss)
    with pytest.raises(ExportMismatchError, match="the gradient of"):
        trainer.train_step(torch.randn(8, 6).to(dtype), torch.randn(8, 3).to(dtype))


@each_half
def test_the_check_accepts_a_forward_that_depends_on_its_type(dtype):
    def forward(self, x):
        h = F.dropout(self.layer(x), 0.2) * torch.full((), 0.3, dtype=x.dtype)
        h += torch.randn_like(h) * (torch.arange(3).to(x.dtype) / 7)
        h[:, 0] = h[:, 1].relu()
        h = h / (h.abs().sum(1, keepdim=True) + 100 * torch.finfo(x.dtype).eps)
        return (h * 2 if x.dtype == torch.float32 else h).square().mean(), (x == -9999).sum()

    model = Lambda(forward, layer=nn.Linear(6, 3)).to(dtype)
    x = torch.randn(8, 6).to(dtype)
    x[0, 0] = -9999
    _, missing = ORTTrainer(model, optim_config=momentum_sgd(model)).train_step(x)
    assert missing == 1


def test_the_check_keeps_the_digits_of_activations_that_it_spills_to_a_file():
    def forward(self, x):
        return torch.sin(30 * F.gelu(x + self.shift.bfloat16())).float().sum()

    model = Lambda(forward, shift=torch.randn(200, 200))
    options = {"graph_transformer": {"gelu_recompute": True}}  # which leaves them no room in memory
    trainer = ORTTrainer(model, optim_config=momentum_sgd(model), options=options)
    assert trainer.train_step(torch.randn(200, 200).bfloat16()).isfinite()


def test_a_runtime_that_cannot_bind_bfloat16_refuses_at_once(monkeypatch):
    monkeypatch.delattr(session.ort.OrtValue, "ortvalue_from_numpy_with_onnx_type")
    model = mlp().bfloat16()
    with pytest.raises(UnsupportedModelError, match="Upgrade onnxruntime"):
        ORTTrainer(model, optim_config=momentum_sgd(model), loss_fn=F.mse_loss)


def test_weights_of_8_bits_are_refused():
    model = nn.Linear(6, 3).to(torch.float8_e4m3fn)
    with pytest.raises(UnsupportedModelError, match="float8_e4m3fn, which does not train"):
        ORTTrainer(model, optim_config=momentum_sgd(model), loss_fn=F.mse_loss)


def test_the_default_type_may_have_16_bits():
    def forward(self, x, y):
        scores = self.layer(x) * (y / 7)[:, None] + torch.linspace(0, 1, 3)
        return scores.square().mean(), scores

    try:
        torch.set_default_dtype(torch.bfloat16)
        model = Lambda(forward, layer=nn.Linear(6, 3))
        batch = {"x": torch.randn(9, 6), "y": torch.arange(9)}
        wide_model, wide_batch = in_float32(model, batch)
        theirs = model(**batch)
        ours = ORTTrainer(model, optim_config=momentum_sgd(model)).train_step(**batch)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_as_close(ours, theirs, wide_model(**wide_batch))


def test_an_embedding_with_a_sparse_gradient_passes_the_check():
    model = nn.Sequential(nn.Embedding(5, 16, sparse=True), nn.Linear(16, 3)).bfloat16()
    before = model[0].weight.clone()
    trainer = ORTTrainer(model, optim_config=momentum_sgd(model), loss_fn="cross_entropy")
    trainer.train_step(torch.randint(5, (20,)), torch.randint(3, (20,)))
    assert not torch.equal(model[0].weight, before)
