"""Python-side state that a forward may change: module attributes and random generators."""

import random
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import nn

_CONTAINERS = (list, dict, set, deque)


class AttributeSnapshot:
    """Remembers the modules' attributes, and the contents of those that are containers."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._attributes = {module: dict(vars(module)) for module in modules}
        self._contents = [
            (value, value.copy())
            for attributes in self._attributes.values()
            for value in attributes.values()
            if isinstance(value, _CONTAINERS)
        ]
        self._summaries = self._summarize()

    def replaced(self) -> bool:
        """Whether any attribute or item is now another object."""
        pairs = [(vars(module), attributes) for module, attributes in self._attributes.items()] + self._contents
        return any(_identities(now) != _identities(before) for now, before in pairs) or bool(self.moved_on())

    def moved_on(self) -> list[tuple[nn.Module, str]]:
        """The attributes whose numbers, lengths or generator states differ."""
        return [key for key, summary in self._summarize().items() if summary != self._summaries.get(key)]

    def restore(self) -> None:
        pairs = [(vars(module), attributes) for module, attributes in self._attributes.items()] + self._contents
        for container, before in pairs:
            if _identities(container) != _identities(before):
                container.clear()
                (container.extend if isinstance(container, list | deque) else container.update)(before)

    def _summarize(self) -> dict[tuple[nn.Module, str], Any]:
        return {(module, key): _summary(value) for module in self._attributes for key, value in vars(module).items()}


def _identities(container: Any) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))


def _summary(value: Any, *, nested: bool = False) -> Any:
    if isinstance(value, bool | int | float | str | np.generic):
        return repr(value)  # equal for NaN too
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return repr(value.get_state()[2:]), value.get_state()[1].tobytes()  # type: ignore[index]
    if isinstance(value, _CONTAINERS) and not nested:
        return [_summary(item, nested=True) for item in (value.values() if isinstance(value, dict) else value)]
    return None


class GlobalGenerators:
    """The states of Python's and NumPy's own generators."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def drawn_from(self) -> list[str]:
        numpy_moved = any(not np.array_equal(a, b) for a, b in zip(self._numpy, np.random.get_state(), strict=True))
        moved = {"Python's random module": random.getstate() != self._python, "numpy.random": numpy_moved}
        return [name for name, has_moved in moved.items() if has_moved]

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
