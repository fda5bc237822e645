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

from ort_trainer._torch.compat import FORWARD_HOOK_TABLES
from ort_trainer._torch.watch.libraries import is_library, is_pytorch

# What calling a module, or a decorated function, reads in code that is not recorded.
_ALWAYS_READ = ("forward", "training", "__wrapped__", *FORWARD_HOOK_TABLES)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_STORES = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL")
_NAMES_AS_TEXT = {"__dict__", "attrgetter", "methodcaller", "__getattribute__", "__getattr__"}

# Hears of each new attribute name, id of a code object, and type that is read whole.
Listener = Callable[[list[Hashable]], None]


@dataclass
class Globals:
    namespace: dict[str, Any]
    read: set[str] = field(default_factory=set)
    called: set[str] = field(default_factory=set)


class Reads:
    def __init__(self) -> None:
        self.attributes: set[str] = set(_ALWAYS_READ)
        self.assigned: set[str] = set()  # attributes and globals, by code other than PyTorch's
        self.assigns_any_name = False  # such code calls setattr
        self.globals: dict[int, Globals] = {}  # by the namespace's id
        self.imports: set[str] = set()
        self.environment: set[str] = set()
        self.code: dict[int, CodeType] = {}  # all that ran, by id
        self.whole: set[type] = set()  # of the objects whose `vars` were taken
        self.recorded: set[int] = set()  # the ids of the code that is no library's
        self._reading_own_dict: set[int] = set()
        self._listeners: list[Listener] = []

    def copy(self) -> "Reads":
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        twin.globals = {key: Globals(g.namespace, set(g.read), set(g.called)) for key, g in self.globals.items()}
        return twin

    @contextlib.contextmanager
    def recording(self, listener: Listener) -> Iterator[None]:
        """The listener hears of a function's names before that function runs."""
        with contextlib.ExitStack() as stack:
            if not self._listeners:
                stack.enter_context(self._computed_names(self._tell))
                if gc.isenabled():  # a collection runs finalizers and callbacks, which are no part of the forward
                    stack.callback(gc.enable)
                    gc.disable()
                stack.callback(sys.settrace, sys.gettrace())
                sys.settrace(_Tracer(self, self._tell).on_call)
            self._listeners.append(listener)
            stack.callback(self._listeners.pop)
            yield

    def _tell(self, news: list[Hashable]) -> None:
        for listener in self._listeners:
            listener(news)

    def note_call(self, frame: FrameType) -> list[Hashable]:
        """Returns what is new."""
        key, news = id(frame.f_code), list[Hashable]()
        if key not in self.code:
            self.code[key] = frame.f_code
            news = [key] if is_library(frame.f_globals) else [key, *self._read_bytecode(frame)]
        if key in self._reading_own_dict and "self" in frame.f_locals:
            news += self._note_whole(frame.f_locals["self"])
        return news

    def _read_bytecode(self, frame: FrameType) -> set[str]:
        code, namespace = frame.f_code, frame.f_globals
        self.recorded.add(id(code))
        used = self.globals.setdefault(id(namespace), Globals(namespace))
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
        names, texts = set(code.co_names), {text for text in code.co_consts if isinstance(text, str)}
        self.assigns_any_name |= "setattr" in names and not is_pytorch(namespace)
        if names & _NAMES_AS_TEXT:
            attributes.update(part for text in texts for part in text.split("."))
        if "__dict__" in names:
            self._reading_own_dict.add(id(code))
        if names & {"environ", "getenv"}:
            self.environment.update(filter(str.isidentifier, texts))
        if "globals" in names:
            used.read.update(texts)
        attributes -= self.attributes
        self.attributes |= attributes
        return attributes

    def _note_whole(self, owner: Any) -> list[Hashable]:
        is_new = type(owner) not in self.whole
        self.whole.add(type(owner))
        return [type(owner)] if is_new else []

    @contextlib.contextmanager
    def _computed_names(self, listener: Listener) -> Iterator[None]:
        """The name in `getattr(self, f"scale_{index}")` stands nowhere in the bytecode."""
        plain_vars = builtins.vars

        def noting_name(function: Callable[..., Any]) -> Callable[..., Any]:
            def look_up(owner: Any, name: str, /, *default: Any) -> Any:
                if id(sys._getframe(1).f_code) in self.recorded and name not in self.attributes:
                    self.attributes.add(name)
                    listener([name])
                return function(owner, name, *default)

            return look_up

        def noting_whole(*owner: Any) -> Any:
            caller = sys._getframe(1)
            if owner and id(caller.f_code) in self.recorded:
                listener(self._note_whole(*owner))
            return plain_vars(*owner) if owner else caller.f_locals

        with mock.patch.multiple(
            builtins, getattr=noting_name(getattr), hasattr=noting_name(hasattr), vars=noting_whole
        ):
            yield


class _Tracer:
    """Sees calls only, never single lines. What an import runs is no part of the forward."""

    def __init__(self, reads: Reads, listener: Listener) -> None:
        self._reads, self._listener = reads, listener
        self._is_importing = False

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._is_importing:
            return None
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            self._is_importing, frame.f_trace_lines = True, False
            return self._during_import
        if news := self._reads.note_call(frame):
            self._listener(news)
        return None

    def _during_import(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._is_importing = event != "return"
        return self._during_import
