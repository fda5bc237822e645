"""A load that is refused changes nothing."""

import ml_dtypes
import numpy as np
import pytest
import torch

from ort_trainer import CheckpointError, ORTTrainer
from tests.resume.runs import make_trainer, train
from tests.support import assert_identical, mlp

GONE = object()


@pytest.fixture(scope="module")
def source():
    trainer = make_trainer("torch", seed=0)
    train(trainer, until=4)
    return trainer


@pytest.fixture(scope="module")
def target():
    trainer = make_trainer("torch", seed=1)
    train(trainer, until=7)
    return trainer


def assert_refused(trainer, load, message):
    before = trainer.state_dict()
    with pytest.raises(CheckpointError, match=message):
        load()
    assert_identical(trainer.state_dict(), before)


def edited(state, path, value):
    *parents, key = path.split("/")
    part = state
    for parent in parents:
        part = part[parent]
    if value is GONE:
        del part[key]
    else:
        part[key] = value
    return state


NAMES = [
    ("model/full_precision/4.bias", GONE, r"Missing: '4\.bias'"),
    ("model/full_precision/1.running_var", GONE, "running_var"),
    ("model/full_precision/other", np.zeros(1), "Extra: 'other'"),
    ("optimizer/4.bias", GONE, r"Missing: '4\.bias'"),
    ("optimizer/4.bias/Moment_2", GONE, "Moment_2"),
    ("optimizer/other", {}, "Extra: 'other'"),
]
VALUES = [
    ("model/full_precision/4.bias", np.zeros(4), r"shape \[4\]"),
    ("model/full_precision/4.bias", [0, 0, 0], "array or tensor"),
    ("model/full_precision/4.bias", np.zeros(3, np.longdouble), "array or tensor"),
    ("model/full_precision/4.bias", np.zeros(3, "V4"), "array or tensor"),
    ("model/full_precision/4.bias", np.zeros(3, complex), "complex"),
    ("model", {"0.weight": torch.zeros(8, 6)}, "not laid out"),
    ("optimizer/4.bias/Moment_1", np.zeros(4), r"4\.bias/Moment_1"),
    ("optimizer/4.bias/Update_Count", np.array([0]), "Update_Count"),
    ("trainer_options/optimizer_name", "SGDOptimizer", "restore_optimizer=False"),
    ("train_step_info/step", -1, "'step'"),
    ("train_step_info/optimization_step", 1.5, "'optimization_step'"),
    ("resume/gradients/4.bias", np.zeros(4), "gradient of"),
    ("resume/seed", GONE, "not laid out"),
    ("resume/schedule/scheduler_name", "StepLR", "restore_lr=False"),
    ("resume/schedule/groups", [{}, {}], "2 parameter groups"),
    ("resume/schedule/groups", [None], "schedule"),
    ("resume/schedule/scheduler", 3, "schedule"),
]


@pytest.mark.parametrize(("path", "value", "message"), NAMES)
def test_missing_and_extra_names_need_strict_off(source, target, path, value, message):
    state = edited(source.state_dict(), path, value)
    assert_refused(target, lambda: target.load_state_dict(state), message)
    lenient = make_trainer("torch", seed=2)
    lenient.load_state_dict(state, strict=False)
    assert_identical(lenient.state_dict()["optimizer"]["0.weight"], state["optimizer"]["0.weight"])


@pytest.mark.parametrize(("path", "value", "message"), VALUES)
def test_unfit_values_are_refused_even_without_strict(source, target, path, value, message):
    state = edited(source.state_dict(), path, value)
    assert_refused(target, lambda: target.load_state_dict(state, strict=False), message)


def test_weights_of_other_types_are_converted():
    model = mlp()
    trainer = ORTTrainer(model, None, torch.optim.SGD(model.parameters()))
    for value, dtype in enumerate([ml_dtypes.bfloat16, ">f8", np.float16, np.int8]):
        trainer.load_state_dict({"0.bias": np.full(8, value, dtype)}, strict=False)
        assert model[0].bias.tolist() == [value] * 8


def test_the_file_of_another_model(target, tmp_path):
    model = mlp()
    ORTTrainer(model, None, torch.optim.AdamW(model.parameters())).save_checkpoint(tmp_path / "other.ckpt")
    assert_refused(target, lambda: target.load_checkpoint(tmp_path / "other.ckpt"), "do not match")


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_a_damaged_file(source, target, damage, tmp_path):
    path = tmp_path / "run.ckpt"
    source.save_checkpoint(path)
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(target, lambda: target.load_checkpoint(path), "truncated|checksum")


def test_another_optimizer_loads_without_its_state():
    model = mlp()
    adam = ORTTrainer(model, None, torch.optim.Adam(model.parameters(), lr=0.5))
    other = mlp()
    sgd = ORTTrainer(other, None, torch.optim.SGD(other.parameters(), lr=0.1))
    assert_refused(sgd, lambda: sgd.load_state_dict(adam.state_dict()), "AdamOptimizer.*SGDOptimizer")
    sgd.load_state_dict(adam.state_dict(), restore_optimizer=False, restore_lr=False)
    assert_identical(other.state_dict(), model.state_dict())
    assert sgd.optim_config.param_groups[0]["lr"] == 0.1


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_warning_that_is_an_error(source, target):
    before = target.state_dict()
    with pytest.raises(UserWarning, match="lacks"):
        target.load_state_dict(edited(source.state_dict(), "optimizer", GONE))
    assert_identical(target.state_dict(), before)


def test_a_state_dict_shares_no_memory_with_a_trainer(source):
    state, trainer = source.state_dict(), make_trainer("torch", seed=2)
    trainer.load_state_dict(state)
    for part in (state["model"]["full_precision"], state["optimizer"]["4.bias"], state["resume"]["gradients"]):
        for array in part.values():
            array.fill(7)
    assert_identical(trainer.state_dict(), source.state_dict())
    assert 7 not in source.state_dict()["model"]["full_precision"]["4.bias"]
