"""A run that is stopped and resumed sees the batches of an unbroken one, whatever the loader, or else warns."""

import functools
import random
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from tests.fit.fitting import (
    BATCHES,
    INPUTS,
    LABELS,
    Augmented,
    interrupt_after,
    logged,
    restart,
    shuffled,
    trained_state,
    untimed,
)
from tests.support import ROOT, assert_identical

pytestmark = pytest.mark.filterwarnings("error:.*(loader|workers)", "ignore:.*set_vital", "ignore:This DataLoader will")


class Stream(IterableDataset):
    """Has no length, and a generator of its own."""

    def __init__(self):
        self.generator = np.random.default_rng(5)

    def __iter__(self):
        return (Augmented()[index] for index in self.generator.permutation(len(INPUTS)))


class CountsEpochs:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(BATCHES * 2, 5))


class Bookmarked:
    """Keeps its own place."""

    def __init__(self):
        self.passes = self.position = self.reads = 0

    def __iter__(self):
        while self.position < 5:
            self.position, self.reads = self.position + 1, self.reads + 1
            yield INPUTS.roll(self.passes * 5 + self.position, 0)[:4] + torch.randn(4, 6), LABELS[:4]
        self.passes, self.position = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


class BookmarkedStream(Bookmarked, IterableDataset):
    pass


class ShufflesInPlace:
    def __init__(self):
        self.batches = list(zip(INPUTS.split(4), LABELS.split(4), strict=True))

    def __iter__(self):
        random.shuffle(self.batches)
        return iter(self.batches)


LOADERS = {
    "list": lambda: BATCHES + BATCHES[:2],
    "shuffled": shuffled,
    "own generator": lambda: shuffled(generator=torch.Generator().manual_seed(9)),
    "with replacement": lambda: shuffled(sampler=RandomSampler(INPUTS, replacement=True)),
    "distributed sampler": lambda: shuffled(sampler=DistributedSampler(INPUTS, 1, 0)),
    "stream": lambda: DataLoader(Stream(), 4),
    "counts epochs": CountsEpochs,
    "bookmarked": Bookmarked,
    "torchdata": lambda: shuffled(kind=StatefulDataLoader),
    "torchdata, plain sampler": lambda: shuffled(kind=StatefulDataLoader, sampler=RandomSampler(INPUTS)),
    "torchdata, stream": lambda: StatefulDataLoader(Stream(), 4),
    "torchdata, bookmarked stream": lambda: StatefulDataLoader(BookmarkedStream(), None),
    "torchdata, distributed": lambda: shuffled(
        kind=StatefulDataLoader, sampler=StatefulDistributedSampler(INPUTS, 1, 0)
    ),
    "workers": lambda: shuffled(2),
    "torchdata, workers": lambda: shuffled(2, StatefulDataLoader),
}


def draw(info, loss):
    torch.rand(1), np.random.rand(), random.random()


@functools.cache
def unbroken(make_loader, on_step=None):
    trainer = restart(accumulation=2)
    return untimed(trainer.fit(make_loader(), epochs=3, on_step=on_step)), trained_state(trainer)


@pytest.mark.parametrize("name", LOADERS)
def test_stopping_anywhere_changes_nothing(name, tmp_path):
    make_loader = LOADERS[name]
    rows, state = unbroken(make_loader, on_step=draw)
    for seed, stop in enumerate((3, 5, 7) if "workers" in name else range(1, 16)):
        trainer = restart(accumulation=2, seed=seed)
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(make_loader(), epochs=3, checkpoint_dir=tmp_path, on_step=interrupt_after(stop, draw))
    trainer = restart(accumulation=2, seed=99)
    history = trainer.fit(make_loader(), epochs=3, checkpoint_dir=tmp_path, on_step=draw)
    assert_identical(trained_state(trainer), state)
    assert untimed(history) == untimed(logged(tmp_path)) == rows


@pytest.mark.parametrize("name", LOADERS)
def test_raising_the_number_of_epochs_changes_nothing(name, tmp_path):
    _, state = unbroken(LOADERS[name])
    for epochs in (1, 2, 3):
        trainer = restart(accumulation=2, seed=epochs - 1)
        trainer.fit(LOADERS[name](), epochs=epochs, checkpoint_dir=tmp_path)
    assert_identical(trained_state(trainer), state)


@pytest.mark.parametrize("name", [name for name in LOADERS if "workers" not in name])
@pytest.mark.parametrize("is_made_anew", [False, True])
def test_several_calls_on_one_trainer_equal_one(name, is_made_anew):
    _, state = unbroken(LOADERS[name])
    trainer, loader = restart(accumulation=2), LOADERS[name]()
    for limits in ({"max_steps": 1}, {"epochs": 1}, {"max_steps": 4}, {"max_steps": 5}, {"epochs": 3}):
        trainer.fit(loader, **limits)
        if is_made_anew:
            with torch.random.fork_rng():
                loader = LOADERS[name]()
    assert_identical(trained_state(trainer), state)


def test_an_interrupted_trainer_goes_on_in_the_same_process(tmp_path):
    _, state = unbroken(shuffled)
    trainer, loader = restart(accumulation=2), shuffled()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(loader, epochs=3, checkpoint_dir=tmp_path, on_step=interrupt_after(7))
    draw(None, None)
    trainer.fit(loader, epochs=3, checkpoint_dir=tmp_path)
    assert_identical(trained_state(trainer), state)


def test_data_drawn_between_calls_is_new_each_time():
    trainer, drawn = restart(), []
    for epochs in (1, 2, 3):
        drawn.append(torch.randn(4, 6))
        trainer.fit([(drawn[-1], LABELS[:4])], epochs=epochs)
    assert len({inputs.sum().item() for inputs in drawn}) == 3


def test_the_position_travels_in_a_checkpoint_saved_by_hand(tmp_path):
    def save(info, loss):
        if info.step == 7:
            first.save_checkpoint(tmp_path / "mine.ckpt")

    first = restart(accumulation=2)
    first.fit(shuffled(), epochs=3, on_step=save)
    trainer = restart(accumulation=2, seed=4)
    trainer.load_checkpoint(tmp_path / "mine.ckpt")
    trainer.fit(shuffled(), epochs=3)
    assert_identical(trained_state(trainer), trained_state(first))
    trainer.load_checkpoint(tmp_path / "mine.ckpt", restore_steps=False)
    assert len(trainer.fit(shuffled(), epochs=2)) == 5


def test_a_loader_with_a_state_is_not_read_again(tmp_path):
    class Counted(Augmented):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    for name, make_loader in {"own": Bookmarked, "torchdata": lambda: StatefulDataLoader(Counted(), 1, True)}.items():
        restart().fit(make_loader(), max_steps=3, checkpoint_dir=tmp_path / name)
        restart().fit(loader := make_loader(), max_steps=4, checkpoint_dir=tmp_path / name)
        assert getattr(loader, "dataset", loader).reads == 1


def test_persistent_workers_warn_and_still_keep_the_order(tmp_path):
    def make_loader():
        data = TensorDataset(INPUTS, LABELS)
        return DataLoader(data, 4, True, num_workers=1, persistent_workers=True, multiprocessing_context="fork")

    _, state = unbroken(make_loader)
    for limits in ({"max_steps": 4}, {"epochs": 3}):
        with pytest.warns(UserWarning, match="persistent workers"):
            (trainer := restart(accumulation=2)).fit(make_loader(), checkpoint_dir=tmp_path, **limits)
    assert_identical(trained_state(trainer), state)


class Unseeded:
    def __iter__(self):
        return ((x + np.random.default_rng().normal(), y) for x, y in BATCHES)


@pytest.mark.parametrize(
    ("before", "after", "limits"),
    [
        (Unseeded, Unseeded, {"max_steps": 2}),
        (Unseeded, Unseeded, {"epochs": 1}),
        (ShufflesInPlace, ShufflesInPlace, {"epochs": 2}),
        (ShufflesInPlace, ShufflesInPlace, {"max_steps": 8}),
        (shuffled, lambda: DataLoader(Augmented(), 2, shuffle=True), {"max_steps": 2}),
        (lambda: BATCHES, lambda: BATCHES[:1], {"max_steps": 2}),
    ],
)
def test_a_loader_that_does_not_repeat_itself_gets_a_warning(before, after, limits, tmp_path):
    restart().fit(before(), checkpoint_dir=tmp_path, **limits)
    with pytest.warns(UserWarning, match="differs from an unbroken one"):
        (trainer := restart()).fit(after(), max_steps=12, checkpoint_dir=tmp_path)
    assert trainer.train_step_info.step == 12


def test_a_state_that_no_file_can_hold_falls_back_to_reading_again(tmp_path):
    class Odd(list):
        def state_dict(self):
            return {"handle": object()}

        def load_state_dict(self, state):
            raise AssertionError("there is no state to load")

    _, state = unbroken(lambda: BATCHES)
    for limits in ({"max_steps": 2}, {"epochs": 3}):
        with pytest.warns(UserWarning, match="read the loader again"):
            (trainer := restart(accumulation=2)).fit(Odd(BATCHES), checkpoint_dir=tmp_path, **limits)
    assert_identical(trained_state(trainer), state)


def test_a_position_saved_by_an_earlier_release(tmp_path, monkeypatch):
    """The file is from `restart(accumulation=2).fit(shuffled(), epochs=3, ...)`, interrupted after 7 batches."""
    shutil.copy(ROOT / "tests" / "data" / "fit-1.ckpt", tmp_path / "step-00000003-batch-00000007.ckpt")
    restart(accumulation=2)
    expected, seen = [batch for _ in range(3) for batch in shuffled()], []
    trainer = restart(accumulation=2, seed=8)
    monkeypatch.setattr(trainer, "train_step", lambda batch, step=trainer.train_step: seen.append(batch) or step(batch))
    trainer.fit(shuffled(), epochs=3, checkpoint_dir=tmp_path)
    torch.testing.assert_close(seen, expected[7:])
