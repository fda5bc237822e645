"""Times the first step of ort_trainer, cold and from the build cache, beside PyTorch's and a bare torch.export.

Each measurement has a process of its own. The clock starts when the model exists and the libraries are imported.
"""

import importlib
import json
import logging
import math
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import click

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # for models/ and tools/

from tools.benchmarking.contenders import RATE, REAL_WORKLOADS
from tools.benchmarking.pages import ROOT, replace_part, table

WORKLOAD_NAMES = (*REAL_WORKLOADS, "swin_small", "lstm_cell_loop")

Seconds = dict[str, float]  # by the name of a call
Results = dict[str, dict[str, Seconds]]  # by workload, then by contender. One that has failed is empty


def load(workload: str) -> tuple[Any, dict[str, Any]]:
    import torch

    from models import many_node_workloads, real_workloads

    torch.manual_seed(0)
    model, batches = (real_workloads.WORKLOADS | many_node_workloads.WORKLOADS)[workload]()
    return model, batches[0]


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def optimizer_for(model: Any) -> Any:
    import torch

    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=RATE)


def time_pytorch(workload: str, cache: str) -> Seconds:
    model, batch = load(workload)

    def first_step() -> None:
        optimizer = optimizer_for(model)
        model(**batch)["loss"].backward()
        optimizer.step()

    return {"first": timed(first_step)}


def time_export(workload: str, cache: str) -> Seconds:
    """Fixed shapes, and no decompositions."""
    import torch

    model, batch = load(workload)

    class LossAndLogits(torch.nn.Module):  # torch.export refuses the cache objects among a decoder's outputs
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, batch: dict[str, Any]) -> tuple[Any, Any]:
            outputs = self.model(**batch)
            return outputs["loss"], outputs["logits"]

    return {"first": timed(lambda: torch.export.export(LossAndLogits(), (batch,)))}


def time_ours(workload: str, cache: str) -> Seconds:
    model, batch = load(workload)
    seconds = {"import": timed(lambda: importlib.import_module("ort_trainer").ORTTrainer)}
    from ort_trainer import ORTTrainer

    start = time.perf_counter()
    trainer = ORTTrainer(model, optim_config=optimizer_for(model), options={"utils": {"cache_dir": cache}})
    trainer.train_step(**batch)
    seconds["first"] = time.perf_counter() - start
    seconds["one row"] = timed(lambda: trainer.train_step(**{name: tensor[:1] for name, tensor in batch.items()}))
    seconds["evaluation"] = timed(lambda: trainer.eval_step(**batch))
    return seconds


def time_ours_cached(workload: str, cache: str) -> Seconds:
    log = BufferingHandler(sys.maxsize)
    logger = logging.getLogger("ort_trainer")
    logger.addHandler(log)
    logger.setLevel(logging.INFO)
    seconds = time_ours(workload, cache)
    messages = [record.getMessage() for record in log.buffer]
    builds = sum(message.startswith("Building for") for message in messages)
    hits = sum("step is from the cache" in message for message in messages)
    if hits < builds:
        raise RuntimeError(f"only {hits} of {builds} builds came from the cache")
    return seconds


# In this order, so that the cold run fills the cache.
CONTENDERS = {"PyTorch": time_pytorch, "export": time_export, "cold": time_ours, "cached": time_ours_cached}


def measure(workload: str, rounds: int) -> dict[str, Seconds]:
    """Returns the medians. The contenders take turns, so that a slow minute on the machine hits all of them."""
    runs = defaultdict[str, list[Seconds]](list)
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            for contender, function in CONTENDERS.items():
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    try:
                        runs[contender].append(process.submit(function, workload, cache).result())
                    except Exception as error:
                        click.echo(f"{contender} failed on {workload}: {type(error).__name__}: {error}", err=True)
                        runs[contender].append({})
    return {
        contender: {name: statistics.median(run[name] for run in found) for name in found[0]} if all(found) else {}
        for contender, found in runs.items()
    }


def report(measured: Results) -> str:
    """Returns the tables in Markdown, as the benchmark page has them."""

    def cells(numbers: list[float], decimals: int = 1) -> list[str]:
        return ["failed" if math.isnan(number) else f"{number:.{decimals}f}" for number in numbers]

    first_steps = []
    other_calls = []
    for workload, results in measured.items():
        firsts = pytorch, export, *ours = [results[contender].get("first", math.nan) for contender in CONTENDERS]
        first_steps.append([workload, *cells(firsts), *cells([(first - pytorch) / export for first in ours], 2)])
        calls = [("cold", "one row"), ("cold", "evaluation"), ("cached", "evaluation"), ("cached", "import")]
        other_calls.append([workload, *cells([results[contender].get(name, math.nan) for contender, name in calls])])
    ratios = ["cold, in exports beyond PyTorch", "cached, in exports beyond PyTorch"]
    others = ["a step on one row", "first evaluation, cold", "first evaluation, cached", "importing ORTTrainer"]
    return "\n\n".join(
        [
            table(["s to first step", "PyTorch", "a bare export", "cold", "cached", *ratios], first_steps),
            table(["s for other calls", *others], other_calls),
        ]
    )


def publish(measured: Results, root: Path = ROOT) -> None:
    replace_part(root / "docs" / "reference" / "benchmarks.md", "tools/benchmark_build.py", report(measured))


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1, type=click.Choice(WORKLOAD_NAMES))
@click.option("--rounds", type=click.IntRange(min=1), default=1, show_default=True)
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Also write the times here.")
@click.option("--write", is_flag=True, help="Also put the tables into docs/reference/benchmarks.md.")
def main(workloads: tuple[str, ...], rounds: int, json_path: Path | None, write: bool) -> None:
    if write and workloads:
        raise click.UsageError("--write needs all workloads. Name none.")
    measured = {}
    for workload in workloads or WORKLOAD_NAMES:
        measured[workload] = results = measure(workload, rounds)
        firsts = (f"{contender} {seconds['first']:.1f} s" for contender, seconds in results.items() if seconds)
        click.echo(f"{workload}: {', '.join(firsts)}", err=True)
    click.echo(report(measured))
    if json_path:
        json_path.write_text(json.dumps(measured, indent=2))
    if write:
        publish(measured)
    if not all(seconds for results in measured.values() for seconds in results.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
