"""ORTModule passes for the module that it wraps."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn

from ort_trainer import ConfigError, ORTModule, ORTTrainer
from tests.module.twins import TwoHeads, assert_same_as_pytorch
from tests.support import Lambda, classification_batches, mlp


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.gain = nn.Parameter(torch.ones(3))
        self.register_buffer("unsaved", torch.ones(()), persistent=False)
        self.factor = 2.0

    def forward(self, x, labels=None, *, shift=0.0):
        return self.net(x) * self.gain * (self.factor if self.training else 1) + shift

    def get_extra_state(self):
        return self.factor

    def set_extra_state(self, factor):
        self.factor = factor


@pytest.mark.parametrize("nest", [lambda module: module, nn.Sequential], ids=["alone", "in a parent"])
def test_names_and_state_dicts_are_the_originals(nest):
    original, other = nest(Scaled()), Scaled()
    other.factor = 5.0
    wrapped = nest(ORTModule(other))
    for names in (nn.Module.named_parameters, nn.Module.named_buffers):
        assert dict(names(wrapped)).keys() == dict(names(original)).keys()
    wrapped.load_state_dict(original.state_dict())
    torch.testing.assert_close(wrapped.state_dict(), original.state_dict())
    assert other.factor == 2
    assert not wrapped.eval().training
    assert not other.training


def test_attributes_pass_through():
    original = Scaled()
    before = dict(vars(original))
    wrapped = ORTModule(original)
    assert vars(original) == before
    assert wrapped.module is ORTModule(wrapped).module is original
    assert wrapped.net is original.net
    assert inspect.signature(wrapped.forward) == inspect.signature(original.forward)
    wrapped.factor, wrapped.head, wrapped.training = 3.0, nn.Linear(1, 1), False
    assert (original.factor, original.training) == (3, False)
    assert "head.bias" in dict(wrapped.named_parameters())
    del wrapped.head
    with pytest.raises(AttributeError, match="'Scaled' object has no attribute 'head'"):
        _ = wrapped.head
    seen = []
    assert wrapped.apply(seen.append) is wrapped.to("cpu") is wrapped
    assert seen == [*original.net, original.net, original]


def test_a_library_may_patch_the_forward():
    wrapped = ORTModule(mlp())
    forward = wrapped.forward
    wrapped.forward = lambda x: -forward(x)
    x = torch.randn(5, 6)
    torch.testing.assert_close(wrapped(x), -wrapped.module(x))


def test_changes_between_calls_are_followed():
    def script(wrap):
        model = wrap(Scaled())
        x = torch.randn(5, 6)
        outputs = [model(x)]
        model.factor = 3.0
        outputs.append(model(x, shift=1.0))
        model.load_state_dict(Scaled().state_dict(), assign=True)
        outputs.append(model.double().float()(x))
        model.net[-1] = nn.Linear(model.net[-1].in_features, 3)
        model(x).sum().backward()
        return outputs, model

    assert_same_as_pytorch(script)


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded])
def test_a_copy_is_independent(duplicate):
    parent = nn.Sequential(ORTModule(Scaled()))
    x = torch.randn(5, 6)
    expected = parent(x)
    twin = duplicate(parent)
    twin[0].gain = nn.Parameter(torch.full([3], 2.0))
    twin(x).sum().backward()
    torch.testing.assert_close((parent(x), twin(x)), (expected, expected * 2))
    assert next(twin.parameters()) is twin[0].module.gain
    assert all(weight.grad is None for weight in parent.parameters())


def test_inside_another_it_is_captured_as_its_original():
    def script(wrap):
        model = wrap(nn.Sequential(wrap(Scaled()), nn.Tanh()))
        x = torch.randn(5, 6)
        outputs = [model(x), model.eval()(x)]
        model[0].factor = 0.5
        model.train()(x).sum().backward()
        return outputs, model

    assert_same_as_pytorch(script, builds=3)


@pytest.mark.parametrize("nest", [lambda module: module, nn.Sequential], ids=["alone", "in a parent"])
def test_a_trainer_takes_it(nest):
    def script(wrap):
        model = nest(wrap(mlp()))
        trainer = ORTTrainer(model, None, torch.optim.SGD(model.parameters(), 0.1), "cross_entropy")
        return trainer.train_step(*classification_batches(1)[0]), model

    assert_same_as_pytorch(script, builds=1)


def test_other_tracers_see_the_original():
    wrapped = ORTModule(mlp())
    x, other = torch.randn(2, 5, 6)
    torch.testing.assert_close(torch.export.export(wrapped, (x,)).module()(other), wrapped.module(other))


def test_torch_compile_around_it_leaves_it_in_the_runtime():
    def script(wrap):
        model = nn.Sequential(wrap(mlp()), nn.Tanh())
        torch.compile(lambda x: model(x).sum().backward(), backend="eager")(torch.randn(5, 6))
        return model

    assert_same_as_pytorch(script, builds=1)


def test_autocast_on_the_cpu_is_warned_of():
    stem, model = nn.Linear(6, 6), TwoHeads()
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="ignores the surrounding torch.autocast"):
        hidden = stem(torch.randn(5, 6))
        output = ORTModule(model)(hidden)[0]
    torch.testing.assert_close(output, model(hidden.float())[0])
    output.square().sum().backward()
    assert stem.weight.grad.any()


def test_arguments_are_passed_as_they_are():
    def script(wrap):
        joined = wrap(Lambda(lambda self, parts: self.net(torch.cat(parts)), net=mlp()))
        constant = wrap(Lambda(lambda self: self.weight.exp(), weight=nn.Parameter(torch.randn(3))))
        (joined([torch.randn(2, 6), torch.randn(3, 6)]) * constant()).sum().backward()
        return joined, constant

    assert_same_as_pytorch(script)


def test_bad_arguments():
    with pytest.raises(ConfigError, match="not function"):
        ORTModule(lambda x: x)
    with pytest.raises(ConfigError, match="clip_grad_norm_"):
        ORTModule(mlp(), {"utils": {"max_grad_norm": 1}})
    with pytest.raises(TypeError, match="unexpected keyword argument 'label'"):
        ORTModule(Scaled())(torch.randn(5, 6), label=1)
