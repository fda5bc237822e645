"""Models of real size on a real GPU, beside PyTorch on the same GPU."""

import copy

import pytest
import torch
from torch import nn

from models.real_workloads import WORKLOADS
from ort_trainer import ORTTrainer

RATE = 1e-4


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name in ("dropout", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    return model


def gradient_norm(model):
    return nn.utils.get_total_norm([weight.grad for weight in model.parameters() if weight.grad is not None]).item()


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_losses_and_gradient_norms_are_pytorchs(name, dtype, real_gpu):
    """The build's check compares each gradient of the first batch. It runs in float32, so once is enough."""
    model, batches = WORKLOADS[name]()
    model = without_dropout(model).to(real_gpu.device)
    twin = copy.deepcopy(model)
    mixed = {"enabled": True, "dtype": dtype} if dtype else {}
    options = {"mixed_precision": mixed, "debug": {"check_model_export": dtype is None}}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        trainer = ORTTrainer(model, None, torch.optim.SGD(model.parameters(), RATE), options=options)
        for batch in batches:
            batch = {key: tensor.to(real_gpu.device) for key, tensor in batch.items()}
            twin.load_state_dict(model.state_dict())
            twin.zero_grad()
            expected = twin(**batch).loss
            expected.backward()
            loss = trainer.train_step(**batch)["loss"]
            assert loss.item() == pytest.approx(expected.item(), rel=5e-2 if dtype else 1e-4)
            norm = trainer.train_step_info.grad_norm
            assert norm == pytest.approx(gradient_norm(twin), rel=1e-1 if dtype else 1e-2)
