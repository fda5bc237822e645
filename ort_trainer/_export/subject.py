"""The user's model and loss as one function of explicit tensors. It is what gets rehearsed, traced and compared."""

import contextlib
import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ort_trainer import _nesting
from ort_trainer._errors import ConfigError
from ort_trainer._export.inventory import Inventory
from ort_trainer._model_desc import ModelDesc
from ort_trainer._nesting import Constant, Layout


@dataclass(frozen=True, eq=False)
class Call:
    """A batch without its tensors. Equal calls are one object."""

    layout: Layout  # of (args, kwargs), followed by the label if there is one
    names: tuple[str, ...]


@dataclass
class Result:
    outputs: list[Tensor]
    layout: Layout  # of what the step returns
    loss_index: int | None
    state: dict[str, Tensor]  # after the forward


@dataclass
class Subject:
    model: nn.Module
    loss_fn: Callable[[Any, Any], Tensor] | None
    desc: ModelDesc | None
    inventory: Inventory
    call: Call
    training: bool
    # The inventory's tensors, and those that the forward finds elsewhere, such as in a closure.
    state: dict[str, Tensor]
    trainable: frozenset[str]

    def may_write(self, name: str) -> bool:
        return name not in self.inventory.parameters and not self.state[name].requires_grad

    def stand_ins(self) -> dict[str, Tensor]:
        """The state's memory under new leaves, so that no `.grad` is set and no hook runs."""
        return {name: tensor.detach().requires_grad_(name in self.trainable) for name, tensor in self.state.items()}

    def run(self, state: Mapping[str, Tensor], inputs: Sequence[Tensor], *, backward: bool = False) -> Result:
        """Changes the values of neither argument: what the forward may write to is copied first."""
        state = {name: tensor.clone() if self.may_write(name) else tensor for name, tensor in state.items()}
        args, kwargs, *label = _nesting.join(self.call.layout, (tensor.clone() for tensor in inputs))
        substitutes = {id(tensor): state[name] for name, tensor in self.state.items()}
        with self.inventory.replaced_by(state) as read_back:
            with _Substitution(substitutes):
                returned = self.model(*args, **kwargs)
                loss = self._apply_loss_fn(returned, *label) if label else None
            result = self._collect(returned, loss, read_back())
            if backward and result.loss_index is not None and result.outputs[result.loss_index].requires_grad:
                # Activation checkpointing runs the modules again, on the stand-ins, and may write to them again.
                result.state = {name: t.clone() if self.may_write(name) else t for name, t in result.state.items()}
                result.outputs[result.loss_index].backward()
        return result

    def _apply_loss_fn(self, returned: Any, label: Any) -> Tensor:
        assert self.loss_fn is not None
        loss = self.loss_fn(returned, label)
        if not _is_loss(loss):
            raise ConfigError(f"loss_fn must return a floating tensor of one element, but returned {_describe(loss)}.")
        return loss

    def _collect(self, returned: Any, loss: Tensor | None, state: dict[str, Tensor]) -> Result:
        outputs: list[Any] = []
        layout = _nesting.split(returned, outputs, _sort_output)
        if loss is None and (self.desc is None or self.loss_fn is not None):
            index = self._find_loss(returned, outputs) if self.training else None
            return Result(outputs, layout, index, state)
        index = 0
        if loss is not None:
            outputs.insert(0, loss)
        if self.desc is not None:
            outputs, index = self.desc.select_outputs(returned, outputs), self.desc.loss_index
            if not _is_loss(outputs[index]):
                raise ConfigError(
                    f"The is_loss output of model_desc must be a scalar, not {_describe(outputs[index])}."
                )
        layout = None if len(outputs) == 1 else _nesting.Container(list, None, (None,) * len(outputs))
        return Result(outputs, layout, index, state)

    @staticmethod
    def _find_loss(returned: Any, outputs: list[Tensor]) -> int:
        named = returned.get("loss") if isinstance(returned, Mapping) else getattr(returned, "loss", None)
        if named is not None and not _is_loss(named):
            raise ConfigError(f"The model's 'loss' must be a floating tensor of one element, not {_describe(named)}.")
        candidates = [index for index, output in enumerate(outputs) if _is_loss(output, any_rank=False)]
        if named is not None:
            candidates = [index for index, output in enumerate(outputs) if output is named]
        elif len(outputs) == 1 and _is_loss(outputs[0]):
            candidates = [0]
        if not candidates:
            raise ConfigError(
                f"The model returned no loss, only: {', '.join(map(_describe, outputs)) or 'no tensor'}. "
                "Pass loss_fn, or give the model its labels and have it return a floating scalar."
            )
        return candidates[0]


@contextlib.contextmanager
def plain_autograd() -> Iterator[None]:
    """Undoes the caller's no_grad, inference_mode and autocast."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        yield


class _Substitution(TorchFunctionMode):
    """Catches state that the forward reaches past the modules, as through a list of parameters or a closure."""

    def __init__(self, substitutes: dict[int, Tensor]) -> None:
        super().__init__()
        self._substitutes = substitutes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda tensor: self._substitutes.get(id(tensor), tensor), (args, kwargs))
        return function(*args, **(kwargs or {}))


def _is_loss(value: Any, *, any_rank: bool = True) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    # Looking at sizes guards them, so that is done only to a value that has to be the loss.
    return all(size == 1 for size in value.shape) if any_rank else value.dim() == 0


def _describe(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def _sort_output(value: Any) -> Constant | None:
    if isinstance(value, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
        return None
    # Anything but plain data, such as a cache object, comes back as None.
    is_plain = isinstance(value, bool | int | float | str | bytes | enum.Enum)
    return Constant(type(value), value) if is_plain else Constant(type(None), None)
