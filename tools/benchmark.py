"""Times whole training steps of ort_trainer beside PyTorch.

Each contender runs in a process of its own. They take turns, a round at a time, so that a slow minute on the machine
hits all of them. Only ratios from one run mean anything.
"""

import contextlib
import json
import math
import multiprocessing
import os
import re
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import click

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # for models/
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

OURS = "ort_trainer"
RIVALS = ("eager", "fused", "compiled")
# "standard" is ort_trainer without its native kernels. "floor" multiplies large matrices and does nothing else, as
# many times as PyTorch's step has multiplications in its products.
CONTENDERS = (OURS, "standard", *RIVALS, "floor")
# ORTModule and the backend "onnxrt", each under PyTorch's loop with fused AdamW.
UNDER_A_LOOP = ("module", "backend")
WORKLOAD_NAMES = ("tiny", "mlp", "cnn", "resnet20", "lstm", "gpt", "bert_full", "bert_padded")
REAL_WORKLOAD_NAMES = ("llama_lora",)
RATE = 1e-4
PART_END = "<!-- End of written part -->"


@dataclass
class Measurement:
    first_step_seconds: float = math.nan
    round_milliseconds: list[float] = field(default_factory=list)
    peak_megabytes: float = math.nan
    error: str | None = None

    @property
    def milliseconds(self) -> float:
        return statistics.median(self.round_milliseconds) if self.error is None else math.nan


Results = dict[str, dict[str, Measurement]]  # by workload, then by contender


@dataclass(frozen=True)
class Method:
    device: str
    rounds: int
    seconds: float  # the least length of a round


def make_floor(model: Any, batches: list[Any]) -> tuple[Callable[..., Any], float]:
    """A call of PyTorch's or NumPy's matrix product, whichever is faster, and how many of those a step amounts to."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    # The counter does not see into fused LSTM and attention kernels.
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as flops,
    ):
        for batch in batches:
            loss_of(model, batch).backward()
    size = 1024
    tensors = [torch.randn(size, size) for _ in range(3)]
    arrays = [tensor.numpy() for tensor in tensors]
    products = [lambda *_: torch.mm(*tensors[:2], out=tensors[2]), lambda *_: arrays[0].dot(*arrays[1:])]
    fastest = min(products, key=lambda product: time_round(product, batches, 1.0))
    return fastest, flops.get_total_flops() / len(batches) / (2 * size**3)


def make_step(contender: str, model: Any) -> Callable[..., Any]:
    """Returns a function that trains on a batch, which is a tuple of arguments or a dict of them."""
    import torch

    is_fused = contender in ("fused", "compiled", *UNDER_A_LOOP)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=RATE, fused=is_fused or None)
    if contender in (OURS, "standard"):
        from ort_trainer import ORTTrainer

        options = {"utils": {"native_kernels": contender == OURS}} if weights[0].is_cpu else {}
        train_step = ORTTrainer(model, optim_config=optimizer, options=options).train_step
        return lambda batch: train_step(**batch) if isinstance(batch, dict) else train_step(*batch)
    forward = wrapped(contender, model)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        loss_of(forward, batch).backward()
        optimizer.step()

    return step


def wrapped(contender: str, model: Any) -> Any:
    import torch

    if contender == "module":
        import ort_trainer

        return ort_trainer.ORTModule(model)
    if contender == "backend":
        return torch.compile(model, backend="onnxrt")
    return torch.compile(model) if contender == "compiled" else model


def loss_of(forward: Callable[..., Any], batch: Any) -> Any:
    return forward(**batch).loss if isinstance(batch, dict) else forward(*batch)


def load(workload: str) -> tuple[Any, list[Any]]:
    import torch

    torch.manual_seed(0)
    if workload in REAL_WORKLOAD_NAMES:
        from models import real_workloads

        return real_workloads.WORKLOADS[workload]()
    from models import workloads

    return workloads.WORKLOADS[workload]()


def moved(batch: Any, device: str) -> Any:
    if isinstance(batch, dict):
        return {name: tensor.to(device) for name, tensor in batch.items()}
    return tuple(tensor.to(device) for tensor in batch)


def wait_for_gpu() -> None:
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def free_gpu_megabytes() -> float:
    """Counts for the whole GPU, since PyTorch knows nothing of the runtime's allocator."""
    import torch

    return torch.cuda.mem_get_info()[0] / 2**20


def peak_host_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def serve(contender: str, workload: str, method: Method, parent: Connection) -> None:
    """Says when it is ready. Then answers with the time to the first step, each round's time, and peak memory."""
    try:
        model, batches = load(workload)
        on_gpu = method.device != "cpu"
        batches = [moved(batch, method.device) for batch in batches]
        parent.send(0)
        parent.recv()
        free_before = free_gpu_megabytes() if on_gpu else 0
        model.to(method.device)
        start = time.perf_counter()
        step, share = make_floor(model, batches) if contender == "floor" else (make_step(contender, model), 1)
        step(batches[0])
        wait_for_gpu()
        first = time.perf_counter() - start
        for batch in batches * 2:  # every shape is compiled before the clock runs
            step(batch)
        # Neither allocator gives memory back, and the other contenders are idle.
        gpu_megabytes = free_before - free_gpu_megabytes() if on_gpu else 0
        parent.send(first)
        while parent.recv():
            parent.send(share * time_round(step, batches, method.seconds))
        parent.send(gpu_megabytes if on_gpu else peak_host_megabytes())
    except Exception as error:
        parent.send(RuntimeError(f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"))


def time_round(step: Callable[..., Any], batches: list[Any], seconds: float) -> float:
    """Milliseconds a step, as the median over whole passes through the batches, which may differ in size."""
    passes: list[float] = []
    while sum(passes) < seconds:
        start = time.perf_counter()
        for batch in batches:
            step(batch)
        wait_for_gpu()
        passes.append(time.perf_counter() - start)
    return statistics.median(passes) / len(batches) * 1000


@contextlib.contextmanager
def contender_process(contender: str, workload: str, method: Method) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(contender, workload, method, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        ours.close()
        process.join(30)
        process.kill()


def measure(workload: str, contenders: tuple[str, ...], method: Method) -> dict[str, Measurement]:
    results = {contender: Measurement() for contender in contenders}
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(contender_process(name, workload, method)) for name in contenders}

        def answer(contender: str) -> float:
            try:
                reply = running[contender].recv()
            except EOFError:
                reply = RuntimeError("the process died")
            if isinstance(reply, Exception):
                results[contender].error = str(reply)
                del running[contender]
                return math.nan
            return float(reply)

        for contender in contenders:  # they import and load side by side, and all else happens in turns
            answer(contender)
        for contender in list(running):
            running[contender].send(True)
            results[contender].first_step_seconds = answer(contender)
        for index in range(method.rounds):
            for contender in list(running)[:: -1 if index % 2 else 1]:
                time.sleep(0.25)  # until the last contender's threads have stopped spinning
                running[contender].send(True)
                results[contender].round_milliseconds.append(answer(contender))
        for contender in list(running):
            running[contender].send(False)
            results[contender].peak_megabytes = answer(contender)
    return results


def speedup(results: dict[str, Measurement]) -> float:
    rivals = [result.milliseconds for name, result in results.items() if name in RIVALS and result.error is None]
    return min(rivals) / results[OURS].milliseconds if rivals and OURS in results else math.nan


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def report(measured: Results, contenders: tuple[str, ...]) -> str:
    """Returns the tables in Markdown, as the benchmark page has them."""

    def rows(names: Iterable[str], cell: Callable[[Measurement], str]) -> Iterator[list[str]]:
        for workload, results in measured.items():
            yield [workload, *("failed" if results[name].error else cell(results[name]) for name in names)]

    speeds = [speedup(results) for results in measured.values()]
    times = rows(contenders, lambda result: f"{float(f'{result.milliseconds:.3g}'):g}")
    times_and_speeds = [[*row, f"{speed:.2f}x"] for row, speed in zip(times, speeds, strict=True)]
    trainers = [name for name in contenders if name != "floor"]
    parts = [
        table(["ms a step", *contenders, "speed over the fastest PyTorch"], times_and_speeds),
        f"Geometric mean of the speeds: {math.prod(speeds) ** (1 / len(speeds)):.2f}x",
        table(["peak MB", *trainers], rows(trainers, lambda result: f"{result.peak_megabytes:.0f}")),
        table(["s to first step", *trainers], rows(trainers, lambda result: f"{result.first_step_seconds:.1f}")),
    ]
    if OURS in contenders and (looped := [name for name in contenders if name in UNDER_A_LOOP]):
        shares = (
            [workload, *(f"{results[OURS].milliseconds / results[name].milliseconds:.0%}" for name in looped)]
            for workload, results in measured.items()
        )
        parts.insert(2, table(["share of ORTTrainer's speed", *looped], shares))
    for workload, results in measured.items():
        parts += [f"{name} failed on {workload}: {result.error}" for name, result in results.items() if result.error]
    return "\n\n".join(parts)


def publish(measured: Results, root: Path = ROOT) -> None:
    """Replaces the tables of the benchmark page and the README."""
    speeds = [f"{speedup(results):.2f}x" for results in measured.values()]
    parts = {
        root / "docs" / "reference" / "benchmarks.md": report(measured, CONTENDERS),
        root / "README.md": table(list(measured), [speeds]),
    }
    for path, part in parts.items():
        replace_part(path, "tools/benchmark.py", part)


def replace_part(page: Path, tool: str, part: str) -> None:
    """Replaces what this tool has written into the page."""
    start = f"<!-- Written by {tool} --write -->"
    before, after = re.split(f"{start}.*?{PART_END}", page.read_text("utf-8"), flags=re.DOTALL)
    page.write_text(f"{before}{start}\n\n{part}\n\n{PART_END}{after}", "utf-8")


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1, type=click.Choice(WORKLOAD_NAMES + REAL_WORKLOAD_NAMES))
@click.option("--contender", "contenders", multiple=True, type=click.Choice(CONTENDERS + UNDER_A_LOOP))
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
@click.option("--rounds", type=click.IntRange(min=1), default=7, show_default=True)
@click.option("--seconds", type=click.FloatRange(min=0, min_open=True), default=1.0, help="Least length of a round.")
@click.option(
    "--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Also write every round here."
)
@click.option("--write", is_flag=True, help="Also put the tables into docs/reference/benchmarks.md and the README.")
def main(
    workloads: tuple[str, ...],
    contenders: tuple[str, ...],
    device: str,
    rounds: int,
    seconds: float,
    json_path: Path | None,
    write: bool,
) -> None:
    if write and (workloads or contenders or device != "cpu"):
        raise click.UsageError("--write needs the usual workloads and contenders, on the CPU. Name none.")
    if device == "cuda" and {"standard", "floor"} & set(contenders):
        raise click.UsageError("The contenders standard and floor are for the CPU.")
    contenders = contenders or (CONTENDERS if device == "cpu" else (OURS, *RIVALS))
    measured = {}
    with tempfile.TemporaryDirectory() as cache:
        for variable in ("TORCHINDUCTOR_CACHE_DIR", "ORT_TRAINER_CACHE"):
            os.environ.setdefault(variable, cache)  # or the time to the first step depends on earlier runs
        for workload in workloads or WORKLOAD_NAMES:
            measured[workload] = measure(workload, contenders, Method(device, rounds, seconds))
            click.echo(f"{workload}: {speedup(measured[workload]):.2f}x", err=True)
    click.echo(report(measured, contenders))
    if json_path:
        rows = {workload: {name: asdict(m) for name, m in results.items()} for workload, results in measured.items()}
        json_path.write_text(json.dumps(rows, indent=2))
    if any(result.error for results in measured.values() for result in results.values()):
        sys.exit(1)
    if write:
        publish(measured)


if __name__ == "__main__":
    main()
