"""Small checks and messages that options, configs and loads share."""

import difflib
import numbers
import sys
import warnings
from collections.abc import Iterable
from typing import Any

from ort_trainer._base.errors import HyperparameterError


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and value == value


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def require(holds: bool, name: str, value: Any, wanted: str) -> None:
    if not holds:
        raise HyperparameterError(f"{name} must be {wanted}, not {value!r}.")


def suggestion(wrong: Any, valid: Iterable[str]) -> str:
    """Returns a sentence that names the nearest valid spelling."""
    nearest = difflib.get_close_matches(str(wrong), list(valid), n=1, cutoff=0)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the user's line, however deep inside the package this is called."""
    frame = sys._getframe()
    level = 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(("ort_trainer.", "contextlib")):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)
