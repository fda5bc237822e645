"""ORTModule and the backend on 16-bit weights."""

import copy

import pytest
import torch

from ort_trainer import ORTModule
from tests.half.half_models import (
    assert_as_close,
    convolutional,
    each_half,
    gradients,
    images,
    in_float32,
    llama,
    text,
    with_adapters,
)


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="onnxrt", options={"strict": True})


each_way_in = pytest.mark.parametrize("wrap", [ORTModule, compiled])


def run(model, batch, wrap=lambda model: model, autocast=False):
    batch = {name: x.clone().requires_grad_(x.is_floating_point()) for name, x in batch.items()}
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        results = wrap(model)(**batch)
    (results[0] + results[1].float().square().mean()).backward()
    return [results[0], results[1]], [*gradients(model), *(x.grad for x in batch.values() if x.requires_grad)]


def assert_runs_as_closely(model, batch, wrap, autocast=False):
    exact = run(*in_float32(model, batch))
    theirs = run(copy.deepcopy(model), batch, autocast=autocast)
    for tensors in zip(run(model, batch, wrap, autocast), theirs, exact, strict=True):
        assert_as_close(*tensors)


@each_way_in
@each_half
def test_results_and_gradients_have_pytorchs_types(wrap, dtype):
    assert_runs_as_closely(convolutional().to(dtype), images(dtype), wrap)


@each_way_in
def test_float32_adapters_on_a_frozen_language_model(wrap):
    assert_runs_as_closely(with_adapters(llama().bfloat16()), text(), wrap)


@each_way_in
@pytest.mark.filterwarnings("error:On the CPU")
def test_autocast_fits_float32_inputs_to_16_bit_weights(wrap):
    assert_runs_as_closely(convolutional().bfloat16(), images(torch.float32), wrap, autocast=True)


def test_the_forward_pass_saves_no_float32_copy_of_a_weight():
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3))).bfloat16().requires_grad_(False)
    wrapped = ORTModule(model)
    x = torch.randn(2, 256).bfloat16().requires_grad_()
    wrapped(x).sum().backward()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        result = wrapped(x)
    assert result.requires_grad
    assert sum(tensor.nbytes for tensor in saved) < model[0].weight.nbytes
