"""The outline that every state dict has, checked before a save and after a read."""

from typing import Any

from ort_trainer.checkpoint._stored import is_array

State = dict[str, Any]


def find_flaw(state: object) -> str | None:
    """What keeps `state` from being a trainer's state, if anything."""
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
    if "train_step_info" in state and not _holds_counters(state["train_step_info"]):
        return "train_step_info does not hold exactly the counters step and optimization_step"
    return None


def _is_table(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(key, str) for key in value)


def _holds_counters(info: State) -> bool:
    return info.keys() == {"step", "optimization_step"} and all(
        type(n) is int and 0 <= n < 2**63 for n in info.values()
    )
