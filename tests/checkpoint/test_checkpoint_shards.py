"""Merging the files of several ranks."""

import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from ort_trainer import CheckpointError, checkpoint
from ort_trainer.checkpoint._read import open_checkpoint
from ort_trainer.checkpoint._write import write

RUNS = Path(__file__).parents[1] / "data" / "original"
WHOLE = RUNS / "adam.ortcp"


@pytest.fixture
def shards(tmp_path):
    return [shutil.copyfile(RUNS / f"adam.assembled_zero_rank{rank}.ortcp", tmp_path / f"{rank}") for rank in (0, 1)]


def put(path, key, value):
    with h5py.File(path, "r+") as file:
        file.pop(key, None)
        if value is not None:
            file[key] = value


def test_shards_in_any_order_merge_into_the_whole_checkpoint(shards):
    for paths in (shards, shards[::-1]):
        np.testing.assert_equal(checkpoint.aggregate_checkpoints(paths, pytorch_format=False), checkpoint.load(WHOLE))


def test_the_default_result_is_a_pytorch_state_dict(shards):
    expected = {name: torch.from_numpy(w) for name, w in checkpoint.load(WHOLE)["model"]["full_precision"].items()}
    torch.testing.assert_close(checkpoint.aggregate_checkpoints(shards), expected, rtol=0, atol=0)


def test_an_unsharded_file_gives_none():
    assert checkpoint.aggregate_checkpoints([WHOLE]) is None


def test_the_lowest_ranks_user_dict_is_kept(shards):
    for rank, path in enumerate(shards):
        put(path, "user_dict", pickle.dumps({"rank": rank}).hex())
    with open_checkpoint(*shards[::-1]) as state:
        assert state["user_dict"] == {"rank": 0}


def test_weights_cut_under_mixed_precision_are_joined(shards):
    bias = checkpoint.load(WHOLE)["model"]["full_precision"]["fc2.bias"]
    for path, piece in zip(shards, (bias[:8], bias[8:]), strict=True):
        put(path, "trainer_options/mixed_precision", True)
        put(path, "model/full_precision/fc2.bias", piece)
    np.testing.assert_array_equal(checkpoint.aggregate_checkpoints(shards)["fc2.bias"], bias)


@pytest.mark.parametrize(("row_partition", "axis"), [(0, 1), (1, 0)])
def test_megatron_slices_are_joined_after_zero(tmp_path, row_partition, axis):
    weight = np.arange(24.0).reshape(4, 6)
    for rank in range(4):
        part = np.split(weight, 2, axis)[rank % 2]
        state = {
            "model": {"full_precision": {"w": part}},
            "optimizer": {"w": {"Moment_1": np.split(-part.ravel(), [5])[rank // 2], "Update_Count": np.array([3])}},
            "partition_info": {"w": {"original_dim": part.shape, "megatron_row_partition": [row_partition]}},
            "trainer_options": {"zero_stage": 1, "world_size": 4, "world_rank": rank, "horizontal_parallel_size": 2},
        }
        write(tmp_path / f"{rank}.ckpt", state)
    merged = checkpoint.aggregate_checkpoints(tmp_path.iterdir(), pytorch_format=False)
    np.testing.assert_equal(merged["model"], {"full_precision": {"w": weight}})
    np.testing.assert_equal(merged["optimizer"], {"w": {"Moment_1": -weight, "Update_Count": [3]}})


@pytest.mark.parametrize(
    ("chosen", "cause"),
    [([], "No checkpoint"), ([0], "rank 1 is missing"), ([0, 1, 1], "rank 1 is repeated"), ([0, 2], "not a shard")],
)
def test_the_wrong_set_of_files_is_refused(shards, chosen, cause):
    paths = [[*shards, WHOLE][index] for index in chosen]
    with pytest.raises(CheckpointError, match=cause), open_checkpoint(*paths):
        pytest.fail("the state was handed out")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("train_step_info/step", 6, "different steps"),
        ("model/full_precision/fc1.bias", np.zeros(24, np.float32), "disagree on 'fc1.bias'"),
        ("optimizer/fc2.bias/Update_Count", [7], "disagree on 'fc2.bias/Update_Count'"),
        ("optimizer/fc2.bias/Moment_1", np.zeros(3, np.float32), "do not fit together"),
        ("optimizer", None, "Only some"),
        ("trainer_options/optimizer_name", "LambOptimizer", "different runs: optimizer_name"),
        ("trainer_options/world_rank", 2, "rank 2 of 2"),
    ],
)
def test_shards_that_do_not_belong_together_are_refused(shards, key, value, cause):
    put(shards[1], key, value)
    with pytest.raises(CheckpointError, match=cause):
        checkpoint.aggregate_checkpoints(shards)
