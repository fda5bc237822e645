"""Activations wait in the memory of gradients that are not written yet."""

import copy

import onnx_ir as ir
import pytest
import torch
from torch import nn

from ort_trainer import ORTTrainer, optim
from ort_trainer._compile.sharing import find_lodgers
from ort_trainer._graph import add_input, new_model
from ort_trainer._graph.builder import Builder
from ort_trainer._runtime import lodging
from tests.support import assert_identical


def test_the_same_bits_on_batches_that_fit_and_on_larger_ones(monkeypatch):
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True, norm_first=True) for _ in range(2)]
    model = nn.Sequential(*layers)
    batches = [torch.randn(2, *shape, 256) for shape in ((4, 64), (2, 9), (7, 100), (7, 100), (4, 64))]

    def train():
        options = {"utils": {"seed": 1}, "batch": {"gradient_accumulation_steps": 2}}
        trainer = ORTTrainer(copy.deepcopy(model), None, optim.AdamConfig(), "mse", options)
        results, homeless = [], []
        for batch in batches:
            results.append(trainer.train_step(*batch))
            found = trainer._programs._entries[0].program.open().lodging
            homeless.append(found and len(found._homeless))
        return results, trainer.state_dict()["model"], homeless

    monkeypatch.setattr(lodging, "_LEAST_SAVING", 1)
    *shared, homeless = train()
    assert [count > 0 for count in homeless] == [False, False, True, True, False]
    # With a wrong shape for one of them, the runtime allocates them all.
    shape_of = lodging.Lodging._shape_of
    monkeypatch.setattr(lodging.Lodging, "_shape_of", lambda *args: (1, *shape_of(*args)))
    *apart, homeless = train()
    assert homeless == [None] * 5
    assert_identical(shared, apart)


@pytest.mark.parametrize(("reader", "hosts"), [("Exp", 1), ("HardSwish", 0)])
def test_no_gradient_hosts_an_activation_whose_reader_could_come_later(reader, hosts):
    """The runtime writes HardSwish out, and runs those nodes last."""
    graph = new_model().graph
    op = Builder(graph)
    x = add_input(graph, "input/0", ir.DataType.FLOAT, [4])
    hidden = op.Tanh(x)
    op.output("output/0", op.Neg(hidden))
    op.output("gradient/early", op.node(reader, [op.reshape(hidden, [2, 2])])[0])
    op.output("gradient/late", op.Sin(x))
    sharing = find_lodgers(graph, lambda dims: True)
    assert sharing.hosts == ["late", "early"]
    assert [(lodger.name, lodger.hosts) for lodger in sharing.lodgers] == [(hidden.name, 1)] * hosts
