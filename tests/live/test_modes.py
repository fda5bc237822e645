"""Which modules a step switches between train() and eval(), and what it says of arguments and scripted modules."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ort_trainer import InputError, ORTTrainer, UnsupportedModelError, optim
from tests.live.twin import assert_same_as_pytorch, net
from tests.support import Lambda, classification_batches, mlp


def normalized():
    return nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3))


@pytest.mark.parametrize("training", [False, True])
def test_a_loss_module_keeps_its_own_mode(training):
    def script(run):
        loss_fn = Lambda(lambda s, output, label: F.mse_loss(output, label * 2 if s.training else label))
        run.start(mlp(), loss_fn.train(training))
        for _ in range(2):
            run.step()
            run.evaluate()
            loss_fn.train(not loss_fn.training)

    assert_same_as_pytorch(script, builds=4)


def test_the_model_may_have_a_child_named_like_the_loss():
    def script(run):
        model = net(lambda s, y: s.loss_fn(y), loss_fn=nn.Linear(3, 3))
        loss_fn = Lambda(lambda s, output, label: F.mse_loss(output @ s.weight, label), weight=torch.randn(3, 3))
        run.start(model, loss_fn, [*model.parameters(), *loss_fn.parameters()])
        run.step()
        run.step()

    assert_same_as_pytorch(script, builds=1)


@pytest.mark.parametrize("keep_eval_mode", [False, True])
def test_a_model_wholly_in_eval_mode(keep_eval_mode):
    model, batches = normalized().eval(), classification_batches(2)
    twin = copy.deepcopy(model).train(not keep_eval_mode)
    options = {"utils": {"keep_eval_mode": keep_eval_mode}}
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig(lr=0.0), loss_fn=F.cross_entropy, options=options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x, label in batches:
            torch.testing.assert_close(trainer.train_step(x, label)[0], F.cross_entropy(twin(x), label))
            trainer.rebuild()
    assert sum("keep_eval_mode" in str(warning.message) for warning in caught) == (not keep_eval_mode)
    assert not any(module.training for module in model.modules())


def test_eval_mode_that_changes_nothing_is_not_mentioned():
    def script(run):
        run.start(nn.Sequential(mlp(), nn.Dropout(0.0)).eval())
        run.step()

    assert_same_as_pytorch(script, builds=1)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_a_scripted_module_is_refused_by_name():
    with warnings.catch_warnings(action="ignore"):
        model = nn.Sequential(mlp(), torch.jit.script(nn.Linear(3, 3)))
    with pytest.raises(UnsupportedModelError, match=r"module '1' was compiled by torch\.jit"):
        ORTTrainer(model, optim_config=optim.SGDConfig(), loss_fn=F.cross_entropy)


@pytest.mark.parametrize("given", [[[0.0] * 6] * 5, "text", None, 3])
def test_a_non_tensor_where_a_tensor_belongs_is_named(given):
    trainer = ORTTrainer(mlp(), optim_config=optim.SGDConfig(), loss_fn=F.cross_entropy)
    x, label = classification_batches(1)[0]
    with pytest.raises(InputError, match="input 'input' is no tensor"):
        trainer.train_step(given, label)
    with pytest.raises(InputError, match="input 'label' is no tensor"):
        trainer.train_step(x, given)
