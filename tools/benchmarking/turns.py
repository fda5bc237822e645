"""Runs each contender in a process of its own. They take turns, so that a slow minute hits all of them."""

import contextlib
import math
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from tools.benchmarking.contenders import Step, load, make_step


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
        step, calls = make_step(contender, model, batches)
        step(batches[0])
        wait_for_gpu()
        first = time.perf_counter() - start
        for batch in batches * 2:  # every shape is compiled before the clock runs
            step(batch)
        # Neither allocator gives memory back, and the other contenders are idle.
        gpu_megabytes = free_before - free_gpu_megabytes() if on_gpu else 0
        parent.send(first)
        while parent.recv():
            parent.send(calls * time_round(step, batches, method.seconds))
        parent.send(gpu_megabytes if on_gpu else peak_host_megabytes())
    except Exception as error:
        parent.send(RuntimeError(f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"))


def time_round(step: Step, batches: list[Any], seconds: float) -> float:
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
