"""From the arguments of a step to the inputs of an ONNX file, in its order and its types, and the label."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ort_trainer._base import nesting
from ort_trainer._base.errors import InputError
from ort_trainer._base.model_desc import ModelDesc
from ort_trainer._base.nesting import Container, Layout
from ort_trainer._base.validation import suggestion
from ort_trainer._onnx.file import FileModule, batch_inputs
from ort_trainer._onnx.interface import Interface
from ort_trainer._onnx.labels import check_binary
from ort_trainer._onnx.named_losses import is_binary, is_named
from ort_trainer._torch.capture.eager_run import describe
from ort_trainer._torch.capture.functional_model import Call
from ort_trainer._torch.tensors import bindable, is_bindable, sort_input


class FileBatchReader:
    def __init__(self, module: FileModule, loss_fn: Any, desc: ModelDesc | None, device: str) -> None:
        interface = Interface(module.model, loss_fn, desc)
        self._inputs, self._label, self._device = interface.inputs, interface.label, device
        self._order = interface.order + ([] if interface.label is None else [interface.label])
        declared = [value.dtype for value in batch_inputs(module.model.graph)]
        self._dtypes = [None if dtype is None else getattr(torch, dtype.numpy().name, None) for dtype in declared]
        self._has_named_loss = is_named(loss_fn)
        self._has_binary_labels = is_binary(loss_fn) and not any(isinstance(name, int) for name in interface.classes())
        self._calls: dict[tuple[Layout, ...], Call] = {}

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool) -> tuple[Call, list[Tensor]]:
        given = self._by_name(args, kwargs, training)
        leaves = [given[name] for name in self._inputs]
        label = (nesting.split(given[self._label], leaves, sort_input),) if self._label in given else ()
        call = self._calls.get(label) or self._learn(label)
        for index, leaf in enumerate(leaves):
            if type(leaf) is not Tensor or not is_bindable(leaf):
                leaves[index] = self._as_tensor(leaf, call.names[index], training)
        for index, dtype in enumerate(self._dtypes):
            if leaves[index].dtype is not dtype and dtype is not None:
                leaves[index] = _cast(leaves[index], dtype, call.names[index])
        if label and self._has_named_loss:
            leaves[-1] = leaves[-1].float() if leaves[-1].is_floating_point() else leaves[-1].long()
            if self._has_binary_labels:  # the loss itself takes any number, and a first batch may have only ones
                check_binary(leaves[-1])
        return call, leaves

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool) -> dict[Any, Any]:
        if len(args) == 1 and not kwargs and isinstance(args[0], list | tuple | Mapping):
            args, kwargs = ((), dict(args[0])) if isinstance(args[0], Mapping) else (tuple(args[0]), {})
        order = self._order
        if len(args) > len(order):
            label = "" if self._label else " To train against a label, pass loss_fn."
            raise InputError(f"The batch has {len(args)} inputs, but the model takes {order}.{label}")
        if kwargs and self._label and args and all(name in kwargs for name in order[len(args) - 1 : -1]):
            order = [*order[: len(args) - 1], self._label] if order[len(args) - 1] in kwargs else order
        given = dict(zip(order, args, strict=False))
        unknown = [key for key in kwargs if key not in self._order]
        for key, value in kwargs.items():
            # As for a module, the one keyword that the model does not know is the label.
            name = self._label if self._label and unknown == [key] and self._may_be_label(key, kwargs, given) else key
            if name not in self._order:
                raise InputError(f"The model has no input {key!r}, only {self._order}.{suggestion(key, self._order)}")
            if name in given:
                raise InputError(f"The batch has the input {name!r} twice.")
            given[name] = value
        if len(given) < len(self._order):
            for name in self._order if training else self._inputs:
                if name not in given:
                    raise InputError(f"The input {name!r} is missing. The model takes {self._order}.")
        return given

    def _may_be_label(self, key: str, kwargs: Mapping[str, Any], positional: Mapping[str, Any]) -> bool:
        missing = [name for name in self._order if name not in kwargs and name not in positional]
        return missing == [self._label] or (key == "label" and self._label in missing)

    def _learn(self, label: tuple[Layout, ...]) -> Call:
        if label and self._has_named_loss and label[0] is not None:
            raise InputError(f"Input {self._label!r} must be a tensor or a NumPy array.")
        arguments = Container(tuple, None, (None,) * len(self._inputs)), Container(dict, (), ())
        names = [*self._inputs, *(path for layout in label for path in nesting.leaf_paths(layout, str(self._label)))]
        return self._calls.setdefault(label, Call(Container(tuple, None, arguments + label), tuple(names)))

    def _as_tensor(self, value: Any, name: str, training: bool) -> Tensor:
        if not isinstance(value, Tensor | np.ndarray | np.generic | int | float):
            raise InputError(f"Input {name!r} must be a tensor or a NumPy array, not {type(value).__name__}.")
        return bindable(value, name, training, self._device)


def _cast(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Only to another width: floats for token ids, or integers for features, suggest inputs in the wrong order."""
    if tensor.is_floating_point() == dtype.is_floating_point and not tensor.is_complex():
        cast = tensor.to(dtype)
        if dtype.is_floating_point or torch.equal(cast.long(), tensor.long()):
            return cast
    raise InputError(f"Input {name!r} is {describe(tensor)}, but the model takes {str(dtype).removeprefix('torch.')}.")
