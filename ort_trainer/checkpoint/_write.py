"""Saves a state dict as one checkpoint file."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ort_trainer._base.atomic import atomic_write
from ort_trainer._base.errors import CheckpointError, CheckpointExistsError
from ort_trainer.checkpoint import _container, _format
from ort_trainer.checkpoint._schema import MAX_HEADER_BYTES, State, find_flaw
from ort_trainer.checkpoint._tree import encode


def write(path: str | os.PathLike[str] | BinaryIO, state: State, *, overwrite: bool = False) -> None:
    """Writes `state` atomically and durably. A seekable binary file object is just written to."""
    write_to = _prepare(state)
    with explaining_failure(path):
        if isinstance(path, str | os.PathLike):
            _write_file(Path(path), write_to, overwrite)
        elif hasattr(path, "write"):
            write_to(path)
        else:
            raise CheckpointError(f"A checkpoint is saved to a path or a binary file object, not to {path!r}.")


@contextmanager
def explaining_failure(path: object) -> Iterator[None]:
    """Turns the system's errors during a save into CheckpointError."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(
            f"Cannot save {path}: {error.strerror or error}. Earlier checkpoints are untouched. "
            "Check the path, its permissions and the free space, then save again."
        ) from error


def _prepare(state: State) -> Callable[[BinaryIO], None]:
    """Refuses a state that cannot be saved, and otherwise returns the function that writes it."""
    if flaw := find_flaw(state):
        raise CheckpointError(f"Cannot save this state: {flaw}.")
    counters = state.get("train_step_info")
    tree, tensors = encode({key: value for key, value in state.items() if key != "train_step_info"})
    layout = _container.lay_out(tensors)
    header_size = len(_format.build_header(layout, tree, counters, dict.fromkeys(layout, "0" * 8)))
    if header_size - _container.LENGTH_BYTES > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"Cannot save this state: its header would take {header_size:,} bytes, over the limit of "
            f"{MAX_HEADER_BYTES:,}. Turn the long lists, strings and bytes in user_dict into NumPy arrays."
        )

    def write_to(file: BinaryIO) -> None:
        # The header goes in last, so that one pass over the tensors both writes and checksums them.
        start = file.tell()
        file.write(bytes(header_size))
        checksums = {name: _container.checksum(tensors[name], copy_to=file) for name in layout}
        end = file.tell()
        file.seek(start)
        file.write(_format.build_header(layout, tree, counters, checksums))
        file.seek(end)

    return write_to


def _write_file(path: Path, write_to: Callable[[BinaryIO], None], overwrite: bool) -> None:
    if not path.parent.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with atomic_write(path, overwrite=overwrite) as temporary, temporary.open("wb") as file:
            write_to(file)
    except FileExistsError:
        raise CheckpointExistsError(f"{path} already exists. Pass overwrite=True, or choose another path.") from None
