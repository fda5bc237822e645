"""Which part of each weight a rank updates, and keeps optimizer state for."""

import math
import zlib
from collections.abc import Mapping

from ort_trainer._graph.tensor_ref import TensorRef

Shape = tuple[int, ...]


class Partition:
    """Without ZeRO, each rank has all of every weight."""

    is_sharded = False

    def part(self, name: str, tensor: TensorRef) -> TensorRef:
        """Returns this rank's part of the weight, or of a tensor that is shaped like it."""
        return tensor

    def part_shape(self, name: str, shape: Shape) -> Shape:
        """Returns the shape of this rank's part."""
        return shape

    def fits(self, name: str, weight_shape: Shape, slot_shape: Shape) -> bool:
        """Tells whether a slot has the shape of its weight, or of this rank's part."""
        return slot_shape in (weight_shape, self.part_shape(name, weight_shape))

    def own_part(self, name: str, weight: TensorRef, slot: TensorRef) -> TensorRef:
        """Returns this rank's part of a slot, which may have been cut already."""
        return self.part(name, slot) if slot.shape == weight.shape else slot


class EvenShards(Partition):
    """Cuts each weight into one flat piece a rank.

    So the shards are equal whichever weights are frozen, and no state has to move when that changes.
    """

    is_sharded = True

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size

    def part(self, name: str, tensor: TensorRef) -> TensorRef:
        return tensor.flat(*self.span(self._rank, name, tensor.size))

    def part_shape(self, name: str, shape: Shape) -> Shape:
        start, stop = self.span(self._rank, name, math.prod(shape))
        return (stop - start,)

    def span(self, rank: int, name: str, count: int) -> tuple[int, int]:
        """Returns where a rank's piece starts and stops, in a weight of `count` elements."""
        return count * rank // self._size, count * (rank + 1) // self._size


class WholeShards(EvenShards):
    """Gives each weight to one rank, and an empty piece of it to the others. For Lamb, which needs its norm."""

    def __init__(self, rank: int, size: int, counts: Mapping[str, int]) -> None:
        """Deals out the weights with the most elements first, each to the rank that holds the least."""
        super().__init__(rank, size)
        self._owners: dict[str, int] = {}
        loads = [0] * size
        for count, name in sorted(((count, name) for name, count in counts.items()), reverse=True):
            owner = loads.index(min(loads))
            self._owners[name] = owner
            loads[owner] += count

    def span(self, rank: int, name: str, count: int) -> tuple[int, int]:
        owner = self._owners.get(name, zlib.crc32(ascii(name).encode()) % self._size)  # for a layer added later
        return 0, count if owner == rank else 0
