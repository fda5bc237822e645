"""A script's switches for a GPU do not stop it on any device."""

import functools

import pytest
import torch

from ort_trainer import ORTTrainer
from tests.support import classification_batches, mlp


@pytest.mark.parametrize(
    "owner",
    [torch.backends, torch.backends.cudnn, torch.backends.cudnn.conv, torch.backends.cuda.matmul],
    ids=["all", "cudnn", "convolutions", "products"],
)
def test_an_export_takes_the_switches_for_tf32_and_leaves_them_alone(owner, request):
    """torch.export itself raises once cuDNN's are set by their newer names."""

    def switches():
        cudnn = torch.backends.cudnn
        return [part.fp32_precision for part in (cudnn, cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul)]

    request.addfinalizer(functools.partial(setattr, owner, "fp32_precision", owner.fp32_precision))
    owner.fp32_precision = "ieee"
    before, model, ((x, y),) = switches(), mlp(), classification_batches(1)
    expected = torch.nn.functional.cross_entropy(model(x), y)
    trainer = ORTTrainer(model, None, torch.optim.SGD(model.parameters()), "cross_entropy")
    torch.testing.assert_close(trainer.train_step(x, y)[0], expected)
    assert switches() == before
