"""Records which code a forward runs, and from its bytecode the names that it may read or write.

Names are not tied to objects, and a branch that is not taken counts too. So this errs towards watching too much.
"""

import builtins
import contextlib
import copy
import dis
import gc
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any
from unittest import mock

from torch import Tensor

from ort_trainer._torch.compat import FORWARD_HOOK_TABLES
from ort_trainer._torch.watch.libraries import is_library, is_ours, is_pytorch

# What calling a module, or a decorated function, reads in the code of libraries.
_ALWAYS_READ = ("forward", "training", "__wrapped__", *FORWARD_HOOK_TABLES)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_STORES = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL")
# In code that uses one of these, any string may be the name of an attribute.
_LOOKUPS_BY_STRING = {"__dict__", "attrgetter", "methodcaller", "__getattribute__", "__getattr__"}

_plain_id = id

# Is called with what has just been recorded: attribute names, ids of code objects, and types that are read whole.
Listener = Callable[[list[Hashable]], None]


@dataclass
class UsedGlobals:
    namespace: dict[str, Any]
    read: set[str] = field(default_factory=set)
    called: set[str] = field(default_factory=set)


class Reads:
    """The names that a forward uses. They grow with each run that is recorded."""

    def __init__(self) -> None:
        self.attributes: set[str] = set(_ALWAYS_READ)
        self.assigned: set[str] = set()  # attributes and globals, by code other than PyTorch's
        self.globals: dict[int, UsedGlobals] = {}  # by the namespace's id
        self.imports: set[str] = set()
        self.environment: set[str] = set()
        self.code: dict[int, CodeType] = {}  # all that ran, by id
        self.scanned: set[int] = set()  # the ids of the code that is no library's
        self.read_whole: set[type] = set()  # the types of the objects whose `vars` were taken
        self.takes_id_of_tensor = False
        self.looks_up_modes = False  # whether some code may take a module's `training` out of its `vars`
        self._using_dict: set[int] = set()  # the ids of the code that mentions `__dict__`
        self._settled: set[int] = set()  # the ids of the code whose calls have nothing more to tell
        self._listeners: list[Listener] = []
        self._is_importing = False
        self._mentions_id = False

    def copy(self) -> "Reads":
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        twin.globals = {key: UsedGlobals(g.namespace, set(g.read), set(g.called)) for key, g in self.globals.items()}
        return twin

    def update(self, other: "Reads") -> None:
        """Adds what another run has read."""
        for name, theirs in vars(other).items():
            if isinstance(theirs, set | bool) or name == "code":
                setattr(self, name, getattr(self, name) | theirs)
        for key, used in other.globals.items():
            ours = self.globals.setdefault(key, UsedGlobals(used.namespace))
            ours.read |= used.read
            ours.called |= used.called

    @contextlib.contextmanager
    def recording(self, listener: Listener) -> Iterator[None]:
        """Records the code that runs inside. The listener gets a function's names before that function runs."""
        with contextlib.ExitStack() as stack:
            if not self._listeners:
                stack.enter_context(self._recording_computed_names())
                if gc.isenabled():  # a collection runs finalizers and callbacks, which are no part of the forward
                    stack.callback(gc.enable)
                    gc.disable()
                stack.callback(setattr, builtins, "id", builtins.id)
                if self._mentions_id:
                    self._record_ids()
                self._is_importing = False
                stack.callback(sys.settrace, sys.gettrace())
                sys.settrace(self._trace_call)
            self._listeners.append(listener)
            stack.callback(self._listeners.pop)
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Surrounds our own work inside a recording, which would make it several times slower."""
        with contextlib.ExitStack() as stack:
            if self._listeners:
                stack.callback(setattr, builtins, "id", builtins.id)
                vars(builtins)["id"] = _plain_id
                stack.callback(sys.settrace, sys.gettrace())
                sys.settrace(None)
            yield

    def _notify(self, news: list[Hashable]) -> None:
        for listener in self._listeners:
            listener(news)

    def _trace_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Sees each call, but no single lines. What an import runs is no part of the forward."""
        if _plain_id(frame.f_code) in self._settled or self._is_importing:
            return None
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            self._is_importing = True
            frame.f_trace_lines = False
            return self._trace_import
        if news := self._record_call(frame):
            self._notify(news)
        return None

    def _trace_import(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._is_importing = event != "return"
        return self._trace_import

    def _record_call(self, frame: FrameType) -> list[Hashable]:
        code_id = id(frame.f_code)
        news: list[Hashable] = []
        if code_id not in self.code:
            self.code[code_id] = frame.f_code
            news.append(code_id)
            if not is_library(frame.f_globals):
                news += self._scan(frame.f_code, frame.f_globals)
        if code_id not in self._using_dict:
            self._settled.add(code_id)
        elif "self" in frame.f_locals:
            news += self._record_whole(frame.f_locals["self"])
        return news

    def _scan(self, code: CodeType, namespace: dict[str, Any]) -> set[str]:
        """Records the names in the bytecode. Returns the attributes that are new."""
        self.scanned.add(id(code))
        used = self.globals.setdefault(id(namespace), UsedGlobals(namespace))
        attributes = {code.co_name}  # Python itself looks up `__call__` and its like
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname in _ATTRIBUTE_LOADS:
                attributes.add(name)
            elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                used.read.add(name)
                if "NULL" in instruction.argrepr:
                    used.called.add(name)
            elif instruction.opname == "IMPORT_NAME":
                self.imports |= {name, name.partition(".")[0], f"{namespace.get('__package__')}.{name}".rstrip(".")}
            elif instruction.opname in _STORES and not is_pytorch(namespace):
                self.assigned.add(name)
        names = set(code.co_names)
        strings = {constant for constant in code.co_consts if isinstance(constant, str)}
        if names & _LOOKUPS_BY_STRING:
            attributes.update(part for string in strings for part in string.split("."))
        if "__dict__" in names:
            self._using_dict.add(id(code))
        if "training" in strings and names & {"__dict__", "vars"}:
            self.looks_up_modes = True
        if names & {"environ", "getenv"}:
            self.environment.update(filter(str.isidentifier, strings))
        if "id" in names:
            self._record_ids()
        if "globals" in names:
            used.read.update(strings)
        attributes -= self.attributes
        self.attributes |= attributes
        return attributes

    def _record_whole(self, owner: Any) -> list[Hashable]:
        is_new = type(owner) not in self.read_whole
        self.read_whole.add(type(owner))
        return [type(owner)] if is_new else []

    def _record_ids(self) -> None:
        """Patches `id` until the recording ends. That slows all code down, so it waits until some mentions the name."""

        def recording_id(value: Any, /) -> int:
            if issubclass(type(value), Tensor) and not is_ours(sys._getframe(1).f_globals):
                self.takes_id_of_tensor = True
            return _plain_id(value)

        self._mentions_id = True
        vars(builtins)["id"] = recording_id

    def _recording_computed_names(self) -> contextlib.AbstractContextManager[Any]:
        """Patches `getattr`, `hasattr` and `vars`, since no bytecode holds the name in `getattr(self, f"w{i}")`."""
        plain_vars = builtins.vars

        def recording_name(function: Callable[..., Any]) -> Callable[..., Any]:
            def look_up(owner: Any, name: str, /, *default: Any) -> Any:
                if name not in self.attributes and _plain_id(sys._getframe(1).f_code) in self.scanned:
                    self.attributes.add(name)
                    self._notify([name])
                return function(owner, name, *default)

            return look_up

        def recording_vars(*owner: Any) -> Any:
            caller = sys._getframe(1)
            if owner and id(caller.f_code) in self.scanned:
                self._notify(self._record_whole(*owner))
            return plain_vars(*owner) if owner else caller.f_locals

        return mock.patch.multiple(
            builtins, getattr=recording_name(getattr), hasattr=recording_name(hasattr), vars=recording_vars
        )
