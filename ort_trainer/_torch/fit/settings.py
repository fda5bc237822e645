"""Reads and writes the settings of modules, optimizers, schedulers and options, as one flat table of plain values.

It writes to the options only to make again, on a resume, a change that the user's own code made during the run.
"""

import copy
import enum
from collections import Counter
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ort_trainer._base.errors import CheckpointError
from ort_trainer._base.options import ORTTrainerOptions
from ort_trainer._base.validation import warn
from ort_trainer._fit.protocols import SettingKey, SettingTable
from ort_trainer._torch.compat import unsaved_buffer_names
from ort_trainer._torch.weights import ModuleWeights
from ort_trainer.optim.lr_scheduler import _LRScheduler

_Entries = Iterator[tuple[SettingKey, Any]]
_Objects = dict[tuple[str, str], Any]  # by the first two parts of their settings' keys

# The options that are read at every step.
_OPTIONS = (
    "batch.gradient_accumulation_steps",
    "batch.reduction",
    "lr_scheduler_interval",
    "utils.frozen_weights",
    "utils.grad_norm_clip",
    "utils.keep_eval_mode",
    "utils.max_grad_norm",
)
_SCALARS = (bool, int, float, str, type(None))
_ABSENT = object()


class TorchSettings:
    def __init__(self, weights: ModuleWeights, optim_config: Any, loss_fn: object, options: ORTTrainerOptions) -> None:
        self._weights = weights
        self._optimizer = optim_config
        self._loss_fn = loss_fn
        self._options = options

    def read(self) -> SettingTable:
        self._weights.refresh()
        found = [*self._of_optimizer(), *self._of_options(), *self._of_weights(), *self._of_objects()]
        table = {key: _plain(value) for key, value in found}
        return {key: value for key, value in table.items() if value is not _ABSENT}

    def difference(self, before: SettingTable, after: SettingTable) -> tuple[SettingTable, SettingTable]:
        keys = [key for key in before | after if _differs(before, after, key)]
        if not isinstance(self._options.lr_scheduler, _LRScheduler):
            # Every checkpoint has the rates of a torch optimizer's groups.
            rates = {(kind, index, name) for kind, index, name in before if (kind, name) == ("group", "lr")}
            keys = [key for key in keys if not (key in rates and key in after)]
        return {key: before[key] for key in keys if key in before}, {key: after[key] for key in keys if key in after}

    def change(self, before: SettingTable, after: SettingTable) -> None:
        now = self.read()
        keys = [key for key in after | before if not _differs(now, before, key) and _differs(before, after, key)]
        regrouped = [index for kind, index, name in keys if (kind, name) == ("group", "params")]
        if regrouped:
            self._regroup({index: after.get(("group", index, "params")) for index in sorted(regrouped)})
        objects = self._objects()
        for key in keys:
            self._write(key, after.get(key, _ABSENT), objects)

    def _of_optimizer(self) -> _Entries:
        if not isinstance(self._optimizer, torch.optim.Optimizer):
            for name, value in (self._optimizer.defaults | {"params": self._optimizer.params}).items():
                yield ("config", None, name), value
            return
        for index, group in enumerate(self._optimizer.param_groups):
            for name, value in (group | {"params": self._weights.optimizer.members[index]}).items():
                yield ("group", index, name), value

    def _of_options(self) -> _Entries:
        for path in _OPTIONS:
            value = attrgetter(path)(self._options)
            yield ("option", None, path), sorted(value) if isinstance(value, list) else value
        yield ("class", "option", "lr_scheduler"), type(self._options.lr_scheduler).__name__

    def _of_weights(self) -> _Entries:
        for name, tensor in self._weights.tensors.items():
            yield ("weight", name, "requires_grad"), tensor.requires_grad

    def _of_objects(self) -> _Entries:
        for (kind, path), owner in self._objects().items():
            if kind == "module":
                yield ("class", kind, path), type(owner).__name__
            # Beside a cache that is not saved, a size or a flag may say how far that is filled.
            has_cache = _has_unsaved_tensors(owner)
            for name, value in vars(owner).items():
                is_safe = not has_cache or name == "training" or isinstance(value, float)
                if is_safe and isinstance(value, (*_SCALARS, np.generic)):
                    yield (kind, path, name), value

    def _objects(self) -> _Objects:
        """Returns the objects whose attributes count as settings."""
        objects: _Objects = {("module", path): module for module, path in self._weights.module_state.modules.items()}
        if isinstance(self._options.lr_scheduler, _LRScheduler):
            objects["object", "lr_scheduler"] = self._options.lr_scheduler
        if hasattr(self._loss_fn, "__dict__") and not isinstance(self._loss_fn, nn.Module):
            objects["object", "loss_fn"] = self._loss_fn
        return objects

    def _regroup(self, members: Mapping[int, list[str] | None]) -> None:
        """Gives these groups of a torch optimizer their weights. A group with None is removed."""
        optimizer = self._optimizer
        tensors = self._weights.tensors
        groups = dict(enumerate(self._weights.optimizer.members)) | dict(members)
        names = [name for group in groups.values() for name in group or ()]
        for name, count in Counter(names).items():
            if name not in tensors or count > 1:
                problem = "is in another group now" if name in tensors else "is not in the model"
                raise CheckpointError(f"The run gave the optimizer {name!r}, which {problem}.")
        for name in self._weights.optimizer.group_of.keys() - set(names):
            optimizer.state.pop(tensors[name], None)
        existing = dict(enumerate(optimizer.param_groups))
        optimizer.param_groups.clear()
        for index, group in groups.items():
            if group is not None:
                optimizer.param_groups.append(existing.get(index) or dict(optimizer.defaults))
                optimizer.param_groups[-1]["params"] = [tensors[name] for name in group]

    def _write(self, key: SettingKey, value: Any, objects: _Objects) -> None:
        kind, owner, name = key
        if kind == "group":
            if name != "params" and owner < len(self._optimizer.param_groups):
                _set_item(self._optimizer.param_groups[owner], name, value)
        elif value is _ABSENT:
            return
        elif kind == "config":
            setattr(self._optimizer, name, copy.deepcopy(value))
        elif kind == "option":
            group, _, option = name.rpartition(".")
            section = getattr(self._options, group) if group else self._options
            setattr(section, option, value)
        elif kind == "weight" and owner in self._weights.tensors:
            self._weights.tensors[owner].requires_grad_(value)
        elif kind == "class":
            warn(f"The run changed the {owner} {name!r} to a {value}, which a resume cannot do. Set it before fit.")
        elif (kind, owner) in objects:
            objects[kind, owner].__dict__[name] = value  # past a __setattr__ or a property


def _set_item(group: dict[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        group.pop(name, None)
    else:
        group[name] = copy.deepcopy(value)


def _differs(first: SettingTable, second: SettingTable, key: SettingKey) -> bool:
    a, b = first.get(key, _ABSENT), second.get(key, _ABSENT)
    both_are_nan = a != a and b != b
    return bool(a != b) and not both_are_nan


def _has_unsaved_tensors(owner: Any) -> bool:
    has_loose_tensors = any(isinstance(value, Tensor) for value in vars(owner).values())
    return has_loose_tensors or (isinstance(owner, nn.Module) and bool(unsaved_buffer_names(owner)))


def _plain(value: Any) -> Any:
    """Returns a copy that a checkpoint can hold, or _ABSENT."""
    if type(value) in _SCALARS or isinstance(value, np.number | np.bool_):
        return value
    if isinstance(value, enum.IntEnum):
        return int(value)
    if isinstance(value, Tensor | np.ndarray) and value.ndim == 0:
        return value.item()
    if type(value) not in (list, tuple, dict):
        return _ABSENT
    items = list(map(_plain, value.items() if isinstance(value, dict) else value))
    return _ABSENT if any(item is _ABSENT for item in items) else type(value)(items)
