"""Tells, while a model is traced, which call of `torch.utils.checkpoint` is running."""

import collections
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

from torch.utils.checkpoint import checkpoint

T = TypeVar("T")

_CHECKPOINT = inspect.unwrap(checkpoint).__code__


class Checkpoints:
    """It names each after the module in which it starts, so the names stay when a run skips a layer."""

    def __init__(self) -> None:
        self._top: FrameType | None = None
        self._frame: FrameType | None = None
        self._name = ""
        self._counts = collections.Counter[str]()

    def follow(self, run: Callable[[], T]) -> T:
        """Calls a function that runs the model once. A checkpoint around the build itself is none of the model's."""
        self._top = sys._getframe()
        self._counts.clear()
        try:
            return run()
        finally:
            self._top = self._frame = None

    def running(self, label: str) -> str:
        """Returns the name of the outermost one, or nothing outside all. `label` is that of the running module."""
        outermost = None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._top:
            if frame.f_code is _CHECKPOINT:
                outermost = frame
            frame = frame.f_back
        if outermost is None or frame is None:
            return ""
        if outermost is not self._frame:
            self._frame = outermost
            self._counts[label] += 1
            self._name = f"{self._counts[label]} from {label}"
        return self._name
