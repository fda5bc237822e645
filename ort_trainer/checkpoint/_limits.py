"""The limits that the writer and the readers share, and the error for a file that breaks the format."""

MAX_HEADER_BYTES = 64 * 2**20  # the safetensors library stops at 100 MB
MAX_DEPTH = 64
MAX_VALUES = 4_000_000  # a list that holds itself twice, 60 times over, is tiny in memory and endless on disk


class BadFileError(Exception):
    """What is wrong with a file, worded to follow its name. Users get it as a `CheckpointError`."""


def damaged(cause: str) -> BadFileError:
    return BadFileError(f"is damaged: {cause}. Use an earlier checkpoint, or copy this one again from its source.")


def foreign(cause: str, way_out: str = "Give a file written by save_checkpoint.") -> BadFileError:
    return BadFileError(f"is not an ort_trainer checkpoint: {cause}. {way_out}")
