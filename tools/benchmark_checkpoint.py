"""Time and extra peak memory of saving and loading a checkpoint, against torch.save with fsync and torch.load.

Each measurement runs in a process of its own, on a model with AdamW moments. Loads read a file that is in the page
cache. Peak memory comes from /proc, so this runs on Linux only.
"""

import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

_WIDTH = 1024
_BYTES_PER_LAYER = 3 * 4 * _WIDTH**2  # a float32 weight and its two moments
_CONTENDERS = {
    "save": ("save_checkpoint", "torch.save + fsync"),
    "load": ("load_checkpoint", "torch.load"),
}


def _prepare(contender: str, layers: int, folder: Path) -> Callable[[], object]:
    """Build the state, and return the one call to measure."""
    import torch

    from ort_trainer import ORTTrainer

    model = torch.nn.Sequential(*(torch.nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters())
    for weight in model.parameters():  # as after some training, with every page of the moments in use
        moments = {"exp_avg": torch.rand_like(weight), "exp_avg_sq": torch.rand_like(weight)}
        optimizer.state[weight] = {"step": torch.tensor(1.0), **moments}

    def torch_save() -> None:
        with (folder / "torch.pt").open("wb") as file:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())

    trainer = ORTTrainer(model, optim_config=optimizer)
    calls: dict[str, Callable[[], object]] = {
        "save_checkpoint": lambda: trainer.save_checkpoint(folder / "ours.ckpt"),
        "load_checkpoint": lambda: trainer.load_checkpoint(folder / "ours.ckpt"),
        "torch.save + fsync": torch_save,
        "torch.load": lambda: torch.load(folder / "torch.pt", weights_only=True),
    }
    return calls[contender]


def _measure(contender: str, layers: int, folder: Path) -> tuple[float, int]:
    """Seconds, and the bytes by which resident memory peaked above its level before the call."""
    call = _prepare(contender, layers, folder)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the present level
    before, start = _peak_memory(), time.perf_counter()
    call()
    return time.perf_counter() - start, _peak_memory() - before


def _peak_memory() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def _run_round(layers: int, parent: Path | None) -> dict[str, tuple[float, int]]:
    results = {}
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        for contender in (*_CONTENDERS["save"], *_CONTENDERS["load"]):
            with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
                results[contender] = process.submit(_measure, contender, layers, Path(folder)).result()
            click.echo(f"{contender}: {results[contender][0]:.2f} s", err=True)
    return results


@click.command(help=__doc__)
@click.option("--gigabytes", type=click.FloatRange(min=0.02), default=1.0, show_default=True, help="Size of the state.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True, help="Measurements per contender.")
@click.option(
    "--dir",
    "parent",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder on the disk to measure.  [default: the system's temporary folder]",
)
def main(gigabytes: float, rounds: int, parent: Path | None) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    layers = round(gigabytes * 1e9 / _BYTES_PER_LAYER)
    state_bytes = layers * _BYTES_PER_LAYER
    results = [_run_round(layers, parent) for _ in range(rounds)]
    click.echo(f"{state_bytes / 1e9:.2f} GB of state; median time and largest peak of {rounds} rounds\n")
    click.echo("| Call | Seconds (range) | Time against PyTorch | Extra peak memory |\n|---|---|---|---|")
    for ours, baseline in _CONTENDERS.values():
        baseline_seconds = statistics.median(result[baseline][0] for result in results)
        for contender in (ours, baseline):
            times = [result[contender][0] for result in results]
            seconds, extra = statistics.median(times), max(result[contender][1] for result in results)
            click.echo(
                f"| `{contender}` | {seconds:.2f} ({min(times):.2f} to {max(times):.2f}) "
                f"| {seconds / baseline_seconds:.2f}x | {extra / 1e6:.0f} MB ({extra / state_bytes:.1%}) |"
            )


if __name__ == "__main__":
    main()
