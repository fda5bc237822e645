"""The graphs that a GPU gets for a mixture of experts."""

import pytest
import torch

from ort_trainer import ORTTrainer
from ort_trainer._compile.lowering.cuda_kernels import nodes_without_kernel
from tests.experts.mixtures import language_model, texts
from tests.support import assert_follows_pytorch


def test_they_train_on_kernels_of_cuda(stand_in):
    assert_follows_pytorch(language_model("mixtral"), texts(), options={"device": {"id": stand_in.device}})
    assert not [node for model in stand_in.models for node in nodes_without_kernel(model)]


def test_mixed_precision_runs_their_products_in_16_bits(stand_in):
    model, batch = language_model("mixtral"), texts()[0]
    expected = model(**batch).loss.item()
    options = {"device": {"id": stand_in.device}, "mixed_precision": {"enabled": True, "dtype": "float16"}}
    options["debug"] = {"check_model_export": False}
    trainer = ORTTrainer(model, optim_config=torch.optim.SGD(model.parameters(), lr=0.1), options=options)
    assert trainer.train_step(**batch).loss.item() == pytest.approx(expected, rel=1e-3)
    products = [node for graph in stand_in.models for node in graph.graph if node.op_type == "Gemm"]
    of_experts = [node for node in products if "Experts" in node.metadata_props["ort_trainer.origin"]]
    assert {node.outputs[0].dtype.name for node in of_experts} == {"FLOAT16"}
