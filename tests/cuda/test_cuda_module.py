"""ORTModule and the backend "onnxrt" on a GPU, or on the stand-in."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from models.workloads import WORKLOADS
from ort_trainer import ORTModule
from tests.cuda.helpers import STRICT
from tests.support import classification_batches

pytestmark = STRICT


@pytest.fixture(params=["module", "backend"])
def wrap(request):
    if request.param == "module":
        return ORTModule
    torch.compiler.reset()
    return lambda model: torch.compile(model, backend="onnxrt")


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_two_open_calls_and_a_loss_in_pytorch(wrap, gpu):
    model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3)).to(gpu.device)
    twin = copy.deepcopy(model)
    batches = classification_batches(2) + classification_batches(2, size=9)
    found = []
    for module, forward in ((model, wrap(model)), (twin, twin)):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for x, y in batches:
            x = x.to(gpu.device).clone().requires_grad_()
            optimizer.zero_grad()
            loss = F.cross_entropy(forward(x) * forward(x.flip(0)), y.to(gpu.device))
            loss.backward(retain_graph=True)
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            found.append((loss.detach(), x.grad, gradients(module), module.state_dict(), forward.eval()(x)))
    assert_close(*found)


def test_dropout_follows_the_seed_and_the_backward_pass_has_its_mask(wrap, gpu):
    forward = wrap(nn.Sequential(nn.PReLU(), nn.Dropout(0.5)).to(gpu.device))
    x = torch.ones(4, 100, device=gpu.device, requires_grad=True)
    torch.manual_seed(3)
    first, second = forward(x), forward(x)
    torch.manual_seed(3)
    assert torch.equal(forward(x), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def test_the_backward_pass_waits_for_its_gradient(wrap, real_gpu):
    model = nn.Linear(6, 3).cuda()
    forward, x = wrap(model), torch.randn(5, 6, device="cuda")
    forward(x).sum().backward()
    expected = model.weight.grad.clone()
    torch.cuda.synchronize()
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            model.zero_grad()
            y = forward(x)
            late = torch.zeros_like(y)
            torch.cuda._sleep(10**9)
            y.backward(late.add_(1))
            assert_close(model.weight.grad, expected)


@pytest.mark.parametrize("name", ["resnet20", "lstm", "gpt", "bert_padded"])
def test_workload(name, wrap, real_gpu):
    model, batches = WORKLOADS[name]()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    twin = copy.deepcopy(model.cuda())
    forward = wrap(model)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for batch in batches:
            batch = [tensor.cuda() for tensor in batch]
            losses = forward(*batch), twin(*batch)
            torch.autograd.backward(losses)
            assert_close(*losses)
    ours, theirs = (torch.cat([weight.grad.flatten() for weight in m.parameters()]) for m in (model, twin))
    assert (ours - theirs).norm() <= 3e-3 * theirs.norm()  # as far as PyTorch's ResNet is from float64
