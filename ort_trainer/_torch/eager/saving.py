"""Describes an optimizer's state as a tree of plain data, beside tables of arrays.

It reads the optimizer's attributes, not its `state_dict()`: that lacks what is kept on the optimizer itself, and its
`load_state_dict` casts every tensor to its weight's type. docs/reference/checkpoint-format.md lists the nodes.
"""

import enum
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ort_trainer._engine.eager import Entries
from ort_trainer._engine.snapshot import SHARED
from ort_trainer._torch.eager import scope
from ort_trainer._torch.eager.scope import Scope
from ort_trainer._torch.generator_access import Access, access_to
from ort_trainer._torch.tensors import as_array
from ort_trainer.checkpoint._dtypes import from_torch, name_of

_Node = dict[str, Any]
_Path = tuple[Any, ...]


class Saver:
    def __init__(self, within: Scope, *, copy: bool) -> None:
        self.entries: Entries = {SHARED: {scope.MEMBERS: [list(names) for names in within.members]}}
        self.left_out: list[str] = []  # what may be state, but cannot be saved
        self.holds_weight_state = False  # whether any of the tensors is more than a number
        self._copy = copy
        self._scope = within
        self._packages = within.packages()
        self._names = {id(tensor): name for name, tensor in within.tensors.items()}
        self._groups = {id(group): index for index, group in enumerate(within.optimizer.param_groups)}
        self._weight_lists = {id(group["params"]) for group in within.optimizer.param_groups}
        self._seen: dict[int, tuple[int, Any]] = {}  # by id: its number, and the object so that the id stays taken
        self._memories: dict[object, _Node] = {_memory_of(x): {"weight": name} for name, x in within.tensors.items()}
        self.entries[SHARED][scope.STRUCTURE] = self._node(within.optimizer, ())

    def _node(self, value: Any, path: _Path) -> Any:
        if type(value) is int and value in self._names:
            return {"kind": "weight_id", "name": self._names[value]}
        if type(value) in scope.ATOMS or isinstance(value, np.number | np.bool_):
            return value
        if id(value) in self._names:
            return {"kind": "weight", "name": self._names[id(value)]}
        if id(value) in self._weight_lists:
            return {"kind": "code"}
        if isinstance(value, torch.dtype | torch.device):
            return {"kind": "device"} if isinstance(value, torch.device) else {"kind": "dtype", "name": _name(value)}
        if isinstance(value, enum.Enum):
            return {"kind": "enum", "class": type(value).__qualname__, "name": value.name}
        if isinstance(value, tuple | frozenset):
            return self._collection(value, path)
        if id(value) in self._seen:
            return {"kind": "same", "id": self._seen[id(value)][0]}
        number = len(self._seen)
        self._seen[id(value)] = number, value
        node = self._mutable(value, path)
        if node["kind"] in ("code", "left_out"):  # these are found again by their place alone
            del self._seen[id(value)]
            return node
        return node | {"id": number}

    def _mutable(self, value: Any, path: _Path) -> _Node:
        if type(value) in (Tensor, nn.Parameter) and _is_plain(value):
            return self._tensor(value, path)
        if type(value) is np.ndarray and name_of(value.dtype):
            return {"kind": "array", "at": self._store(value, path, is_view=True)}
        if isinstance(value, dict):
            return self._dict(value, path)
        if isinstance(value, list) and value and all(id(item) in self._groups for item in value):
            return {"kind": "groups", "items": self._items(value, path)}
        if isinstance(value, list | set | deque):
            return self._collection(value, path)
        for library, kind in scope.GENERATORS.items():
            if isinstance(value, kind) and (access := access_to(value)):
                return {"kind": "generator", "library": library, "state": self._generator_state(access, path)}
        if scope.is_open(type(value), self._packages) and hasattr(value, "__dict__"):
            attributes = {name: self._node(item, (*path, name)) for name, item in scope.attributes_of(value)}
            return {"kind": "object", "class": type(value).__qualname__, "attributes": attributes}
        if scope.is_stateless(value):
            return {"kind": "code"}
        self.left_out.append(f"the {type(value).__name__} in the optimizer's {self._text(path)}")
        return {"kind": "left_out", "what": self.left_out[-1]}

    def _generator_state(self, access: Access, path: _Path) -> Any:
        before = self.holds_weight_state
        state = self._node(access.get_state(), path)
        self.holds_weight_state = before
        return state

    def _collection(self, value: Any, path: _Path) -> _Node:
        kind = next(kind for kind in (tuple, frozenset, list, set, deque) if isinstance(value, kind))
        node = {"kind": kind.__name__, "items": self._items(value, path)}
        if kind is deque:
            node["maxlen"] = value.maxlen
        elif kind is tuple and type(value) is not tuple:
            node["class"] = type(value).__qualname__
        return node

    def _items(self, values: Iterable[Any], path: _Path) -> list[Any]:
        return [self._node(item, (*path, index)) for index, item in enumerate(values)]

    def _dict(self, value: Mapping[Any, Any], path: _Path) -> _Node:
        is_group = id(value) in self._groups or value is getattr(self._scope.optimizer, "defaults", None)
        skipped = scope.scheduled_keys(value) if is_group else ()
        pairs = [(key, item) for key, item in value.items() if key not in skipped]
        node: _Node = {"kind": "group" if is_group else "dict"}
        node["pairs"] = [[self._node(key, path), self._node(item, (*path, key))] for key, item in pairs]
        if is_group:
            node["index"] = self._groups.get(id(value))
        elif type(value) is not dict:
            factory = getattr(value, "default_factory", None)
            node |= {"class": type(value).__name__, "factory": getattr(factory, "__name__", None)}
        return node

    def _tensor(self, tensor: Tensor, path: _Path) -> _Node:
        """Saves each memory once, and each tensor as a view of it. So what is shared stays so, and strides are kept."""
        memory = _memory_of(tensor)
        self.holds_weight_state |= tensor.numel() > 1
        if memory not in self._memories or not tensor.numel():
            is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
            values = tensor if is_whole else scope.whole_memory(tensor, tensor.dtype)
            # A counter on the host stays there, whichever device the run goes on with.
            on_host = tensor.is_cpu and not (self._scope.place.type == "cpu" and tensor.dim())
            at = self._store(as_array(values), path, is_view=tensor.is_cpu)
            self._memories[memory] = {"at": at, "on_host": on_host}
        view = [_name(tensor.dtype), list(tensor.shape), list(tensor.stride()), tensor.storage_offset()]
        node = {"kind": "tensor", **self._memories[memory], "view": view}
        return node | ({"parameter": tensor.requires_grad} if type(tensor) is nn.Parameter else {})

    def _store(self, array: np.ndarray, path: _Path, *, is_view: bool) -> list[str]:
        """Files an array under the weight that it belongs to, and returns its two keys."""
        owner = next((self._names[id(key)] for key in path if id(key) in self._names), SHARED)
        table = self.entries.setdefault(owner, {})
        slot = self._text(tuple(key for key in path if id(key) not in self._names)).removeprefix("state.")
        if slot in table or slot == scope.STRUCTURE:
            slot += f"~{len(table)}"
        table[slot] = array.copy() if self._copy and is_view else array
        return [owner, slot]

    def _text(self, path: _Path) -> str:
        return ".".join(self._key_text(key) for key in path)

    def _key_text(self, key: Any) -> str:
        if type(key) is int and key in self._names:
            return self._names[key]
        return self._names.get(id(key)) or (str(key) if type(key) in scope.ATOMS else type(key).__name__)


def _memory_of(tensor: Tensor) -> object:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    return is_dense and not (tensor.is_conj() or tensor.is_neg()) and from_torch(tensor.dtype) is not None


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
