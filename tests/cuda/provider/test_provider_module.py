"""ORTModule over the real provider: whose memory it uses, and what a build leaves of autograd's nodes."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from ort_trainer import ORTModule
from tests.support import mlp

pytestmark = pytest.mark.cuda_mock

UNCHECKED = {"debug": {"check_model_export": False}}


def test_a_build_keeps_the_nodes_that_data_parallel_has_hooked():
    model = mlp().cuda()
    nodes = [get_gradient_edge(weight).node for weight in model.parameters()]
    reached = []
    for node in nodes:
        node.register_hook(lambda *_: reached.append(True))
    ORTModule(model, UNCHECKED)(torch.zeros(5, 6, device="cuda")).sum().backward()
    assert len(reached) == len(nodes)


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_it_follows_the_module_and_autocast(dtype):
    model = ORTModule(nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.Dropout()), UNCHECKED)
    model(torch.randn(5, 6))
    x = torch.zeros(5, 6, device="cuda:1", requires_grad=True)
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        output = model.cuda(1)(x)
    saved = output.grad_fn.saved_tensors
    assert (dtype or torch.float32) in {tensor.dtype for tensor in saved}
    output.sum().backward()
    assert {tensor.device for tensor in (output, *saved, x.grad, model[1].bias.grad)} == {x.device}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_weights_are_bound_where_they_are(dtype):
    model = mlp().to("cuda", dtype)
    x = torch.zeros(5, 6, device="cuda", dtype=dtype)
    output = ORTModule(model, UNCHECKED)(x)
    output.sum().backward()
    assert {(tensor.device, tensor.dtype) for tensor in (output, model[0].weight.grad)} == {(x.device, dtype)}
