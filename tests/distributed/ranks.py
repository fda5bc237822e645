"""Runs a function on real gloo processes, which talk over the loopback interface."""

import datetime
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ort_trainer import ORTTrainer

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
DIED = "died"
_PATIENCE = 240  # seconds, after which the ranks count as hung


def run_ranks(size, job, *arguments, join=True, gpu=False):
    """Each rank's `job(rank, size, *arguments)`, or DIED. Every rank has a seed of its own."""
    context = multiprocessing.get_context("spawn" if gpu else "forkserver")  # forked ranks see no GPU
    context.set_forkserver_preload(["tests.distributed.warm"])
    with tempfile.TemporaryDirectory() as folder:
        store, processes, pipes = f"file://{folder}/store" if join else None, [], []
        try:
            for rank in range(size):
                ours, theirs = context.Pipe(duplex=False)
                processes.append(context.Process(target=_serve, args=(theirs, store, job, rank, size, arguments)))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
            replies = list(map(_receive, pipes))
        finally:
            for process in processes:
                process.kill()
                process.join()
    if failures := [f"Rank {rank}: {failure}" for rank, (_, failure) in enumerate(replies) if failure]:
        pytest.fail("\n".join(failures), pytrace=False)
    return [result for result, _ in replies]


def _receive(pipe):
    if not pipe.poll(_PATIENCE):
        return None, "hangs"
    try:
        return pickle.loads(pipe.recv_bytes())
    except EOFError:
        return DIED, None


def _serve(pipe, store, job, rank, size, arguments):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    warnings.simplefilter("error", RuntimeWarning)
    try:
        if store:
            timeout = datetime.timedelta(seconds=_PATIENCE)
            dist.init_process_group("gloo", store, timeout, world_size=size, rank=rank)
        reply = job(rank, size, *arguments), None
    except BaseException:
        reply = None, traceback.format_exc()
    pipe.send_bytes(pickle.dumps(reply))


def joined_batches(count, size=12):
    """The same on every rank."""
    generator = torch.Generator().manual_seed(99)
    draws = range(count)
    return [(torch.randn(size, 6, generator=generator), torch.randint(3, (size,), generator=generator)) for _ in draws]


def share(batch, rank, size):
    return [tensor.chunk(size)[rank] for tensor in batch]


def noisy_model():
    """With buffers, dropout, and a weight of fewer elements than there are ranks."""
    return nn.Sequential(nn.Linear(6, 7), nn.BatchNorm1d(7), nn.PReLU(), nn.Dropout(0.3), nn.Linear(7, 3))


def trainer_for(model, optimizer=None, *, stage=0, window=1, loss_fn="cross_entropy", **options):
    options = {
        "batch": {"gradient_accumulation_steps": window},
        "distributed": {"deepspeed_zero_optimization": {"stage": stage}},
        **options,
    }
    return ORTTrainer(model, None, optimizer or torch.optim.AdamW(model.parameters(), 0.01), loss_fn, options)
