"""Applies gradients to the weights and the optimizer's state, in place."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from ort_trainer._base.errors import ConfigError
from ort_trainer._compile.update.algorithms import Algorithm, Group
from ort_trainer._compile.update.builder import Clipping, gradient_scale
from ort_trainer._compile.update.in_place import UpdateGroup, UpdateSpec, can_fuse
from ort_trainer._engine.accumulation import Gradients, shared_names
from ort_trainer._engine.optimizer import STEP, Groups, WeightState
from ort_trainer._engine.settings import StepSettings
from ort_trainer._engine.weights import Weights
from ort_trainer._graph.tensor_ref import HOST, TensorRef
from ort_trainer._runtime.tripwire import Tripwire
from ort_trainer._runtime.update import UpdatePrograms

_first = operator.itemgetter(0)


@dataclass(slots=True)
class Totals:
    """The summed gradients of an update."""

    gradients: Gradients
    norm: float | None  # None leaves it to the update's own run to add `sums` and to measure
    sums: Gradients | None = None
    # The state that the step has just read, if there was a step. It is a new object whenever a weight has moved.
    read: object = None
    varies: bool = False  # see `Outcome`


class Repetition(NamedTuple):
    """An update with all its decisions made."""

    tripwire: Tripwire  # over all that they depend on
    apply: Callable[[float], float]  # takes the gradients' norm, and returns what `Updater.apply` does


def clipping_for(group: Group, settings: StepSettings) -> Clipping | None:
    """Returns how a group's gradients are clipped, if they are."""
    if settings.max_grad_norm is not None:
        limit = settings.max_grad_norm
        margin = 1e-6  # as in clip_grad_norm_
    elif settings.clips_groups and "max_norm_clip" in group:
        limit = group["max_norm_clip"]
        margin = 0.0
    else:
        return None
    return None if limit == math.inf else Clipping(float(limit), margin)


class Updater:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._optimizer = weights.optimizer
        self._programs = UpdatePrograms(weights.device)
        self._plan: _Plan | None = None

    def check_state(self) -> None:
        """Raises if `apply` could not use the optimizer's state, which the user may have replaced."""
        if self._plan is not None and self._plan.has_current_memory():
            return
        self._drop_plan()
        optimizer = self._optimizer
        refs = self._weights.refs()
        for name in optimizer.group_of:
            weight = refs[name]
            for key, slot in optimizer.state(name).items():
                fits = slot.dtype == weight.dtype and optimizer.partition.fits(name, weight.shape, slot.shape)
                if key != STEP and not fits:
                    raise ConfigError(f"The optimizer's {key!r} for {name!r} does not fit the weight. Make a new one.")

    def norm_of(self, totals: Totals) -> float:
        return self._programs.norm(totals.gradients, totals.varies)

    def can_fuse(self, groups: Groups) -> bool:
        """Tells whether `apply` can add sums and measure the norm itself."""
        if not can_fuse(list(map(self._optimizer.algorithm, groups)), self._weights.device.target):
            return False
        refs = self._weights.refs()
        return all(refs[name].dtype == ir.DataType.FLOAT for name in self._optimizer.group_of)

    def apply(self, totals: Totals, divisor: int, groups: Groups, settings: StepSettings) -> float:
        """Updates the weights that have a gradient. Returns the norm of the totals over the divisor."""
        algorithms = list(map(self._optimizer.algorithm, groups))
        clippings = list(map(clipping_for, groups, itertools.repeat(settings)))
        clips = list(map(bool, clippings)) if totals.norm is None else None  # which groups the program clips
        if self._plan is None or not self._plan.serves(totals, algorithms, clips):
            self._drop_plan()
            self.check_state()
            self._plan = _Plan(self._weights, self._programs, totals, groups, algorithms, clips)
        norm = self._plan.run(divisor, groups, clippings, totals.norm)
        self._optimizer.mark_stepped()
        return norm

    def repetition(self, divisor: int, groups: Groups, settings: StepSettings) -> Repetition | None:
        """Returns the latest `apply` for further gradients in the same memory, unless the next one has to differ."""
        plan = self._plan
        if plan is None or plan.starts_momentum:
            return None
        tripwire = self._optimizer.update_tripwire()
        tripwire.hold_attributes(self, "_plan")
        tripwire.add_test(plan.has_own_counts)
        if self._optimizer.settings() != groups or not self._optimizer.has_watched_state():  # as by another thread
            return None
        clippings = [clipping_for(group, settings) for group in groups]
        return Repetition(tripwire, functools.partial(plan.run, divisor, groups, clippings))

    def _drop_plan(self) -> None:
        if self._plan is not None:
            self._plan.program.release()  # it stays cached, but the user may have replaced its tensors
            self._plan = None


class EagerUpdater(Updater):
    """For an optimizer that has no graph."""

    def check_state(self) -> None:
        """The state is the optimizer's own affair."""

    def can_fuse(self, groups: Groups) -> bool:
        return False

    def apply(self, totals: Totals, divisor: int, groups: Groups, settings: StepSettings) -> float:
        assert totals.norm is not None and self._optimizer.eager is not None
        norm = totals.norm / divisor
        scales = [gradient_scale(norm, divisor, clipping_for(group, settings)) for group in groups]
        self._optimizer.eager.step(totals.gradients, scales, [group["lr"] for group in groups])
        self._optimizer.mark_stepped()
        return norm


@dataclass
class _Subgroup:
    """The weights of one group and type with as many updates behind them, which therefore share their scalars."""

    group: int
    updates: int
    rows: list[list[TensorRef]] = field(default_factory=list)  # this rank's part of a gradient, its weight and slots
    counters: list[memoryview] = field(default_factory=list)  # views of those in the optimizer's state


class _Plan:
    """An update program, with the tensors as they are now."""

    def __init__(
        self,
        weights: Weights,
        programs: UpdatePrograms,
        totals: Totals,
        groups: Groups,
        algorithms: list[Algorithm],
        clips: list[bool] | None,
    ) -> None:
        self._weights = weights
        self._optimizer = weights.optimizer
        self._refs = weights.refs()
        self._algorithms = algorithms
        self._clips = clips or [False] * len(groups)
        self._inputs = totals.gradients, totals.sums and dict(totals.sums), totals.varies, algorithms, clips
        self._read = totals.read
        self.starts_momentum = False
        self._updated: list[TensorRef] = []
        self._new_entries: dict[str, WeightState] = {}
        gradients = {**(totals.sums or {}), **totals.gradients}
        self._subgroups = self._sort_weights(gradients, groups)
        self._with_rows = [subgroup for subgroup in self._subgroups if subgroup.rows]
        self._tensors, spec = self._specify(totals, gradients)
        self._mark_written = weights.device.write_marker(self._updated)
        self.program = programs.program_for(spec, totals.varies)
        # Nothing can fail from here on, so the optimizer may have its new entries.
        for name, entries in self._new_entries.items():
            self._optimizer.update_state(name, entries)
        self._optimizer.watch_state()

    def has_current_memory(self) -> bool:
        return self._optimizer.has_watched_state() and self._weights.refs() is self._refs

    def serves(self, totals: Totals, algorithms: list[Algorithm], clips: list[bool] | None) -> bool:
        if self.starts_momentum or (totals.gradients, totals.sums, totals.varies, algorithms, clips) != self._inputs:
            return False
        has_same_read = totals.read is not None and totals.read is self._read  # which spares a look at each weight
        if not (self._optimizer.has_watched_state() if has_same_read else self.has_current_memory()):
            return False
        self._read = totals.read
        return self.has_own_counts()

    def has_own_counts(self) -> bool:
        """Tells whether no one else has stepped the optimizer."""
        for subgroup in self._subgroups:
            if operator.countOf(map(_first, subgroup.counters), subgroup.updates) != len(subgroup.counters):
                return False
        return True

    def run(self, divisor: int, groups: Groups, clippings: Sequence[Clipping | None], norm: float | None) -> float:
        """Returns the norm over the divisor. The program measures it if it is None."""
        average_norm = None if norm is None else norm / divisor
        scalars = []
        for subgroup in self._with_rows:
            group = groups[subgroup.group]
            clipping = clippings[subgroup.group]
            algorithm = self._algorithms[subgroup.group]
            if clipping is not None and norm is None:  # the program scales
                extras = {"limit": clipping.limit, "margin": clipping.margin, "divisor": divisor}
                scalars.append(algorithm.all_scalars(group, subgroup.updates + 1, 1.0) | extras)
            else:
                scale = gradient_scale(average_norm, divisor, clipping)
                scalars.append(algorithm.all_scalars(group, subgroup.updates + 1, scale))
        measured = self.program.run(self._tensors, scalars)
        for subgroup in self._subgroups:
            subgroup.updates += 1
            for counter in subgroup.counters:
                counter[0] = subgroup.updates
        self._mark_written()
        return measured / divisor if average_norm is None else average_norm

    def _sort_weights(self, gradients: Gradients, groups: Groups) -> list[_Subgroup]:
        partition = self._optimizer.partition
        subgroups: dict[tuple[int, int, ir.DataType], _Subgroup] = {}
        for index, (names, algorithm) in enumerate(zip(self._optimizer.members, self._algorithms, strict=True)):
            for name in names:
                weight = self._refs[name]
                if name not in gradients or gradients[name].shape != weight.shape or not weight.size:
                    continue
                self._updated.append(weight)
                state, updates = self._completed_state(name, algorithm, groups[index])
                subgroup = subgroups.setdefault((index, updates, weight.dtype), _Subgroup(index, updates))
                row = [partition.part(name, gradients[name]), partition.part(name, weight)]
                if row[0].size:  # a rank with no part of the weight still counts its updates
                    subgroup.rows.append(row + [state[slot] for slot in algorithm.slots])
                if algorithm.counts_steps:
                    subgroup.counters.append(state[STEP].numpy().reshape(1).data)
        return list(subgroups.values())

    def _completed_state(self, name: str, algorithm: Algorithm, group: Group) -> tuple[WeightState, int]:
        """Returns the weight's state with whatever it lacks, and the number of its updates so far."""
        device = self._weights.device
        partition = self._optimizer.partition
        shape = partition.part_shape(name, self._refs[name].shape)
        dtype = self._refs[name].dtype
        state = self._optimizer.state(name)
        entries = {}
        for slot in algorithm.slots:
            if slot not in state:
                entries[slot] = device.empty(shape, dtype)
                device.fill(entries[slot], group.get("initial_accumulator_value", 0))
            elif state[slot].shape != shape:
                entries[slot] = device.empty(shape, dtype)
                device.copy([entries[slot]], [partition.part(name, state[slot])])
        if algorithm.counts_steps and STEP not in state:
            entries[STEP] = self._optimizer.new_counter(self._new_entries.values())
        elif algorithm.counts_steps and state[STEP].device != HOST:  # where every look would wait
            entries[STEP] = TensorRef.of_array(device.to_host(state[STEP]))
        if entries:
            self._new_entries[name] = entries
        completed = {**state, **entries}
        if algorithm.counts_steps:
            return completed, int(completed[STEP].numpy().item())
        has_started = all(slot in state for slot in algorithm.slots)
        self.starts_momentum |= not has_started
        return completed, int(has_started)

    def _specify(self, totals: Totals, gradients: Gradients) -> tuple[tuple[TensorRef, ...], UpdateSpec]:
        """Numbers the tensors, and returns them with the spec that refers to them."""
        positions: dict[TensorRef, int] = {}

        def numbered(*tensors: TensorRef) -> tuple[int, ...]:
            return tuple(positions.setdefault(tensor, len(positions)) for tensor in tensors)

        groups = tuple(
            UpdateGroup(self._algorithms[sub.group], tuple(numbered(*row) for row in sub.rows), self._clips[sub.group])
            for sub in self._with_rows
        )
        sums = totals.sums or {}
        accumulated = tuple(numbered(gradients[name], sums[name]) for name in shared_names(totals.gradients, sums))
        measured = numbered(*(gradients[name] for name in sorted(gradients))) if totals.norm is None else ()
        shapes = tuple(tensor.shape for tensor in positions)
        types = tuple(tensor.dtype for tensor in positions)
        return tuple(positions), UpdateSpec(shapes, accumulated, measured, groups, types)
