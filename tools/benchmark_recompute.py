"""Measures a deep transformer's activation memory and step time, with each recompute option and with none.

Each contender runs in a process of its own. It first trains on a batch of a few tokens, which allocates weights,
gradients and optimizer state. Activation memory is how far full batches then raise the resident memory. Linux only.
"""

import concurrent.futures
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

PLAIN, PYTORCH = "none", "pytorch"
OPTIONS = {"layers": "transformer_layer_recompute", "gelu": "gelu_recompute", "attention": "attn_dropout_recompute"}
CONTENDERS = (PLAIN, *OPTIONS, PYTORCH)
VOCABULARY = 256


class Size(NamedTuple):
    layers: int
    width: int
    batch: int
    length: int


class Measurement(NamedTuple):
    activation_megabytes: float
    milliseconds: float


def make_step(contender: str, size: Size) -> Callable[..., Any]:
    import torch
    from torch import nn

    from ort_trainer import ORTTrainer

    def loss_fn(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    layers = [
        nn.TransformerEncoderLayer(size.width, 4, 4 * size.width, activation="gelu", batch_first=True)
        for _ in range(size.layers)
    ]
    model = nn.Sequential(nn.Embedding(VOCABULARY, size.width), *layers, nn.Linear(size.width, VOCABULARY))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    if contender != PYTORCH:
        options = {"graph_transformer": {OPTIONS[contender]: True} if contender in OPTIONS else {}}
        return ORTTrainer(model, optim_config=optimizer, loss_fn=loss_fn, options=options).train_step

    def step(tokens: torch.Tensor, labels: torch.Tensor) -> None:
        optimizer.zero_grad(set_to_none=False)
        loss_fn(model(tokens), labels).backward()
        optimizer.step()

    return step


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


def measure(contender: str, size: Size, steps: int) -> Measurement:
    import torch

    torch.manual_seed(0)
    step = make_step(contender, size)
    for _ in range(2):
        step(*torch.randint(VOCABULARY, (2, 2, 3)))
    before, seconds = megabytes("VmRSS"), []
    for _ in range(steps):
        start = time.perf_counter()
        step(*torch.randint(VOCABULARY, (2, size.batch, size.length)))
        seconds.append(time.perf_counter() - start)
    return Measurement(megabytes("VmHWM") - before, 1000 * statistics.median(seconds[2:]))


@click.command(help=__doc__)
@click.argument("contenders", nargs=-1, type=click.Choice(CONTENDERS))
@click.option("--layers", type=click.IntRange(min=2), default=12, show_default=True)
@click.option("--width", type=click.Choice([64, 128, 256, 512, 768, 1024]), default=256, show_default=True)
@click.option("--batch", type=click.IntRange(min=1), default=16, show_default=True)
@click.option("--length", type=click.IntRange(min=1), default=128, show_default=True)
@click.option("--steps", type=click.IntRange(min=3), default=7, show_default=True, help="The first two are not timed.")
def main(contenders: tuple[str, ...], steps: int, **sizes: int) -> None:
    results = {}
    click.echo("| Recompute | Activation MB | Saved | ms a step |\n|---|---|---|---|")
    for contender in dict.fromkeys((PLAIN, *(contenders or CONTENDERS))):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[contender] = memory, milliseconds = process.submit(
                measure, contender, Size(**sizes), steps
            ).result()
        click.echo(f"| {contender} | {memory:.0f} | {1 - memory / results[PLAIN][0]:.0%} | {milliseconds:.0f} |")


if __name__ == "__main__":
    main()
