import copy
import tempfile

import pytest
import torch
from torch import nn

from ort_trainer import ConfigError, InputError, ORTTrainer, optim
from tests.onnx_files.files import exported
from tests.support import Lambda, assert_identical, classification_batches, mlp


def _noisy_network():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.GELU(), nn.Linear(8, 3))


def test_a_profiled_run_has_the_bits_of_another(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    original = _noisy_network()
    batches = classification_batches(5)
    runs = []
    for profiles in (False, True):
        model = copy.deepcopy(original)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        options = {
            "batch": {"gradient_accumulation_steps": 2},
            "utils": {"seed": 3},
            "lr_scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        }
        trainer = ORTTrainer(model, optim_config=optimizer, loss_fn="cross_entropy", options=options)
        losses = []
        for batch in batches:
            if profiles:
                before = trainer.state_dict(), len(optimizer.state), torch.get_rng_state()
                trainer.profile(*batches[0])
                assert_identical((trainer.state_dict(), len(optimizer.state), torch.get_rng_state()), before)
            losses.append(trainer.train_step(*batch)[0])
        assert all(weight.grad is None for weight in model.parameters())
        runs.append((losses, trainer.state_dict()))
    assert_identical(*runs)
    assert not [path for path in tmp_path.iterdir() if not path.name.startswith("torch")]


def test_kernels_and_gradients_are_charged_to_their_modules(native):
    def forward(model, x, labels):
        return nn.functional.cross_entropy(model.head(model.block(model.wide(x))).mean(1), labels)

    block = nn.TransformerEncoderLayer(32, 2, 16, batch_first=True, activation="gelu")
    model = Lambda(forward, wide=nn.Linear(512, 32), block=block, head=nn.Linear(32, 3))
    optimizer = torch.optim.Adam(model.parameters())
    trainer = ORTTrainer(model, optim_config=optimizer, options={"utils": {"native_kernels": native}})
    profile = trainer.profile(torch.randn(4, 64, 512), labels=torch.randint(3, (4,)))

    modules = profile.by_module()
    for name in ("wide", "block.self_attn", "block.linear1", "block.norm2", "(model)"):
        assert modules[name].forward_milliseconds > 0 and modules[name].backward_milliseconds > 0
    assert modules["wide"].written_bytes >= 4 * (4 * 64 * 32 + 512 * 32)  # its result and its weight's gradient
    assert modules["(update)"].milliseconds == profile.total.update_milliseconds > 0
    children = profile.by_module(depth=1)
    assert children.keys() == {"wide", "block", "head", "(model)", "(update)"}
    for costs in (modules, children, profile.by_operator()):
        assert sum(cost.milliseconds for cost in costs.values()) == pytest.approx(profile.total.milliseconds)
    assert ("AdamUpdate" in profile.by_operator()) == native
    size = sum(weight.nbytes for weight in model.parameters())
    assert profile.state_bytes == {"weights": size, "gradients": size, "optimizer": 2 * size}
    assert "wide (Linear)" in str(profile)
    assert len(profile.table(rows=2).splitlines()) == 2 + 2 * 5
    with pytest.raises(ConfigError, match="rows must be"):
        profile.table(rows=0)


def test_the_peak_has_the_activations_that_the_backward_pass_reads():
    model = nn.Sequential(nn.Linear(2, 256), *(nn.Sigmoid() for _ in range(8)), nn.Linear(256, 3))
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig(), loss_fn="cross_entropy")
    (batch,) = classification_batches(1, size=128, inputs=2)
    profile = trainer.profile(batch)
    activation = 128 * 256 * 4
    assert 8 * activation <= profile.total.bytes_at_peak < 11 * activation < profile.total.written_bytes
    assert profile.by_module()["1"].bytes_at_peak == activation
    assert "(loss_fn)" in profile.by_module()


def test_the_nodes_inside_a_loop_are_charged_to_its_module():
    model = Lambda(lambda model, x: model.lstm(x)[0].square().mean(), lstm=nn.LSTM(4, 4))
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig(), options={"utils": {"native_kernels": False}})
    profile = trainer.profile(torch.randn(50, 2, 4))
    assert profile.by_module()["lstm"].calls > 50
    assert 0 < profile.by_operator()["Scan"].milliseconds < profile.total.backward_milliseconds


def test_a_file_is_profiled_by_its_layers():
    (batch,) = classification_batches(1)
    trainer = ORTTrainer(exported(mlp(), batch[:1]), optim_config=optim.LambConfig(), loss_fn="cross_entropy")
    before = trainer.state_dict()
    assert {"0", "1", "2", "(loss_fn)", "(update)"} == trainer.profile(*batch).by_module().keys()
    assert_identical(trainer.state_dict(), before)


def test_an_update_in_pytorch_is_said_to_be_missing_and_a_bad_batch_is_refused():
    model = mlp()
    trainer = ORTTrainer(model, optim_config=torch.optim.NAdam(model.parameters()), loss_fn="cross_entropy")
    ((x, y),) = classification_batches(1)
    assert "NAdam makes its own update, which is not measured" in str(trainer.profile(x, y))
    with pytest.raises(InputError):
        trainer.profile(x, y + 5)
