"""A module that passes for the one it wraps, and has another function run its calls."""

import inspect
import types
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from ort_trainer._base.errors import ConfigError
from ort_trainer._torch.capture.functional_model import is_running_a_model
from ort_trainer._torch.compat import COMPILED_MODULE, ModuleOverAnother, is_exporting, own_modules

# Takes the positional and the keyword arguments of a call.
Run = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_MADE_ANEW = ("_signed_forward", "_run_call")  # by a copy


class _Forward:
    """Gives each wrapper a `forward` with the signature of its module's, by which libraries choose what to pass."""

    def __get__(self, wrapper: "Wrapper | None", owner: type["Wrapper"]) -> Callable[..., Any]:
        return owner._call if wrapper is None else types.MethodType(wrapper._signed_forward, wrapper)


class Wrapper(ModuleOverAnother):
    """Its `forward`, and the hooks around that, are its own. Every other attribute is the module's."""

    forward = _Forward()
    _signed_forward: Callable[..., Any]
    _run_call: Run

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
            raise ConfigError(f"module must be a plain torch.nn.Module, not {type(module).__name__}.")
        super().__init__(module.module if isinstance(module, Wrapper) else module)

    def _start(self, run_for: Callable[[nn.Module], Run]) -> None:
        """Sets what a copy makes anew. `run_for` returns the function that runs the calls of a plain module."""
        plain = _plain(self.module)
        run = run_for(plain)
        if isinstance(self.module, nn.parallel.DistributedDataParallel):
            run = _through_data_parallel(self.module, run)
        vars(self).update(_signed_forward=_with_signature_of(plain.forward), _run_call=run)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and not is_exporting():
            return torch.compiler.disable(self._run_call)(args, kwargs)
        if is_exporting() or torch.jit.is_tracing() or is_running_a_model():
            return self.module(*args, **kwargs)  # into the graph that someone is recording
        return self._run_call(args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in _MADE_ANEW}

    def __getattr__(self, name: str) -> Any:
        if "module" not in vars(self) or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(name)
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "training" and (name in vars(self) or hasattr(type(self), name)):
            vars(self)[name] = value
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            del vars(self)[name]
        else:
            delattr(self.module, name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.module)})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.module!r})"

    @property
    def training(self) -> bool:  # type: ignore[override]
        return self.module.training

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


def _plain(module: nn.Module) -> nn.Module:
    """Looks inside the wrappers that only decide where and how a module runs."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel | Wrapper):
        return _plain(module.module)
    compiled = own_modules(module).get(COMPILED_MODULE)
    return module if compiled is None else _plain(compiled)


def _through_data_parallel(parallel: nn.parallel.DistributedDataParallel, run: Run) -> Run:
    """Has DistributedDataParallel do its work around each call, as if it had wrapped us."""
    original = parallel.module
    stand_in = Wrapper(original)
    stand_in._start(lambda _: run)

    def run_in_parallel(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            parallel.module = stand_in
            return parallel(*args, **kwargs)
        finally:
            parallel.module = original

    return run_in_parallel


def _with_signature_of(original: Callable[..., Any]) -> Callable[..., Any]:
    def forward(wrapper: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper._call(*args, **kwargs)

    signature = inspect.signature(original)
    first = inspect.Parameter("_" if "self" in signature.parameters else "self", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
    forward.__doc__ = original.__doc__
    return forward
