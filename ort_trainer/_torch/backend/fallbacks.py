"""Tells the user which operations run in PyTorch: once for each, and in one warning for a graph."""

import threading
from collections.abc import Iterable, Mapping

from ort_trainer._base.errors import UnsupportedModelError
from ort_trainer._base.validation import warn
from ort_trainer._torch.backend.graph import Operation

_MAX_LINES = 8
_MAX_NAMES = 8


class Fallbacks(threading.local):
    told: set[tuple[str, str]] = set()  # noqa: RUF012  # of all threads: Dynamo makes a new graph for new sizes

    def __init__(self, is_strict: bool) -> None:
        self._is_strict = is_strict
        self._untold: dict[Operation, str] = {}

    def note(self, reasons: Mapping[Operation, str]) -> None:
        """Call it before the operations run. Raises UnsupportedModelError if that is not allowed."""
        if reasons and self._is_strict:
            lines = ["ONNX Runtime cannot run these operators:", *_lines(reasons)]
            raise UnsupportedModelError("\n".join([*lines, "Without the option 'strict', they run in PyTorch."]))
        self._untold |= {one: reason for one, reason in reasons.items() if (one.name, one.location) not in self.told}

    def tell(self) -> None:
        if not self._untold:
            return
        untold, self._untold = self._untold, {}
        self.told.update((operation.name, operation.location) for operation in untold)
        lines = [
            "The backend 'onnxrt' runs these operators in PyTorch, and any others in ONNX Runtime:",
            *_lines(untold),
        ]
        warn("\n".join([*lines, "To make this an error, pass options={'strict': True} to torch.compile."]))


def _lines(reasons: Mapping[Operation, str]) -> list[str]:
    groups: dict[str, list[Operation]] = {}
    for operation, reason in reasons.items():
        groups.setdefault(reason, []).append(operation)
    lines = [f"  - {_named(operations)}: {reason.rstrip('.')}." for reason, operations in groups.items()]
    return lines[:_MAX_LINES] + ([f"  - and {len(lines) - _MAX_LINES} more"] if len(lines) > _MAX_LINES else [])


def _named(operations: Iterable[Operation]) -> str:
    locations = {operation.name: operation.location for operation in reversed(list(operations))}
    names = list(locations)[::-1]
    if len(names) == 1 and locations[names[0]]:
        return f"{names[0]} at {locations[names[0]]}"
    return ", ".join(names[:_MAX_NAMES]) + (f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else "")
