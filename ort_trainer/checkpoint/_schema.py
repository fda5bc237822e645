"""What every checkpoint must keep to, checked before a save and after a read, and the errors if it does not."""

from typing import Any

from ort_trainer._base.errors import CheckpointError
from ort_trainer.checkpoint._stored import is_array

State = dict[str, Any]

MAX_HEADER_BYTES = 64 * 2**20  # the safetensors library stops at 100 MB
MAX_DEPTH = 64
MAX_VALUES = 4_000_000  # a list that holds itself twice, 60 times over, is tiny in memory and endless on disk


class BadFileError(Exception):
    """What is wrong with a file, worded to follow its name."""

    def __init__(self, problem: str, *, advice: str = "", kind: type[CheckpointError] = CheckpointError) -> None:
        super().__init__(f"{problem} {advice}".rstrip())
        self._problem = problem
        self._advice = advice
        self._kind = kind

    def about(self, name: str) -> CheckpointError:
        """Returns the error for the user, about the file of this name."""
        return self._kind(f"{name} {self._problem}", advice=self._advice)


def damaged(cause: str) -> BadFileError:
    advice = "Use an earlier checkpoint, or copy this one again from its source."
    return BadFileError(f"is damaged: {cause}.", advice=advice)


def foreign(cause: str, way_out: str = "Give a file written by save_checkpoint.") -> BadFileError:
    return BadFileError(f"is not an ort_trainer checkpoint: {cause}. {way_out}")


def find_flaw(state: object) -> str | None:
    """Says what keeps `state` from being a trainer's state, if anything."""
    if not isinstance(state, dict):
        return "the state is not a dict"
    for part in ("model", "optimizer", "trainer_options", "train_step_info", "partition_info", "resume"):
        if part in state and not _is_table(state[part]):
            return f"{part} is not a dict with string keys"
    weights = state.get("model", {}).get("full_precision")
    if not _is_table(weights) or not all(map(is_array, weights.values())):
        return "model/full_precision is not a dict of arrays"
    if not all(map(_is_table, state.get("optimizer", {}).values())):
        return "optimizer does not hold one dict per weight"
    frozen = state.get("resume", {}).get("frozen", {})
    if not _is_table(frozen) or not all(map(_is_fingerprint, frozen.values())):
        return "resume/frozen is not a dict of fingerprints"
    if "train_step_info" in state and not _holds_counters(state["train_step_info"]):
        return "train_step_info does not hold exactly the counters step and optimization_step"
    return None


def _is_table(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(key, str) for key in value)


def _is_fingerprint(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(shape := value.get("shape"), list) or len(shape) > MAX_DEPTH:
        return False
    are_counts = all(type(count) is int and 0 <= count < 2**63 for count in (*shape, value.get("bytes")))
    return are_counts and type(value.get("dtype")) is type(value.get("sha256")) is str


def _holds_counters(info: State) -> bool:
    are_counts = all(type(count) is int and 0 <= count < 2**63 for count in info.values())
    return are_counts and info.keys() == {"step", "optimization_step"}
