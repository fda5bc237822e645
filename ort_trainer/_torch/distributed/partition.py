"""Which part of each weight a rank updates, and keeps optimizer state for."""

import zlib
from collections.abc import Mapping

from torch import Tensor


class Partition:
    """Without ZeRO: all of it."""

    is_sharded = False

    def part(self, name: str, tensor: Tensor) -> Tensor:
        """This rank's view of the weight, or of a contiguous tensor that is shaped like it."""
        return tensor


class EvenShards(Partition):
    """Cuts each weight into one flat piece a rank.

    So the shards are equal whichever weights are frozen, and no state has to move when that changes.
    """

    is_sharded = True

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size

    def part(self, name: str, tensor: Tensor) -> Tensor:
        return self.part_of(self._rank, name, tensor)

    def part_of(self, rank: int, name: str, tensor: Tensor) -> Tensor:
        count = tensor.numel()
        return tensor.detach().reshape(-1)[count * rank // self._size : count * (rank + 1) // self._size]


class WholeShards(EvenShards):
    """Gives each weight to one rank, and an empty piece of it to the others. For Lamb, which needs its norm."""

    def __init__(self, rank: int, size: int, weights: Mapping[str, Tensor]) -> None:
        """Deals out the largest first, each to the rank that holds the least."""
        super().__init__(rank, size)
        self._owners: dict[str, int] = {}
        loads = [0] * size
        for count, name in sorted(((weight.numel(), name) for name, weight in weights.items()), reverse=True):
            self._owners[name] = owner = loads.index(min(loads))
            loads[owner] += count

    def part_of(self, rank: int, name: str, tensor: Tensor) -> Tensor:
        owner = self._owners.get(name, zlib.crc32(ascii(name).encode()) % self._size)  # for a layer added later
        return tensor.detach().reshape(-1)[: None if owner == rank else 0]
