"""The several outputs of a file, as steps return them and loss_fn gets them."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any


class Outputs(list):
    """A list whose items also answer to their names, as keys and as attributes."""

    _places: Mapping[str, int] = MappingProxyType({})

    def __init__(self, values: Iterable[Any] = (), places: Mapping[str, int] | None = None) -> None:
        super().__init__(values)
        self._places = places or {}

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self._places:
            raise KeyError(f"the model's outputs are {list(self._places)}, not {key!r}")
        return super().__getitem__(self._places[key] if isinstance(key, str) else key)

    def __getattr__(self, name: str) -> Any:
        if name not in self._places:
            raise AttributeError(f"the model has the outputs {list(self._places)}, and no {name!r}. Take one of them")
        return self[name]
