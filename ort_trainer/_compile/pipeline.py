"""Runs a list of named passes."""

from collections.abc import Callable, Mapping
from typing import Any

from ort_trainer._base.errors import ORTTrainerError


def run_passes(passes: Mapping[str, Callable[..., object]], *arguments: Any, last: str | None = None) -> None:
    """Calls each pass with the arguments, up to and including the `last`. An unexpected error names its pass."""
    for name, run_pass in passes.items():
        try:
            run_pass(*arguments)
        except ORTTrainerError:
            raise
        except Exception as error:
            error.add_note(f"This happened in ort_trainer's compiler pass {name!r}.")
            raise
        if name == last:
            return
