"""What the ranks of one run settle together. Every rank must make the same calls in the same order."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ort_trainer._torch.distributed.ranks import Ranks

T = TypeVar("T")


class Team:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self.rank, self.size, self.leads = ranks, ranks.rank, ranks.size, ranks.rank == 0

    def maxima(self, *values: float) -> Sequence[float]:
        return values if self.size == 1 else list(map(max, zip(*self._ranks.poll(*values), strict=True)))

    def sums(self, *values: float) -> Sequence[float]:
        return values if self.size == 1 else list(map(sum, zip(*self._ranks.poll(*values), strict=True)))

    def wait(self) -> None:
        """Raises if another rank has failed since the last call."""
        self._ranks.poll()

    def each(self, job: Callable[[], T]) -> list[T]:
        """Runs `job` on every rank and returns all the results, which JSON must be able to hold."""
        with self._ranks.together():
            result = job()
        return self._ranks.gather(result)

    def leader(self, job: Callable[[], Any]) -> Any:
        """Runs `job` on rank 0, and gives all ranks its result or its error."""
        return self.each(lambda: job() if self.leads else None)[0]

    def abandon(self, error: BaseException) -> None:
        """Has the other ranks raise too."""
        self._ranks.abandon(error)
