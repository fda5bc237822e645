"""Times data-parallel steps of ort_trainer beside PyTorch's DistributedDataParallel, with gloo on this machine.

Each contender has ranks of its own, of one thread each, and every rank takes the workload's whole batch size. The
contenders take turns, a round at a time. Only ratios from one run mean anything.
"""

import contextlib
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import click
import torch
import torch.distributed as dist
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # for models/
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

from models.workloads import WORKLOADS

OURS, DDP = "ort_trainer", "DDP"
USUAL_WORKLOADS = ("tiny", "mlp", "cnn", "resnet20", "gpt", "bert_full")
RATE = 1e-4

# Has all ranks of a contender call a method of `Rank`, and gives their results.
Ask = Callable[..., list[float]]


def our_step(model: nn.Module, zero: bool) -> Callable[..., Any]:
    from ort_trainer import ORTTrainer

    options = {"distributed": {"deepspeed_zero_optimization": {"stage": int(zero)}}}
    return ORTTrainer(model, optim_config=torch.optim.AdamW(model.parameters(), lr=RATE), options=options).train_step


def ddp_step(model: nn.Module, zero: bool) -> Callable[..., Any]:
    """With the settings that PyTorch recommends for speed."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    forward = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    if zero:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=RATE, fused=True)

    def step(*batch: Any) -> None:
        optimizer.zero_grad()
        forward(*batch).backward()
        optimizer.step()

    return step


class Rank:
    def prepare(self, contender: str, workload: str, zero: bool) -> float:
        """Builds and warms up. Returns the seconds of a step."""
        torch.manual_seed(dist.get_rank())
        self._model, self._batches = WORKLOADS[workload]()
        self._step = (our_step if contender == OURS else ddp_step)(self._model, zero)
        self.time_passes(1)
        return self.time_passes(1)

    def time_passes(self, count: int) -> float:
        """The seconds of a step, as the median over passes through the batches."""
        dist.barrier()
        marks = [time.perf_counter()]
        for _ in range(count):
            for batch in self._batches:
                self._step(*batch)
            marks.append(time.perf_counter())
        return statistics.median(map(float.__sub__, marks[1:], marks)) / len(self._batches)

    def batch_count(self) -> float:
        return len(self._batches)

    def sum_of_weights(self) -> float:
        return sum(weight.double().sum().item() for weight in self._model.parameters())


def serve(store: str, rank: int, size: int, parent: Connection) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=size)
    worker = Rank()
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = parent.recv()
            parent.send(getattr(worker, method)(*arguments))
    dist.destroy_process_group()


@contextlib.contextmanager
def started_ranks(size: int) -> Iterator[Ask]:
    context = multiprocessing.get_context("spawn")
    pipes: list[Connection] = []

    def ask(method: str, *arguments: Any) -> list[float]:
        try:
            for pipe in pipes:
                pipe.send((method, arguments))
            return [pipe.recv() for pipe in pipes]
        except (EOFError, ConnectionError):
            raise click.ClickException("A rank failed; its error is above.") from None

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(f"file://{folder}/store", rank, size, theirs))
            process.start()
            theirs.close()
            stack.callback(process.kill)
            stack.callback(process.join, 10)
            pipes.append(ours)
        for pipe in pipes:
            stack.callback(pipe.close)
        yield ask


def measure(teams: dict[str, Ask], workload: str, zero: bool, rounds: int, seconds: float) -> dict[str, float]:
    """Each contender's milliseconds a step: the median over the rounds of its slowest rank."""
    passes = {}
    for name, ask in teams.items():
        passes[name] = math.ceil(seconds / max(ask("prepare", name, workload, zero)) / ask("batch_count")[0])
    times: dict[str, list[float]] = {name: [] for name in teams}
    for index in range(rounds):
        for name in list(teams)[:: -1 if index % 2 else 1]:
            times[name].append(max(teams[name]("time_passes", passes[name])))
    for name, ask in teams.items():
        if len(sums := set(ask("sum_of_weights"))) > 1 or not math.isfinite(*sums):
            raise click.ClickException(f"The ranks of {name} did not end {workload} with the same finite weights.")
    return {name: 1000 * statistics.median(values) for name, values in times.items()}


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--ranks", type=click.IntRange(min=2), default=2, show_default=True)
@click.option("--zero", is_flag=True, help="Shard the optimizer's state; in PyTorch, with ZeroRedundancyOptimizer.")
@click.option("--rounds", type=click.IntRange(min=1), default=5, show_default=True)
@click.option("--seconds", type=click.FloatRange(min=0, min_open=True), default=0.5, help="Least length of a round.")
def main(workloads: tuple[str, ...], ranks: int, zero: bool, rounds: int, seconds: float) -> None:
    click.echo(f"| ms a step on {ranks} ranks | {OURS} | {DDP} | speed over {DDP} |\n|---|---|---|---|")
    with started_ranks(ranks) as ours, started_ranks(ranks) as theirs:
        for workload in workloads or USUAL_WORKLOADS:
            times = measure({OURS: ours, DDP: theirs}, workload, zero, rounds, seconds)
            click.echo(f"| {workload} | {times[OURS]:.3g} | {times[DDP]:.3g} | {times[DDP] / times[OURS]:.2f}x |")


if __name__ == "__main__":
    main()
