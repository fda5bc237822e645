"""Every release must open tests/data/format-1.ckpt. Never write that file again.

The first release saved it after all but the last four of BATCHES, from the parts that `make_parts` gives.
"""

import numpy as np
import pytest
import torch
from torch import nn

from ort_trainer import ORTTrainer, checkpoint
from tests.support import ROOT, assert_identical

PATH = ROOT / "tests" / "data" / "format-1.ckpt"
USER_DICT = {"epoch": 2, "name": "première", "best": (0.25, None), "seen": {3}, "curve": np.arange(3.0), 7: b"\0"}
BATCHES = [(x[:, :3], x[:, 3:]) for x in torch.arange(180.0).square().remainder(17).div(8).sub(1).reshape(9, 4, 5)]


def make_parts():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2))
    model[1].load_state_dict({"weight": torch.linspace(-1, 1, 6).reshape(2, 3), "bias": torch.zeros(2)})
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


def make_trainer(model, optimizer, scheduler):
    options = {"lr_scheduler": scheduler, "batch": {"gradient_accumulation_steps": 2}, "utils": {"seed": 1}}
    return ORTTrainer(model, None, optimizer, "mse", options)


def trained_in_pytorch():
    twin, optimizer, scheduler = make_parts()
    for step, (x, y) in enumerate(BATCHES, 1):
        (nn.functional.mse_loss(twin(x), y) / 2).backward()
        if step % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return twin


def test_it_opens_whole():
    state = checkpoint.load(PATH)
    assert state["train_step_info"] == {"step": 5, "optimization_step": 2}
    assert state["model"]["full_precision"].keys() == make_parts()[0].state_dict().keys()
    assert state["optimizer"]["1.weight"].keys() == {"Moment_1", "Moment_2", "Update_Count"}
    assert_identical(state["user_dict"], USER_DICT)
    assert list(map(type, state["user_dict"].values())) == list(map(type, USER_DICT.values()))


@pytest.mark.filterwarnings("error:The state lacks")
def test_it_resumes_as_an_unbroken_pytorch_run():
    twin = trained_in_pytorch()
    model, *rest = make_parts()
    trainer = make_trainer(model, *rest)
    assert_identical(trainer.load_checkpoint(PATH), USER_DICT)
    for batch in BATCHES[5:]:
        trainer.train_step(batch)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    info = trainer.train_step_info
    assert (info.step, info.optimization_step, info.lr) == (9, 4, 0.05)
