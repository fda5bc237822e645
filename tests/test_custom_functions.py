"""Each way to write and call an autograd.Function keeps its backward pass. PyTorch's releases differ in all of them."""

import threading

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

from ort_trainer._torch.releases import installed_release
from tests.support import Lambda, assert_follows_pytorch


class Reversal(Function):
    @staticmethod
    def forward(context, x, factor=0.5):
        context.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(context, grad):
        return -context.factor * grad, None


class Rounding(Function):
    @staticmethod
    def forward(x, steps=4):
        return (x * steps).round() / steps, x.abs()

    @staticmethod
    def setup_context(context, inputs, output):
        _, context.steps = inputs
        context.mark_non_differentiable(output[1])

    @staticmethod
    def backward(context, grad, _):
        return grad * context.steps, None


class Inherited(Reversal):
    @staticmethod
    def forward(context, x):
        return Reversal.forward(context, reverse(x) * 2, 0.25)


class WithVjp(Function):
    @staticmethod
    def forward(context, x):
        return x.sign()

    @staticmethod
    def vjp(context, grad):
        return grad


class Boxed(Function):
    boxed_grads_call = True

    @staticmethod
    def forward(context, x):
        return x.sign()

    @staticmethod
    def backward(context, grads):
        return 3 * grads.pop()


reverse, rounded = Reversal.apply, Rounding.apply


def defined_late(x):
    class Tripled(Function):
        forward = staticmethod(lambda context, x: x + 1)
        backward = staticmethod(lambda context, grad: 3 * grad)

    return Tripled.apply(x)


def without_gradient(x):
    with torch.no_grad():
        constant = reverse(x)
    return x * constant


def on_another_thread(x):
    def differentiate():
        leaf = torch.ones((), requires_grad=True)
        rounded(reverse(leaf))[0].backward()
        factors.append(leaf.grad.item())

    factors = []
    thread = threading.Thread(target=differentiate)
    thread.start()
    thread.join()
    return x * factors[0]


def assert_forms_follow_pytorch(forms):
    """Gives each form a layer of its own, so that no wrong gradient hides behind another."""

    def forward(module, x):
        return sum(form(layer(x)).sin().mean() for form, layer in zip(forms, module.layers, strict=True))

    layers = nn.ModuleList(nn.Linear(3, 2) for _ in forms)
    assert_follows_pytorch(Lambda(forward, layers=layers), [(torch.randn(4, 3),), (torch.randn(5, 3),)])


def test_forms_of_function():
    assert_forms_follow_pytorch(
        [
            lambda x: Reversal.apply(x, 2.0),
            reverse,
            lambda x: torch.mul(*rounded(x)),
            Inherited.apply,
            WithVjp.apply,
            defined_late,
            without_gradient,
            on_another_thread,
            lambda x: checkpoint(lambda y: reverse(y.tanh()), x, use_reentrant=True),
        ]
    )


@pytest.mark.skipif(installed_release() < (2, 13), reason="PyTorch itself lacks these")
def test_keywords_and_boxed_gradients():
    assert_forms_follow_pytorch(
        [
            lambda x: reverse(x, factor=3.0),
            lambda x: reverse(factor=2.0, x=x),
            lambda x: Rounding.apply(x, steps=2)[0],
            lambda x: rounded(steps=8, x=x)[0],
            Boxed.apply,
        ]
    )
