"""Writes in place reach every tensor that shares the memory in PyTorch, and no other."""

import random

import pytest
import torch

from tests.support import Lambda, assert_follows_pytorch
from tests.sweeps import assert_later_batches_agree

# Each keeps a tensor of three axes and at least two elements along the last.
VIEWS = {
    "transpose": lambda x: x.transpose(0, 1),
    "permute": lambda x: x.permute(1, 2, 0).movedim(2, 0).permute(1, 0, 2),
    "slice": lambda x: x[:, :, -2:],
    "row": lambda x: x[-1].unsqueeze(0),
    "unbind": lambda x: x[None].unbind()[0],
    "split": lambda x: x.split([x.shape[2] - 2, 2], 2)[1],
    "reshape": lambda x: x.reshape(1, -1, x.shape[2]),
    "flatten": lambda x: x.flatten(1)[:, None],
    "contiguous": lambda x: x.contiguous(),
    "clone": lambda x: x.clone(),
    "same dtype": lambda x: x.float().type_as(x),
    "windows": lambda x: x.unfold(2, 2, 2)[:, :, 0],
    "product": lambda x: x * 1.5,
}
WRITES = {
    "scale": lambda x, other: x.mul_(2),
    "add": lambda x, other: x.add_(other.mean()),
    "first": lambda x, other: x.__setitem__((..., 0), 3.0),
    "copy": lambda x, other: x[..., :1].copy_(other.sum()),
    "mask": lambda x, other: x.masked_fill_(x > 0.5, -1),
    "indices": lambda x, other: x.__setitem__((..., [1]), other.mean()),
}


def random_program(seed):
    """Makes views of views and writes to some, in a random order. It returns all of them."""
    choose = random.Random(seed)
    steps = [(choose.choice([*VIEWS, *VIEWS, *WRITES, *WRITES]), choose.random(), choose.random()) for _ in range(8)]

    def program(x):
        tensors = [x + 0]
        for name, *places in steps:
            target, other = (tensors[int(place**0.5 * len(tensors))] for place in places)
            if name in VIEWS:
                tensors.append(VIEWS[name](target))
            else:
                WRITES[name](target, other.clone())
        return torch.cat([tensor.flatten() for tensor in tensors])

    return program


def runs_in_pytorch(program):
    try:
        program(torch.randn(3, 4, 6, requires_grad=True)).sum().backward()
    except RuntimeError:  # autograd forbids writes to some views
        return False
    return True


@pytest.mark.parametrize("first_seed", [0, 20, 40])
def test_random_views_and_writes(first_seed):
    programs = {f"seed {seed}": random_program(seed) for seed in range(first_seed, first_seed + 20)}
    programs = {name: program for name, program in programs.items() if runs_in_pytorch(program)}
    assert len(programs) > 5
    later = [torch.randn(2, 3, 6), torch.randn(5, 2, 6)]
    assert_later_batches_agree(programs, torch.randn(3, 4, 6), later, atol=1e-4, gradient_atol=1e-3)


def written(write):
    def function(x):
        y = x + 0
        write(y, x)
        return y

    return function


def test_other_ways_to_write():
    def into_empty(x):
        y = torch.empty(0)
        torch.add(x.detach(), 1, out=y)
        return y * x

    def gradient_through_an_earlier_view(x):
        y = torch.zeros_like(x)
        row = y[0]
        y += x
        return row * row.requires_grad + row.detach()

    def into_a_detached_constant(x):
        y = torch.ones_like(x)
        z = y.detach()
        z.mul_(x)
        return y + z

    functions = {
        "diagonal": written(lambda y, x: y[:2, :2].diagonal().mul_(3)),
        "out": lambda x: torch.mul(x.detach(), 2, out=torch.empty_like(x)) * x,
        "out of another shape": into_empty,
        "another dtype": written(lambda y, x: y.add_(x.double())),
        "new axis": written(lambda y, x: y.unsqueeze_(0).transpose_(1, 2)[0, 0].zero_()),
        "earlier view": gradient_through_an_earlier_view,
        "detached constant": into_a_detached_constant,
        "layout": lambda x: x * x.t().is_contiguous() + 2 * x * x.t().t().is_contiguous(),
        "statistics": lambda x: sum(part.sum() for part in torch.native_layer_norm(x, [4], None, None, 1e-5)),
        "other names": lambda x: torch.subtract((x > 0).sum(), x).multiply((x > 1).long()),
    }
    assert_later_batches_agree(functions, torch.randn(3, 4), [torch.randn(5, 4)], atol=1e-5, gradient_atol=1e-4)


def test_a_copy_that_is_a_view_for_one_row():
    def function(x):
        y = x + 0
        y.t().contiguous().mul_(2)
        return y

    model = Lambda(lambda m, x: function(x * m.scale).sum(), scale=torch.ones(4))
    assert_follows_pytorch(model, [(torch.randn(rows, 4),) for rows in (3, 1, 3)])
