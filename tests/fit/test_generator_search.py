"""Which generators of a loader are found, and under which names. Checkpoints hold the names."""

import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from ort_trainer._torch.fit.generators import TorchGenerators

GLOBAL = random.Random(0)


def uses_a_global():
    return GLOBAL.random()


def closure_over(rng):
    return lambda: rng


def nested(depth):
    return SimpleNamespace(a=nested(depth - 1)) if depth else random.Random()


class Unreadable(list):
    def __iter__(self):
        pytest.fail("the search read the data")


@pytest.mark.parametrize(
    ("loader", "names"),
    [
        (DataLoader([1], shuffle=True, generator=torch.Generator()), ["loader.generator:Generator"]),
        (SimpleNamespace(steps=[{"rng": np.random.default_rng()}]), ["loader.steps.0.rng:PCG64"]),
        (functools.partial(print, rng=np.random.RandomState()), ["loader.keywords.rng:RandomState"]),
        (random.Random().shuffle, ["loader.self:Random"]),
        (uses_a_global, ["loader.GLOBAL:Random"]),
        (closure_over(random.Random()), ["loader.rng:Random"]),
        (closure_over(nested(1)), []),
        (SimpleNamespace(data=Unreadable([random.Random()])), ["loader.data.0:Random"]),
        ([random.Random()] * 65, []),
        (nested(7), ["loader.a.a.a.a.a.a.a:Random"]),
        (nested(8), []),
        (random.SystemRandom(), []),
    ],
)
def test_what_is_found(loader, names):
    assert [name for name in TorchGenerators({"loader": loader}).state() if name.startswith("loader")] == names
