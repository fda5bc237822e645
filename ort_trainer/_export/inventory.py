"""The tensors that a model and its loss function own, under their PyTorch names."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from types import FrameType
from typing import Any

from torch import Tensor, nn

from ort_trainer._errors import UnsupportedModelError
from ort_trainer._watch import ContentsWatch

_training = attrgetter("training")
_WATCHED = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")


class Inventory:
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
        self._roots = [model]
        if isinstance(loss_fn, nn.Module):
            self._add_tree(loss_fn, "loss_fn", saved=False)
            self._roots.append(loss_fn)
        self._watch = ContentsWatch(
            getattr(module, name) for module in self.modules for name in _WATCHED + _BACKWARD_HOOKS
        )

    def changed(self) -> bool:
        return self._watch.changed()

    def modes(self) -> tuple[bool, ...]:
        return tuple(map(_training, self.modules))

    def label(self, module: nn.Module) -> str:
        name = self.modules[module]
        return f"module {name!r} ({type(module).__name__})" if name else f"the forward of {type(module).__name__}"

    def running_module(self) -> str:
        """Names the innermost of our modules on the call stack."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code.co_name == "_call_impl" and (module := frame.f_locals.get("self")) in self.modules:
                return self.label(module)
            frame = frame.f_back
        return "loss_fn"

    def modules_with_backward_hooks(self) -> list[nn.Module]:
        return [module for module in self.modules if any(getattr(module, name) for name in _BACKWARD_HOOKS)]

    @contextlib.contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        """Evaluation mode; or training mode, in which only a model that is wholly in eval() is switched."""
        modes = self.modes()
        switched = [
            (root, root.training)
            for root in self._roots
            if not training or not any(module.training for module in root.modules())
        ]
        try:
            for root, _ in switched:
                root.train(training)
            yield
        finally:
            for root, mode in switched:
                root.train(mode)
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

    def _add_tree(self, root: nn.Module, prefix: str, *, saved: bool) -> None:
        for path, module in root.named_modules(prefix=prefix, remove_duplicate=False):
            self.modules.setdefault(module, path)
            if saved and type(module).get_extra_state is not nn.Module.get_extra_state:
                self.extra_state[f"{path}._extra_state".lstrip(".")] = module
            for owner in (module._parameters, module._buffers):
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
                    if owner is module._parameters:
                        self.parameters.add(name)
                    if saved and key not in module._non_persistent_buffers_set:
                        self.saved[full_name] = name
