"""Either trainer resumes from the other's checkpoints, and ours from its own exactly."""

import shutil

import pytest
import transformers

from ort_trainer import huggingface
from tests.huggingface.runs import assert_same_data, bert, trainer_for
from tests.support import assert_identical

SAVING = {"save_strategy": "steps", "save_steps": 1, "gradient_accumulation_steps": 4}


def losses(trainer):
    return [(row["loss"], row["grad_norm"]) for row in trainer.state.log_history if "loss" in row]


@pytest.mark.parametrize(
    ("first", "second"), [(huggingface.Trainer, transformers.Trainer), (transformers.Trainer, huggingface.Trainer)]
)
def test_from_the_other_trainer(first, second, tmp_path):
    unbroken = trainer_for(first, tmp_path, **SAVING)
    unbroken.train()
    for step in (2, 3, 4):
        shutil.rmtree(tmp_path / f"checkpoint-{step}")
    resumed = trainer_for(second, tmp_path, **SAVING)
    resumed.train(resume_from_checkpoint=True)
    assert_same_data(losses(resumed), losses(unbroken))
    assert_same_data(resumed.model.state_dict(), unbroken.model.state_dict())


@pytest.mark.parametrize("smoothing", [0.0, 0.1], ids=["fused", "ORTModule"])
def test_with_dropout_bit_for_bit(smoothing, tmp_path):
    def make(folder, **changes):
        changes |= {"label_smoothing_factor": smoothing, "eval_strategy": "steps", **SAVING}
        return trainer_for(huggingface.Trainer, tmp_path / folder, lambda: bert(dropout=0.2), **changes)

    unbroken = make("unbroken")
    unbroken.train()
    for step in (1, 2):  # inside an epoch, and at its end
        resumed = make("resumed")
        resumed.train(resume_from_checkpoint=str(tmp_path / "unbroken" / f"checkpoint-{step}"))
        assert losses(resumed) == losses(unbroken)
        assert_identical(resumed.model.state_dict(), unbroken.model.state_dict())
    other = make("other", seed=1, data_seed=42)
    other.train()
    assert losses(other)[0] != losses(unbroken)[0]
