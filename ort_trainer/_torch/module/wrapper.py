"""A module that passes for the one it wraps, and has another function run its calls."""

import inspect
import types
from collections.abc import Callable
from typing import Any, Self

from torch import nn

from ort_trainer._torch.compat import ModuleOverAnother


class _Forward:
    """Gives each wrapper a `forward` with the signature of its module's, by which libraries choose what to pass."""

    def __get__(self, wrapper: "Wrapper | None", owner: type["Wrapper"]) -> Callable[..., Any]:
        return owner._call if wrapper is None else types.MethodType(wrapper._signed_forward, wrapper)


class Wrapper(ModuleOverAnother):
    """Its hooks and its `forward` are its own. Every other attribute is the module's, to read and to set."""

    forward = _Forward()

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._start()

    def _start(self) -> None:
        """Sets the attributes that a copy makes anew."""
        vars(self)["_signed_forward"] = _with_signature_of(self.module.forward)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_signed_forward"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ModuleOverAnother.__init__(self, state["module"])
        super().__setstate__(state)
        self._start()

    def __getattr__(self, name: str) -> Any:
        if "module" not in vars(self) or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(name)
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_own(name):
            vars(self)[name] = value
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            del vars(self)[name]
        else:
            delattr(self.module, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.module)})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.module!r})"

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self.module.apply(fn)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def _is_own(self, name: str) -> bool:
        return name in vars(self) or hasattr(type(self), name)


def _with_signature_of(original: Callable[..., Any]) -> Callable[..., Any]:
    def forward(wrapper: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper._call(*args, **kwargs)

    signature = inspect.signature(original)
    first = inspect.Parameter("_" if "self" in signature.parameters else "self", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
    forward.__doc__ = original.__doc__
    return forward
