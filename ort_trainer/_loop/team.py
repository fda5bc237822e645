"""What the ranks of one run tell each other. Every rank must make the same calls in the same order."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from ort_trainer import _errors

T = TypeVar("T")


class Team:
    def __init__(self) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1)
        # These messages are on the host, which NCCL does not serve.
        self._group = dist.new_group(backend="gloo") if self.size > 1 and "gloo" not in dist.get_backend() else None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def maxima(self, *values: float) -> Sequence[float]:
        return values if self.size == 1 else self._reduce(values, dist.ReduceOp.MAX)

    def sums(self, *values: float) -> Sequence[float]:
        return values if self.size == 1 else self._reduce(values, dist.ReduceOp.SUM)

    def _reduce(self, values: Sequence[float], operation: "dist.ReduceOp.RedOpType") -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor, operation, group=self._group)
        return tensor.tolist()

    def each(self, job: Callable[[], T]) -> list[T]:
        """Runs `job` on every rank and returns all the results. If it fails on one rank, it raises on all."""
        if self.size == 1:
            return [job()]
        try:
            result = job()
        except Exception as error:
            self._gather((None, (type(error).__name__, str(error))))
            raise
        outcomes = self._gather((result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                raise getattr(_errors, failure[0], _errors.ORTTrainerError)(f"On rank {rank}: {failure[1]}")
        return [result for result, _ in outcomes]

    def leader(self, job: Callable[[], T]) -> T:
        """Runs `job` on rank 0, and gives all ranks its result or its error."""
        return self.each(lambda: job() if self.leads else None)[0]  # type: ignore[return-value]

    def _gather(self, message: tuple) -> list[tuple]:
        messages: list[tuple] = [()] * self.size
        dist.all_gather_object(messages, message, group=self._group)
        return messages
