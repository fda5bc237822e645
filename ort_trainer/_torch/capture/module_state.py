"""The tensors that a model and its loss function own, under their PyTorch names."""

import contextlib
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ort_trainer._base.errors import UnsupportedModelError
from ort_trainer._base.profile import ROOT, Module
from ort_trainer._runtime.tripwire import Tripwire
from ort_trainer._torch import compat

_training = attrgetter("training")
_TABLES = compat.TENSOR_AND_MODULE_TABLES + compat.BACKWARD_HOOK_TABLES


def modes_of(modules: Iterable[nn.Module]) -> tuple[bool, ...]:
    return tuple(map(_training, modules))


class ModuleState:
    """Lists the modules, parameters and buffers as they are at one moment. Make a new one when `changed()`."""

    def __init__(self, model: nn.Module, loss_fn: Any, taken: Collection[str] = ()) -> None:
        """The tensors of loss_fn avoid the `taken` names, such as those of an ONNX file's tensors."""
        self.modules: dict[nn.Module, str] = {}
        self.tensors: dict[str, Tensor] = {}  # each tensor once, under its first name
        self.names: dict[int, str] = {}  # by id
        self.saved: dict[str, str] = {}  # the keys of model.state_dict(), each with its first name
        self.parameters: set[str] = set()
        self.extra_state: dict[str, nn.Module] = {}  # the modules that put more than tensors into state_dict()
        self._slots: list[tuple[dict[str, Any], str, str]] = []  # a module's table, a key in it, and the name
        self._add_tree(model, "", saved=True)
        self._model = model
        self._model_modules = list(self.modules)
        if isinstance(loss_fn, nn.Module):
            self._add_tree(loss_fn, self._free_prefix(loss_fn, {*taken, *self.saved, *self.tensors}), saved=False)
        self._loss_modules = list(self.modules)[len(self._model_modules) :]
        tables = [getattr(module, name) for module in self.modules for name in _TABLES]
        self.tripwire = Tripwire()
        self.tripwire.hold_contents([*tables, *compat.GLOBAL_BACKWARD_HOOKS])

    def changed(self) -> bool:
        return not self.tripwire.is_intact()

    def mode_tripwire(self) -> Tripwire:
        """Returns one for the modes as they are now."""
        tripwire = Tripwire()
        tripwire.hold_results(_training, self.modules)
        return tripwire

    def structure(self) -> Hashable:
        """Returns a key that is equal for two of these which differ only in the tensor under each name."""
        tables = map(compat.own_modules, self.modules)
        children = tuple((name, id(child)) for table in tables for name, child in table.items())
        slots = tuple((id(table), key, name) for table, key, name in self._slots)
        return children, slots, tuple(self.backward_hooks())

    def modes(self) -> tuple[bool, ...]:
        return modes_of(self.modules)

    def loss_modes(self) -> tuple[bool, ...]:
        return modes_of(self._loss_modules)

    def is_wholly_in_eval(self) -> bool:
        return not any(map(_training, self._model_modules))

    def is_switched(self, training: bool, keep_eval_mode: bool) -> bool:
        """Tells whether a run sets the model's mode. For training, only a model that is wholly in eval() is set."""
        return not training or (not keep_eval_mode and self.is_wholly_in_eval())

    def label(self, module: nn.Module | None) -> str:
        """Names a module for a message. None is for code outside all modules, which is a plain function's loss_fn."""
        if module is None:
            return "loss_fn"
        name = self.modules[module]
        return f"module {name!r} ({type(module).__name__})" if name else f"the forward of {type(module).__name__}"

    def by_label(self) -> dict[str, Module]:
        """Describes each module under its `label`."""
        paths = self.modules.items()
        return {self.label(module): Module(path or ROOT, type(module).__name__) for module, path in paths}

    def is_in_loss_fn(self, module: nn.Module | None) -> bool:
        """Tells whether the module's code is a loss function: the trainer's, or one that the model calls `loss_fn`."""
        return module is None or self.modules[module].startswith("loss_fn")

    def running_module(self) -> nn.Module | None:
        """Returns the innermost of these modules on the call stack."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame.f_code.co_name == compat.MODULE_CALL and (module := frame.f_locals.get("self")) in self.modules:
                return module
            frame = frame.f_back
        return None

    def running_label(self) -> str:
        return self.label(self.running_module())

    def backward_hooks(self) -> list[str]:
        """Names the modules that have backward hooks."""
        hooked = [m for m in self.modules if any(getattr(m, name) for name in compat.BACKWARD_HOOK_TABLES)]
        labels = list(map(self.label, hooked))
        return [*labels, "torch.nn.modules.module"] if any(compat.GLOBAL_BACKWARD_HOOKS) else labels

    @contextlib.contextmanager
    def in_mode(self, training: bool, keep_eval_mode: bool = False) -> Iterator[None]:
        """Sets the model's mode for a run, if it `is_switched`. The loss function keeps its own mode."""
        if not self.is_switched(training, keep_eval_mode):
            yield
            return
        modes = self.modes()
        own_mode = self._model.training
        try:
            self._model.train(training)
            yield
        finally:
            self._model.train(own_mode)
            for module, mode in zip(self.modules, modes, strict=True):
                module.training = mode

    @contextlib.contextmanager
    def replaced_by(self, substitutes: Mapping[str, Tensor]) -> Iterator[Callable[[], dict[str, Tensor]]]:
        """Puts the substitutes into the modules. Yields a function that reads what the modules hold by then."""

        def read_back() -> dict[str, Any]:
            found = ((name, table.get(key)) for table, key, name in self._slots)
            return {**substitutes, **{name: tensor for name, tensor in found if tensor is not substitutes[name]}}

        try:
            for table, key, name in self._slots:
                table[key] = substitutes[name]
            yield read_back
        finally:
            for table, key, name in self._slots:
                table[key] = self.tensors[name]

    def _free_prefix(self, loss_fn: nn.Module, taken: set[str]) -> str:
        """Returns a prefix for the tensors of loss_fn, since the model may have a child of that name too."""
        tensors = [*loss_fn.named_parameters(), *loss_fn.named_buffers()]
        own = [name for name, tensor in tensors if id(tensor) not in self.names]
        prefix = "loss_fn"
        while any(f"{prefix}.{name}" in taken for name in own):
            prefix = f"_{prefix}"
        return prefix

    def _add_tree(self, root: nn.Module, prefix: str, *, saved: bool) -> None:
        for path, module in root.named_modules(prefix=prefix, remove_duplicate=False):
            self.modules.setdefault(module, path)
            if isinstance(module, compat.ModuleOverAnother):  # an ORTModule, which is captured as its original
                module = module.module
                self.modules.setdefault(module, path)
            if isinstance(module, torch.jit.ScriptModule):
                what = f"The module {path!r}" if path else "The model"
                raise UnsupportedModelError(
                    f"{what} was compiled by torch.jit, and so cannot be exported. "
                    "Use the Python module that it was made from."
                )
            if saved and type(module).get_extra_state is not nn.Module.get_extra_state:
                self.extra_state[f"{path}.{compat.EXTRA_STATE_KEY}".lstrip(".")] = module
            for table in (compat.own_parameters(module), compat.own_buffers(module)):
                for key, tensor in table.items():
                    if tensor is None:
                        continue
                    full_name = f"{path}.{key}" if path else key
                    if nn.parameter.is_lazy(tensor):
                        raise UnsupportedModelError(
                            f"{full_name!r} has no shape yet. Call the model once in PyTorch first."
                        )
                    name = self.names.setdefault(id(tensor), full_name)
                    self.tensors[name] = tensor
                    self._slots.append((table, key, name))
                    if table is compat.own_parameters(module):
                        self.parameters.add(name)
                    if saved and key not in compat.unsaved_buffer_names(module):
                        self.saved[full_name] = name
