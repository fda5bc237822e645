"""What several test files share."""

import copy
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ort_trainer import ORTTrainer

ROOT = Path(__file__).resolve().parent.parent


def unavailable(reason):
    """Skips, except in CI, where nothing may be missing."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared_file(name):
    """A file that may not be copied into the project, from the folder `shared` beside it."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        unavailable(f"{name} is not in a folder named shared beside the project")
    return path


class Lambda(nn.Module):
    """A module whose forward is `function(module, *inputs)`. Tensors among the members become parameters."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, nn.Parameter(member) if type(member) is torch.Tensor else member)

    def forward(self, *inputs, **keywords):
        return self.function(self, *inputs, **keywords)


def mlp(inputs=6, classes=3):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, classes))


def classification_batches(count, size=5, inputs=6, classes=3):
    return [(torch.randn(size, inputs), torch.randint(classes, (size,))) for _ in range(count)]


def assert_identical(actual, expected):
    """Nested dicts and lists of arrays, tensors and plain data, bit for bit."""
    np.testing.assert_equal(_plain(actual), _plain(expected))


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.detach().numpy() if isinstance(value, torch.Tensor) else value


def assert_follows_pytorch(model, batches, loss_fn=None, *, options=None, tolerance=2e-5):
    """Trains with momentum and decay beside a PyTorch twin, comparing every loss, gradient, weight and buffer.

    The trainer's own check is off, so that this comparison is the only one.
    """
    twin = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.01, momentum=0.5, weight_decay=0.1) for m in (model, twin)]
    options = {"debug": {"check_model_export": False}, **(options or {})}
    trainer = ORTTrainer(model, optim_config=optimizers[0], loss_fn=loss_fn, options=options)
    for batch in batches:
        actual = trainer.train_step(batch)
        if isinstance(batch, dict):
            expected = twin(**batch)
        else:
            expected = twin(*batch) if loss_fn is None else loss_fn(twin(*batch[:-1]), batch[-1])
        actual, expected = (tree_leaves(result)[0] for result in (actual, expected))
        optimizers[1].zero_grad()
        expected.backward()
        optimizers[1].step()
        torch.testing.assert_close(actual, expected.detach(), rtol=tolerance, atol=tolerance)
        # The momentum buffers are running sums of the gradients.
        ours, theirs = (optimizer.state_dict()["state"] for optimizer in optimizers)
        scale = max(1.0, *(state["momentum_buffer"].abs().max().item() for state in theirs.values()))
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * scale)
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=tolerance, atol=tolerance)
    return trainer
