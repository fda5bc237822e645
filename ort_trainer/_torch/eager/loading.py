"""Puts a saved state back into an optimizer. Containers and objects that it has already are filled in place."""

import collections
import enum
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ort_trainer._base.errors import CheckpointError, OtherOptimizerError
from ort_trainer._engine.restoring import check_names
from ort_trainer._engine.snapshot import SHARED
from ort_trainer._torch.eager import scope
from ort_trainer._torch.eager.scope import Scope
from ort_trainer._torch.generator_access import access_to
from ort_trainer._torch.tensors import as_array
from ort_trainer.checkpoint._load import to_torch
from ort_trainer.checkpoint._stored import in_memory

_Node = Mapping[str, Any]

_ABSENT: Any = object()
_COLLECTIONS: dict[str, Any] = {"list": list, "set": set, "deque": collections.deque}
_DICTS: dict[str, Any] = {"OrderedDict": collections.OrderedDict, "Counter": collections.Counter}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (dict, list, set, int, float)}


class Loader:
    """Each `_load_` method takes a node and what the optimizer now has in its place, and returns what it will have."""

    def __init__(
        self, within: Scope, entries: Mapping[str, Any], advice: str = "Pass restore_optimizer=False to load the rest."
    ) -> None:
        if scope.STRUCTURE not in entries.get(SHARED, {}):
            raise OtherOptimizerError("The state is that of another optimizer with the same name.", advice=advice)
        self._scope = within
        self._entries = entries
        self._advice = advice
        self._packages = within.packages()
        self._members = entries[SHARED][scope.MEMBERS]
        self._saved_names = {name for names in self._members for name in names}
        self._held = {name: within.tensors[name] for names in within.members for name in names}
        self._actions: list[Callable[[], object]] = []
        self._loaded: dict[int, Any] = {}  # by the id of its node
        self._taken: set[int] = set()  # the live objects that have been chosen to be filled
        self._memories: dict[tuple[str, ...], Tensor] = {}

    def check_members(self, strict: bool) -> None:
        if (theirs := len(self._members)) != (ours := len(self._scope.members)):
            raise self._misfit(f"it has {theirs} parameter groups, not {ours}")
        if strict:
            missing = [name for name in self._held if name not in self._saved_names]
            check_names("optimizer states", missing, sorted(self._saved_names.difference(self._held)))

    def prepare(self) -> Callable[[], None]:
        """Reads everything, and returns the function that changes the optimizer."""
        try:
            self._load(self._entries[SHARED][scope.STRUCTURE], self._scope.optimizer)
        except CheckpointError:
            raise
        except (RuntimeError, ValueError) as error:
            raise self._misfit(repr(error)) from error

        def load() -> None:
            for action in self._actions:
                action()

        return load

    def _load(self, node: Any, live: Any) -> Any:
        if not isinstance(node, Mapping):
            return node
        kind = node["kind"]
        value = getattr(self, f"_load_{'collection' if kind in _COLLECTIONS else kind}")(node, live)
        return self._noted(node, value)

    def _noted(self, node: _Node, value: Any) -> Any:
        """Containers note themselves before their contents, which may lead back to them."""
        if "id" in node:
            self._loaded[node["id"]] = value
        return value

    def _takes(self, live: Any, kind: Any) -> bool:
        """Tells whether a live object can be filled. One that is in two places serves only the first."""
        fits = isinstance(live, kind) and id(live) not in self._taken
        self._taken.add(id(live))
        return fits

    def _load_same(self, node: _Node, live: Any) -> Any:
        return self._loaded[node["id"]]

    def _load_code(self, node: _Node, live: Any) -> Any:
        if live is _ABSENT:
            raise self._misfit("it held a function or a module in a place where this one has none")
        return live

    def _load_left_out(self, node: _Node, live: Any) -> Any:
        if live is _ABSENT or live is None:
            raise self._misfit(f"it lacks {node['what']}, which could not be saved")
        return live

    def _load_weight(self, node: _Node, live: Any) -> Tensor:
        return self._weight(node["name"])

    def _load_weight_id(self, node: _Node, live: Any) -> int:
        return id(self._weight(node["name"]))

    def _load_dtype(self, node: _Node, live: Any) -> torch.dtype:
        return _dtype(node["name"])

    def _load_device(self, node: _Node, live: Any) -> torch.device:
        return live if isinstance(live, torch.device) else self._scope.place

    def _load_enum(self, node: _Node, live: Any) -> Any:
        return self._class(node, live, enum.Enum)[node["name"]]

    def _load_array(self, node: _Node, live: Any) -> np.ndarray:
        return np.array(self._read(node))

    def _load_tensor(self, node: _Node, live: Any) -> Tensor:
        if "weight" in node:
            memory = self._weight(node["weight"])
        elif (memory := self._memories.get(tuple(node["at"]))) is None:  # type: ignore[assignment]
            values = to_torch(np.require(self._read(node), requirements=["C", "W"]))
            memory = values.to("cpu" if node["on_host"] else self._scope.place, copy=True)
            self._memories[tuple(node["at"])] = memory
        dtype, shape, strides, offset = node["view"]
        tensor = scope.whole_memory(memory, _dtype(dtype)).as_strided(shape, strides, offset).detach()
        return nn.Parameter(tensor, node["parameter"]) if "parameter" in node else tensor

    def _load_generator(self, node: _Node, live: Any) -> Any:
        kind = scope.GENERATORS[node["library"]]
        generator = live
        if not self._takes(live, kind):
            generator = np.random.default_rng() if kind is np.random.Generator else kind()
        access = access_to(generator)
        assert access is not None
        state = self._load(node["state"], _ABSENT)
        self._actions.append(functools.partial(access.set_state, state))
        return generator

    def _load_tuple(self, node: _Node, live: Any) -> Any:
        items = self._items(node, live)
        if node.get("class") == "Size":
            return torch.Size(items)
        return tuple.__new__(self._class(node, live, tuple) if "class" in node else tuple, items)

    def _load_frozenset(self, node: _Node, live: Any) -> frozenset[Any]:
        return frozenset(self._items(node, live))

    def _load_collection(self, node: _Node, live: Any) -> Any:
        kind = _COLLECTIONS[node["kind"]]
        target = live
        if not self._takes(live, kind):
            target = kind(maxlen=node["maxlen"]) if "maxlen" in node else kind()
        self._noted(node, target)
        self._refill(target, self._items(node, live), is_live=target is live)
        return target

    def _load_groups(self, node: _Node, live: Any) -> Any:
        groups = [self._load(item, _ABSENT) for item in node["items"]]
        return live if self._takes(live, list) else groups

    def _load_group(self, node: _Node, live: Any) -> Any:
        optimizer = self._scope.optimizer
        group = optimizer.defaults if node["index"] is None else optimizer.param_groups[node["index"]]
        self._noted(node, group)
        scheduled = scope.scheduled_keys(group)
        contents = {key: value for key, value in self._pairs(node, group).items() if key not in scheduled}
        # A setting that only a later release of the optimizer has stays. What its steps have added goes.
        lasting = scheduled.union(getattr(optimizer, "defaults", ()))
        self._actions.append(functools.partial(_update, group, contents, group.keys() - lasting))
        return group

    def _load_dict(self, node: _Node, live: Any) -> Any:
        target = live if self._takes(live, dict) else _new_dict(node)
        self._noted(node, target)
        contents = self._pairs(node, live if isinstance(live, dict) else {})
        unsaved = (weight for name, weight in self._held.items() if name not in self._saved_names)
        contents |= {weight: target[weight] for weight in unsaved if weight in target}
        self._refill(target, contents, is_live=target is live)
        return target

    def _load_object(self, node: _Node, live: Any) -> Any:
        is_root = live is self._scope.optimizer and not self._loaded
        is_same_class = type(live).__qualname__ == node["class"]
        if isinstance(live, torch.optim.Optimizer) and not (is_same_class or is_root):
            problem = f"The state is that of {node['class']}, but the optimizer wraps {type(live).__name__}."
            raise OtherOptimizerError(problem, advice=self._advice)
        target = live
        if not ((is_same_class or is_root) and self._takes(live, object)):
            target = _new_object(self._class(node, live, object))
        self._noted(node, target)
        table = vars(target)
        contents = {name: self._load(item, table.get(name, _ABSENT)) for name, item in node["attributes"].items()}
        added = {name for name, _ in scope.attributes_of(target)} - self._scope.first_attributes if is_root else ()
        self._change(functools.partial(_update, table, contents, added), is_live=target is live)
        return target

    def _items(self, node: _Node, live: Any) -> list[Any]:
        now = list(live) if isinstance(live, list | tuple | collections.deque) else []
        return [
            self._load(item, now[index] if index < len(now) else _ABSENT) for index, item in enumerate(node["items"])
        ]

    def _pairs(self, node: _Node, live: Mapping[Any, Any]) -> dict[Any, Any]:
        contents = {}
        for key_node, item in node["pairs"]:
            is_weight = isinstance(key_node, Mapping) and key_node["kind"] in ("weight", "weight_id")
            if not is_weight or key_node["name"] in self._scope.tensors:  # only a strict load minds the others
                key = self._load(key_node, _ABSENT)
                contents[key] = self._load(item, live.get(key, _ABSENT))
        return contents

    def _refill(self, target: Any, contents: Any, *, is_live: bool) -> None:
        def refill() -> None:
            target.clear()
            if isinstance(target, dict):
                for key, value in contents.items():
                    target[key] = value
            else:
                (target.update if isinstance(target, set) else target.extend)(contents)

        self._change(refill, is_live=is_live)

    def _change(self, action: Callable[[], None], *, is_live: bool) -> None:
        if is_live:
            self._actions.append(action)
        else:
            action()

    def _class(self, node: _Node, live: Any, base: type) -> Any:
        """Finds a class among those that the optimizer's own packages have defined. Nothing is imported."""
        if type(live).__qualname__ == node["class"]:
            return type(live)
        for kind in self._classes.get(node["class"], ()):
            if issubclass(kind, base) and (base is not object or scope.is_open(kind, self._packages)):
                return kind
        raise self._misfit(f"it holds a {node['class']}, which the optimizer's package does not define")

    @functools.cached_property
    def _classes(self) -> dict[str, list[type]]:
        """By name, the latest first."""
        kinds: dict[int, type] = {}
        pending: list[type] = [object]
        while pending:
            subclasses: list[type] = type.__subclasses__(pending.pop())
            pending += [kinds.setdefault(id(kind), kind) for kind in subclasses if id(kind) not in kinds]
        found: dict[str, list[type]] = {}
        for kind in reversed(kinds.values()):
            if kind.__qualname__ == "SimpleNamespace" or scope.package_of(kind) in self._packages:
                found.setdefault(kind.__qualname__, []).append(kind)
        return found

    def _weight(self, name: str) -> Tensor:
        if name not in self._scope.tensors:
            raise self._misfit(f"it refers to {name!r}, which this trainer lacks")
        return self._scope.tensors[name]

    def _read(self, node: _Node) -> np.ndarray:
        owner, slot = node["at"]
        return in_memory(as_array(self._entries[owner][slot]))

    def _misfit(self, cause: str) -> CheckpointError:
        return CheckpointError(f"The optimizer's saved state does not fit this one: {cause}.", advice=self._advice)


def _update(table: dict[Any, Any], contents: Mapping[Any, Any], dropped: Iterable[Any]) -> None:
    for key in dropped:
        table.pop(key, None)
    table.update(contents)


def _new_dict(node: _Node) -> Any:
    if node.get("class") == "defaultdict":
        return collections.defaultdict(_FACTORIES.get(node["factory"]))
    return _DICTS.get(node.get("class", ""), dict)()


def _new_object(kind: Any) -> Any:
    """Runs no constructor."""
    value = kind.__new__(kind)
    if isinstance(value, torch.optim.Optimizer):
        torch.optim.Optimizer.__setstate__(value, {"defaults": {}})  # which adds the tables of its hooks
    return value


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is no type of tensor")
    return dtype
