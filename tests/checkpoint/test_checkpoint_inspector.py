"""The commands `inspect`, `verify`, `diff` and `extract`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from click.testing import CliRunner

from ort_trainer import checkpoint
from ort_trainer._cli import cli
from ort_trainer.checkpoint._write import write

ROOT = Path(__file__).parents[2]
RUNS = ROOT / "tests" / "data" / "original"
SHARDS = sorted(RUNS.glob("adam.assembled_zero_rank*"))


def run(*args):
    return CliRunner().invoke(cli, list(map(str, args)), catch_exceptions=False, color=True)


def make_state(step=7):
    tied = np.arange(12, dtype=np.float32).reshape(3, 4)
    return {
        "model": {"full_precision": {"embed": tied, "head": tied, "mean": np.ones(2, ml_dtypes.bfloat16)}},
        "optimizer": {"embed": {"Moment_1": np.float32([1, np.nan, 3, np.inf])}},
        "trainer_options": {"optimizer_name": "AdamOptimizer"},
        "train_step_info": {"step": step, "optimization_step": 3},
        "resume": {"lr": 0.002, "accumulated": 1, "gradients": {}, "aliases": {"head": "embed"}, "buffers": ["mean"]},
        "user_dict": {"epoch": 2, "best": float("nan"), "log": [0] * 9, "huge": 10**5000, 3: torch.ones(0)},
    }


@pytest.fixture
def saved(tmp_path):
    write(tmp_path / "a.ckpt", make_state())
    return tmp_path / "a.ckpt"


def imports_of(args, folder):
    command = [sys.executable, "-X", "importtime", *args]
    log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in log.splitlines()}


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_the_summary_shows_counters_optimizer_rate_and_sizes(saved):
    lines = [" ".join(line.split()) for line in run("inspect", saved).stdout.splitlines()]
    assert {
        "train_step_info step 7, optimization_step 3",
        "optimizer AdamOptimizer",
        "learning rate 0.002",
        "parameters 12 in 1 tensor (48 B)",
        "buffers 2 in 1 tensor (4 B)",
        "user_dict epoch: 2",
    } <= set(lines)


def test_json_is_strict_and_has_statistics_of_the_finite_values(saved):
    summary = json.loads(run("inspect", saved, "--json", "--tensors").stdout, parse_constant=pytest.fail)
    assert summary["train_step_info"] == {"step": 7, "optimization_step": 3}
    (moment,) = (tensor for tensor in summary["tensors"] if tensor["name"] == "optimizer/embed/Moment_1")
    assert [moment[key] for key in ("shape", "min", "max", "mean", "std", "nan", "inf")] == [[4], 1, 3, 2, 1, 1, 1]


def test_statistics_hold_across_chunks(tmp_path):
    weight = 1e9 + np.linspace(0, 1, 400_000)
    write(tmp_path / "a.ckpt", {"model": {"full_precision": {"w": weight}}})
    (tensor,) = json.loads(run("inspect", tmp_path / "a.ckpt", "--json", "--tensors").stdout)["tensors"]
    assert (tensor["mean"], tensor["std"]) == pytest.approx((weight.mean(), weight.std()))


def test_the_originals_files_are_summarised_and_verified():
    summary = json.loads(run("inspect", RUNS / "adam_accum_mid.ortcp", "--json").stdout)
    assert summary["train_step_info"] == {"step": 10, "optimization_step": 2}
    assert summary["parameters"]["elements"] == 610
    assert "rank 1 of 2" in run("inspect", SHARDS[1], "--tensors").stdout
    assert "no checksums" in run("verify", SHARDS[1]).stdout


def test_a_folder_lists_its_checkpoints_by_step_and_names_the_broken_ones(saved):
    write(saved.with_name("b"), make_state(step=5))
    saved.with_name("broken.ckpt").touch()
    saved.with_name("metrics.jsonl").write_text("{}")
    _, first, second, broken = run("inspect", saved.parent).stdout.splitlines()
    assert (first.split()[:2], second.split()[:2]) == (["b", "5"], ["a.ckpt", "7"])
    assert "broken.ckpt is damaged" in broken
    assert len(json.loads(run("inspect", saved.parent, "--json").stdout)["checkpoints"]) == 3


def test_verify_finds_the_damage_that_inspect_does_not_look_for(saved):
    assert run("verify", saved).exit_code == 0
    flip_last_byte(saved)
    result = run("verify", saved)
    assert (result.exit_code, run("inspect", saved).exit_code) == (1, 0)
    assert "model/full_precision/mean" in result.stderr


def test_diff_names_what_differs(saved):
    assert run("diff", saved, saved).exit_code == 0
    state = make_state(step=8)
    state["optimizer"]["embed"]["Moment_1"][0] = 1.5
    state["model"]["full_precision"]["mean"] = np.ones(2, np.float32)
    state["user_dict"] |= {"epoch": 2.0, "log": [0] * 8 + [1, 1], "new": 1}
    write(saved.with_name("b.ckpt"), state)
    result = run("diff", saved, saved.with_name("b.ckpt"))
    assert result.exit_code == 1
    assert result.stdout.splitlines() == [
        "model/full_precision/mean: <bfloat16 [2]> != <float32 [2]>",
        "optimizer/embed/Moment_1: 1 of 4 values differ, by at most 0.5",
        "user_dict/epoch: 2 (int) != 2.0 (float)",
        "user_dict/log: 9 items != 10 items",
        "user_dict/log/8: 0 != 1",
        "user_dict/new: only in the second",
        "train_step_info/step: 7 != 8",
    ]


def test_diff_compares_contents_across_formats(tmp_path):
    write(tmp_path / "a.ckpt", checkpoint.load(RUNS / "adam_user_dict.ortcp"))
    assert run("diff", tmp_path / "a.ckpt", RUNS / "adam_user_dict.ortcp").exit_code == 0


def test_extract_writes_every_name_for_pytorch(saved):
    assert run("extract", saved, saved.with_name("w.safetensors")).exit_code == 0
    tied = torch.arange(12.0).reshape(3, 4)
    expected = {"embed": tied, "head": tied, "mean": torch.ones(2, dtype=torch.bfloat16)}
    torch.testing.assert_close(safetensors.torch.load_file(saved.with_name("w.safetensors")), expected)


def test_extract_merges_shards_and_replaces_a_file_only_on_request(saved):
    before = saved.read_bytes()
    assert "--overwrite" in run("extract", *SHARDS, saved).stderr
    assert "checkpoint itself" in run("extract", saved, saved, "--overwrite").stderr
    assert saved.read_bytes() == before
    run("extract", *SHARDS, saved, "--overwrite")
    expected = checkpoint.load(RUNS / "adam.ortcp")["model"]["full_precision"]
    np.testing.assert_equal(safetensors.numpy.load_file(saved), expected)


def test_text_from_a_file_never_reaches_the_terminal_as_control_characters(saved):
    nasty, path = "[red]\x1b]0;title\x07\x9b2J\r\nforged\u202e", saved.with_name("\x1b[31m.ckpt")
    state = {"model": {"full_precision": {nasty: np.ones(1)}}, "trainer_options": {"optimizer_name": nasty}}
    write(path, state | {"user_dict": {nasty: nasty}})
    commands = [("inspect", path, "--tensors"), ("inspect", path, "--json"), ("inspect", path.parent)]
    outputs = [run(*command).output for command in (*commands, ("diff", saved, path), ("verify", path))]
    flip_last_byte(path)
    for output in (*outputs, run("verify", path).output):
        assert all(line.isprintable() and not line.startswith("forged") for line in output.split("\n"))
    assert r"[red]\x1b]0;title\x07" in outputs[0]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["inspect", "none.ckpt"], "does not exist"),
        (["inspect", "."], "holds no checkpoints"),
        (["verify", "."], "is a folder"),
        (["diff", RUNS / "adam.ortcp", RUNS / "cases.json"], "not an ort_trainer checkpoint"),
        (["extract", SHARDS[0], "out.safetensors"], "rank 1 is missing"),
        (["extract", RUNS / "adam.ortcp", "."], "Is a directory"),
    ],
)
def test_a_mistake_gets_one_line_and_status_1(tmp_path, monkeypatch, args, cause):
    monkeypatch.chdir(tmp_path)
    result = run(*args)
    (message,) = result.stderr.splitlines()
    assert (result.exit_code, result.stdout, os.listdir()) == (1, "", [])
    assert cause in message


@pytest.mark.parametrize(
    "args",
    [
        [ROOT / "tools" / "inspect_checkpoint.py", "a.ckpt", "--tensors"],
        ["-m", "ort_trainer", "diff", "a.ckpt", "a.ckpt"],
        ["-m", "ort_trainer", "extract", *SHARDS, "out.safetensors"],
        ["-c", "from ort_trainer import checkpoint; checkpoint.load('a.ckpt')"],
    ],
)
def test_neither_torch_nor_onnx_runtime_is_imported(saved, args):
    assert imports_of(args, saved.parent) & {"numpy", "torch", "onnxruntime"} == {"numpy"}


def test_a_summary_avoids_every_slow_import_even_with_bfloat16_weights(saved):
    imported = imports_of(["-m", "ort_trainer", "inspect", "a.ckpt"], saved.parent)
    assert imported & {"numpy", "ml_dtypes", "h5py", "onnx", "torch"} == {"numpy"}
