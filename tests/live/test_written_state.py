"""What the forward itself writes to Python state: it is carried, refused, or named in one warning."""

import collections
import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ort_trainer import ORTTrainer, UnsupportedModelError, optim
from tests.live.twin import assert_same_as_pytorch, net
from tests.support import classification_batches, mlp

CALLS = 0


def counter_that_matters_later():
    def forward(self, y):
        self.schedule.calls += 1
        return y * 2 if self.schedule.calls > 1000 else y

    return net(forward, schedule=types.SimpleNamespace(calls=0)), "'schedule.calls'"


def global_counter():
    def forward(self, y):
        global CALLS
        CALLS += 1
        return y * min(1.0, CALLS / 20)

    return net(forward), "global 'CALLS'"


def average_of_tensors():
    average = torch.zeros(())

    def forward(self, y):
        nonlocal average
        average = 0.9 * average + 0.1 * y.mean().detach()
        return y - average

    return net(forward), "variable 'average'"


def average_of_floats():
    def forward(self, y):
        self.stats["mean"] = 0.9 * self.stats["mean"] + 0.1 * y.mean().item()
        return y - self.stats["mean"]

    return net(forward, stats={"mean": 0.0}), "stats['mean']"


def value_of_the_last_batch():
    def forward(self, y):
        result = y - self.last
        self.last = y.mean().item()
        return result

    return net(forward, last=0.0), "'last'"


def queue_that_is_read_once_full():
    def forward(self, y):
        self.queue.append(y.detach().mean())
        return y - torch.stack(list(self.queue)).mean() if len(self.queue) == 10 else y

    return net(forward, queue=collections.deque(maxlen=10)), "'queue'"


def counter_that_the_first_call_adds():
    def forward(self, y):
        self.calls = getattr(self, "calls", 0) + 1
        return y * 2 if self.calls > 50 else y

    return net(forward), "'calls'"


def scale_from_the_first_batch():
    def forward(self, y):
        if self.scale is None:
            self.scale = y.abs().mean().item()
        return y / self.scale

    return net(forward, scale=None), "'scale'"


def iterator():
    return net(lambda s, y: y * next(s.scales), scales=itertools.chain([1.0] * 9, itertools.repeat(2.0))), "'scales'"


def own_generator():
    return net(lambda s, y: y * 2 if s.dice.random() < 0.001 else y, dice=random.Random(0)), "'dice'"


def numpy_generator():
    return net(lambda s, y: y * s.dice.uniform(), dice=np.random.default_rng(0)), "'dice'"


@pytest.mark.parametrize(
    "make",
    [
        *(counter_that_matters_later, global_counter, average_of_tensors, average_of_floats, value_of_the_last_batch),
        *(queue_that_is_read_once_full, iterator, own_generator, numpy_generator),
        *(counter_that_the_first_call_adds, scale_from_the_first_batch),
    ],
)
def test_state_that_the_next_call_computes_with_is_refused_by_name(make):
    model, name = make()
    before = repr({key: value for key, value in vars(model).items() if not key.startswith("_")}), CALLS
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig(), loss_fn=F.cross_entropy)
    with pytest.raises(UnsupportedModelError, match="buffer") as caught:
        trainer.train_step(*classification_batches(1)[0])
    assert name in str(caught.value)
    assert (repr({key: value for key, value in vars(model).items() if not key.startswith("_")}), CALLS) == before


def test_a_tensor_that_a_closure_updates_in_place_is_carried():
    def script(run):
        average = torch.zeros(())
        run.start(net(lambda s, y: y - average.mul_(0.5).add_(y.mean().detach())))
        for _ in range(4):
            run.step()
        run.losses.append(average)

    assert_same_as_pytorch(script, builds=1)


def test_a_cache_is_no_record():
    def forward(self, y):
        if self.table is None or len(self.table) < 3:
            self.table = torch.arange(3.0)
        return y + self.table

    def script(run):
        run.start(net(forward, table=None))
        for rows in (3, 4, 5):
            run.step(rows=rows)

    assert_same_as_pytorch(script, builds=1)


def test_a_text_is_not_kept_without_the_cache_that_it_names():
    def forward(self, y):
        if self.kind != "ramp":
            self.kind, self.table = "ramp", torch.arange(3.0)
        return y + self.table

    def script(run):
        model = run.start(net(forward, kind=None, table=None))
        run.step()
        run.losses.append(model(torch.ones(1, 6)).detach())

    assert_same_as_pytorch(script, builds=1)


def test_features_that_a_hook_hands_to_the_loss_are_no_record():
    def script(run):
        model, features = mlp(), {}
        model[1].register_forward_hook(lambda module, inputs, output: features.update(hidden=output))
        run.start(model, lambda output, label: F.mse_loss(output, label) + features["hidden"].square().mean())
        for _ in range(3):
            run.step()
            model(torch.zeros(2, 6))  # as a user's own evaluation would

    assert_same_as_pytorch(script, builds=2)


RECORDERS = {
    "tensors": lambda log, y: log.append(y.detach()),
    "floats": lambda log, y: log.append(y.mean().item()),
    "float()": lambda log, y: log.append(float(y.detach().mean())),
    "arrays": lambda log, y: log.append(y.detach().cpu().numpy()),
    "a window": lambda log, y: log.append(y.mean().item()) or (len(log) > 50 and print(sum(log[-50:]) / 50)),
}


@pytest.mark.parametrize("recorder", RECORDERS)
@pytest.mark.parametrize("place", ["hook", "loss_fn"])
def test_a_record_is_named_once_and_gets_nothing_from_the_trace(recorder, place):
    logs = []

    def script(run):
        model, log, record = mlp(), [], RECORDERS[recorder]
        logs.append(log)

        def keep(module, inputs, output):
            record(log, output)

        def loss_fn(output, label):
            record(log, output)
            return F.mse_loss(output, label)

        if place == "hook":
            model[1].register_forward_hook(keep)
        run.start(model, loss_fn if place == "loss_fn" else F.mse_loss)
        for _ in range(3):
            run.step()
            run.evaluate()

    assert_same_as_pytorch(script, builds=2, warns=["variable 'log'"])
    assert len(logs[0]) == 6
    assert logs[1] == []


def test_a_hook_that_only_prints_is_named(capsys):
    def script(run):
        def show(module, inputs, output):
            print(output.mean().item())

        run.start(mlp())[1].register_forward_hook(show)
        run.step()
        run.step()

    assert_same_as_pytorch(script, builds=1, warns=["show' of module '1'"])


def test_attributes_that_only_record_are_named():
    def forward(self, y):
        self.calls += 1
        self.attention = y.softmax(1)
        return y

    def script(run):
        model = run.start(net(forward, calls=0))
        for _ in range(3):
            run.step()
            model.calls = 5

    assert_same_as_pytorch(script, builds=1, warns=["'calls' of the model and the attribute 'attention'"])


def test_a_tensor_that_was_computed_outside_the_step_is_named():
    model = net(lambda s, y: y * s.gate, gate=torch.ones(3, requires_grad=True) * 2)
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig(), loss_fn=F.cross_entropy)
    with pytest.warns(UserWarning, match="No gradient flows back through the attribute 'gate'"):
        trainer.train_step(*classification_batches(1)[0])


def test_a_global_backward_hook_is_refused():
    trainer = ORTTrainer(mlp(), optim_config=optim.SGDConfig(), loss_fn=F.cross_entropy)
    trainer.train_step(*classification_batches(1)[0])
    hook = nn.modules.module.register_module_full_backward_pre_hook(lambda *_: None)
    with hook, pytest.raises(UnsupportedModelError, match="backward hooks would never run"):
        trainer.train_step(*classification_batches(1)[0])
    trainer.train_step(*classification_batches(1)[0])


def test_a_write_is_undone_that_comes_before_any_code_which_reads_it():
    def scaled(self, y):
        return y * self.scale + self.shift

    def forward(self, y):
        self.scale, self.shift = 2.0, y.detach().mean()
        return scaled(self, y)

    model = net(forward, scale=1.0)
    ORTTrainer(model, None, optim.SGDConfig(), F.cross_entropy).train_step(*classification_batches(1))
    assert model.scale == 1.0
    assert not hasattr(model, "shift")


def test_carried_state_is_refused_that_is_written_before_any_code_which_reads_it():
    def centred(self, y):
        return y - self.first_mean

    def forward(self, y):
        if "first_mean" not in dir(self):
            self.first_mean = y.detach().mean()
        return centred(self, y)

    with pytest.raises(UnsupportedModelError, match="'first_mean'"):
        ORTTrainer(net(forward), None, optim.SGDConfig(), F.cross_entropy).train_step(*classification_batches(1))


def first_rows(self, y):
    if self.kept is None:
        self.kept = y.shape[0]
    return y / self.kept


def first_shape(self, y):
    if not hasattr(self, "shape"):
        self.shape, self.factor = y.shape, y.shape[0] ** -0.5
    return y * self.factor + self.shape[0]


def most_rows(self, y):
    if y.shape[0] > (self.kept or 0):
        self.kept = y.shape[0]
    return y / self.kept


def present_rows(self, y):
    if self.kept != y.shape[0]:
        self.kept = y.shape[0]
    return y / self.kept


@pytest.mark.parametrize(("forward", "builds"), [(first_rows, 1), (first_shape, 1), (most_rows, 2), (present_rows, 1)])
def test_a_stored_size_is_the_one_that_pytorch_has(forward, builds):
    def script(run):
        run.start(net(forward, kept=None))
        for rows in (5, 3, 8, 4, 6):
            run.step(rows=rows)

    assert_same_as_pytorch(script, builds=builds)


def test_a_forward_may_look_into_a_namespace_with_the_builtins():
    namespace = {}
    exec("def scale(y): return y * 2", namespace)

    def script(run):
        run.start(net(lambda model, y: namespace["scale"](y)))
        run.step()
        run.step()

    assert_same_as_pytorch(script, builds=1)
