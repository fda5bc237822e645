"""The runs recorded from the original ORTTrainer, from the start and from its checkpoints."""

import contextlib
import json
import shutil

import h5py
import numpy as np
import pytest
import torch

from ort_trainer import CheckpointError, TrainStepInfo, checkpoint, optim
from tests.original.recorded import CASES, DATA, batch, load_run, make_trainer, section
from tests.support import assert_identical

SHARDS = [DATA / f"adam.assembled_zero_rank{rank}.ortcp" for rank in (1, 0)]
WARNINGS = {"adam_weights_only": "lacks the optimizer's state", "adam_accum_mid": "inside an accumulation window"}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def assert_goes_on_as_recorded(model, trainer, case, start, prefix=""):
    run, info, scheduler = load_run(case), trainer._train_step_info, trainer.options.lr_scheduler
    count = len(run["x"]) - start
    for index, loss, rate in zip(
        range(start, start + count), run[f"{prefix}loss"][-count:], run[f"{prefix}lr"][-count:], strict=True
    ):
        updates = info.optimization_step
        assert_close(trainer.train_step(*batch(run, index))[0], loss)
        assert (info.step, info.optimization_step) == (index + 1, run["optimization_step"][index])
        assert scheduler is None or scheduler.get_last_lr() == [pytest.approx(rate, rel=1e-6)]
        assert info.optimization_step == updates or info.lr == pytest.approx(rate, rel=1e-6)
    final = {name: torch.from_numpy(array) for name, array in section(run, f"{prefix}final").items()}
    torch.testing.assert_close(dict(model.state_dict()), final, rtol=0, atol=1e-4)
    if not prefix:
        assert_has_moments(trainer, section(run, "final_optimizer"))


def assert_has_moments(trainer, expected):
    entries = trainer.state_dict()["optimizer"].items()
    actual = {f"{name}/{key}": value for name, entry in entries for key, value in entry.items()}
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert (actual[key].dtype, actual[key].shape) == (value.dtype, value.shape)
        # Second moments are far below 1e-4, so the bound is relative to each array's size.
        np.testing.assert_allclose(actual[key], value, rtol=0, atol=1e-4 * min(1, np.abs(value).max()))


@pytest.mark.parametrize("case", CASES)
def test_from_the_initial_weights(case):
    model, trainer = make_trainer(case)
    model.load_state_dict({name: torch.from_numpy(w) for name, w in section(load_run(case), "initial").items()})
    assert_goes_on_as_recorded(model, trainer, case, 0)


@pytest.mark.filterwarnings("error::UserWarning:ort_trainer")
@pytest.mark.parametrize("case", CASES)
def test_from_the_originals_checkpoint(case):
    model, trainer = make_trainer(case)
    with pytest.warns(UserWarning, match=WARNINGS[case]) if case in WARNINGS else contextlib.nullcontext():
        user_dict = trainer.load_checkpoint(DATA / f"{case}.ortcp")
    assert user_dict == (CASES[case]["user_dict"] or {})
    prefix = "" if CASES[case]["resume_matches_uninterrupted"] else "resumed_"
    assert_goes_on_as_recorded(model, trainer, case, CASES[case]["checkpoint_after"], prefix)


def test_from_zero_shards():
    model, trainer = make_trainer("adam")
    trainer.load_checkpoint(*SHARDS)
    assert_goes_on_as_recorded(model, trainer, "adam", 5)


def test_aggregated_shards_load_as_a_state_dict_with_their_counters():
    (_, merged), (_, whole) = make_trainer("adam"), make_trainer("adam")
    merged.load_state_dict(checkpoint.aggregate_checkpoints(SHARDS, pytorch_format=False))
    whole.load_checkpoint(DATA / "adam.ortcp")
    for part in ("model", "optimizer", "train_step_info"):
        assert_identical(merged.state_dict()[part], whole.state_dict()[part])


def test_one_shard_alone_is_refused():
    with pytest.raises(CheckpointError, match="rank"):
        make_trainer("adam")[1].load_checkpoint(SHARDS[0])


def test_a_file_without_counters_loads_the_rest_and_warns_at_the_callers_line(tmp_path):
    path = shutil.copyfile(DATA / "adam.ortcp", tmp_path / "old.ortcp")
    with h5py.File(path, "r+") as file:
        del file["train_step_info"]
    _, trainer = make_trainer("adam")
    with pytest.warns(UserWarning, match="lacks the step counters") as caught:
        trainer.load_checkpoint(path)
    assert caught[0].filename == __file__
    run = load_run("adam")
    assert_close([trainer.train_step(*batch(run, index))[0] for index in range(5, 12)], run["loss"][5:])
    assert trainer.state_dict()["train_step_info"] == {"step": 7, "optimization_step": 7}


def test_a_file_that_turns_out_unreadable_changes_nothing(tmp_path):
    path = shutil.copyfile(DATA / "adam.ortcp", tmp_path / "packed.ortcp")
    with h5py.File(path, "r+") as file:
        group = file["optimizer/norm.weight"]
        values = group.pop("Moment_2")[()]
        chunk = group.create_dataset("Moment_2", data=values, compression="gzip").id.get_chunk_info(0)
    with open(path, "r+b") as file:
        file.seek(chunk.byte_offset)
        file.write(bytes(chunk.size))
    _, trainer = make_trainer("adam")
    before = trainer.state_dict()
    with pytest.raises(CheckpointError):
        trainer.load_checkpoint(path)
    assert_identical(trainer.state_dict(), before)


@pytest.mark.parametrize("case", ["sgd", "adam", "adam_no_bias_correction"])
def test_the_state_dict_has_the_schema_and_values_of_the_originals_file(case):
    _, trainer = make_trainer(case)
    trainer.load_checkpoint(DATA / f"{case}.ortcp")
    state = trainer.state_dict()
    del state["resume"]
    assert_identical(state, checkpoint.load(DATA / f"{case}.ortcp"))


@pytest.mark.parametrize("entry", json.loads((DATA / "lr_schedules.json").read_text()), ids=lambda e: e["name"])
def test_schedules(entry):
    scheduler, config = getattr(optim, entry["name"])(**entry["args"]), optim.SGDConfig(lr=entry["base_lr"])
    rates = [scheduler.get_lr(TrainStepInfo(config, optimization_step=step)) for step in range(len(entry["lr"]))]
    assert rates == [[pytest.approx(rate, rel=1e-12, abs=1e-15)] for rate in entry["lr"]]
