"""Many functions side by side in one model, so that they share a build, and later batches held against PyTorch."""

import logging
import math
from unittest import mock

import torch
from torch import nn

from ort_trainer import ORTTrainer

# Gradients are cut off here, and NaN becomes twice this.
LARGEST_GRADIENT = 1e15


class Readable(torch.autograd.Function):
    """Keeps gradients finite. Otherwise the update would be skipped, and none of them could be read."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return torch.where(grad.isnan(), 2 * LARGEST_GRADIENT, grad.clamp(-LARGEST_GRADIENT, LARGEST_GRADIENT))


class SideBySide(nn.Module):
    """Each function gets the batch minus zeros of its own, whose gradient is then that of each element."""

    def __init__(self, functions, room):
        super().__init__()
        self.functions = functions
        self.zeros = nn.Parameter(torch.zeros(len(functions), room))
        self.negative = nn.Parameter(-torch.ones(2, 2))

    def forward(self, x):
        copies = [x] * len(self.functions)
        if x.is_floating_point():
            places = torch.arange(x.numel()).view(x.shape)
            copies = (x - Readable.apply(self.zeros)[:, places]).unbind()
        results = [function(copy) for function, copy in zip(self.functions.values(), copies, strict=True)]
        # Its infinite slope behind a mask makes the trainer select gradients exactly, as it would without Readable.
        loss = self.negative.relu().sqrt().sum() + self.zeros.sum() * 0
        for y in results:
            if y.requires_grad:
                # A NaN is left out of the loss, as for a missing label.
                loss = loss + (y * (torch.arange(y.numel()) % 3 + 1).view(y.shape)).nansum()
        return loss, *results


def assert_later_batches_agree(functions, first, later, **tolerances):
    found = differences(functions, first, later, **tolerances)
    assert not found, "\n".join(f"{name}: {difference}" for name, difference in found.items())


def differences(functions, first, later, **tolerances):
    """Builds on the batch `first`. Says for each function how it first differs from PyTorch on the `later` ones."""
    with mock.patch.object(logging.getLogger("ort_trainer"), "info") as info:
        found = _compare(functions, first, later, **tolerances)
    # A new build for each batch would be right, and show nothing.
    assert sum(call.args[0].startswith("Building") for call in info.call_args_list) == 1
    return found


def _compare(functions, first, later, rtol=1e-5, atol=0.0, gradient_atol=1e-6):
    model = SideBySide(functions, max(batch.numel() for batch in (first, *later)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=1e-30)  # so its buffers are the last gradients
    trainer = ORTTrainer(model, optim_config=optimizer)
    trainer.train_step(first)
    found = {}
    for batch in later:
        ours, theirs = trainer.train_step(batch)[1:], model(batch)
        assert trainer.train_step_info.all_finite
        for name, actual, expected in zip(functions, ours, theirs[1:], strict=True):
            if difference := _difference(batch, actual, expected.detach(), rtol, atol):
                found.setdefault(name, difference)
        if batch.is_floating_point():
            (slopes,) = torch.autograd.grad(theirs[0], model.zeros, materialize_grads=True)
            gradients = optimizer.state[model.zeros]["momentum_buffer"]
            # There is nothing to follow where PyTorch has no finite gradient.
            slopes = torch.where(slopes.abs() < LARGEST_GRADIENT, slopes, gradients)
            for name, *pair in zip(functions, -gradients, -slopes, strict=True):
                actual, expected = (row[: batch.numel()].view(batch.shape) for row in pair)
                if difference := _difference(batch, actual, expected, 10 * rtol, gradient_atol):
                    found.setdefault(f"the gradient of {name}", difference)
    return found


def _difference(batch, actual, expected, rtol, atol):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"{actual.dtype} {list(actual.shape)} for {expected.dtype} {list(expected.shape)} on {list(batch.shape)}"
    is_right = actual == expected
    if actual.is_floating_point():
        is_right = torch.isclose(actual, expected, rtol, max(atol, torch.finfo(actual.dtype).tiny), equal_nan=True)
    if is_right.all():
        return None
    wrong = [tuple(place) for place in (~is_right).nonzero().tolist()]
    shown = []
    for place in wrong[:: math.ceil(len(wrong) / 4)]:
        has_operands = place and batch.dim() == 2 and len(batch) == len(actual)
        where = batch[place[0]].tolist() if has_operands else f"{place} of {list(batch.shape)}"
        shown.append(f"{actual[place].item()} for {expected[place].item()} at {where}")
    return f"{len(wrong)} wrong: {'; '.join(shown)}"
