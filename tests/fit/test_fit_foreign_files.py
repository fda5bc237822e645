"""Files that `fit` did not write stay as they are, whatever their names."""

import json

import pytest
import torch
from click.testing import CliRunner

from ort_trainer._cli import cli
from tests.fit.fitting import BATCHES, contents, logged, restart, trained_state
from tests.support import assert_identical


@pytest.mark.parametrize(
    "text", ['{"step": 1, "accuracy": 0.9}\n', '{"step": 7, "loss": 0.5}\n', '{"epoch": 1}', "notes without an end"]
)
def test_someone_elses_metrics_file(text, tmp_path):
    (tmp_path / "metrics.jsonl").write_text(text)
    with pytest.warns(UserWarning, match="the history is in metrics.fit.jsonl"):
        restart().fit(BATCHES, max_steps=2, checkpoint_dir=tmp_path, resume=False)
    assert [row["step"] for row in restart().fit(BATCHES, max_steps=3, checkpoint_dir=tmp_path)] == [1, 2, 3]
    assert (tmp_path / "metrics.jsonl").read_text() == text


def test_lines_that_the_script_adds_to_the_metrics_stay(tmp_path):
    def log(info, loss):
        with (tmp_path / "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": 100 * info.step, "accuracy": 0.9}), file=file)

    for steps in 2, 4:
        history = restart().fit(BATCHES, max_steps=steps, checkpoint_dir=tmp_path, eval_loader=BATCHES, on_step=log)
    assert [row["step"] for row in logged(tmp_path)] == [1, 100, 2, 200, 3, 300, 4, 400]
    assert history == logged(tmp_path)[::2]


@pytest.mark.filterwarnings("ignore:.*goes on from")
def test_files_with_names_like_its_own(tmp_path):
    settings = {"checkpoint_dir": tmp_path, "checkpoint_every": 1, "keep": 1}
    restart().fit(BATCHES, max_steps=2, **settings)
    for step in 1, 4, 99:
        torch.save({"step": step}, tmp_path / f"step-{step:08d}.ckpt")
    for name in "step-00000005.rank0-of-2.ckpt", "step-00000003.ckpt.damaged", ".step-notes.partial":
        (tmp_path / name).write_text("mine")
    (tmp_path / ".lock").touch()
    theirs = {name: held for name, held in contents(tmp_path).items() if name != "metrics.jsonl"}
    del theirs["step-00000002.ckpt"]
    (tmp_path / "step-00000003.ckpt").touch()
    for steps in 4, 6:
        (trainer := restart()).fit(BATCHES, max_steps=steps, **settings)
    after = contents(tmp_path)
    assert after.items() >= theirs.items()
    assert after.keys() - theirs.keys() == {"metrics.jsonl", "step-00000003.ckpt.2.damaged", "step-00000006.ckpt"}
    (unbroken := restart()).fit(BATCHES, max_steps=6)
    assert_identical(trained_state(trainer), trained_state(unbroken))


def test_checkpoints_that_the_script_saves_under_its_names(tmp_path):
    theirs = {}

    def save(info, loss):
        trainer.save_checkpoint(path := tmp_path / f"step-{info.step:08d}.ckpt")
        theirs[path.name] = contents(tmp_path)[path.name]

    for steps in 2, 4:
        (trainer := restart()).fit(
            BATCHES, max_steps=steps, checkpoint_dir=tmp_path, checkpoint_every=1, keep=1, on_step=save
        )
    assert contents(tmp_path).items() >= theirs.items()
    assert contents(tmp_path).keys() - theirs.keys() == {"metrics.jsonl", "step-000000004.ckpt"}


def test_extract_does_not_replace_a_model(tmp_path):
    restart().save_checkpoint(tmp_path / "run.ckpt")
    (model := tmp_path / "model.ONNX").write_text("mine")
    result = CliRunner().invoke(cli, ["extract", str(tmp_path / "run.ckpt"), str(model), "--overwrite"])
    assert (result.exit_code, model.read_text()) == (1, "mine")
    assert "export_for_inference" in result.output
