"""Defects of the original ORTTrainer that this one lacks.

Beside other tests: clipping and Lamb on the CPU (test_config_formulas), fetches inside a window
(test_original_arguments), counters from shards (test_recorded_runs), the partial sum of a window (tests/resume).
"""

import copy
import io
import pickle
import shutil

import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ort_trainer import CheckpointError, ConfigError, ORTTrainer, optim
from tests.original import recorded
from tests.support import assert_identical, classification_batches, mlp


def make_trainer(config=None, model=None, **options):
    return ORTTrainer(model or mlp(), None, config or optim.AdamConfig(lr=0.1), "cross_entropy", options)


def assert_descends_as_pytorch(model, batches, window=1):
    """Plain SGD with the default options, grad_norm_clip among them, compared in the caller's module."""
    twin = copy.deepcopy(model)
    trainer = make_trainer(optim.SGDConfig(lr=0.5), model, batch={"gradient_accumulation_steps": window})
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.5)
    for step, (x, y) in enumerate(batches, 1):
        loss = F.cross_entropy(twin(x), y)
        (loss / window).backward()
        if step % window == 0:
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(trainer.train_step(x, y)[0], loss.detach())
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.fixture(scope="module")
def used():
    trainer = make_trainer()
    for batch in classification_batches(3):
        trainer.train_step(*batch)
    return trainer


def test_matrices_and_convolutions_use_their_latest_weights_and_sgd_is_right_by_default():
    model = nn.Sequential(nn.Conv2d(2, 16, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 3))
    assert_descends_as_pytorch(model, [(torch.randn(5, 2, 4, 4), torch.randint(3, (5,))) for _ in range(4)])


def test_equal_tensors_of_few_elements_train_apart():
    model = nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3), nn.LayerNorm(3))
    assert_descends_as_pytorch(model, classification_batches(3, inputs=2))


def test_sgd_accumulates_in_float32():
    assert_descends_as_pytorch(mlp(), classification_batches(6), window=3)


def test_strides_are_respected():
    batches = [
        (torch.randn(6, 5).T, torch.randint(3, (10,))[::2]),
        (torch.randn(1, 6).expand(5, 6), torch.arange(5) % 3),
    ]
    assert_descends_as_pytorch(mlp(), batches)


def test_a_load_before_the_first_step_keeps_the_counters_and_is_checked(used):
    state, trainer = used.state_dict(), make_trainer()
    trainer.load_state_dict(state)
    assert (trainer.train_step_info.step, trainer.train_step_info.optimization_step) == (3, 3)
    del state["model"]["full_precision"]["0.bias"]
    with pytest.raises(RuntimeError, match=r"Missing: '0\.bias'"):
        make_trainer().load_state_dict(state)


def test_absent_weights_and_their_moments_stay_as_trained(used):
    before, state = used.state_dict(), used.state_dict()
    del state["model"]["full_precision"]["0.bias"], state["optimizer"]["0.bias"]
    used.load_state_dict(state, strict=False)
    assert_identical(used.state_dict(), before)


def test_a_pytorch_format_dict_loads(used):
    model, flat = mlp(), used.state_dict(pytorch_format=True)
    make_trainer(model=model).load_state_dict(flat)
    assert all(type(tensor) is torch.Tensor for tensor in flat.values())
    assert_identical(dict(model.state_dict()), used.state_dict()["model"]["full_precision"])


def test_a_refused_load_leaves_the_counters(used):
    trainer = make_trainer(optim.SGDConfig())
    with pytest.raises(AssertionError, match="AdamOptimizer"):
        trainer.load_state_dict(used.state_dict(), strict=False)
    assert trainer.train_step_info.step == 0


def test_counters_come_back_as_python_ints(used):
    trainer = make_trainer()
    trainer.load_state_dict(
        used.state_dict() | {"train_step_info": {"step": np.int64(3), "optimization_step": np.int64(3)}}
    )
    assert type(trainer.train_step_info.step) is type(trainer.train_step_info.optimization_step) is int


def test_a_user_dict_runs_no_code(tmp_path):
    class MakesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    path = shutil.copyfile(recorded.DATA / "adam.ortcp", tmp_path / "run.ortcp")
    with h5py.File(path, "r+") as file:
        file["user_dict"] = pickle.dumps({"epoch": 2, "object": MakesFile()}).hex()
    _, trainer = recorded.make_trainer("adam")
    with pytest.warns(UserWarning, match="object"):
        assert trainer.load_checkpoint(path) == {"epoch": 2}
    assert trainer.train_step_info.step == 5 and not (tmp_path / "made").exists()


def test_a_save_before_the_first_step_loads(tmp_path):
    first, second = make_trainer(), make_trainer()
    first.save_checkpoint(tmp_path / "run.ckpt")
    assert second.load_checkpoint(tmp_path / "run.ckpt") == {}
    assert_identical(second.state_dict(), first.state_dict())


def test_file_objects_load(used):
    file, trainer = io.BytesIO(), make_trainer()
    used.save_checkpoint(file)
    file.seek(0)
    trainer.load_checkpoint(file)
    assert_identical(trainer.state_dict(), used.state_dict())


def test_group_dicts_are_left_as_given():
    groups = [{"params": ["0.bias"], "lambda": 0.1}]
    for kind in (optim.AdamConfig, optim.AdamConfig, optim.LambConfig):
        make_trainer(kind(groups))
    assert groups == [{"params": ["0.bias"], "lambda": 0.1}]


def test_an_unknown_weight_in_a_group_is_refused():
    with pytest.raises(ConfigError, match=r"Did you mean '0\.bias'"):
        make_trainer(optim.AdamConfig([{"params": ["0.bais"], "lambda_coef": 0.0}]))


def test_an_int_decay_and_a_later_change_of_alpha_take_effect():
    model = mlp()
    twin, config = copy.deepcopy(model), optim.AdamConfig(lr=0.1, lambda_coef=1, epsilon=1e-3)
    trainer = make_trainer(config, model, utils={"grad_norm_clip": False})
    optimizer = torch.optim.AdamW(twin.parameters(), lr=0.1, weight_decay=1, eps=1e-3)
    for alpha, (x, y) in zip([0.9, 0.5, 0.2], classification_batches(3), strict=True):
        config.alpha, optimizer.param_groups[0]["betas"] = alpha, (alpha, 0.999)
        trainer.train_step(x, y)
        optimizer.zero_grad()
        F.cross_entropy(twin(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_an_end_rate_above_the_peak_is_explained():
    trainer = make_trainer(lr_scheduler=optim.PolyWarmupLRScheduler(10, lr_end=0.5))
    with pytest.raises(ConfigError, match="lr_end must be below"):
        trainer.train_step(*classification_batches(1)[0])


def test_an_existing_or_missing_path_raises_the_built_in_error(used, tmp_path):
    path = tmp_path / "run.ckpt"
    with pytest.raises(FileNotFoundError):
        used.load_checkpoint(path)
    used.save_checkpoint(path, {"try": 1})
    with pytest.raises(FileExistsError) as error:
        used.save_checkpoint(path, {"try": 2})
    assert isinstance(error.value, CheckpointError) and used.load_checkpoint(path) == {"try": 1}
    used.save_checkpoint(path, {"try": 3}, overwrite=True)
    assert used.load_checkpoint(path) == {"try": 3}
