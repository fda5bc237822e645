"""Asks the installed PyTorch how it differentiates, where its releases differ."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def probe(question: Callable[[], bool]) -> Callable[[], bool]:
    """Runs the function once, in a thread of its own, since the caller's is tracing and has autograd off."""

    @functools.cache
    def answer() -> bool:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(question).result()

    return answer
