"""Every release must open tests/data/bundle-1. Never write that folder again.

The first release exported it with `updates=4` after the first three of BATCHES, and a runner trained the next two.
"""

import shutil

import pytest
import torch

from tests.bundle.bundles import Runner
from tests.resume.test_format_1 import BATCHES, make_parts, make_trainer, trained_in_pytorch
from tests.support import ROOT

FOLDER = ROOT / "tests" / "data" / "bundle-1"


@pytest.mark.filterwarnings("error:The state lacks")
def test_it_goes_on_in_a_runner_and_then_in_the_trainer_as_an_unbroken_pytorch_run(tmp_path):
    twin = trained_in_pytorch()
    runner = Runner(shutil.copytree(FOLDER, tmp_path / "bundle"))
    for batch in BATCHES[5:7]:
        runner.step(*(tensor.contiguous() for tensor in batch))
    model, *rest = make_parts()
    trainer = make_trainer(model, *rest)
    trainer.load_checkpoint(FOLDER)
    assert trainer.train_step_info.step == 5
    trainer.load_checkpoint(runner.save())
    for batch in BATCHES[7:]:
        trainer.train_step(batch)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    info = trainer.train_step_info
    assert (info.step, info.optimization_step, info.lr) == (9, 4, 0.05)
