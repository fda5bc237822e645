"""Shows how memory behaves over many steps and many shapes, and how time and memory grow with the batch. Linux only."""

import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # for models/
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def start(workload: str) -> tuple[Callable[..., Any], list[Any]]:
    import torch

    from models.workloads import WORKLOADS
    from ort_trainer import ORTTrainer

    torch.manual_seed(0)
    model, batches = WORKLOADS[workload]()
    return ORTTrainer(model, optim_config=torch.optim.AdamW(model.parameters(), lr=1e-4)).train_step, batches


def memory_along(step: Callable[..., Any], batches: Iterable[Any], count: int) -> str:
    readings = []
    for index, batch in enumerate(batches, 1):
        step(*batch)
        if index % (count // 5) == 0:
            readings.append(f"{resident_megabytes():.0f}")
    return f"MB after each fifth: {', '.join(readings)}"


def many_steps() -> str:
    step, batches = start("mlp")
    return f"mlp, 10,000 steps. {memory_along(step, (batches[index % 4] for index in range(10_000)), 10_000)}"


def many_shapes() -> str:
    import torch

    step, batches = start("bert_full")
    ids, mask, labels = batches[0]
    step(ids, mask, labels)
    shapes = [(rows, length) for rows in range(4, 9) for length in range(29, 129)]
    order = (shapes[index] for index in torch.randperm(len(shapes)))
    cut = ((ids[:rows, :length], mask[:rows, :length], labels[:rows]) for rows, length in order)
    return f"bert_full, {len(shapes)} shapes in random order. {memory_along(step, cut, len(shapes))}"


def ten_times(workload: str) -> str:
    import torch

    step, batches = start(workload)
    figures = []
    for batch in (batches[0], tuple(torch.cat([tensor] * 10) for tensor in batches[0])):
        seconds: list[float] = []
        while len(seconds) < 5 or sum(seconds) < 2:
            began = time.perf_counter()
            step(*batch)
            seconds.append(time.perf_counter() - began)
        figures.append((statistics.median(seconds), resident_megabytes()))
    (short, small), (long, large) = figures
    return f"{workload}, ten times the batch: {long / short:.1f} times the time, {small:.0f} MB to {large:.0f} MB"


@click.command(help=__doc__)
def main() -> None:
    larger = [(ten_times, (name,)) for name in ("mlp", "resnet20", "lstm", "gpt", "bert_full")]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for function, arguments in [(many_steps, ()), (many_shapes, ()), *larger]:
            click.echo(pool.apply(function, arguments))  # type: ignore[arg-type]


if __name__ == "__main__":
    main()
