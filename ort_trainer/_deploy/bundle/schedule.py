"""A scheduler is Python code, so a bundle holds what it gives for each coming update. A copy of it is run for that."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ort_trainer._base.errors import CheckpointError
from ort_trainer._base.validation import is_number
from ort_trainer._engine.optimizer import Groups
from ort_trainer._engine.schedule import Schedule
from ort_trainer._engine.train_state import TrainState

_LEAST_UPDATES = 10_000


def usual_length(schedule: Schedule) -> int:
    """Returns the number of updates to cover: up to the end that the scheduler states, if that is far off."""
    ends = [getattr(schedule.scheduler, key, None) for key in ("total_steps", "total_iters", "T_max")]
    return max([_LEAST_UPDATES, *(end - schedule.position for end in ends if isinstance(end, int))])


def coming_settings(state: TrainState, settings: Groups, count: int) -> Iterator[Groups]:
    """Yields the groups at each of the next updates. They end early where the scheduler raises, as OneCycleLR does."""
    schedule = state.schedule.clone()
    length = state.accumulation_steps
    step = state.info.step + max(1, length - state.accumulator.count)
    for index in range(count):
        try:
            groups = schedule.moving_groups() or [dict(group) for group in settings]
            schedule.set_rates(groups, step + index * length)
            _advance(schedule)
        except Exception:
            if not index:
                raise
            return
        yield groups


def numbers_of(group: dict[str, Any]) -> dict[str, float]:
    """Returns the settings that a scheduler could move."""
    flat = group | dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
    return {key: float(value) for key, value in flat.items() if is_number(value) or _is_tensor(value)}


def columns(rows: list[dict[str, float]]) -> dict[str, np.ndarray]:
    """Returns the rate and whatever else changes, each up to its last change."""
    found = {}
    for key in rows[0]:
        values = np.array([row[key] for row in rows], np.float64)
        length = np.flatnonzero(values[1:] != values[:-1]).max(initial=-1) + 2
        if key == "lr" or length > 1:
            found[key] = values[:length]
    return found


def advanced(schedule: Schedule, saved: dict[str, Any], updates: int) -> dict[str, Any]:
    """Returns the state that a saved scheduler has after that many more updates."""
    schedule = schedule.clone()
    schedule.check(saved)
    schedule.restore(saved)
    try:
        for _ in range(updates):
            _advance(schedule)
    except Exception as error:
        raise CheckpointError(
            f"The scheduler cannot follow the bundle's {updates} updates ({error!r}).", advice="Pass restore_lr=False."
        ) from error
    return schedule.state()


def _advance(schedule: Schedule) -> None:
    with warnings.catch_warnings(action="ignore"):
        schedule.advance(undo=[])
    schedule.info.optimization_step += 1


def _is_tensor(value: object) -> bool:
    return hasattr(value, "item") and not isinstance(value, np.ndarray | np.generic)
