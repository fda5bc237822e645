"""What shows a run to its user: `plot`, `inspect` and TensorBoard."""

import json
import signal
import sys

import matplotlib.image
import pytest
from click.testing import CliRunner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ort_trainer import ConfigError
from ort_trainer._cli import cli
from ort_trainer._cli.curves import draw
from tests.fit.fitting import BATCHES, logged, restart


def command(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def run(tmp_path):
    folder = tmp_path / "$x^$"  # which matplotlib would take for a broken formula
    evaluation = [(x, (y + 1) % 3) for x, y in BATCHES]
    restart().fit(BATCHES, epochs=5, eval_loader=evaluation, checkpoint_dir=folder, checkpoint_every=3, keep=2)
    return folder


def test_inspect_lists_a_run_and_marks_the_best(run):
    best = min((row for row in logged(run) if "eval_loss" in row), key=lambda row: row["eval_loss"])
    listing = json.loads(command("inspect", run, "--json").stdout)
    assert listing["best"] == str(run / f"step-{best['step']:08}.ckpt")
    assert [(saved["epoch"], saved["batch"]) for saved in listing["checkpoints"]][-2:] == [(4, 0), (5, 0)]
    (line,) = [line for line in command("inspect", run).stdout.splitlines() if line.endswith("best")]
    assert line.startswith(f"step-{best['step']:08}.ckpt")
    assert f"evaluation loss   {best['eval_loss']:.6g}" in command("inspect", listing["best"]).stdout


def test_plot_writes_a_picture(run, tmp_path):
    assert command("plot", run).stdout == f"Wrote {run / 'metrics.png'}\n"
    assert matplotlib.image.imread(run / "metrics.png").std() > 0.05
    assert command("plot", run / "metrics.jsonl", "-o", tmp_path / "new" / "a.SVG").exit_code == 0
    assert "Evaluation loss" in (tmp_path / "new" / "a.SVG").read_text()


def test_the_curves_are_the_logged_figures(run):
    rows = logged(run)
    for axes, key in zip(draw(rows, "").axes, ("loss", "eval_loss", "lr", "samples_per_second"), strict=True):
        assert axes.lines[0].get_xydata().tolist() == [[row["step"], row[key]] for row in rows if key in row]


def test_a_long_curve_is_smoothed_and_odd_values_are_left_out():
    rows = [{"step": step, "loss": step % 2} for step in range(1, 1001)]
    rows += [{"step": 1001, "loss": None, "lr": "high"}, {"step": 1002, "loss": float("nan")}]
    loss, _, rate, _ = draw(rows, "").axes
    assert loss.lines[1].get_ydata().tolist() == [0.5] * 100
    assert not rate.lines


def test_mistakes_in_plot_get_one_message(run, tmp_path, monkeypatch):
    (tmp_path / "empty.jsonl").touch()
    for arguments, message in [
        ([tmp_path], "There is no file"),
        ([tmp_path / "empty.jsonl"], "holds no steps"),
        ([run, "-o", run / "metrics.jsonl"], "Cannot draw into a .jsonl file"),
        ([run, "-o", tmp_path], "Is a directory"),
    ]:
        result = command("plot", *arguments)
        assert (result.exit_code, message in result.stderr) == (1, True), result.stderr
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in command("plot", run).stderr


def test_a_command_ends_with_130_after_ctrl_c(tmp_path, monkeypatch):
    def run_demo(*arguments):
        restart().fit(BATCHES, epochs=1, on_step=lambda *_: signal.raise_signal(signal.SIGINT))

    monkeypatch.setattr("ort_trainer._cli.demo_training.run_demo", run_demo)
    result = command("demo", "--dir", tmp_path)
    assert (result.exit_code, "Interrupted at step 1" in result.stderr) == (130, True)


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    settings = {"checkpoint_dir": tmp_path, "checkpoint_every": 2, "tensorboard": True}
    restart().fit(BATCHES, max_steps=4, **settings)
    (tmp_path / "step-00000004.ckpt").unlink()
    history = restart().fit(BATCHES, max_steps=6, **settings)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in history])


def test_tensorboard_that_is_not_installed(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(ConfigError, match="pip install tensorboard"):
        restart().fit(BATCHES, epochs=1, tensorboard=tmp_path)
