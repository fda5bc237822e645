"""`ORTTrainer` with an optimizer that Accelerate, Lightning or Fabric has wrapped."""

import copy

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from lightning.fabric import Fabric
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch.optim import AdamW
from torch.optim.lr_scheduler import StepLR

from ort_trainer import ORTTrainer
from tests.support import assert_identical, classification_batches, mlp

WRAPPERS = {
    "accelerate": lambda optimizer: Accelerator(cpu=True).prepare(optimizer),
    "lightning": LightningOptimizer,
    "fabric": lambda optimizer: Fabric(accelerator="cpu").setup_optimizers(optimizer),
}


def trainer_for(model, wrap, schedules_wrapper):
    plain = AdamW(model.parameters(), lr=0.05)
    wrapped = wrap(plain)
    scheduler = StepLR(wrapped if schedules_wrapper else plain, 2, 0.5)
    return ORTTrainer(model, None, wrapped, F.cross_entropy, {"lr_scheduler": scheduler}), plain


@pytest.mark.filterwarnings("error::UserWarning:torch.optim")
@pytest.mark.parametrize("schedules_wrapper", [False, True])
@pytest.mark.parametrize("library", WRAPPERS)
def test_it_trains_and_resumes_as_the_plain_optimizer_does(library, schedules_wrapper, tmp_path):
    model = mlp()
    twin, resumed = copy.deepcopy(model), mlp()
    trainer, plain = trainer_for(model, WRAPPERS[library], schedules_wrapper)
    twin_optimizer = AdamW(twin.parameters(), lr=0.05)
    twin_scheduler = StepLR(twin_optimizer, 2, 0.5)
    for x, y in classification_batches(5):
        trainer.train_step(x, y)
        F.cross_entropy(twin(x), y).backward()
        twin_optimizer.step()
        twin_scheduler.step()
        twin.zero_grad()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(plain.state_dict()["state"], twin_optimizer.state_dict()["state"])

    trainer.save_checkpoint(tmp_path / "run.ckpt")
    second, _ = trainer_for(resumed, WRAPPERS[library], schedules_wrapper)
    second.load_checkpoint(tmp_path / "run.ckpt")
    for batch in classification_batches(3):
        trainer.train_step(batch)
        second.train_step(batch)
    assert_identical(resumed.state_dict(), model.state_dict())


@pytest.mark.parametrize("library", WRAPPERS)
def test_a_bundle_leaves_the_wrapped_schedule_where_it_is(library, tmp_path):
    trainer, plain = trainer_for(mlp(), WRAPPERS[library], schedules_wrapper=True)
    trainer.train_step(*classification_batches(1))
    trainer.export_training_bundle(tmp_path / "bundle", updates=8)
    assert plain.param_groups[0]["lr"] == 0.05


def test_a_wrapper_with_a_step_of_its_own_runs_it():
    class Twice(AcceleratedOptimizer):
        def step(self, closure=None):
            super().step(closure)
            super().step(closure)

    model = mlp()
    Accelerator(cpu=True)
    plain = AdamW(model.parameters())
    trainer = ORTTrainer(model, None, Twice(plain), F.cross_entropy)
    trainer.train_step(*classification_batches(1))
    state = trainer.state_dict()
    trainer.train_step(*classification_batches(1))
    trainer.load_state_dict(state)
    assert plain.state[model[0].weight]["step"] == 2
