"""Every way of passing a batch gives what PyTorch gives."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ort_trainer import InputError, ORTTrainer, optim
from tests.support import Lambda

Triple = collections.namedtuple("Triple", "a b y")


class Difference(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)

    def forward(self, a, b, scale=1.0):
        return self.linear(a - 2 * b) * scale


class OnePair(Difference):
    def forward(self, pair):
        return super().forward(*pair)


def still_trainer(model, desc=None, loss_fn="mse"):
    """At rate 0 every step has the same answer."""
    return ORTTrainer(model, desc, optim.SGDConfig(lr=0.0), loss_fn)


def tensors():
    return torch.randn(4, 3), torch.randn(4, 3), torch.randn(4, 2)


def describe(*names):
    inputs = [(name, ["n", 2 if name == "y" else 3]) for name in names]
    return {"inputs": inputs, "outputs": [("loss", [], True), ("out", ["n", 2])]}


def read_only_and_reversed(tensor):
    array = tensor.numpy()[::-1].copy()[::-1]
    array.flags.writeable = False
    return array


FORMS = {
    "positional": lambda step, a, b, y: step(a, b, y),
    "keywords": lambda step, a, b, y: step(y=y, b=b, a=a),
    "mixed": lambda step, a, b, y: step(a, b=b, y=y),
    "label keyword": lambda step, a, b, y: step(a, b, label=y),
    "list": lambda step, a, b, y: step([a, b, y]),
    "tuple": lambda step, a, b, y: step((a, b, y)),
    "named tuple": lambda step, a, b, y: step(Triple(a, b, y)),
    "dict": lambda step, a, b, y: step({"label": y, "a": a, "b": b}),
    "mapping": lambda step, a, b, y: step(collections.UserDict(a=a, b=b, y=y)),
    "numpy": lambda step, a, b, y: step(a.numpy(), read_only_and_reversed(b), y.numpy().astype(">f4")),
    "parameter": lambda step, a, b, y: step(nn.Parameter(a), b, y),
}


@pytest.fixture(scope="module", params=[None, describe("a", "b", "y")], ids=["inferred", "described"])
def pair(request):
    model = Difference()
    return model, still_trainer(model, request.param)


@pytest.mark.filterwarnings("ignore:The model has been built")
@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_and_evaluates(pair, form):
    (model, trainer), (a, b, y) = pair, tensors()
    out = model(a, b).detach()
    for step in (trainer.train_step, trainer.eval_step):
        torch.testing.assert_close(FORMS[form](step, a, b, y), [F.mse_loss(out, y), out])


@pytest.mark.filterwarnings("ignore:The model has been built")
def test_evaluation_without_a_label_returns_the_outputs_alone(pair):
    (model, trainer), (a, b, _) = pair, tensors()
    for actual in (trainer.eval_step(a, b), trainer.eval_step([a, b]), trainer.eval_step({"a": a, "b": b})):
        torch.testing.assert_close(actual, model(a, b).detach())


def test_batches_that_do_not_fit_are_refused(pair):
    (_, trainer), (a, b, y) = pair, tensors()
    step = trainer.train_step_info.step
    for args, kwargs, message in [
        ((a, b), {}, "'(label|y)' is missing"),
        ((), {}, "'a'"),
        ((a, b, y, y, y), {}, "too many|got 5"),
        ((a, b), {"y": y, "z": y}, "'y'|'z'"),
        ((a, object(), y), {}, "is no tensor, but the object"),
        ((a, np.array(["text"]), y), {}, "'b'"),
    ]:
        with pytest.raises(InputError, match=message):
            trainer.train_step(*args, **kwargs)
    assert trainer.train_step_info.step == step


def test_described_inputs_reach_the_parameters_of_their_names():
    model, (a, b, y) = Difference(), tensors()
    _, out = still_trainer(model, describe("b", "a", "y")).train_step(b, a, y)
    torch.testing.assert_close(out, model(a, b).detach())


def test_each_value_of_a_constant_has_its_own_result():
    model, (a, b, y) = Difference(), tensors()
    trainer = still_trainer(model)
    for scale in (2.0, 3.0, 2.0):
        torch.testing.assert_close(trainer.train_step(a, b, scale, y)[1], model(a, b, scale).detach())
    torch.testing.assert_close(trainer.eval_step(a, b, 3.0), model(a, b, 3.0).detach())


def test_a_list_that_is_the_models_one_argument_is_not_taken_for_input_and_label():
    model, (a, b, y) = OnePair(), tensors()
    trainer, out = still_trainer(model), model([a, b]).detach()
    torch.testing.assert_close(trainer.train_step([a, b], y)[1], out)
    torch.testing.assert_close(trainer.train_step([[a, b], y])[1], out)
    torch.testing.assert_close(trainer.eval_step([a, b]), out)


def test_a_model_of_one_argument_gets_the_whole_batch():
    class Whole(Difference):
        def forward(self, batch):
            return F.mse_loss(super().forward(batch["a"], batch["b"]), batch["y"])

    model, batch = Whole(), Triple(*tensors())._asdict()
    torch.testing.assert_close(still_trainer(model, loss_fn=None).train_step(batch), model(batch).detach())


def test_inputs_labels_and_outputs_nest():
    @dataclasses.dataclass
    class Features:
        parts: dict
        mode: str

    def forward(module, features):
        (a, b), missing = features.parts["pair"], features.parts["missing"]
        assert missing is None and features.mode == "sum"
        return {"first": module.linear(a + b), "rest": (module.linear(a),)}

    def loss_fn(output, label):
        return F.mse_loss(output["first"], label[0]) + F.l1_loss(output["rest"][0], label[1])

    model, (a, b, y) = Lambda(forward, linear=nn.Linear(3, 2)), tensors()
    features = Features({"pair": [a, b], "missing": None}, "sum")
    with torch.no_grad():
        out = model(features)
    expected = [loss_fn(out, (y, -y)), out["first"], out["rest"][0]]
    torch.testing.assert_close(still_trainer(model, loss_fn=loss_fn).train_step(features, (y, -y)), expected)


def test_a_conditional_model_evaluates_with_its_labels_before_any_training():
    class Conditional(nn.Linear):
        def forward(self, x, labels):
            return super().forward(x) * labels

    model, x, labels = Conditional(6, 3), torch.randn(5, 6), torch.randn(5, 1)
    trainer = ORTTrainer(model, None, optim.SGDConfig(), "mse")
    torch.testing.assert_close(trainer.eval_step(x, labels=labels), model(x, labels))
