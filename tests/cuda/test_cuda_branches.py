"""Branches on a GPU, which computes both sides of layer drop."""

import torch

from ort_trainer import ORTTrainer
from ort_trainer._compile.lowering.cuda_kernels import nodes_without_kernel
from tests.branches.test_layer_drop import Stack, adamw, assert_follows_its_paths, of_item
from tests.cuda.helpers import STRICT


@STRICT
def test_layer_drop_follows_pytorch(gpu):
    ours = Stack(of_item, torch.tanh)
    trainer = ORTTrainer(ours, optim_config=adamw(ours), options={"device": {"id": gpu.device}})
    assert_follows_its_paths(ours, trainer.train_step, steps=6, tolerance=1e-2)
    assert not [node for model in getattr(gpu, "models", ()) for node in nodes_without_kernel(model)]
