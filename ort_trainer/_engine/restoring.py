"""Loads a state dict in two phases: check everything and note what to do, then do it."""

import functools
import logging
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ort_trainer._base.errors import CheckpointError, OtherOptimizerError
from ort_trainer._base.validation import is_integer, warn
from ort_trainer._engine.snapshot import COUNT, SHARED, SHARED_COUNT, SLOT_NAMES, as_array
from ort_trainer._engine.train_state import TrainState
from ort_trainer._engine.weights import Weights
from ort_trainer._torch.compat import COMPILED_MODULE
from ort_trainer.checkpoint._load import to_torch
from ort_trainer.checkpoint._shards import is_shard, place_of, resume_for
from ort_trainer.checkpoint._stored import StoredArray

_logger = logging.getLogger("ort_trainer")
_NESTED = ("model", "optimizer", "train_step_info", "trainer_options")


class Parts(NamedTuple):
    optimizer: bool
    steps: bool
    lr: bool


def restore(weights: Weights, progress: TrainState, state: Any, strict: bool, parts: Parts) -> None:
    if not isinstance(state, Mapping):
        raise CheckpointError(f"A state dict must be a dict, not {type(state).__name__}. Files go to load_checkpoint.")
    progress.schedule.refresh()
    is_flat = not any(isinstance(state.get(part), Mapping) for part in _NESTED)
    plan = _Plan(
        weights, progress, {"model": {"full_precision": _without_wrapper(state, weights)}} if is_flat else state, strict
    )
    try:
        plan.add_weights(all_buffers=is_flat or "resume" in state)
        for is_wanted, add, part, reset in (
            (parts.optimizer, plan.add_optimizer, "the optimizer", plan.clear_optimizer),
            (parts.steps, plan.add_steps, "the steps", progress.reset_steps),
            (parts.lr, plan.add_schedule, "the schedule", progress.schedule.reset),
        ):
            if is_wanted:
                add()
            else:
                plan.resets.append(part)
                plan.actions.append(reset)
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise CheckpointError(f"The state is not laid out as ORTTrainer.state_dict() gives it ({error!r}).") from error
    # Weights alone are all that a new trainer can expect of a PyTorch state dict.
    if plan.lacking and (not is_flat or progress.info.step):
        plan.cautions.append(f"The state lacks {', '.join(plan.lacking)}: the trainer keeps its own.")
    for caution in plan.cautions:
        warn(caution)
    with torch.inference_mode(False), torch.no_grad():
        for action in plan.actions:
            action()
    progress.schedule.position = plan.position if parts.lr else 0
    progress.note_load()
    _logger.info("Restored %s. Reset %s.", ", ".join(plan.restored) or "nothing", ", ".join(plan.resets) or "nothing")


def _without_wrapper(flat: Mapping[str, Any], weights: Weights) -> Mapping[str, Any]:
    """The trainer took the DDP or torch.compile wrapper off the model, so it takes theirs off the names."""
    while flat and weights.module_state.saved.keys().isdisjoint(flat):
        prefix = str(next(iter(flat))).partition(".")[0] + "."
        if prefix not in ("module.", f"{COMPILED_MODULE}.") or not all(str(key).startswith(prefix) for key in flat):
            break
        flat = {key.removeprefix(prefix): value for key, value in flat.items()}
    return flat


class _Plan:
    def __init__(self, weights: Weights, progress: TrainState, state: Mapping[str, Any], strict: bool) -> None:
        self._weights, self._progress, self._state, self._strict = weights, progress, state, strict
        self._resume = state.get("resume")  # the original's checkpoints have none
        self.actions: list[Callable[[], Any]] = []
        self.restored: list[str] = []
        self.resets: list[str] = []
        self.lacking: list[str] = []
        self.cautions: list[str] = []
        self.position = progress.schedule.position

    def add_weights(self, *, all_buffers: bool) -> None:
        if "model" not in self._state:
            self.lacking.append("the weights")
            return
        module_state, tensors = self._weights.module_state, self._weights.tensors
        others = self._resume["other_tensors"] if self._resume else {}
        found: dict[str, Any] = {}
        extra = []
        extra_state = self._resume.get("extra_state", {}) if self._resume else {}
        for key, value in {**self._state["model"]["full_precision"], **others, **extra_state}.items():
            if key in module_state.extra_state:
                self.actions.insert(0, functools.partial(module_state.extra_state[key].set_extra_state, value))
                continue
            if (name := module_state.saved.get(key, key)) not in tensors:
                extra.append(key)
                continue
            _check_fits(key, value, tensors[name])
            if found.setdefault(name, value) is not value and not _are_equal(found[name], value):
                raise CheckpointError(f"{key!r} is tied to {name!r} in this model, but the two differ in the state.")
        # The original saved only the buffers that its graph used.
        needed = [name for name in module_state.saved.values() if all_buffers or name in module_state.parameters]
        if self._resume:  # only ours hold the weights of loss_fn
            needed += sorted(self._weights.trainable.difference(needed))
            self._add_transient_buffers([name for name in others if name in found])
        self._check_names("weights", [name for name in needed if name not in found], extra)
        self.actions += [functools.partial(_fill, tensors[name], value) for name, value in found.items()]
        self.restored.append(f"{len(found)} tensors of the model")

    def _add_transient_buffers(self, saved: list[str]) -> None:
        """One that does not persist is saved once a step has changed it. Until then it had its first value."""
        progress, tensors = self._progress, self._weights.tensors
        buffers = [name for name in saved if name not in self._weights.optimizer.weights]
        self.actions.append(functools.partial(progress.note_writes, buffers, tensors, self._weights.module_state))
        for name, value in progress.unwritten.items():
            if name not in saved and name in tensors and tensors[name].shape == value.shape:
                self.actions.append(functools.partial(_fill, tensors[name], value))

    def _add_loss_scale(self) -> None:
        scaling = self._progress.scaling
        if scaling.scaler is None:
            return
        if (state := (self._resume or {}).get("loss_scaler")) is None:
            self.lacking.append("the loss scale")
            return
        scaling.check(state)
        self.actions.append(functools.partial(scaling.restore, state))
        self.restored.append("the loss scale")

    def add_optimizer(self) -> None:
        self._add_loss_scale()
        optimizer = self._weights.optimizer
        if "optimizer" not in self._state:
            self.lacking.append("the optimizer's state")
            return
        saved_name = self._state.get("trainer_options", {}).get("optimizer_name", optimizer.name)
        if (saved_name := saved_name.decode() if isinstance(saved_name, bytes) else saved_name) != optimizer.name:
            raise OtherOptimizerError(
                f"The state is that of {saved_name}, but the trainer has {optimizer.name}. "
                "Pass restore_optimizer=False to load the rest."
            )
        ranks = self._progress.ranks
        is_ours = optimizer.partition.is_sharded and self._resume and place_of(self._state) == (ranks.rank, ranks.size)
        if is_shard(self._state) and not is_ours:
            raise CheckpointError(
                "The state is the shard of rank {} of {}, and lacks the other ranks' optimizer state. Pass all the "
                "files to load_checkpoint, or merge them with checkpoint.aggregate_checkpoints.".format(
                    *place_of(self._state)
                )
            )
        entries = {
            self._weights.module_state.saved.get(key, key): entry for key, entry in self._state["optimizer"].items()
        }
        shared_count = entries.pop(SHARED, {}).get(SHARED_COUNT)
        excused = self._resume["stateless"] if self._resume else ()
        missing, states = [], {}
        for names, group in zip(optimizer.members, optimizer.settings(), strict=True):
            algorithm = optimizer.algorithm(group)
            for name in names:
                if name in entries:
                    states[name] = self._read_entry(name, {COUNT: shared_count, **entries[name]})
                    needed = [*algorithm.slots, *["step"] * algorithm.counts_steps]
                    missing += [f"{name}/{SLOT_NAMES.get(key, key)}" for key in needed if key not in states[name]]
                elif algorithm.counts_steps and name in self._weights.trainable and name not in excused:
                    missing.append(name)
        self._check_names("optimizer states", missing, [name for name in entries if name not in states])
        self.actions.append(functools.partial(self._set_states, states, set(excused)))
        self.restored.append(f"the state of {optimizer.name}")

    def _read_entry(self, name: str, entry: dict[str, Any]) -> dict[str, Any]:
        slot_of = {saved: slot for slot, saved in SLOT_NAMES.items()}
        count = entry.pop(COUNT)
        weight = self._weights.tensors[name]
        like = self._weights.optimizer.own_part(name, weight) if is_shard(self._state) else weight
        for key, value in entry.items():
            _check_fits(f"{name}/{key}", value, like)
        state = {slot_of.get(key, key): value for key, value in entry.items()}
        if count is not None:
            counts = (count.read() if isinstance(count, StoredArray) else np.asarray(count)).reshape(-1).tolist()
            state["step"] = _counter(f"{name}/{COUNT}", counts[0] if len(counts) == 1 else counts, least=1) - 1
        return state

    def _set_states(self, states: dict[str, dict[str, Any]], stateless: set[str]) -> None:
        """A weight that the state does not mention keeps its own."""
        optimizer = self._weights.optimizer
        old = {name: optimizer.states.get(optimizer.state_key(name), {}) for name in states}
        for name in (stateless | states.keys()) & optimizer.weights.keys():
            optimizer.states.pop(optimizer.state_key(name), None)
        for name, state in states.items():
            part, entry = optimizer.own_part(name, optimizer.weights[name]), {}
            for key, value in state.items():
                if key == "step":
                    entry[key] = optimizer.new_counter(()).fill_(value)
                    continue
                reusable = isinstance(known := old[name].get(key), Tensor) and _kind(known) == _kind(part)
                entry[key] = old[name][key] if reusable else part.new_empty(part.shape)
                is_cut = tuple(value.shape) == part.shape
                _fill(entry[key], value if is_cut else optimizer.own_part(name, _as_tensor(value)))
            optimizer.states[optimizer.state_key(name)] = entry

    def clear_optimizer(self) -> None:
        self._weights.optimizer.reset_states()
        self._progress.scaling.reset()

    def _counters(self) -> tuple[int, int]:
        info = self._state["train_step_info"]
        return _counter("step", info["step"]), _counter("optimization_step", info["optimization_step"])

    def add_steps(self) -> None:
        if "train_step_info" not in self._state:
            self.lacking.append("the step counters")
            return
        progress, tensors, (step, updates) = self._progress, self._weights.tensors, self._counters()
        if self._resume:
            resume = resume_for(self._state, progress.ranks.rank, progress.ranks.size)
        else:
            resume = {"seed": progress.seed, "accumulated": step % progress.window_length, "gradients": {}}
        if not self._resume and resume["accumulated"]:
            self.cautions.append(
                "The original ORTTrainer saved this inside an accumulation window, without the gradients so far. "
                "The next update uses only the remaining micro-batches, as it did there."
            )
        seed, count = _counter("seed", resume["seed"]), _counter("accumulated", resume["accumulated"])
        sums = {name: value for name, value in resume["gradients"].items() if name in tensors}
        for name, value in sums.items():
            _check_fits(f"the gradient of {name}", value, tensors[name])

        loop = deepcopy(resume.get("loop"))

        def set_steps() -> None:
            progress.reset_steps()
            info, window = progress.info, progress.window
            progress.seed, info.step, info.optimization_step = seed, step, updates
            info.lr, info.grad_norm = resume.get("lr"), resume.get("grad_norm")
            progress.loop = loop
            info.all_finite = resume.get("all_finite", True)
            window.count, window.spoiled = count, resume.get("spoiled", False)
            for name, value in sums.items():
                _fill(window.sum_for(name, tensors[name].shape), value)

        self.actions.append(set_steps)
        self.restored.append(f"step {step} (update {updates})")

    def add_schedule(self) -> None:
        if not self._resume and "train_step_info" not in self._state:
            self.lacking.append("the schedule's position")
            return
        schedule = self._progress.schedule
        state = self._resume["schedule"] if self._resume else {"position": self._counters()[1]}
        self.position = _counter("position", state["position"])
        schedule.check(state)
        if schedule.lacks_scheduler(state):
            self.lacking.append("the scheduler's state")
        # First, as it runs the scheduler's own code: if that fails, nothing else has changed.
        self.actions.insert(0, functools.partial(schedule.restore, state))
        self.restored.append(f"the schedule at update {self.position}")

    def _check_names(self, kind: str, missing: Collection[str], extra: Collection[str]) -> None:
        if self._strict and (missing or extra):
            lists = [f"{label}: {_some(names)}." for label, names in (("Missing", missing), ("Extra", extra)) if names]
            raise CheckpointError(
                f"The saved {kind} do not match this trainer's. {' '.join(lists)} Pass strict=False to load the rest."
            )


def _kind(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.dtype, tensor.device


def _some(names: Collection[str]) -> str:
    return ", ".join(map(repr, list(names)[:8])) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _counter(name: str, value: Any, least: int = 0) -> int:
    value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    if not is_integer(value) or value < least:
        raise CheckpointError(f"The saved {name!r} must be a whole number of {least} or more, not {value!r}.")
    return int(value)


def _check_fits(name: str, value: Any, target: Tensor) -> None:
    if (dtype := _torch_dtype(value)) is None:
        kind = type(value).__name__ + (f" of {value.dtype}" if hasattr(value, "dtype") else "")
        raise CheckpointError(f"The saved {name!r} must be a dense array or tensor of numbers, not {kind}.")
    if dtype.is_complex and not target.is_complex():
        raise CheckpointError(f"The saved {name!r} is complex, but this model's is {target.dtype}.")
    if tuple(value.shape) != tuple(target.shape):
        raise CheckpointError(
            f"The saved {name!r} has shape {list(value.shape)}, but this model's has {list(target.shape)}. "
            "The state is for another model; to load part of it, remove that entry and pass strict=False."
        )


def _torch_dtype(value: Any) -> torch.dtype | None:
    """None for whatever could not be copied into a tensor."""
    if isinstance(value, Tensor):
        is_dense = value.layout is torch.strided and not (value.is_meta or value.is_quantized or value.is_nested)
        return value.dtype if is_dense else None
    if not isinstance(value, np.ndarray | np.generic | StoredArray):
        return None
    try:
        return _as_tensor(np.empty(0, value.dtype)).dtype
    except (TypeError, AttributeError):
        return None


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = value.read() if isinstance(value, StoredArray) else np.asarray(value)
    tensor: Tensor = to_torch(np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W"]))
    return tensor


def _are_equal(first: Any, second: Any) -> bool:
    a, b = _as_tensor(first), _as_tensor(second)
    return torch.allclose(a, b.to(a), rtol=0, atol=0, equal_nan=True)


def _fill(target: Tensor, value: Any) -> None:
    is_direct = isinstance(value, StoredArray) and target.is_cpu and target.is_contiguous()
    if is_direct and (view := as_array(target)).dtype == value.dtype:
        value.read_into(view)
        torch.autograd.graph.increment_version(target)
    else:
        target.copy_(_as_tensor(value))
