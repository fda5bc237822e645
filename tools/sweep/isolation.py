"""Runs each trial in a fork of this process, so that a crash or a hang ends that trial alone."""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

from tools.sweep.comparison import Result


def in_a_fork(trial: Callable[[], Result | None], timeout: float) -> Result | None:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(trial, sender))
    process.start()
    sender.close()
    try:
        if receiver.poll(timeout):
            return receiver.recv()
        return Result("crashed", f"no result after {timeout:g} s", timeout)
    except EOFError:
        process.join()
        return Result("crashed", f"the process ended with the status {process.exitcode}")
    finally:
        process.kill()
        process.join()
        receiver.close()


def _report(trial: Callable[[], Result | None], sender: Connection) -> None:
    try:
        result = trial()
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        result = Result("crashed", f"{type(error).__name__} at {place.filename}:{place.lineno}: {error}")
    sender.send(result)
