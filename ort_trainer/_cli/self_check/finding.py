"""The result of one check."""

from typing import NamedTuple


class Finding(NamedTuple):
    held: bool
    detail: str  # what was seen
