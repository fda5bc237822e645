"""On two gloo ranks, ORTModule does what the plain module does."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.ranks import joined_batches, run_ranks, share
from tests.module.twins import TwoHeads, assert_same_as_pytorch, sgd


def data_parallel(rank, size, is_outside, heads):
    def script(wrap):
        parallel = functools.partial(DistributedDataParallel, find_unused_parameters=heads == 1)
        model = parallel(wrap(TwoHeads())) if is_outside else wrap(parallel(TwoHeads()))
        optimizer = sgd(model)

        def backward(batch):
            x, y = share(batch, rank, size)
            scores, value = model(x)
            loss = F.cross_entropy(scores, y)
            (loss if heads == 1 else loss + value.square().mean()).backward()

        batches = joined_batches(6)
        for first, second in zip(batches[::2], batches[1::2], strict=True):
            optimizer.zero_grad()
            with model.no_sync():
                backward(first)
            backward(second)
            optimizer.step()
        return model

    assert_same_as_pytorch(script, builds=1)


def pipeline(rank, size, schedule_kind):
    def script(wrap):
        parts = [nn.Sequential(nn.Linear(6, 8), nn.GELU()), nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 3))]
        model = wrap(parts[rank])
        stage = pipelining.PipelineStage(model, rank, size, torch.device("cpu"))
        schedule = schedule_kind(stage, n_microbatches=3, loss_fn=F.cross_entropy)
        optimizer = sgd(model)
        losses = []
        for x, y in joined_batches(3):
            optimizer.zero_grad()
            schedule.step(x) if rank == 0 else schedule.step(target=y, losses=losses)
            optimizer.step()
        return losses, model

    assert_same_as_pytorch(script)


def everything(rank, size):
    for is_outside in (True, False):
        for heads in (1, 2):
            data_parallel(rank, size, is_outside, heads)
    for schedule_kind in (pipelining.ScheduleGPipe, pipelining.Schedule1F1B):
        pipeline(rank, size, schedule_kind)


def test_data_parallel_and_pipelines():
    run_ranks(2, everything)
