"""The graphs that a GPU gets for 16-bit weights."""

import pytest
import torch

from ort_trainer import ORTTrainer
from ort_trainer._compile.lowering.cuda_kernels import nodes_without_kernel
from tests.half.half_models import each_half, llama, text, with_adapters
from tests.half.test_half_training import assert_steps_as_closely


@each_half
@pytest.mark.parametrize("adapt", [with_adapters, lambda model: model], ids=["adapters", "whole"])
def test_they_train_on_kernels_of_cuda(stand_in, dtype, adapt):
    assert_steps_as_closely(adapt(llama().to(dtype)), text())
    assert not [node for model in stand_in.models for node in nodes_without_kernel(model)]


def test_mixed_precision_runs_their_products_in_16_bits(stand_in):
    model, batch = llama().bfloat16(), text()
    expected = model(**batch).loss
    options = {"mixed_precision": {"enabled": True, "dtype": "bfloat16"}}
    trainer = ORTTrainer(model, optim_config=torch.optim.SGD(model.parameters(), lr=0.1), options=options)
    torch.testing.assert_close(trainer.train_step(**batch).loss, expected, rtol=2**-8, atol=0)
    products = [node for graph in stand_in.models for node in graph.graph if node.op_type in ("Gemm", "MatMul")]
    assert "BFLOAT16" in {node.outputs[0].dtype.name for node in products}
