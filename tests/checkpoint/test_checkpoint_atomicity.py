"""A save leaves the target whole or absent, whatever happens to it."""

import os
import signal
import stat
import subprocess
import sys

import numpy as np
import pytest

from ort_trainer import CheckpointError, checkpoint
from ort_trainer._base.atomic import atomic_write
from ort_trainer.checkpoint._write import write

STATE = {"model": {"full_precision": {"w": np.ones(3)}}, "train_step_info": {"step": 1, "optimization_step": 1}}

# The kernel stops this save after 1 MB: by killing the process, or by failing the write as a full disk does.
SAVE_UNDER_A_SIZE_LIMIT = """
import resource, signal, sys
import numpy as np
from ort_trainer.checkpoint._write import write

signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
write(sys.argv[1], {"model": {"full_precision": {"w": np.zeros(10**6)}}}, overwrite=True)
"""


def save_under_a_size_limit(path, handler):
    command = [sys.executable, "-c", SAVE_UNDER_A_SIZE_LIMIT, str(path), handler]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture
def saved(tmp_path):
    write(tmp_path / "run.ckpt", STATE)
    return tmp_path / "run.ckpt"


def test_a_kill_during_a_save_leaves_the_previous_file_and_the_next_save_clears_up(saved):
    before = saved.read_bytes()
    assert save_under_a_size_limit(saved, "SIG_DFL").returncode == -signal.SIGXFSZ
    assert saved.read_bytes() == before
    (leftover,) = set(saved.parent.iterdir()) - {saved}
    assert (leftover.stat().st_size, leftover.suffix) == (10**6, ".partial")
    write(saved, STATE, overwrite=True)
    assert list(saved.parent.iterdir()) == [saved]


def test_a_failing_write_leaves_the_previous_file_and_nothing_else(saved):
    before = saved.read_bytes()
    assert f"CheckpointError: Cannot save {saved}: File too large" in save_under_a_size_limit(saved, "SIG_IGN").stderr
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_an_existing_file_is_replaced_only_on_request(saved):
    later = STATE | {"train_step_info": {"step": 2, "optimization_step": 2}}
    with pytest.raises(CheckpointError, match="overwrite=True") as caught:
        write(saved, later)
    assert isinstance(caught.value, FileExistsError)
    assert checkpoint.load(saved)["train_step_info"]["step"] == 1
    write(saved, later, overwrite=True)
    assert checkpoint.load(saved)["train_step_info"]["step"] == 2


def test_of_two_writers_the_first_to_finish_wins_and_neither_removes_the_others_temporary(tmp_path):
    target = tmp_path / "file"
    with pytest.raises(FileExistsError), atomic_write(target, overwrite=False) as slow:
        slow.write_text("slow")
        with atomic_write(target, overwrite=False) as fast:
            fast.write_text("fast")
        assert slow.read_text() == "slow"
    assert target.read_text() == "fast"
    assert list(tmp_path.iterdir()) == [target]


def test_a_file_system_without_hard_links_works(tmp_path, monkeypatch):
    def refuse(*paths):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    write(tmp_path / "a.ckpt", STATE)
    assert os.listdir(tmp_path) == ["a.ckpt"]


def test_ctrl_c_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "file", overwrite=True):
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []


def test_the_file_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    target, synced, fsync = tmp_path / "a.ckpt", [], os.fsync

    def record(descriptor):
        synced.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), target.exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    write(target, STATE)
    assert synced == [(False, False), (True, True)]


def test_parents_are_created_and_the_file_has_ordinary_permissions(tmp_path):
    target = tmp_path / "a" / "b" / ("[long]" * 42)
    write(target, STATE)
    (tmp_path / "ordinary").touch()
    assert target.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


@pytest.mark.parametrize(
    ("name", "cause"), [(".", "Is a directory"), ("run.ckpt/a", "Not a directory"), ("pipe", "Not a regular file")]
)
def test_a_path_that_cannot_be_a_file_is_refused(saved, name, cause):
    os.mkfifo(saved.parent / "pipe")
    with pytest.raises(CheckpointError, match=cause):
        write(saved.parent / name, STATE, overwrite=True)
