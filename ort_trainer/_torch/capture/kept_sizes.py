"""Keeps a size that the forward stores for its later calls, as in `if self.rows is None: self.rows = x.shape[0]`.

A trace of the first call would take that size from every batch anew. So it goes into the model, as it does in PyTorch,
and the trace is of a later call.
"""

from collections.abc import Sequence
from typing import Any

from ort_trainer._torch.capture.ablation import Ablation
from ort_trainer._torch.watch.places import Written, write_all
from ort_trainer._torch.watch.values import is_number, is_plain


def keep_if_used(written_once: Written, ablation: Ablation) -> bool:
    """Writes the values into the model if a later call computes with their numbers. Tells whether it has."""
    leaves = [leaf for _, value in written_once for leaf in _leaves(value)]
    # Beside a tensor, a size says how far a cache is filled.
    if not all(map(is_plain, leaves)) or not any(map(is_number, leaves)):
        return False
    if ablation.is_same_with_values([(place, _increased(value)) for place, value in written_once]):
        return False
    write_all(written_once)
    return True


def _leaves(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple) else [value]


def _increased(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_increased, value))
    return value + 1 if is_number(value) else value
