"""Two ranks on one real GPU. They talk through gloo, since NCCL wants a GPU for each."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ort_trainer import ORTModule
from tests.distributed.ranks import joined_batches, run_ranks, share, trainer_for
from tests.support import assert_identical, mlp


def beside_one_process(rank, size, stage):
    torch.manual_seed(0)
    model = mlp().cuda()
    twin = copy.deepcopy(model)
    optimizer, twin_optimizer = (torch.optim.AdamW(m.parameters(), 0.01, eps=0.01) for m in (model, twin))
    trainer = trainer_for(model, optimizer, stage=stage, utils={"max_grad_norm": 0.4})
    for x, y in joined_batches(4):
        trainer.train_step(share((x, y), rank, size))
        twin_optimizer.zero_grad()
        F.cross_entropy(twin(x.cuda()), y.cuda()).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.4)
        twin_optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-5, atol=1e-6)
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("stage", [0, 1])
def test_ranks_equal_one_process_on_the_joined_batch(stage, real_gpu):
    assert_identical(*run_ranks(2, beside_one_process, stage, gpu=True))


def module_beside_one_process(rank, size):
    torch.manual_seed(0)
    model = mlp().cuda()
    twin = copy.deepcopy(model)
    parallel = nn.parallel.DistributedDataParallel(ORTModule(model))
    for x, y in joined_batches(2):
        own_x, own_y = share((x.cuda(), y.cuda()), rank, size)
        F.cross_entropy(parallel(own_x), own_y).backward()
        F.cross_entropy(twin(x.cuda()), y.cuda()).backward()
    torch.testing.assert_close(*([weight.grad for weight in m.parameters()] for m in (model, twin)))


def test_a_module_under_distributed_data_parallel(real_gpu):
    run_ranks(2, module_beside_one_process, gpu=True)
