"""The monitored value, early stopping, the best weights and the user's state, in one run and over restarts."""

import pytest
import torch
from click.testing import CliRunner

from ort_trainer import CheckpointError
from ort_trainer._cli.inspector import inspect
from tests.fit.fitting import (
    BATCHES,
    Average,
    Scripted,
    contents,
    early_stopping,
    interrupt_after,
    restart,
    saved_steps,
    shuffled,
    trained_state,
    untimed,
)
from tests.support import assert_identical


def run(folder, seed=0, stop_after=None, **changes):
    trainer = restart(seed=seed)
    average = Average(trainer)
    arguments = early_stopping(trainer, average) | {"on_step": interrupt_after(stop_after, average.on_step)}
    history = trainer.fit(shuffled(), checkpoint_dir=folder, **arguments | changes)
    return {"history": untimed(history), "trained": trained_state(trainer), "average": average.state}


def plain_run(steps):
    trainer = restart()
    trainer.fit(shuffled(), max_steps=steps, progress=False)
    return trained_state(trainer)


@pytest.mark.parametrize("has_folder", [False, True])
def test_it_stops_early_with_the_best_weights_and_the_last_optimizer_state(tmp_path, has_folder):
    result = run(tmp_path if has_folder else None)
    assert result["average"]["evaluations"] == [2, 4, 6, 8, 10] and len(result["history"]) == 10
    assert_identical(result["trained"], plain_run(4)[:1] + plain_run(10)[1:])
    if has_folder:
        assert saved_steps(tmp_path) == [4, 10]
        header, best, _ = CliRunner().invoke(inspect, [str(tmp_path)]).stdout.splitlines()
        assert "eval_score" in header and best.startswith("step-00000004.ckpt") and best.endswith("best")


def test_a_run_that_is_interrupted_after_every_step_ends_as_an_unbroken_one(tmp_path):
    expected = run(None)
    for step in range(1, 11):
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path, seed=step - 1, stop_after=step)
    assert_identical(run(tmp_path, seed=11), expected)
    before = contents(tmp_path)
    assert_identical(run(tmp_path, seed=12), expected)
    assert {name: data for name, data in contents(tmp_path).items() if name != ".lock"} == {
        name: data for name, data in before.items() if name != ".lock"
    }


def test_more_patience_goes_on_from_the_last_weights(tmp_path):
    run(tmp_path)
    longer = run(tmp_path, seed=1, patience=5)
    assert len(longer["history"]) == 14
    assert_identical(longer, run(None, patience=5))


def test_a_script_with_a_second_stage_passes_the_first_when_it_resumes(tmp_path):
    def script(folder, seed, stop_after=None):
        trainer = restart(seed=seed)
        average = Average(trainer)
        arguments = early_stopping(trainer, average) | {"checkpoint_dir": folder}
        trainer.fit(shuffled(), **arguments)
        trainer.optim_config.param_groups[0]["weight_decay"] = 0.5
        second = {"metrics": {"score": Scripted(trainer, {12: 0.9})}, "patience": 4, "state": None}
        history = trainer.fit(
            shuffled(), **arguments | second | {"on_step": interrupt_after(stop_after, average.on_step)}
        )
        return untimed(history), trained_state(trainer), average.state

    expected = script(tmp_path / "unbroken", 0)
    assert len(expected[0]) == 20
    with pytest.raises(KeyboardInterrupt):
        script(tmp_path / "broken", 0, stop_after=13)
    assert_identical(script(tmp_path / "broken", 1), expected)


def test_what_on_eval_does_to_the_rate_is_saved_even_if_it_then_raises(tmp_path):
    def script(folder, seed, fails_at=None):
        trainer = restart(seed=seed)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(trainer.optim_config, "max", patience=1)

        def on_eval(row):
            plateau.step(row["eval_score"] or 0.0)
            if row["step"] == fails_at:
                raise ZeroDivisionError

        changes = {"on_eval": on_eval, "state": {"plateau": plateau}, "patience": 5, "checkpoint_dir": folder}
        return untimed(trainer.fit(shuffled(), **early_stopping(trainer, Average(trainer)) | changes))

    expected = script(None, 0)
    assert expected[-1]["lr"] == pytest.approx(0.05 / 100)
    for seed, step in enumerate((6, 8)):
        with pytest.raises(ZeroDivisionError):
            script(tmp_path, seed, step)
    assert script(tmp_path, 2) == expected


def test_another_monitor_takes_its_count_from_the_history(tmp_path):
    run(tmp_path, max_steps=8, monitor="eval_loss", mode="min", patience=None, keep=None, checkpoint_every=2)
    result = run(tmp_path, seed=1)
    assert len(result["history"]) == 10
    assert_identical(result["trained"][0], plain_run(4)[0])


def test_best_weights_that_are_gone_get_a_warning(tmp_path):
    run(tmp_path)
    (tmp_path / "step-00000004.ckpt").unlink()
    with pytest.warns(match="those of step 4, have not been kept"):
        run(tmp_path)


def test_a_state_that_is_new_changed_or_unsavable(tmp_path):
    def fit(steps, **state):
        restart().fit(BATCHES, max_steps=steps, checkpoint_dir=tmp_path, state=state, progress=False)

    first = torch.nn.Linear(2, 2)
    fit(1, layer=first)
    with pytest.warns(match="no state for 'other'"):
        fit(2, other=torch.nn.Linear(1, 1))
    with pytest.raises(CheckpointError, match=r"state\['layer'\] cannot load"):
        fit(3, layer=torch.nn.Linear(3, 3))
    second = torch.nn.Linear(2, 2)
    fit(3, layer=second)
    assert torch.equal(second.weight, first.weight)
    unsavable = Average(restart())
    unsavable.state = {"value": object()}
    with pytest.raises(CheckpointError, match=r"Cannot save state\['x'\]"):
        restart().fit(BATCHES, epochs=1, state={"x": unsavable})
