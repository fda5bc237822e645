"""Looks up the call stack for the code that has asked a question about a symbol."""

import contextlib
import dis
import os
import sys
import traceback
from pathlib import Path
from types import FrameType

import torch

from ort_trainer._torch import compat

LIBRARY_FOLDERS = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[2]))

_PYTHONS_OWN = ("<", contextlib.__file__)  # generated code, and decorators
_MESSENGERS = (*compat.SYMBOLIC_NUMBER_MODULES, __name__, f"{__package__}.symbols", f"{__package__}.questions")
_BEFORE_A_JUMP = ("TO_BOOL", "COMPARE_OP", "NOT_TAKEN", "EXTENDED_ARG")


def is_model_asking() -> bool:
    """Tells whether the question is a branch in the user's code, or a squeeze, which is one in all but name."""
    code = _askers()[0].f_code
    return code.co_name == "_squeeze" or not code.co_filename.startswith(LIBRARY_FOLDERS)


def answer_that_passes() -> bool | None:
    """Returns the answer that an `assert` wants, or None if the question is not an assertion's."""
    askers = _askers()
    users = [frame for frame in askers if not frame.f_code.co_filename.startswith(LIBRARY_FOLDERS)]
    answers = map(_answer_for, (askers[0], *users[:1]))  # a tensor's truth value is asked for through PyTorch
    return next((answer for answer in answers if answer is not None), None)


def has_reached_the_model(error: Exception) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(not frame.f_code.co_filename.startswith((*LIBRARY_FOLDERS, *_PYTHONS_OWN)) for frame in frames)


def nearest_user(frame: FrameType) -> FrameType:
    """Returns the innermost frame, from this one on, that is neither PyTorch's nor ours."""
    while frame.f_back is not None and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
        frame = frame.f_back
    return frame


def _askers() -> list[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame for frame in frames if frame.f_globals.get("__name__") not in _MESSENGERS]


def _answer_for(frame: FrameType) -> bool | None:
    instructions = [found for found in dis.get_instructions(frame.f_code) if found.opname not in _BEFORE_A_JUMP]
    jump, *later = (found for found in instructions if found.offset >= frame.f_lasti)
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("TRUE", "FALSE")):
        return None
    jumps_if = jump.opname.endswith("TRUE")
    if _fails_assertion(later[0]):
        return jumps_if
    target = next(found for found in instructions if found.offset >= jump.argval)
    return not jumps_if if _fails_assertion(target) else None


def _fails_assertion(instruction: dis.Instruction) -> bool:
    is_constant = (
        instruction.opname == "LOAD_COMMON_CONSTANT" and instruction.argrepr == "AssertionError"
    )  # Python 3.14
    return is_constant or instruction.opname == "LOAD_ASSERTION_ERROR"
