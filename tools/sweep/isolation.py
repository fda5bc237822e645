"""Runs trials in forks of this process, so that a crash or a hang ends one trial alone."""

import multiprocessing
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import TypeVar

T = TypeVar("T")
Crashed = Callable[[str, float], T]  # makes the result of a trial that has none, from the reason and the seconds waited


def in_a_fork(trial: Callable[[], T], timeout: float, crashed: Crashed[T]) -> T:
    (result,) = in_forks([trial], timeout, crashed)
    return result


def in_forks(trials: Sequence[Callable[[], T]], timeout: float, crashed: Crashed[T]) -> Iterator[T]:
    """Yields each trial's result. One fork runs them all, until one of them crashes or exceeds the timeout."""
    while trials:
        for result in _until_a_crash(trials, timeout, crashed):
            trials = trials[1:]
            yield result


def _until_a_crash(trials: Sequence[Callable[[], T]], timeout: float, crashed: Crashed[T]) -> Iterator[T]:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(trials, crashed, sender))
    process.start()
    sender.close()
    try:
        for _ in trials:
            if not receiver.poll(timeout):
                yield crashed(f"no result after {timeout:g} s", timeout)
                return
            yield receiver.recv()
    except EOFError:
        process.join()
        yield crashed(f"the process ended with the status {process.exitcode}", 0.0)
    finally:
        process.kill()
        process.join()
        receiver.close()


def _report(trials: Sequence[Callable[[], T]], crashed: Crashed[T], sender: Connection) -> None:
    for trial in trials:
        try:
            result = trial()
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            result = crashed(f"{type(error).__name__} at {place.filename}:{place.lineno}: {error}", 0.0)
        sender.send(result)
