"""The processes of one run, and what they tell each other.

Whatever the ranks do together opens with a message of one fixed size. So a rank that fails, or that is at another
point of the script, is noticed before tensors of unequal size meet, which would hang or abort the backend.
"""

import contextlib
import enum
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ort_trainer._base import errors
from ort_trainer._base.errors import ConfigError, DeviceError, ORTTrainerError

# Another rank raises these as what they are, and anything else as RankError.
_PUBLIC_ERRORS = (
    "ConfigError", "InputError", "UnsupportedModelError", "ExportMismatchError", "CheckpointError", "DeviceError",
)  # fmt: skip
_MESSAGE_LENGTH = 16
_ONE_HOP_BYTES = 2**20  # the most that a rank receives in a sum that takes one hop
_SHARED = "_ort_trainer_all_ranks_know"  # marks an error that needs no announcing


class RankError(ORTTrainerError, RuntimeError):
    """Another rank failed, died or did not answer."""


class Occasion(enum.IntEnum):
    FAILURE = 0
    TRAIN_STEP = 1
    FLUSH = 2
    GATHER = 3
    POLL = 4


_DOINGS = {
    Occasion.TRAIN_STEP: "in train_step",
    Occasion.FLUSH: "in flush",
    Occasion.GATHER: "making a trainer, or between the steps of fit",
    Occasion.POLL: "between the steps of fit",
}


class Ranks:
    """Every rank must call the same methods in the same order. A single process needs no process group."""

    def __init__(self, rank: int = 0, size: int = 1, device: torch.device | None = None) -> None:
        """Messages travel through `device`, since NCCL cannot send from the host."""
        self.rank, self.size = rank, size
        self._device = device or torch.device("cpu")
        self._lost: str | None = None

    def meet(self, occasion: Occasion, numbers: Sequence[float]) -> list[list[float]]:
        """Each rank's numbers. Raises if one of them failed on its way here, or came for something else."""
        messages, _ = self._exchange(occasion, numbers, b"")
        return [message[2 : 2 + len(numbers)] for message in messages]

    def poll(self, *numbers: float) -> list[list[float]]:
        """Each rank's numbers, of which there may be a dozen."""
        return self.meet(Occasion.POLL, numbers) if self.size > 1 else [list(numbers)]

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, which JSON must be able to hold."""
        if self.size == 1:
            return [value]
        return list(map(json.loads, self._exchange(Occasion.GATHER, (), json.dumps(value).encode())[1]))

    def abandon(self, error: BaseException) -> None:
        """Goes to the others' next meeting with this error, so that they raise too and stop waiting."""
        if self.size == 1 or any(getattr(link, _SHARED, False) for link in (error, error.__cause__)):
            return
        kind = next((name for name in _PUBLIC_ERRORS if isinstance(error, getattr(errors, name))), None)
        note = json.dumps([kind, str(error) if kind else f"{type(error).__name__}: {error}"])
        with contextlib.suppress(RankError, DeviceError):  # this rank's own error says more
            self._exchange(Occasion.FAILURE, (), note.encode())
        setattr(error, _SHARED, True)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Waits for all ranks at the end of the block. If it raised on one, it raises on all."""
        try:
            yield
        except Exception as error:
            self.abandon(error)
            raise
        self.gather(None)

    @contextlib.contextmanager
    def in_unison(self) -> Iterator[None]:
        """Surrounds work on what all ranks know alike. It fails on all or none, so no rank waits to hear of it."""
        try:
            yield
        except Exception as error:
            setattr(error, _SHARED, True)
            raise

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each flat tensor by its sum over the ranks."""
        if len(tensors) == 1 and tensors[0].is_cpu and tensors[0].nbytes * (self.size - 1) <= _ONE_HOP_BYTES:
            # Waiting costs more than sending here, and gloo's ring would pass pieces on twice.
            first, second, *others = self._tell_all(tensors[0].numpy())
            with np.errstate(all="ignore"):
                total = np.add(first, second, out=tensors[0].numpy())
                for other in others:
                    total += other
            return
        with self._talking():
            for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()

    def spread(self, sources: Sequence[tuple[int, Tensor]]) -> None:
        """Replaces each contiguous tensor by that of the rank beside it."""
        # As bytes, since backends lack some types.
        raw = [(rank, tensor.detach().view(-1).view(torch.uint8)) for rank, tensor in sources if tensor.numel()]
        with self._talking():
            for work in [dist.broadcast(tensor, rank, async_op=True) for rank, tensor in raw]:
                work.wait()

    def _exchange(
        self, occasion: Occasion, numbers: Sequence[float], note: bytes
    ) -> tuple[list[list[float]], list[bytes]]:
        message = np.zeros(_MESSAGE_LENGTH)
        message[: 2 + len(numbers)] = occasion, len(note), *numbers
        messages: list[list[float]] = self._tell_all(message).tolist()
        lengths, notes = [int(message[1]) for message in messages], []
        if any(lengths):
            padded = self._tell_all(np.frombuffer(note.ljust(max(lengths)), np.uint8))
            notes = [row[:length].tobytes() for row, length in zip(padded, lengths, strict=True)]
        if occasion is not Occasion.FAILURE and any(message[0] != occasion for message in messages):
            with self.in_unison():
                raise _why_not_all_came([Occasion(int(message[0])) for message in messages], notes)
        return messages, notes

    def _tell_all(self, row: np.ndarray) -> np.ndarray:
        """As all_gather, but in one hop: it is quicker, and each rank sees for itself that another has died."""
        with torch.inference_mode(False):
            sent = torch.from_numpy(row[None].repeat(self.size, 0)).to(self._device)
            received = torch.empty_like(sent)
        with self._talking():
            dist.all_to_all_single(received, sent)
            return received.cpu().numpy()

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        with self.in_unison():
            if self._lost is not None:
                raise RankError(self._lost)
            if not dist.is_initialized():
                raise RankError("This trainer's process group has been destroyed. Make a new trainer.")
            try:
                yield
            except RuntimeError as error:
                # Messages may be half sent, so nothing that follows could be trusted.
                self._lost = (
                    f"Rank {self.rank} lost contact with another rank, which has ended or did not answer in time. "
                    f"Start all ranks again from the last checkpoint. torch.distributed says: {error}"
                )
                if "Duplicate GPU" in str(error):
                    self._lost = (
                        "Two ranks use one GPU, which NCCL refuses. Start no more ranks on a machine than it has GPUs, "
                        "and give each its own: set the option device.id to 'cuda:N', with N the rank's LOCAL_RANK."
                    )
                    raise DeviceError(self._lost) from error
                raise RankError(self._lost) from error


def _why_not_all_came(occasions: list[Occasion], notes: list[bytes]) -> ORTTrainerError:
    if Occasion.FAILURE in occasions:
        rank = occasions.index(Occasion.FAILURE)
        kind, text = json.loads(notes[rank])
        error_type: type[ORTTrainerError] = getattr(errors, kind) if kind in _PUBLIC_ERRORS else RankError
        return error_type(f"Rank {rank} failed, so no rank goes on: {text}")
    other = next(rank for rank, occasion in enumerate(occasions) if occasion != occasions[0])
    return ConfigError(
        f"Rank 0 is {_DOINGS[occasions[0]]}, but rank {other} is {_DOINGS[occasions[other]]}. "
        "Give every rank the same number of batches, as DistributedSampler does."
    )
