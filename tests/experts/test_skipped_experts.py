"""Loops that skip the experts without rows. Those have no gradient, so neither momentum nor decay moves them."""

import pytest
import torch
from torch import nn

from ort_trainer import ORTTrainer, optim
from tests.experts import mixtures
from tests.experts.mixtures import Mixture, batches, language_model, texts
from tests.live.twin import counted_builds
from tests.module import twins
from tests.support import Lambda, assert_follows_pytorch


def builds_to_follow(model, data, **options):
    with counted_builds() as built:
        assert_follows_pytorch(model, data, **options)
    return len(built)


@pytest.mark.parametrize(
    "ways",
    [
        (mixtures.up_to_capacity, mixtures.over_nonzero),
        pytest.param((mixtures.if_any, mixtures.by_counts, mixtures.over_unique), marks=pytest.mark.slow),
    ],
)
def test_one_build_serves_every_routing(ways):
    layers = nn.ModuleList(Mixture(way, experts=3) for way in ways)
    model = Lambda(lambda m, x: sum(layer(x)[0] for layer in m.layers), layers=layers)
    assert builds_to_follow(model, batches([1, 9, 1, 2, 1])) == 1


@pytest.mark.slow
def test_the_eager_experts_of_transformers():
    model = language_model("mixtral")
    model.set_experts_implementation("eager")
    assert builds_to_follow(model, texts()) == 1


def test_in_a_module_a_skipped_expert_has_no_gradient():
    def script(wrap):
        model = Mixture(mixtures.unless_empty)
        wrapped, optimizer = wrap(model), twins.sgd(model)
        losses = [twins.update(optimizer, wrapped(*batch)[0]) for batch in batches([9, 2, 1])]
        assert sum(expert[0].weight.grad is None for expert in model.experts) == 2
        return losses, model

    twins.assert_same_as_pytorch(script, builds=1)


def test_a_loop_that_counts_its_experts_gets_a_build_for_each_routing():
    def averaging(m, x, chosen, shares):
        results = []
        for index, expert in enumerate(m.experts):
            if (mask := (chosen == index).any(-1)).any():
                results.append(expert(x[mask]).mean(0))
        return x * sum(results) / len(results)

    assert builds_to_follow(Mixture(averaging, experts=3), batches([30, 1])) == 2


def test_a_change_to_an_expert_that_was_idle_is_noticed():
    model = Mixture(mixtures.unless_empty)
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig(lr=0.0))
    (row,), (many,) = batches([1, 30])
    trainer.train_step(row)
    idle = model.router(model.inner(row)).argmin()
    model.experts[idle][2].p = 1.0
    trainer.train_step(row)
    torch.testing.assert_close(trainer.train_step(many)[1], model(many)[1])
