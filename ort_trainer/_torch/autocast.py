"""Keeps `torch.autocast` out of the export of a GPU's model, and says so.

That export runs on the CPU. There, autocast for "cuda" would silently do nothing, and autocast for `x.device.type`
would apply the CPU's rules, which round other operators.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from ort_trainer._base.validation import warn
from ort_trainer._torch.compat import autocast_enables


@contextlib.contextmanager
def ignoring_autocast() -> Iterator[None]:
    """Inside, entering an autocast on this thread does nothing but warn, once."""
    thread, has_warned = threading.current_thread(), False
    real_enter, real_exit = torch.autocast.__enter__, torch.autocast.__exit__

    def enter(context: torch.autocast) -> Any:
        nonlocal has_warned
        if threading.current_thread() is not thread:
            return real_enter(context)
        if autocast_enables(context) and not has_warned:
            has_warned = True
            warn(
                "This torch.autocast has no effect when ort_trainer trains on a GPU. Products run in 16 bits with the "
                "options mixed_precision.enabled and mixed_precision.dtype, and otherwise in float32."
            )
        return context

    def leave(context: torch.autocast, *error: Any) -> Any:
        return False if threading.current_thread() is thread else real_exit(context, *error)

    # The first undoes an autocast that the caller is inside of.
    with torch.autocast("cpu", enabled=False), mock.patch.multiple(torch.autocast, __enter__=enter, __exit__=leave):
        yield
