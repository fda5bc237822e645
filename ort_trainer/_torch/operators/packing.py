"""Packed sequences, whose rows are those of a padded batch without the padding, one time step after another.

The lengths stay tensors, so one graph serves them all.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ort_trainer._torch import compat
from ort_trainer._torch.operators.indexing import failing_unless

# An attribute of a traced `batch_sizes`. Its first element has the same number, but not as a size of the batch.
_COUNT = "sequence_count"


def _as_size(scalar: Tensor) -> Any:
    size = scalar.item()
    compat.assume(size >= 1)
    return size


class Packing:
    """Moves rows between a packed tensor and a padded one of [steps, sequences], in which each may be reversed."""

    def __init__(self, batch_sizes: Tensor, rows: Any, *, reverse: bool = False, steps: Any = None) -> None:
        if not hasattr(batch_sizes, _COUNT):
            setattr(batch_sizes, _COUNT, _as_size(batch_sizes[0]))
        self.count = getattr(batch_sizes, _COUNT)
        self._rows = rows
        self._sequences = torch.arange(self.count)
        self.lengths = (self._sequences < batch_sizes.unsqueeze(1)).long().sum(0)
        times = torch.arange(batch_sizes.shape[0] if steps is None else steps).unsqueeze(1)
        self.is_step = times < self.lengths
        times = (self.lengths - 1 - times if reverse else times) * self.is_step
        starts = batch_sizes.cumsum(0) - batch_sizes
        self._sources = starts[times] + self._sequences

    def padded(self, packed: Tensor) -> Tensor:
        """Pads each sequence with copies of its first row."""
        return packed.index_select(0, self._sources.flatten()).view(*self._sources.shape, *packed.shape[1:])

    def packed(self, padded: Tensor) -> Tensor:
        places = torch.arange(self._sources.numel()) * self.is_step.flatten()
        sources = places.new_zeros(self._rows).scatter_add(0, self._sources.flatten(), places)
        return padded.flatten(0, 1).index_select(0, sources)

    def last_steps(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, (self.lengths - 1) * self.count + self._sequences)


def _pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    padded = padded.transpose(0, 1) if batch_first else padded
    steps, count = padded.shape[:2]
    compat.assume(lengths.shape[0] == count)
    following = torch.cat([lengths, lengths.new_ones(1)]).index_select(0, torch.arange(1, count + 1))
    lengths = failing_unless((lengths >= following) & (lengths <= steps), lengths)
    is_step = torch.arange(_as_size(lengths[0])).unsqueeze(1) < lengths
    batch_sizes = is_step.long().sum(1)
    setattr(batch_sizes, _COUNT, count)
    places = is_step.flatten().nonzero().flatten()
    compat.assume(places.shape[0] >= 1)
    return padded.flatten(0, 1).index_select(0, places), batch_sizes


def _unpack(data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, steps: Any) -> tuple[Tensor, Tensor]:
    packing = Packing(batch_sizes, data.shape[0], steps=steps)
    is_step = packing.is_step.view(*packing.is_step.shape, *[1] * (data.dim() - 1))
    padded = packing.padded(data).masked_fill(~is_step, padding)
    return padded.transpose(0, 1) if batch_first else padded, packing.lengths


def _pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    # PyTorch's own code compares the lengths, and so would serve one order of them.
    longest = sequences[0].shape[0]
    for sequence in sequences[1:]:
        longest = torch.sym_max(longest, sequence.shape[0])
    padded = []
    for sequence in sequences:
        fill = sequence.new_full((longest - sequence.shape[0], *sequence.shape[1:]), padding_value)
        joined = torch.cat([sequence, fill] if padding_side == "right" else [fill, sequence])
        padded.append(joined.to(sequences[0].dtype))
    return torch.stack(padded, 0 if batch_first else 1)


@contextlib.contextmanager
def unchecked_packed_states() -> Iterator[None]:
    """Keeps recurrent layers from reading the number of packed sequences into Python, just to check their states."""

    def unless_packed(check: Callable[..., None]) -> Callable[..., None]:
        return lambda layer, x, state, batch_sizes: check(layer, x, state, None) if batch_sizes is None else None

    with contextlib.ExitStack() as stack:
        for kind in (nn.RNNBase, nn.LSTM):
            stack.enter_context(mock.patch.object(kind, "check_forward_args", unless_packed(kind.check_forward_args)))
        yield


REWRITES: dict[Any, Callable[..., Any]] = {compat.pack_padded_sequence: _pack, compat.pad_packed_sequence: _unpack}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {torch.ops.aten.pad_sequence.default: _pad_sequence}
