"""Records where a forward reads the `training` flag of a module, to tell which modules' modes matter."""

import contextlib
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any
from unittest import mock

from torch import nn

from ort_trainer._torch.watch.mode_expressions import ModeRead, Sources, is_indifferent
from ort_trainer._torch.watch.places import Place, Variable
from ort_trainer._torch.watch.reads import Reads

_SIMPLE = (bool, int, float, type(None))


class ModeReads:
    def __init__(self) -> None:
        self._reads: dict[tuple[int, int, int], ModeRead] = {}  # by module, code and instruction

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        flag = property(self._read, _write, lambda module: vars(module).pop("training"))
        with mock.patch.object(nn.Module, "training", flag, create=True):
            yield

    def may_matter(self, modules: Iterable[nn.Module], own: Collection[nn.Module], reads: Reads, settled: bool) -> bool:
        """Tells whether the forward could do anything else with these of its `own` modules in their other mode.

        `settled` says that every attribute which the forward names is watched, and is as it was in the recorded runs.
        """
        ids = set(map(id, modules))
        if not ids:
            return False
        kinds = {type(module) for module in own if id(module) in ids}
        if reads.looks_up_modes or any(kind in reads.read_whole or hasattr(kind, "training") for kind in kinds):
            return True  # they could have been read unseen
        sources = Sources()
        # Any other module may be a copy that the forward has made of one of these.
        relevant = (read for read in self._reads.values() if id(read.module) in ids or read.module not in own)
        return not all(settled and is_indifferent(read, reads, sources) for read in relevant)

    def _read(self, module: nn.Module) -> Any:
        frame = sys._getframe(1)
        simple = {name: value for name, value in frame.f_locals.items() if type(value) in _SIMPLE}
        key = id(module), id(frame.f_code), frame.f_lasti
        read = self._reads.setdefault(key, ModeRead(module, frame.f_code, frame.f_lasti, frame.f_globals, simple))
        before = read.variables.items()
        read.variables = {name: v for name, v in before if name in simple and _are_same(v, simple[name])}
        try:
            return vars(module)["training"]
        except KeyError:
            raise AttributeError("training") from None


def are_modes(places: Iterable[Place], modules: Collection[nn.Module]) -> bool:
    """Tells whether all these places are the flags of these modules."""
    namespaces = {id(vars(module)) for module in modules}
    return all(isinstance(p, Variable) and p.key == "training" and id(p.holder) in namespaces for p in places)


def _write(module: nn.Module, value: Any) -> None:
    vars(module)["training"] = value


def _are_same(a: Any, b: Any) -> bool:
    return type(a) is type(b) and a == b
