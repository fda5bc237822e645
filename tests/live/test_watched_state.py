"""A change between steps gives PyTorch's result at the next step, and going back needs no new build."""

import configparser
import dataclasses
import enum
import functools
import gc
import multiprocessing
import os
import pathlib
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.live.twin import assert_same_as_pytorch, net
from tests.support import Lambda, mlp

ACTIVATION = "tanh"
SETTINGS = {"head": {"squash": True}}


class Mode(enum.Enum):
    PLAIN, SQUASHED = range(2)


@dataclasses.dataclass(slots=True)
class Slotted:
    squash: bool = True


class Helper:
    squash = True

    @property
    def function(self):
        return torch.tanh if self.squash else torch.sin

    def __call__(self, x):
        return self.function(x)


class Reversal(torch.autograd.Function):
    flips = True

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient if Reversal.flips else gradient


def squashed(x, flag):
    return x.tanh() if flag else x


def setting(owner, name, *values):
    """A switch that sets the attribute or item to one of the values."""
    put = owner.__setitem__ if isinstance(owner, dict | list | np.ndarray) else functools.partial(setattr, owner)
    return lambda index: put(name, values[index])


def attribute():
    model = net(lambda s, y: squashed(y, s.squash), squash=True)
    return model, setting(model, "squash", True, False)


def attribute_of_a_layer():
    model = net(lambda s, y: s.softmax(y), softmax=nn.GELU())
    return model, setting(model.softmax, "approximate", "none", "tanh")


def attribute_that_appears():
    model = net(lambda s, y: squashed(y, hasattr(s, "squash")))
    return model, lambda index: setattr(model, "squash", None) if index else vars(model).pop("squash", None)


def computed_name():
    model = net(lambda s, y: squashed(y, getattr(s, "_".join(["use", "tanh"]))), use_tanh=True)
    return model, setting(model, "use_tanh", True, False)


def enum_in_a_namespace():
    model = net(lambda s, y: squashed(y, s.config.mode is Mode.SQUASHED), config=types.SimpleNamespace(mode=None))
    return model, setting(model.config, "mode", *Mode)


def replaced_configuration():
    model = net(lambda s, y: squashed(y, s.config.squash))
    return model, lambda index: setattr(model, "config", Slotted(bool(index)))


def callable_helper():
    model = net(lambda s, y: s.helper(y), helper=Helper())
    return model, setting(model.helper, "squash", True, False)


def class_attribute():
    return net(lambda s, y: s.helper(y), helper=Helper()), setting(Helper, "squash", True, False)


def closure_cell():
    flag = True

    def switch(index):
        nonlocal flag
        flag = bool(index)

    return net(lambda s, y: squashed(y, flag)), switch


def global_name():
    return net(lambda s, y: getattr(torch, ACTIVATION)(y)), setting(globals(), "ACTIVATION", "tanh", "sin")


def nested_global():
    return net(lambda s, y: squashed(y, SETTINGS["head"]["squash"])), setting(SETTINGS["head"], "squash", True, False)


def environment_variable():
    return net(lambda s, y: squashed(y, os.getenv("SQUASH") == "1")), lambda index: os.environ.update(SQUASH=str(index))


def growing_set():
    model = net(lambda s, y: squashed(y, "tanh" in s.active), active=set())
    return model, lambda index: model.active.add("tanh") if index else model.active.clear()


def array_in_place():
    model = net(lambda s, y: y * torch.from_numpy(s.shares.copy()), shares=np.ones(3, np.float32))
    return model, setting(model.shares, 1, 1.0, 3.0)


def keyword_of_a_partial():
    model = net(lambda s, y: s.squash(y), squash=functools.partial(squashed, flag=True))
    return model, setting(model.squash.keywords, "flag", True, False)


def patched_forward():
    model = mlp()
    return model, lambda index: setattr(model[1], "forward", torch.sin) if index else vars(model[1]).pop("forward", 0)


def patched_class():
    class Squash(nn.Module):
        pass

    return nn.Sequential(mlp(), Squash()), setting(Squash, "forward", lambda s, y: y.tanh(), lambda s, y: y.sin())


def swapped_module():
    model = mlp()
    return model, setting(model, "1", nn.Tanh(), nn.ReLU())


def hook_through(register):
    handles = []

    def double(module, inputs, output):
        return output * 2 if isinstance(module, nn.Tanh) else output

    def switch(index):
        while handles:
            handles.pop().remove()
        handles.extend([register(double)] if index else [])

    return switch


def forward_hook():
    model = mlp()
    return model, hook_through(model[1].register_forward_hook)


def global_hook():
    return mlp(), hook_through(nn.modules.module.register_module_forward_hook)


def mode_of_a_module_in_a_closure():
    other = Lambda(lambda s, y: squashed(y, s.training))
    return net(lambda s, y: other(y)), lambda index: other.train(bool(index))


def read_by_a_backward_pass():
    return net(lambda s, y: Reversal.apply(y)), setting(Reversal, "flips", True, False)


def behind_a_weak_proxy():
    owner = Helper()
    model = net(lambda s, y: s.owner(y) if s.owner else s.gone, owner=weakref.proxy(owner))
    vars(model)["gone"] = weakref.proxy(Helper())
    return model, setting(owner, "squash", True, False)


def result_of_a_cached_getter():
    @functools.cache
    def settings():
        return {}

    return net(lambda s, y: squashed(y, settings()["squash"])), setting(settings(), "squash", True, False)


def configuration_file():
    parser = configparser.ConfigParser()
    model = net(lambda s, y: squashed(y, parser.getboolean("head", "squash")))
    return model, lambda index: parser.read_dict({"head": {"squash": str(index)}})


def event():
    flag = threading.Event()
    return net(lambda s, y: squashed(y, flag.is_set())), lambda index: flag.set() if index else flag.clear()


def shared_number():
    shared = multiprocessing.Value("d")
    return net(lambda s, y: y * shared.value), setting(shared, "value", 0.5, 2.0)


def bytes_in_place():
    flags = bytearray(1)
    return net(lambda s, y: squashed(y, flags[0])), lambda index: flags.__setitem__(0, index)


def tensor_that_is_read_as_a_list():
    scale = torch.ones(1)
    return net(lambda s, y: y * scale.tolist()[0]), lambda index: scale.data.fill_(index + 0.5)


def attribute_of_a_parameter():
    model = net(lambda s, y: squashed(y, getattr(s.net[0].weight, "squash", False)))
    return model, setting(model.net[0].weight, "squash", True, False)


def attribute_of_a_tensor_in_a_closure():
    mask = torch.ones(3)
    return net(lambda s, y: squashed(y * mask, mask.squash)), setting(mask, "squash", True, False)


SWITCHES = [
    *(behind_a_weak_proxy, result_of_a_cached_getter, configuration_file, event, shared_number, bytes_in_place),
    *(tensor_that_is_read_as_a_list, attribute_of_a_parameter, attribute_of_a_tensor_in_a_closure),
    *(attribute, attribute_of_a_layer, attribute_that_appears, computed_name, enum_in_a_namespace),
    *(replaced_configuration, callable_helper, class_attribute, closure_cell, global_name, nested_global),
    *(environment_variable, growing_set, array_in_place, keyword_of_a_partial, patched_forward, patched_class),
    *(swapped_module, forward_hook, global_hook, mode_of_a_module_in_a_closure, read_by_a_backward_pass),
]


@pytest.mark.parametrize("make", SWITCHES)
def test_a_switch_is_followed_and_each_side_is_built_once(make, monkeypatch):
    monkeypatch.setenv("SQUASH", "0")

    def script(run):
        model, switch = make()
        switch(0)
        run.start(model)
        try:
            for index in (0, 1, 1, 0, 1, 0):
                switch(index)
                run.step()
        finally:
            switch(0)

    assert_same_as_pytorch(script, builds=2)


@pytest.mark.parametrize("place", ["attribute", "buffer", "frozen parameter", "closure"])
def test_a_replaced_tensor_needs_no_build(place):
    def script(run):
        box = [torch.ones(3)]
        model = run.start(net(lambda s, y: y * (box[0] if place == "closure" else s.mask)))
        for _ in range(4):
            box[0] = torch.rand(3)
            if place == "buffer":
                model.register_buffer("mask", box[0])
            elif place != "closure":
                model.mask = box[0] if place == "attribute" else nn.Parameter(box[0], requires_grad=False)
            run.step()
            run.evaluate()

    assert_same_as_pytorch(script, builds=2)


def test_a_tensor_of_another_shape_builds_again():
    def script(run):
        model = run.start(net(lambda s, y: y * s.mask))
        for shape in (3, 1, 3, 1):
            model.mask = torch.rand(shape)
            run.step()

    assert_same_as_pytorch(script, builds=2)


def test_a_replaced_layer_in_a_closure_is_followed():
    def script(run):
        teacher = nn.Linear(3, 3).requires_grad_(False)
        run.start(mlp(), lambda output, label: F.mse_loss(output, teacher(label)))
        for _ in range(3):
            run.step()
            teacher = nn.Linear(3, 3).requires_grad_(False)

    assert_same_as_pytorch(script, builds=1)


def test_a_patched_forward_may_take_other_arguments():
    def script(run):
        model = run.start(mlp())
        run.step()
        model.forward = lambda x, gain: model[2](model[0](x)) * gain
        run.step(2.0)

    assert_same_as_pytorch(script, builds=2)


def test_a_branch_that_adds_zeros_today_is_not_taken_for_unread():
    def script(run):
        model = net(lambda s, y: y + s.late if s.epoch >= 3 else y, late=nn.Parameter(torch.zeros(3)))
        run.start(model)
        for model.epoch in range(6):
            run.step()

    assert_same_as_pytorch(script, builds=3)


def test_state_that_does_not_reach_the_results_builds_nothing():
    def forward(self, y):
        if self.step % 100 == 99:
            print(f"{self.step}: {self.title}")
        return y

    def script(run):
        model = run.start(net(forward, title="run"))
        for model.step in range(4):
            model.unrelated = object()
            run.step()

    assert_same_as_pytorch(script, builds=1)


@pytest.mark.parametrize(
    "extra",
    [
        lambda step: [f"{step}-{row}.png" for row in range(step + 1)],
        lambda step: {"id": step, "source": pathlib.Path(f"{step}.png")},
        lambda step: types.SimpleNamespace(index=step),
        lambda step: f"batch {step}",
    ],
)
def test_an_argument_that_is_never_read_builds_nothing(extra):
    def script(run):
        run.start(net(lambda s, y, unused: y))
        for step in range(4):
            run.step(extra(step))

    assert_same_as_pytorch(script, builds=1)


COLLECTIONS = 0


def test_code_that_the_garbage_collector_runs_is_no_part_of_the_forward():
    def count(phase, info):
        global COLLECTIONS
        COLLECTIONS += 1

    def litter(module, y):
        [[] for _ in range(200_000)]  # enough to start a collection
        return y

    def script(run):
        run.start(net(litter))
        for _ in range(3):
            run.step()
            gc.collect(0)

    gc.callbacks.append(count)
    try:
        assert_same_as_pytorch(script, builds=1)
    finally:
        gc.callbacks.remove(count)


def test_an_argument_is_read_in_part():
    def script(run):
        run.start(net(lambda s, y, about: squashed(y, about["task"] == "squash")))
        for step, task in enumerate(["squash", "squash", "plain", "plain", "squash", "plain"]):
            run.step({"task": task, "file": f"{step}.png"})

    assert_same_as_pytorch(script, builds=2)


def test_an_object_may_hold_a_batch_s_tensors():
    def script(run):
        run.start(net(lambda s, y, batch: y * batch.mask))
        for _ in range(3):
            run.step(types.SimpleNamespace(mask=torch.rand(5, 3)))

    assert_same_as_pytorch(script, builds=1)


@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_weight_that_is_passed_as_an_input_trains(kind):
    def script(run):
        model, prompts = net(lambda s, y, prompt: y + prompt), [kind(torch.randn(3)) for _ in range(2)]
        run.start(model, weights=[*prompts, *model.parameters()])
        for step in range(4):
            run.step(prompts[step % 2])

    assert_same_as_pytorch(script, builds=2)
