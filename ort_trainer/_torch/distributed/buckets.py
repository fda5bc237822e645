"""Flat memory in which many tensors travel as a few."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ort_trainer._torch.compat import copy_all
from ort_trainer._torch.distributed.partition import EvenShards
from ort_trainer._torch.distributed.ranks import Ranks
from ort_trainer._torch.tensors import as_ref
from ort_trainer._torch.watch.identity import MemoryWatch

_ALIGNMENT = 64  # bytes
_BUCKET = 25 * 2**20 // 4  # elements, as in DistributedDataParallel. Several are under way at once.


def _padded(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


def _lay_out(memory: Tensor, tensors: Collection[Tensor]) -> list[Tensor]:
    """A view into these bytes for each tensor, with its shape and type."""
    starts = itertools.accumulate(map(_padded, tensors), initial=0)
    return [memory[at : at + t.nbytes].view(t.dtype).view(t.shape) for at, t in zip(starts, tensors, strict=False)]


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        with torch.no_grad():
            copy_all(list(targets), list(sources))


class GradientBuckets:
    """A place for the gradient of each weight, then a flag for each that says whether it has one.

    A gradient's position decides how its sum rounds. So it depends on the weights alone, and not on the run's past.
    """

    @staticmethod
    def bytes_for(weights: Collection[Tensor]) -> int:
        return sum(map(_padded, weights)) + 4 * len(weights)

    def __init__(self, weights: Mapping[str, Tensor], memory: Tensor) -> None:
        self.memory = memory[: self.bytes_for(weights.values())]
        self.gradients = dict(zip(weights, _lay_out(self.memory, weights.values()), strict=True))
        flat = self.memory.view(torch.float32)
        self._buckets, self._flags = flat.split(_BUCKET), flat[len(flat) - len(weights) :]

    def take(self, gradients: Mapping[str, Tensor]) -> None:
        """Holds these gradients, which are mostly in place already, and zeros for the other weights."""
        for name, place in self.gradients.items():
            if (gradient := gradients.get(name)) is None:
                place.zero_()
            elif gradient is not place and gradient.data_ptr() != place.data_ptr():
                place.copy_(gradient)

    def add_up(self, ranks: Ranks, present: Collection[str]) -> dict[str, Tensor]:
        """The sum over the ranks, for each weight that has a gradient on any of them."""
        if len(present) == len(self.gradients):
            self._flags.fill_(1)
        else:
            self._flags.copy_(torch.tensor([name in present for name in self.gradients], device="cpu"))
        ranks.all_reduce(list(map(as_ref, self._buckets)))
        return dict(itertools.compress(self.gradients.items(), self._flags.tolist()))


class BufferBucket:
    """Carries rank 0's new buffer values to the others."""

    def __init__(self, buffers: Mapping[str, Tensor], device: torch.device) -> None:
        self.buffers = buffers
        self._memory = torch.zeros(sum(map(_padded, buffers.values())), dtype=torch.uint8, device=device)
        self._values = _lay_out(self._memory, buffers.values())

    def fetch(self, ranks: Ranks, new_values: Mapping[str, Tensor]) -> None:
        if self.buffers:
            if ranks.rank == 0:
                _copy(self._values, [new_values.get(name, buffer) for name, buffer in self.buffers.items()])
            ranks.broadcast([(0, as_ref(self._memory))])

    def keep(self) -> None:
        _copy(list(self.buffers.values()), self._values)


class ShardBuckets:
    """Carries each rank's newly updated pieces to the others."""

    def __init__(self, ranks: Ranks, shards: EvenShards, weights: Mapping[str, Tensor], memory: Tensor) -> None:
        """`memory` is that of the gradients, which are spent by then."""
        self._ranks, self._names = ranks, list(weights)
        self._memory = MemoryWatch(weights.values())
        self._sources: list[tuple[int, Tensor]] = []
        self._sent: tuple[list[Tensor], list[Tensor]] = [], []  # places in the buckets, and pieces of the weights
        self._received: tuple[list[Tensor], list[Tensor]] = [], []
        free = memory.view(torch.float32)
        for rank in range(ranks.size):
            pieces = [shards.part_of(rank, name, weight) for name, weight in weights.items()]
            sizes = [piece.numel() for piece in pieces]
            bucket, free = free[: sum(sizes)], free[sum(sizes) :]
            self._sources.append((rank, bucket))
            places, held = self._sent if rank == ranks.rank else self._received
            places += bucket.split(sizes)
            held += pieces

    def serves(self, names: Iterable[str]) -> bool:
        return list(names) == self._names and not self._memory.moved()

    def exchange(self) -> None:
        _copy(*self._sent)
        self._ranks.broadcast([(rank, as_ref(bucket)) for rank, bucket in self._sources])
        _copy(*reversed(self._received))
