"""The tensors that a model and its loss function own, under their PyTorch names."""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ort_trainer._base.errors import UnsupportedModelError
from ort_trainer._torch.compat import (
    BACKWARD_HOOK_TABLES,
    EXTRA_STATE_KEY,
    GLOBAL_BACKWARD_HOOKS,
    MODULE_CALL,
    TENSOR_AND_MODULE_TABLES,
    own_buffers,
    own_modules,
    own_parameters,
    unsaved_buffer_names,
)
from ort_trainer._torch.watch.identity import ContentsWatch

_training = attrgetter("training")
_WATCHED = TENSOR_AND_MODULE_TABLES + BACKWARD_HOOK_TABLES


class ModuleState:
    """A snapshot: make a new one when `changed()`."""

    def __init__(self, model: nn.Module, loss_fn: Any) -> None:
        self.modules: dict[nn.Module, str] = {}
        self.tensors: dict[str, Tensor] = {}  # each tensor once, under its first name
        self.names: dict[int, str] = {}  # by id
        self.saved: dict[str, str] = {}  # the keys of model.state_dict(), each with its first name
        self.parameters: set[str] = set()
        self.extra_state: dict[str, nn.Module] = {}  # the modules that put more than tensors into state_dict()
        self._slots: list[tuple[dict[str, Any], str, str]] = []
        self._add_tree(model, "", saved=True)
        self._model, self._model_modules = model, list(self.modules)
        if isinstance(loss_fn, nn.Module):
            self._add_tree(loss_fn, self._free_prefix(loss_fn), saved=False)
        self._loss_modules = list(self.modules)[len(self._model_modules) :]
        tables = [getattr(module, name) for module in self.modules for name in _WATCHED]
        self._watch = ContentsWatch([*tables, *GLOBAL_BACKWARD_HOOKS])

    def changed(self) -> bool:
        return self._watch.changed()

    def structure(self) -> Hashable:
        """Equal for two inventories that differ only in which tensor lies under each name."""
        children = tuple((name, id(child)) for module in self.modules for name, child in own_modules(module).items())
        slots = tuple((id(owner), key, name) for owner, key, name in self._slots)
        return children, slots, tuple(self.backward_hooks())

    def modes(self) -> tuple[bool, ...]:
        return tuple(map(_training, self.modules))

    def loss_modes(self) -> tuple[bool, ...]:
        return tuple(map(_training, self._loss_modules))

    def is_wholly_in_eval(self) -> bool:
        return not any(map(_training, self._model_modules))

    def label(self, module: nn.Module) -> str:
        name = self.modules[module]
        return f"module {name!r} ({type(module).__name__})" if name else f"the forward of {type(module).__name__}"

    def running_module(self) -> str:
        """Names the innermost of our modules on the call stack."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code.co_name == MODULE_CALL and (module := frame.f_locals.get("self")) in self.modules:
                return self.label(module)
            frame = frame.f_back
        return "loss_fn"

    def backward_hooks(self) -> list[str]:
        """Says where there are some."""
        hooked = [module for module in self.modules if any(getattr(module, name) for name in BACKWARD_HOOK_TABLES)]
        return [*map(self.label, hooked), *["torch.nn.modules.module"] * any(GLOBAL_BACKWARD_HOOKS)]

    @contextlib.contextmanager
    def in_mode(self, training: bool, keep_eval_mode: bool = False) -> Iterator[None]:
        """Evaluation mode; or training mode, in which only a model that is wholly in eval() is switched.

        The loss function keeps its own mode.
        """
        if training and (keep_eval_mode or not self.is_wholly_in_eval()):
            yield
            return
        modes, own_mode = self.modes(), self._model.training
        try:
            self._model.train(training)
            yield
        finally:
            self._model.train(own_mode)
            for module, mode in zip(self.modules, modes, strict=True):
                module.training = mode

    @contextlib.contextmanager
    def replaced_by(self, stand_ins: Mapping[str, Tensor]) -> Iterator[Callable[[], dict[str, Tensor]]]:
        """Puts the stand-ins into the modules. Yields a function that reads what is in their places by then."""

        def read_back() -> dict[str, Any]:
            found = ((name, owner.get(key)) for owner, key, name in self._slots)
            return {**stand_ins, **{name: tensor for name, tensor in found if tensor is not stand_ins[name]}}

        try:
            for owner, key, name in self._slots:
                owner[key] = stand_ins[name]
            yield read_back
        finally:
            for owner, key, name in self._slots:
                owner[key] = self.tensors[name]

    def _free_prefix(self, loss_fn: nn.Module) -> str:
        """The model may have a child that is called loss_fn as well."""
        tensors = [*loss_fn.named_parameters(), *loss_fn.named_buffers()]
        own = [name for name, tensor in tensors if id(tensor) not in self.names]
        prefix = "loss_fn"
        while any(f"{prefix}.{name}" in self.saved or f"{prefix}.{name}" in self.tensors for name in own):
            prefix = f"_{prefix}"
        return prefix

    def _add_tree(self, root: nn.Module, prefix: str, *, saved: bool) -> None:
        for path, module in root.named_modules(prefix=prefix, remove_duplicate=False):
            self.modules.setdefault(module, path)
            if isinstance(module, torch.jit.ScriptModule):
                raise UnsupportedModelError(
                    f"{f'The module {path!r}' if path else 'The model'} was compiled by torch.jit, and so cannot be "
                    "exported. Use the Python module that it was made from."
                )
            if saved and type(module).get_extra_state is not nn.Module.get_extra_state:
                self.extra_state[f"{path}.{EXTRA_STATE_KEY}".lstrip(".")] = module
            for owner in (own_parameters(module), own_buffers(module)):
                for key, tensor in owner.items():
                    if tensor is None:
                        continue
                    full_name = f"{path}.{key}" if path else key
                    if nn.parameter.is_lazy(tensor):
                        raise UnsupportedModelError(
                            f"{full_name!r} has no shape yet. Call the model once before creating the trainer."
                        )
                    name = self.names.setdefault(id(tensor), full_name)
                    self.tensors[name] = tensor
                    self._slots.append((owner, key, name))
                    if owner is own_parameters(module):
                        self.parameters.add(name)
                    if saved and key not in unsaved_buffer_names(module):
                        self.saved[full_name] = name
