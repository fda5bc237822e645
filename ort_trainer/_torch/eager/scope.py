"""Tells an optimizer's state from all else that can be reached through it."""

import dataclasses
import logging
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ort_trainer._torch.compat import OPTIMIZER_PLUMBING

STRUCTURE = "structure"  # the key of the tree that says where each saved tensor and plain value belongs
MEMBERS = "members"  # the key of each group's weights, by name
ATOMS = (type(None), bool, int, float, complex, str, bytes)
GENERATORS: dict[str, type] = {
    "torch": torch.Generator,
    "python": random.Random,
    "numpy": np.random.Generator,
    "numpy_legacy": np.random.RandomState,
}

_STATELESS = (logging.Logger, types.ModuleType, getattr(torch.distributed, "ProcessGroup", ()))
# Their wrappers refer to objects that describe this process, and that no other process may load.
_FRAMEWORKS = {"accelerate", "lightning", "lightning_fabric", "pytorch_lightning"}
_OF_THE_PROCESS = ("rank", "local_rank", "global_rank", "world_size")
_CYCLED = ("momentum", "betas", "base_momentum", "max_momentum")


@dataclasses.dataclass
class Scope:
    optimizer: torch.optim.Optimizer
    members: list[list[str]]
    tensors: Mapping[str, Tensor]  # of the optimizer and the model. The state may refer to them, but they are no part
    place: torch.device
    first_attributes: frozenset[str]  # those that the optimizer had when the trainer was made

    def packages(self) -> set[str]:
        """Returns the packages that define the optimizer and those that it wraps. Their objects count as state."""
        optimizers = [self.optimizer]
        for optimizer in optimizers:
            for value in vars(optimizer).values():
                held = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
                optimizers += [x for x in held if isinstance(x, torch.optim.Optimizer) and x not in optimizers]
        kinds = {kind for optimizer in optimizers for kind in type(optimizer).__mro__}
        return {package_of(kind) for kind in kinds if issubclass(kind, torch.optim.Optimizer)} - _FRAMEWORKS


def package_of(kind: type) -> str:
    module = str(getattr(kind, "__module__", ""))
    return "torch.optim" if f"{module}.".startswith("torch.optim.") else module.partition(".")[0]


def is_open(kind: type, packages: set[str]) -> bool:
    """Tells whether the attributes of this class's objects are saved."""
    is_known = issubclass(kind, torch.optim.Optimizer | types.SimpleNamespace) or package_of(kind) in packages
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return is_known and not has_slots and not issubclass(kind, nn.Module | Tensor | type)


def is_stateless(value: Any) -> bool:
    """Tells whether it is code or infrastructure, which the script makes again."""
    return callable(value) or isinstance(value, _STATELESS) or package_of(type(value)) in _FRAMEWORKS


def attributes_of(owner: Any) -> Iterator[tuple[str, Any]]:
    for name, value in vars(owner).items():
        is_function = isinstance(value, types.FunctionType | types.MethodType)
        if not (is_function or name in OPTIMIZER_PLUMBING or name in _OF_THE_PROCESS):
            yield name, value


def scheduled_keys(group: Mapping[str, Any]) -> set[str]:
    """Returns the keys of a group that are not the optimizer's state: its weights, and what the schedule saves."""
    keys = {"params", "param_names", "lr", "initial_lr"}
    if "initial_lr" in group:
        keys.update(("max_lr", "min_lr"))
    return keys.union(_CYCLED) if "max_momentum" in group else keys


def whole_memory(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a vector over all the memory that the tensor is a view of."""
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())
