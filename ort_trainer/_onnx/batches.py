"""Turns the arguments of a step into the inputs of an ONNX file, in its order and its types, and the label."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ort_trainer._base import nesting
from ort_trainer._base.errors import InputError
from ort_trainer._base.nesting import Constant, Container, Layout
from ort_trainer._base.validation import suggestion
from ort_trainer._engine.frontend import Batch, Call
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._onnx.interface import BINARY_CROSS_ENTROPY, Interface
from ort_trainer._onnx.labels import require_binary
from ort_trainer._runtime.device import Device

_COMPLEX = (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128)


class Conversions(NamedTuple):
    """Handles the kind of tensor that steps take and return."""

    to_ref: Callable[[Any, str, bool], TensorRef]  # of an input, its name, and whether the step trains
    from_ref: Callable[[TensorRef], Any]
    cast: Callable[[TensorRef, ir.DataType], TensorRef]
    sort_leaf: Callable[[Any], Constant | None]  # for `nesting.split`, on the label


class BatchReader:
    def __init__(self, interface: Interface, conversions: Conversions, device: Device) -> None:
        self._conversions = conversions
        self._device = device
        self._inputs = interface.inputs
        self._dtypes = [interface.values[name].dtype for name in interface.inputs]
        self._label = interface.label
        self._order = interface.order if interface.label is None else [*interface.order, interface.label]
        self._has_named_loss = interface.loss_name is not None
        lists_numbers = any(isinstance(name, int) for name in interface.classes)
        self._has_binary_labels = interface.loss_name == BINARY_CROSS_ENTROPY and not lists_numbers
        self._calls: dict[tuple[Layout, ...], Call] = {}

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool) -> Batch:
        given = self._by_name(args, kwargs, training)
        leaves = [given[name] for name in self._inputs]
        label: tuple[Layout, ...] = ()
        if self._label in given:
            label = (nesting.split(given[self._label], leaves, self._conversions.sort_leaf),)
        call = self._calls.get(label) or self._learn(label)
        to_ref = self._conversions.to_ref
        tensors = [to_ref(leaf, name, training) for leaf, name in zip(leaves, call.names, strict=True)]
        for index, dtype in enumerate(self._dtypes):
            if tensors[index].dtype is not dtype and dtype is not None:
                tensors[index] = self._cast(tensors[index], dtype, call.names[index])
        if label and self._has_named_loss:
            last = tensors[-1]
            if last.dtype not in (ir.DataType.FLOAT, ir.DataType.INT64):
                dtype = ir.DataType.FLOAT if last.dtype.is_floating_point() else ir.DataType.INT64
                tensors[-1] = self._conversions.cast(last, dtype)
            if self._has_binary_labels:  # the loss itself takes any number, and a first batch may have only ones
                require_binary(self._device.to_host(tensors[-1]))
        return Batch(call, tensors)

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool) -> dict[Any, Any]:
        if len(args) == 1 and not kwargs:
            if isinstance(args[0], list | tuple):
                args = tuple(args[0])
            elif isinstance(args[0], Mapping):
                kwargs = dict(args[0])
                args = ()
        if len(args) > len(self._order):
            label = "" if self._label else " To train against a label, pass loss_fn."
            raise InputError(f"The batch has {len(args)} inputs, but the model takes {self._order}.{label}")
        given = self._with_keywords(args, kwargs) if kwargs else dict(zip(self._order, args, strict=False))
        if len(given) < len(self._order):
            for name in self._order if training else self._inputs:
                if name not in given:
                    raise InputError(f"The input {name!r} is missing. The model takes {self._order}.")
        return given

    def _with_keywords(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
        order = self._order
        last = len(args) - 1
        # The last positional argument is the label if the input in its place, and all after that, are keywords.
        if self._label and args and order[last] in kwargs and all(name in kwargs for name in order[last:-1]):
            order = [*order[:last], self._label]
        given = dict(zip(order, args, strict=False))
        unknown = [key for key in kwargs if key not in self._order]
        for key, value in kwargs.items():
            # As for a module, the one keyword that the model does not know is the label.
            is_label = unknown == [key] and self._may_be_label(key, kwargs, given)
            name = str(self._label) if is_label else key
            if name not in self._order:
                raise InputError(f"The model has no input {key!r}, only {self._order}.{suggestion(key, self._order)}")
            if name in given:
                raise InputError(f"The batch has the input {name!r} twice.")
            given[name] = value
        return given

    def _may_be_label(self, key: str, kwargs: Mapping[str, Any], positional: Mapping[str, Any]) -> bool:
        missing = [name for name in self._order if name not in kwargs and name not in positional]
        return missing == [self._label] or (key in ("label", "labels") and self._label in missing)

    def _learn(self, label: tuple[Layout, ...]) -> Call:
        if label and self._has_named_loss and label[0] is not None:
            raise InputError(f"Input {self._label!r} must be a tensor or a NumPy array.")
        names = [*self._inputs, *(path for layout in label for path in nesting.leaf_paths(layout, str(self._label)))]
        self._calls[label] = Call(call_layout(len(self._inputs), label), tuple(names))
        return self._calls[label]

    def _cast(self, tensor: TensorRef, dtype: ir.DataType, name: str) -> TensorRef:
        """Changes the width only: floats for token ids, or integers for features, suggest inputs in the wrong order."""
        if tensor.dtype.is_floating_point() == dtype.is_floating_point() and tensor.dtype not in _COMPLEX:
            cast = self._conversions.cast(tensor, dtype)
            if dtype.is_floating_point() or np.array_equal(self._integers(cast), self._integers(tensor)):
                return cast
        raise InputError(f"Input {name!r} is {tensor}, but the model takes {dtype.numpy().name}.")

    def _integers(self, tensor: TensorRef) -> np.ndarray:
        return self._device.to_host(tensor).astype(np.int64, copy=False)


def call_layout(count: int, label: tuple[Layout, ...]) -> Container:
    """Returns the layout of a call with that many positional tensors, no keywords, and a label or none."""
    return Container(tuple, None, (Container(tuple, None, (None,) * count), Container(dict, (), ()), *label))


def label_layout(call: Call) -> tuple[Layout, ...]:
    """Returns the layout of the call's label as the only item, or no item if it has none."""
    assert isinstance(call.layout, Container)
    return call.layout.children[2:]
