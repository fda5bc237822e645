"""The tests' store of graphs gives a model its own graph, and never another's."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from ort_trainer import ORTTrainer
from tests import STORE_VARIABLE, stored_graphs
from tests.support import ROOT, Lambda


@pytest.fixture
def exports(tmp_path, monkeypatch):
    """Opens an empty store, and counts the exports that get past it."""
    monkeypatch.setenv(STORE_VARIABLE, str(tmp_path))
    store = stored_graphs.install()
    with mock.patch.object(store, "export_graph", wraps=store.export_graph) as export_graph:
        yield export_graph


def first_loss(model, seed=0):
    torch.manual_seed(seed)
    trainer = ORTTrainer(model, None, torch.optim.SGD(model.parameters(), 0.1), options={"utils": {"seed": 1}})
    return trainer.train_step(torch.randn(5, 3)).item()


def weighted(function, **members):
    return Lambda(lambda m, x: function(m, x * m.w).sum(), w=torch.ones(3), **members)


def test_an_equal_model_is_not_exported_again(exports):
    losses = [first_loss(weighted(lambda m, x: m.drop(x), drop=nn.Dropout(0.5)), seed) for seed in (0, 1, 0)]
    assert exports.call_count == 1
    assert losses[0] == losses[2] != losses[1]


def test_nothing_is_shared_while_the_store_is_closed(exports, monkeypatch):
    monkeypatch.delenv(STORE_VARIABLE)
    for _ in range(2):
        first_loss(weighted(lambda m, x: x))
    assert exports.call_count == 2


def test_a_child_process_joins_the_store(exports):
    code = "import sys, tests; sys.exit(not sys.modules['tests.stored_graphs'].install.cache_info().currsize)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def frozen(model):
    model.v.requires_grad_(False)
    return model


# The two of a pair give the same values on the first batch, wherever that is possible.
PAIRS = {
    "a size or a number": [weighted(lambda m, x: x / x.shape[0]), weighted(lambda m, x: x / 5)],
    "a bound on sizes": [weighted(lambda m, x: x if x.shape[0] < m.bound else -x, bound=bound) for bound in (8, 9)],
    "a rate": [weighted(lambda m, x: m.drop(x), drop=nn.Dropout(rate)) for rate in (0.1, 0.2)],
    "a mode": [weighted(lambda m, x: m.drop(x), drop=nn.Dropout().train(mode)) for mode in (True, False)],
    "an array": [weighted(lambda m, x: x * torch.from_numpy(m.a), a=np.full(3, n, np.float32)) for n in (1, 2)],
    "what trains": [change(weighted(lambda m, x: x + m.v, v=torch.ones(3))) for change in (frozen, nn.Module.train)],
    "a shape": [weighted(lambda m, x: x + m.v, v=torch.ones(size)) for size in (1, 3)],
    "a type": [weighted(lambda m, x: x.to(m.kind), kind=kind) for kind in (torch.float32, torch.float64)],
}


@pytest.mark.parametrize("difference", PAIRS)
def test_models_that_differ_get_their_own_graphs(exports, difference):
    for model in PAIRS[difference]:
        first_loss(model)
    assert exports.call_count == 2
