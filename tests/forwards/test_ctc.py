"""The CTC loss against PyTorch's."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ort_trainer import InputError
from tests.forwards.ways_in import each_way, in_trainer
from tests.support import Lambda


def batch(frames, input_lengths, target_lengths):
    """Labels repeat, and the padding is no class."""
    target_lengths = torch.tensor(target_lengths)
    targets = torch.randint(1, 4, (len(input_lengths), 5)).masked_fill(torch.arange(5) >= target_lengths[:, None], -100)
    return torch.randn(frames, len(input_lengths), 4), targets, torch.tensor(input_lengths), target_lengths


def every_form(model, x, targets, input_lengths, target_lengths):
    scores = model.layer(x)
    log_probs = scores.log_softmax(2)
    joined = targets.masked_select(targets >= 0).int()
    each = F.ctc_loss(log_probs, joined, input_lengths.int(), target_lengths.int(), 4, "none", zero_infinity=True)
    return (
        (each * x[0, :, 0]).sum()
        + nn.CTCLoss(zero_infinity=True)(log_probs, targets, input_lengths, target_lengths)
        + F.ctc_loss(log_probs[:, 0], targets[0, : target_lengths[0]], input_lengths[0], target_lengths[0])
        # Without a log_softmax, PyTorch's gradient is not that of its loss.
        + F.ctc_loss(-scores.abs(), targets, input_lengths, target_lengths, reduction="sum", zero_infinity=True)
    )


@each_way
def test_all_forms_with_one_build(train):
    batches = [
        batch(9, [9, 7, 8], [3, 1, 2]),
        batch(12, [12, 2, 5, 0, 0], [5, 4, 0, 0, 1]),  # too short for its target, empty, and without frames
        batch(4, [3], [0]),
        batch(1, [1, 1], [1, 0]),
    ]
    train(Lambda(every_form, layer=nn.Linear(4, 5)), batches)


@pytest.mark.slow
def test_an_adversarial_input():
    def forward(model, x, *rest):
        x = x.clone().requires_grad_()
        loss = plain(model, x, *rest)
        return loss + plain(model, x + torch.autograd.grad(loss, x, retain_graph=True)[0], *rest)

    in_trainer(Lambda(forward, layer=nn.Linear(4, 5)), [batch(9, [9, 7], [3, 1]), batch(6, [6, 5, 6], [2, 1, 2])])


def plain(model, x, *rest):
    return F.ctc_loss(model.layer(x).log_softmax(2), *rest)


@pytest.mark.slow
def test_lengths_in_lists_become_inputs():
    batches = [batch(12, [12 - step, 9 + step], [1 + step, 4 - step]) for step in range(4)]
    batches = [(x, targets, frames.tolist(), tuple(labels.tolist())) for x, targets, frames, labels in batches]
    in_trainer(Lambda(plain, layer=nn.Linear(4, 5)), batches, builds=2)


def test_bad_batches_change_nothing():
    model = Lambda(plain, layer=nn.Linear(4, 5))
    trainer = in_trainer(model, [batch(9, [9, 7], [3, 1])])
    before = model.layer.weight.clone()
    with pytest.warns(RuntimeWarning, match="non-finite"):
        assert trainer.train_step(*batch(9, [9, 2], [3, 4])) == torch.inf
    for input_lengths, target_lengths in ([10, 7], [3, 1]), ([9, 7], [6, 1]), ([9, 7], [-1, 1]):
        with pytest.raises(InputError, match="Expected"):
            trainer.train_step(*batch(9, input_lengths, target_lengths))
    assert torch.equal(model.layer.weight, before)
