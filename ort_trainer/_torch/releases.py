"""Knows which releases of PyTorch are tested, and takes more care on a newer one."""

import functools

import torch

from ort_trainer._base.validation import warn

NEWEST_TESTED = (2, 16)
_NEWEST = ".".join(map(str, NEWEST_TESTED))
INSTALL_TESTED = f"Upgrade ort_trainer, or install a tested release with: pip install 'torch=={_NEWEST}.*'"


def installed_release() -> tuple[int, int]:
    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)


def must_check_export(asked: bool) -> bool:
    """Tells whether to check an export. An untested release may change a gradient, which only the check shows."""
    if installed_release() <= NEWEST_TESTED:
        return asked
    _warn_once()
    return True


@functools.cache
def _warn_once() -> None:
    warn(
        f"ort_trainer is tested with PyTorch up to {_NEWEST}, and this is {torch.__version__}. So each export is "
        f"checked against PyTorch, even if debug.check_model_export is False. {INSTALL_TESTED}"
    )
