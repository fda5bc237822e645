"""The trainer and a torch optimizer hold one state between them."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef

from ort_trainer import ORTTrainer
from tests.support import assert_identical, classification_batches, mlp

OPTIMIZERS = {
    "SGD": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, dampening=0.3),
    "AdamW": lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-4),
    "Adagrad": lambda weights: torch.optim.Adagrad(weights, 0.1, lr_decay=0.1, initial_accumulator_value=0.5),
}


class Side:
    def __init__(self, model, name):
        self.model, self.optimizer = model, OPTIMIZERS[name](model.parameters())

    def step(self, *batches):
        for x, y in batches:
            (F.cross_entropy(self.model(x), y) / len(batches)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self):
        return self.model.state_dict(), self.optimizer.state_dict()["state"]


def make_sides(name, **options):
    model = mlp()
    theirs, ours = Side(copy.deepcopy(model), name), Side(model, name)
    return theirs, ours, ORTTrainer(model, None, ours.optimizer, "cross_entropy", options)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_pytorch_and_the_trainer_take_turns_and_see_loads(name):
    theirs, ours, trainer = make_sides(name)

    def take_turns(*steps):
        for step, batch in zip(steps, classification_batches(len(steps)), strict=True):
            theirs.step(batch)
            step(batch)
            torch.testing.assert_close(ours.state(), theirs.state())

    take_turns(ours.step, trainer.train_step, trainer.train_step)
    earlier, saved = copy.deepcopy(theirs.optimizer.state_dict()), trainer.state_dict()
    take_turns(ours.step, trainer.train_step)
    for side in (theirs, ours):
        side.optimizer.load_state_dict(copy.deepcopy(earlier))
    take_turns(trainer.train_step, trainer.train_step)

    trainer.load_state_dict(saved)
    theirs.model.load_state_dict(ours.model.state_dict())
    theirs.optimizer.load_state_dict(earlier)
    take_turns(ours.step, trainer.train_step)

    trainer.load_state_dict(trainer.state_dict(), restore_optimizer=False)
    theirs.optimizer = OPTIMIZERS[name](theirs.model.parameters())
    take_turns(ours.step, trainer.train_step)


def test_flush_applies_the_mean_of_the_open_window_once():
    theirs, ours, trainer = make_sides("SGD", batch={"gradient_accumulation_steps": 3})
    trainer.flush()
    for window in (classification_batches(2), classification_batches(3), classification_batches(1)):
        theirs.step(*window)
        for batch in window:
            trainer.train_step(batch)
        trainer.flush()
        torch.testing.assert_close(ours.state(), theirs.state())
    before = trainer.state_dict()
    trainer.flush()
    assert_identical(trainer.state_dict(), before)
    assert before["train_step_info"] == {"step": 6, "optimization_step": 3}


def test_a_loaded_window_can_be_flushed_before_any_step():
    (theirs, _, first), (_, ours, second) = (
        make_sides("AdamW", batch={"gradient_accumulation_steps": 3}) for _ in "ab"
    )
    window = classification_batches(2)
    theirs.step(*window)
    for batch in window:
        first.train_step(batch)
    second.load_state_dict(first.state_dict())
    second.flush()
    torch.testing.assert_close(ours.state(), theirs.state())


def test_replaced_weights_and_moments_are_freed():
    _, ours, trainer = make_sides("AdamW", batch={"gradient_accumulation_steps": 2})
    (batch,) = classification_batches(1)
    trainer.eval_step(*batch)  # neither this program nor that of the flush runs again
    trainer.train_step(*batch)
    trainer.flush()
    weight = ours.model[0].weight
    state = ours.optimizer.state[weight]
    memories = [StorageWeakRef(tensor.untyped_storage()) for tensor in (weight, state["exp_avg"])]
    ours.model[0].weight = replacement = torch.nn.Parameter(weight.detach().clone())
    ours.optimizer.param_groups[0]["params"][0] = replacement
    ours.optimizer.state[replacement] = copy.deepcopy(ours.optimizer.state.pop(weight))
    del weight, state
    trainer.train_step(*batch)
    trainer.train_step(*batch)
    gc.collect()
    assert [memory.expired() for memory in memories] == [True, True]


def test_a_count_that_is_a_plain_number_is_kept():
    _, ours, trainer = make_sides("Adagrad")
    ours.optimizer.state[ours.model[0].bias]["step"] = 7
    assert trainer.state_dict()["optimizer"]["0.bias"]["Update_Count"] == 8
