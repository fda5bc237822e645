"""The run's folder, with the cases on which other trainers have failed their users."""

import errno
import os

import onnxruntime
import pytest
import torch

from ort_trainer import CheckpointError, InputError, ORTTrainer, checkpoint
from ort_trainer._fit import saver
from tests.fit.fitting import (
    BATCHES,
    contents,
    interrupt_after,
    logged,
    restart,
    saved_steps,
    shuffled,
    trained_state,
    untimed,
)
from tests.support import assert_identical, mlp


class Killed(BaseException):
    """Gets past `fit` without a save, as SIGKILL does."""


def kill_after(micro_batch):
    def on_step(info, loss):
        if info.step == micro_batch:
            raise Killed

    return on_step


def losses_of(trainer, loader=BATCHES, **settings):
    losses = []
    trainer.fit(loader, on_step=lambda info, loss: losses.append(loss), **settings)
    return losses


class Graded:
    """An evaluation loader whose loss follows the grade of each step: the higher, the worse."""

    def __init__(self, trainer, grades):
        self.trainer, self.grades = trainer, grades

    def __iter__(self):
        logits = self.trainer.eval_step(inputs := BATCHES[0][0].repeat(2, 1) * 100)
        wrong = self.grades[self.trainer.train_step_info.optimization_step - 1]
        yield inputs, torch.cat([logits.argmin(1)[:wrong], logits.argmax(1)[wrong:]])


def test_save_after_step_3_of_6(tmp_path):
    batches = [(x * scale, y) for scale in (1, 2) for x, y in BATCHES]
    expected = losses_of(restart(), batches, epochs=1)
    with pytest.raises(Killed):
        restart().fit(batches, epochs=1, checkpoint_dir=tmp_path, checkpoint_every=3, on_step=kill_after(5))
    assert (saved_steps(tmp_path), len(logged(tmp_path))) == ([3], 5)
    assert losses_of(restart(), batches, epochs=1, checkpoint_dir=tmp_path) == expected[3:]
    assert [row["loss"] for row in logged(tmp_path)] == expected


def test_resume_at_the_end_of_every_epoch(tmp_path):
    parts = [losses_of(restart(), epochs=epochs, checkpoint_dir=tmp_path) for epochs in (1, 2, 3)]
    assert [len(part) for part in parts] == [3, 3, 3]
    assert [loss for part in parts for loss in part] == losses_of(restart(), epochs=3)


def test_resume_inside_the_warm_up(tmp_path):
    restart().fit(BATCHES, max_steps=2, checkpoint_dir=tmp_path)
    history = restart().fit(BATCHES, max_steps=8, checkpoint_dir=tmp_path)
    expected = [0.05 * (0.1 + 0.9 * min(step, 6) / 6) for step in range(8)]
    assert [row["lr"] for row in history] == pytest.approx(expected)
    assert [row["step"] for row in history] == list(range(1, 9))


def test_load_before_the_first_step_then_save_at_once(tmp_path):
    restart(accumulation=2).fit(shuffled(), epochs=1, checkpoint_dir=tmp_path / "run")
    (saved,) = (tmp_path / "run").glob("*.ckpt")
    (trainer := restart(accumulation=2, seed=5)).load_checkpoint(saved)
    trainer.fit(shuffled(), epochs=1, checkpoint_dir=tmp_path / "other")
    assert_identical(checkpoint.load(tmp_path / "other" / saved.name), checkpoint.load(saved))


@pytest.mark.parametrize(
    ("accumulation", "stop"), [(4, 2), (1, 7)], ids=["inside a window", "inside the second shuffled epoch"]
)
def test_resume_with_dropout(accumulation, stop, tmp_path):
    expected = losses_of(restart(accumulation), shuffled(), epochs=2)
    with pytest.raises(KeyboardInterrupt):
        restart(accumulation).fit(shuffled(), epochs=2, checkpoint_dir=tmp_path, on_step=interrupt_after(stop))
    assert losses_of(restart(accumulation, seed=1), shuffled(), epochs=2, checkpoint_dir=tmp_path) == expected[stop:]


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["truncated", "empty", "altered"],
)
def test_a_damaged_newest_file_gives_way_to_the_one_before(damage, tmp_path):
    expected = losses_of(restart(), max_steps=6, checkpoint_dir=tmp_path, checkpoint_every=2)
    newest = tmp_path / "step-00000006.ckpt"
    newest.write_bytes(damaged := damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match="step-00000006.ckpt .* goes on from step-00000004.ckpt") as caught:
        assert losses_of(restart(), max_steps=6, checkpoint_dir=tmp_path) == expected[4:]
    assert "Use an earlier" not in str(caught.pop(UserWarning).message)
    assert (tmp_path / "step-00000006.ckpt.damaged").read_bytes() == damaged
    assert saved_steps(tmp_path) == [2, 4, 6]


def test_a_checkpoint_of_a_later_release_is_not_taken_for_a_damaged_one(tmp_path):
    restart().fit(BATCHES, max_steps=2, checkpoint_dir=tmp_path, checkpoint_every=1)
    newest = tmp_path / "step-00000002.ckpt"
    newest.write_bytes(newest.read_bytes().replace(b'"format_version":"1"', b'"format_version":"9"'))
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="has format version 9"):
        restart().fit(BATCHES, max_steps=3, checkpoint_dir=tmp_path)
    assert contents(tmp_path) == before


def test_keep_1_and_the_save_fails(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    settings = {"checkpoint_dir": tmp_path, "checkpoint_every": 2, "keep": 1}
    (trainer := restart()).fit(BATCHES, max_steps=2, **settings)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_disk)
        with pytest.raises(CheckpointError, match="No space"), pytest.warns(UserWarning, match="metrics.jsonl") as got:
            trainer.fit(BATCHES, max_steps=6, **settings)
    assert got.pop(UserWarning).filename == __file__
    assert sorted(os.listdir(tmp_path)) == ["metrics.jsonl", "step-00000002.ckpt"]
    assert len(losses_of(trainer, max_steps=6, **settings)) == 2  # the trainer still has its work
    assert saved_steps(tmp_path) == [6]


def test_keep_2_and_the_best_is_the_oldest(tmp_path):
    trainer = restart()
    evaluation = {"eval_loader": Graded(trainer, [0, 12, 12, 12, 12]), "eval_every": 1}
    trainer.fit(BATCHES, max_steps=5, checkpoint_dir=tmp_path, checkpoint_every=1, keep=2, **evaluation)
    assert saved_steps(tmp_path) == [1, 4, 5]


def test_the_best_survives_a_resume_until_it_is_beaten(tmp_path):
    for steps, kept in [(3, [2, 3]), (5, [2, 5]), (7, [6, 7])]:
        trainer = restart()
        evaluation = {"eval_loader": Graded(trainer, [12, 3, 12, 12, 12, 0, 12]), "eval_every": 1}
        trainer.fit(BATCHES, max_steps=steps, checkpoint_dir=tmp_path, keep=1, **evaluation)
        assert saved_steps(tmp_path) == kept


def test_order_comes_from_the_stored_step(tmp_path):
    restart().fit(BATCHES, max_steps=11, checkpoint_dir=tmp_path, checkpoint_every=1)
    (tmp_path / "step-00000011.ckpt").rename(tmp_path / "step-00000001.ckpt")
    for path in tmp_path.iterdir():
        os.utime(path, (1e9, 1e9))
    assert len(losses_of(restart(), max_steps=12, checkpoint_dir=tmp_path)) == 1
    assert saved_steps(tmp_path) == [10, 11, 12]


def other_model(model=None):
    model = model or mlp(classes=4)
    return ORTTrainer(model, optim_config=torch.optim.AdamW(model.parameters()), loss_fn="cross_entropy")


def test_a_new_run_in_a_used_folder_is_refused_and_deletes_nothing(tmp_path):
    restart().fit(BATCHES, max_steps=5, checkpoint_dir=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="has reached step 5, and resume=False"):
        restart().fit(BATCHES, max_steps=2, checkpoint_dir=tmp_path, resume=False)
    with pytest.raises(CheckpointError, match=r"Cannot resume from .* choose another folder"):
        other_model().fit(BATCHES, max_steps=9, checkpoint_dir=tmp_path)
    assert contents(tmp_path) == before


def test_a_folder_with_no_whole_checkpoint_is_left_alone(tmp_path):
    restart().fit(BATCHES, max_steps=2, checkpoint_dir=tmp_path)
    (tmp_path / "step-00000002.ckpt").write_bytes(b"")
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match=r"No checkpoint in .* is whole"):
        restart().fit(BATCHES, max_steps=4, checkpoint_dir=tmp_path)
    assert contents(tmp_path) == before
    with pytest.raises(CheckpointError, match="it is a file"):
        restart().fit(BATCHES, max_steps=4, checkpoint_dir=tmp_path / "metrics.jsonl")


@pytest.mark.parametrize("limits", [{"epochs": 1}, {"max_steps": 2}, {"max_steps": 5}])
def test_a_finished_run_does_nothing_more(limits, tmp_path):
    settings = {"checkpoint_dir": tmp_path, "eval_loader": BATCHES, **limits}
    first, second = restart(accumulation=2), restart(accumulation=2, seed=1)
    history = first.fit(shuffled(), **settings)
    before = contents(tmp_path)
    assert second.fit(shuffled(), on_step=pytest.fail, **settings) == history
    assert_identical(trained_state(second), trained_state(first))
    assert contents(tmp_path) == before


def test_a_finished_run_can_be_exported_by_a_new_trainer(tmp_path):
    for model in (first := mlp(), mlp()):
        (trainer := other_model(model)).fit(BATCHES, epochs=1, checkpoint_dir=tmp_path)
    trainer.export_for_inference(tmp_path / "model.onnx")
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": BATCHES[1][0].numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), first(BATCHES[1][0]))


def test_only_its_own_files_are_deleted(tmp_path):
    restart().save_checkpoint(tmp_path / "mine.ckpt")
    for name in ("notes.txt", "step-1.ckpt", "step-00000001.ckpt.bak", ".notes.partial"):
        (tmp_path / name).write_text("the user's")
    before = contents(tmp_path)
    restart().fit(BATCHES, epochs=2, checkpoint_dir=tmp_path, checkpoint_every=1, keep=1, resume=False)
    after = contents(tmp_path)
    assert after.items() >= before.items()
    assert after.keys() - before.keys() == {"metrics.jsonl", "step-00000006.ckpt"}


def test_a_line_that_a_kill_cut_short_is_dropped(tmp_path):
    restart().fit(BATCHES, max_steps=2, checkpoint_dir=tmp_path)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    restart().fit(BATCHES, max_steps=4, checkpoint_dir=tmp_path)
    assert untimed(logged(tmp_path)) == untimed(restart().fit(BATCHES, max_steps=4))


def test_without_checkpoint_every_saves_come_by_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(saver, "_SECONDS_BETWEEN_SAVES", -1)
    restart().fit(BATCHES, epochs=1, checkpoint_dir=tmp_path, keep=None)
    assert saved_steps(tmp_path) == [1, 2, 3]


class FailsAtTheThird(list):
    def __iter__(self):
        yield from self[:2]
        raise OSError("a sample is unreadable")


def fail_at_step_2(info, loss):
    if info.step == 2:
        raise ZeroDivisionError


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (InputError, {"loader": [*BATCHES[:2], (BATCHES[2][0], BATCHES[2][1] + 9)]}),
        (OSError, {"loader": FailsAtTheThird(BATCHES)}),
        (OSError, {"eval_loader": FailsAtTheThird(BATCHES), "eval_every": 2}),
        (ZeroDivisionError, {"on_step": fail_at_step_2}),
    ],
)
def test_an_error_does_not_cost_the_steps_before_it(error, arguments, tmp_path):
    with pytest.raises(error, match="saved at step 2"):
        restart().fit(**{"loader": BATCHES, "epochs": 2, "checkpoint_dir": tmp_path, **arguments})
    assert losses_of(restart(), epochs=2, checkpoint_dir=tmp_path) == losses_of(restart(), epochs=2)[2:]


def test_an_error_before_any_step_leaves_the_folder_free(tmp_path):
    with pytest.raises(InputError):
        restart().fit([("text", 3.0, None)], epochs=1, checkpoint_dir=tmp_path)
    assert len(restart().fit(BATCHES, epochs=1, checkpoint_dir=tmp_path, resume=False)) == 3


def test_a_script_in_two_phases_resumes_in_either(tmp_path):
    def script(folder, on_step=None):
        trainer = restart()
        trainer.fit(BATCHES, epochs=1, checkpoint_dir=folder, on_step=on_step)
        trainer.optim_config.param_groups[0]["lr"] /= 10
        trainer.fit(BATCHES, epochs=3, checkpoint_dir=folder, on_step=on_step)
        return trained_state(trainer)

    for stop in (2, 3, 5):
        with pytest.raises(KeyboardInterrupt):
            script(tmp_path / "parts", interrupt_after(stop))
    assert_identical(script(tmp_path / "parts"), script(tmp_path / "whole"))
    assert logged(tmp_path / "parts")[3]["lr"] == pytest.approx(0.00275)


def test_steps_between_calls_are_kept_and_outdate_the_evaluation(tmp_path):
    (trainer := restart()).fit(BATCHES, max_steps=2, checkpoint_dir=tmp_path, eval_loader=BATCHES)
    trainer.train_step(BATCHES[0])
    trainer.fit(BATCHES, max_steps=3, checkpoint_dir=tmp_path)
    assert checkpoint.load(tmp_path / "step-00000003.ckpt")["resume"]["loop"]["eval_loss"] is None


def test_a_trainer_that_is_ahead_of_the_folder_is_warned(tmp_path):
    restart().fit(BATCHES, max_steps=1, checkpoint_dir=tmp_path)
    (trainer := restart()).fit(BATCHES, max_steps=3)
    with pytest.warns(UserWarning, match="was at step 3, and goes back"):
        trainer.fit(BATCHES, max_steps=4, checkpoint_dir=tmp_path)


def test_a_second_run_in_the_same_process_is_refused(tmp_path):
    def on_step(info, loss):
        with pytest.raises(CheckpointError, match="in use by another run"):
            other_model().fit(BATCHES, epochs=1, checkpoint_dir=tmp_path / "." / "run")

    assert len(restart().fit(BATCHES, max_steps=2, checkpoint_dir=tmp_path / "run", on_step=on_step)) == 2
