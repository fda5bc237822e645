"""Applies gradients to the weights and the optimizer's state, in place."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ort_trainer._base.errors import ConfigError
from ort_trainer._compile.update.algorithms import Algorithm, Group
from ort_trainer._compile.update.multi_tensor import Job, Sweep
from ort_trainer._runtime.device import Device
from ort_trainer._torch.optimizers import Optimizer
from ort_trainer._torch.tensors import as_ref
from ort_trainer._torch.watch.identity import ContentsWatch, MemoryWatch

_first = operator.itemgetter(0)


@dataclass
class _Cohort:
    """Weights of one group with the same number of updates behind them, which therefore share their scalars."""

    group: int
    updates: int
    rows: list[list[Tensor]] = field(default_factory=list)  # this rank's part of a gradient, its weight and its slots
    counters: list[memoryview] = field(default_factory=list)  # views of `optimizer.state`'s step tensors

    def is_in_step(self) -> bool:
        """False once someone else has stepped the optimizer for any of these weights."""
        return operator.countOf(map(_first, self.counters), self.updates) == len(self.counters)


class Updater:
    def __init__(self, optimizer: Optimizer, device: Device) -> None:
        self._optimizer = optimizer
        self._sweep_for = functools.lru_cache(maxsize=4)(lambda jobs: Sweep(jobs, device))
        self._plan: _Plan | None = None

    def check_state(self) -> None:
        """Raises if `apply` could not use the optimizer's state, which the user may have replaced."""
        if self._plan is not None and self._plan.has_current_state():
            return
        optimizer = self._optimizer
        for name, weight in optimizer.weights.items():
            for slot, value in optimizer.states.get(optimizer.state_key(name), {}).items():
                if slot == "step" or value is None:
                    continue
                if value.dtype != weight.dtype or not optimizer.fits(name, value):
                    raise ConfigError(f"The optimizer's {slot!r} for {name!r} does not fit the weight. Make a new one.")

    def apply(self, gradients: Mapping[str, Tensor], groups: Sequence[Group], scales: Sequence[float]) -> None:
        """Updates the weights that have a gradient, each group's multiplied by its scale. Others stay untouched."""
        algorithms = list(map(self._optimizer.algorithm, groups))
        if self._plan is None or not self._plan.serves(gradients, algorithms):
            self._plan = None  # plans share sweeps, so the old one must not outlive a failure to make the new
            self.check_state()
            with torch.inference_mode(False):
                self._plan = _Plan(self._optimizer, gradients, groups, algorithms, self._sweep_for)
        self._plan.run(groups, scales)
        self._optimizer.mark_stepped()


class _Plan:
    """A sweep bound to the tensors as they are now."""

    def __init__(
        self,
        optimizer: Optimizer,
        gradients: Mapping[str, Tensor],
        groups: Sequence[Group],
        algorithms: list[Algorithm],
        sweep_for: Any,
    ) -> None:
        self._optimizer, self._members, self._algorithms = optimizer, optimizer.members, algorithms
        self._gradients = list(gradients.values())
        self._weights = [optimizer.weights[name] for names in self._members for name in names if name in gradients]
        MemoryWatch(self._weights)  # makes them contiguous, so that their parts are views
        self._starts_momentum = False
        cohorts: dict[tuple[int, int], _Cohort] = {}
        states: dict[str, dict[str, Any]] = {}
        for group, (names, algorithm) in enumerate(zip(optimizer.members, algorithms, strict=True)):
            for name in names:
                if name in gradients and gradients[name].numel():
                    states[name], updates = self._completed_state(name, algorithm, groups[group], states)
                    cohort = cohorts.setdefault((group, updates), _Cohort(group, updates))
                    row = [optimizer.partition.part(name, t) for t in (gradients[name], optimizer.weights[name])]
                    if row[0].numel():  # a rank with no part of the weight still counts its updates
                        cohort.rows.append(row + [states[name][slot] for slot in algorithm.slots])
                    if algorithm.counts_steps:
                        cohort.counters.append(states[name]["step"].numpy().reshape(1).data)
        self._cohorts = list(cohorts.values())
        self._swept = [cohort for cohort in self._cohorts if cohort.rows]
        slots = [slot for cohort in self._swept for row in cohort.rows for slot in row[2:]]
        self._memory = MemoryWatch(self._weights + slots)
        self._sweep: Sweep | None = None
        if self._swept:
            self._sweep = sweep_for(tuple(map(self._job, self._swept)))
            self._sweep.bind([[[as_ref(tensor.detach()) for tensor in row] for row in c.rows] for c in self._swept])
        # Nothing can fail from here on, so the optimizer may have its new entries.
        shared = [optimizer.states.setdefault(optimizer.state_key(name), {}) for name in states if states[name]]
        for entry, state in zip(shared, filter(None, states.values()), strict=True):
            entry.update(state)
        self._contents = ContentsWatch([optimizer.states, *shared])

    def _completed_state(
        self, name: str, algorithm: Algorithm, group: Group, earlier: Mapping[str, dict[str, Any]]
    ) -> tuple[dict[str, Any], int]:
        """The weight's state with whatever it lacks added, and the number of its updates so far."""
        part = self._optimizer.partition.part(name, self._optimizer.weights[name])
        state = dict(self._optimizer.states.get(self._optimizer.state_key(name), {}))
        updates = 1
        for slot in algorithm.slots:
            if state.get(slot) is None:
                state[slot] = part.new_full(part.shape, group.get("initial_accumulator_value", 0))
                updates = 0
            elif (state[slot].shape, state[slot].device) != (part.shape, part.device):
                state[slot] = self._optimizer.own_part(name, state[slot]).to(part.device, copy=True)
        if not algorithm.counts_steps:
            self._starts_momentum |= not updates
            return state, updates
        if "step" not in state:
            state["step"] = self._optimizer.new_counter(earlier.values())
        state["step"] = state["step"].cpu()  # a fused optimizer counts on the GPU, where every look would wait
        return state, int(state["step"])

    def _job(self, cohort: _Cohort) -> Job:
        return Job(self._algorithms[cohort.group], len(cohort.rows[0]), tuple(row[0].numel() for row in cohort.rows))

    def has_current_state(self) -> bool:
        return self._members is self._optimizer.members and not self._contents.changed() and not self._memory.moved()

    def serves(self, gradients: Mapping[str, Tensor], algorithms: list[Algorithm]) -> bool:
        return (
            not self._starts_momentum
            and algorithms == self._algorithms
            and len(gradients) == len(self._gradients)
            and all(map(operator.is_, gradients.values(), self._gradients))
            and self.has_current_state()
            and all(map(_Cohort.is_in_step, self._cohorts))
        )

    def run(self, groups: Sequence[Group], scales: Sequence[float]) -> None:
        scalars = []
        for cohort in self._swept:
            group, scale = groups[cohort.group], scales[cohort.group]
            scale = -scale if group.get("maximize") else scale
            scalars.append(self._algorithms[cohort.group].all_scalars(group, cohort.updates + 1, scale))
        if self._sweep is not None:
            self._sweep.run(scalars)
        for cohort in self._cohorts:
            cohort.updates += 1
            for counter in cohort.counters:
                counter[0] = cohort.updates
        # Lets autograd notice a graph of the user's that still holds the old weights.
        torch.autograd.graph.increment_version(self._weights)
