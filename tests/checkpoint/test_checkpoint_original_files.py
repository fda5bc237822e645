"""The HDF5 files of Microsoft's ORTTrainer, and the pickle inside them."""

import argparse
import json
import os
import pickle
import shutil
from collections import Counter, OrderedDict, deque
from pathlib import Path

import h5py
import numpy as np
import pytest

from ort_trainer import CheckpointError, checkpoint

RUNS = Path(__file__).parents[1] / "data" / "original"
CASES = json.loads((RUNS / "cases.json").read_text())


@pytest.fixture
def path(tmp_path):
    return shutil.copyfile(RUNS / "adam.ortcp", tmp_path / "adam.ortcp")


def load_with_pickle(path, data):
    with h5py.File(path, "r+") as file:
        file["user_dict"] = data.hex()
    state = checkpoint.load(path)
    assert len(state["model"]["full_precision"]) == 6
    return state["user_dict"]


@pytest.mark.parametrize("case", CASES)
def test_every_recorded_checkpoint_reads_as_h5py_reads_it(case):
    state = checkpoint.load(RUNS / f"{case}.ortcp")
    assert state["train_step_info"]["step"] == CASES[case]["checkpoint_after"]
    assert state.get("user_dict") == CASES[case]["user_dict"]
    assert ("optimizer" in state) == CASES[case]["include_optimizer_states"]
    assert {type(value) for value in state["trainer_options"].values()} == {int, bool, str}
    with h5py.File(RUNS / f"{case}.ortcp") as file:
        for name, dataset in file["model/full_precision"].items():
            np.testing.assert_array_equal(state["model"]["full_precision"][name], dataset[()], strict=True)
        for name, slots in file.get("optimizer", {}).items():
            np.testing.assert_equal(state["optimizer"][name], {slot: slots[slot][()] for slot in slots})


def test_an_older_file_without_counters_loads(path):
    with h5py.File(path, "r+") as file:
        del file["train_step_info"]
    assert checkpoint.load(path).keys() == {"model", "optimizer", "trainer_options"}


def test_slashes_in_names_and_repacked_arrays_load(path):
    with h5py.File(path, "r+") as file:
        file.create_dataset("model/full_precision/block/w", data=np.arange(500.0), compression="gzip")
        file["optimizer/block/w/Moment_1"] = np.arange(3, dtype=">f4")
        file["model/full_precision/count"] = np.int64(4)
    state = checkpoint.load(path)
    np.testing.assert_array_equal(state["model"]["full_precision"]["block/w"], np.arange(500.0))
    np.testing.assert_array_equal(state["model"]["full_precision"]["count"], np.array(4), strict=True)
    np.testing.assert_array_equal(state["optimizer"]["block/w"]["Moment_1"], np.float32([0, 1, 2]), strict=True)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda file: file.clear(), "before its first step"),
        (lambda file: file.move("model", "layers"), "without a 'model' group"),
        (lambda file: file.update(a=h5py.ExternalLink("other.h5", "/")), "is a link"),
        (lambda file: file.create_dataset("a", (4,), "u1", external=[("other.bin", 0, 4)]), "not in the file"),
        (lambda file: file.create_dataset("a", (10**12,), "f4", chunks=(10,)), "more data than the file holds"),
        (lambda file: file.update(a=np.zeros(1, [("x", "f4")])), "never wrote"),
        (lambda file: file["model"].update(loop=file["model"]), "appears twice"),
        (lambda file: file.create_group("a/" * 70 + "a"), "nested too deeply"),
    ],
)
def test_other_hdf5_files_are_refused(path, edit, cause):
    with h5py.File(path, "r+") as file:
        edit(file)
    with pytest.raises(CheckpointError, match=cause):
        checkpoint.load(path)


@pytest.mark.parametrize("length", [8, 100, 20_000, 34_391])
def test_a_truncated_file_is_refused(path, length):
    os.truncate(path, length)
    with pytest.raises(CheckpointError, match="damaged"):
        checkpoint.load(path)


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_and_arrays_come_out_of_the_pickle(path, protocol):
    user_dict = {
        "plain": [None, True, 2**70, 0.5, 1j, "é", b"\xff", b"", bytearray(b"a"), (1,), {2}, frozenset({3})],
        "mappings": [OrderedDict(b=1, a=2), Counter("aab"), {(1, 2): 3}],
        "arrays": [np.arange(6.0).reshape(2, 3).T, np.zeros((0, 2), bool), np.array(["ab"]), np.array(3, np.int8)],
        "scalars": {np.int64(1): np.float32(0.5), 2: np.bool_(True)},
    }
    assert repr(load_with_pickle(path, pickle.dumps(user_dict, protocol))) == repr(user_dict)


def test_numpy_1_module_names_are_understood(path):
    data = pickle.dumps({"a": np.arange(2), "s": np.float32(2)}, 3).replace(b"numpy._core", b"numpy.core")
    np.testing.assert_equal(load_with_pickle(path, data), {"a": [0, 1], "s": 2})


def test_anything_else_is_left_out_and_never_run(path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(path.parent / "ran"),)

    others = {"call": [MakesAFolder()], "args": argparse.Namespace(a=1), "objects": np.array([None])}
    user_dict = {"epoch": 3, "nested": {"kept": 1, "queue": deque([1]), "function": print, print: 1}, **others}
    with pytest.warns(UserWarning, match=r"left out user_dict\['nested'\]\['queue'\].*mkdir"):
        assert load_with_pickle(path, pickle.dumps(user_dict)) == {"epoch": 3, "nested": {"kept": 1}}
    assert not (path.parent / "ran").exists()


@pytest.mark.parametrize("data", [b"", b"\x80\x04}", pickle.dumps([1]), b"}r\xff\xff\xff\x7f.", b"\x82\x01."])
def test_a_broken_pickle_costs_only_the_user_dict(path, data):
    with pytest.warns(UserWarning, match="left out all of user_dict"):
        assert load_with_pickle(path, data) == {}


def test_a_circular_value_is_left_out(path):
    circular = []
    circular.append(circular)
    with pytest.warns(UserWarning, match="nested over 64"):
        assert load_with_pickle(path, pickle.dumps({"loop": circular, "epoch": 1})) == {"epoch": 1}
