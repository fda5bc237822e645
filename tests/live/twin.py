"""Runs one script twice: with ORTTrainer, and with a plain PyTorch loop that has the same two methods."""

import contextlib
import logging
import warnings

import torch
from torch.nn import functional as F

from ort_trainer import ORTTrainer
from tests.support import Lambda, mlp

UNCHECKED = {"debug": {"check_model_export": False}}


class PyTorchLoop:
    def __init__(self, model, optim_config, loss_fn, options=None):
        self.model, self.optimizer, self.loss_fn = model, optim_config, loss_fn

    def train_step(self, *batch, **keywords):
        loss = self.loss_fn(self.model(*batch[:-1], **keywords), batch[-1])
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return [loss.detach()]

    def eval_step(self, *batch, **keywords):
        modes = {module: module.training for module in self.model.modules()}
        with torch.no_grad():
            loss = self.loss_fn(self.model.eval()(*batch[:-1], **keywords), batch[-1])
        for module, mode in modes.items():
            module.training = mode
        return [loss]


class Run:
    """What a script trains with. It keeps every loss."""

    def __init__(self, kind):
        self._kind, self.losses = kind, []

    def start(self, model, loss_fn=F.mse_loss, weights=None):
        self.model, self.weights = model, list(weights or model.parameters())
        optimizer = torch.optim.SGD(self.weights, lr=0.05)
        self.trainer = self._kind(model, optim_config=optimizer, loss_fn=loss_fn, options=UNCHECKED)
        torch.manual_seed(1)  # ORTTrainer has drawn its seed
        return model

    def step(self, *more, rows=5, **keywords):
        batch = torch.randn(rows, 6, generator=self._data()), *more, torch.randn(rows, 3, generator=self._data())
        self.losses.append(self.trainer.train_step(*batch, **keywords)[0])

    def evaluate(self, *more):
        batch = torch.randn(5, 6, generator=self._data()), *more, torch.randn(5, 3, generator=self._data())
        self.losses.append(self.trainer.eval_step(*batch)[0])

    def _data(self):
        self._seed = getattr(self, "_seed", 0) + 1
        return torch.Generator().manual_seed(self._seed)


def net(function, **members):
    """Its forward is `function(module, output of an MLP, *other inputs)`."""
    model = Lambda(lambda self, x, *more, **keywords: function(self, self.net(x), *more, **keywords), net=mlp())
    for name, member in members.items():
        setattr(model, name, member)
    return model


@contextlib.contextmanager
def our_log(beginning=""):
    """Yields a list that receives the messages which begin so."""
    messages, logger = [], logging.getLogger("ort_trainer")
    handler, level = logging.Handler(), logger.level
    handler.addFilter(lambda record: record.getMessage().startswith(beginning))
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def counted_builds():
    return our_log("Building")


def assert_same_as_pytorch(script, *, builds, warns=()):
    """`warns` has a text for each warning that is to come."""
    runs = Run(PyTorchLoop), Run(ORTTrainer)
    torch.manual_seed(0)
    script(runs[0])
    torch.manual_seed(0)
    with counted_builds() as built, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        script(runs[1])
    expected, actual = ((run.losses, run.weights, run.model.state_dict()) for run in runs)
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-6)
    assert len(built) == builds, f"{len(built)} builds"
    messages = [str(warning.message) for warning in caught if warning.category is UserWarning]
    assert len(messages) == len(warns), messages
    for text, message in zip(warns, messages, strict=True):
        assert text in message
