"""Gives the user's metrics the output and the label of an evaluation step, and makes numbers of their results."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ort_trainer._base import nesting
from ort_trainer._base.errors import ConfigError
from ort_trainer._engine.frontend import Batch
from ort_trainer._fit.protocols import Pair, Trainer
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._onnx.interface import Outputs
from ort_trainer._torch.tensors import as_tensor

_LABEL_NAMES = ("labels", "label", "targets", "target")


class _Step(NamedTuple):
    batch: Batch
    graph: ForwardGraph
    results: Any


class TorchScoring(threading.local):
    """It looks inside `eval_step`, since a subclass may change the batch before that and the results after it."""

    def __init__(self) -> None:
        self._is_recording = False
        self._step: _Step | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._is_recording = True
        try:
            yield
        finally:
            self._is_recording = False
            self._step = None

    def note_step(self, batch: Batch, graph: ForwardGraph, results: Any) -> None:
        if self._is_recording:
            self._step = _Step(batch, graph, results)

    def recorded_pair(self, trainer: Trainer) -> Pair:
        if self._step is None:
            raise ConfigError("metrics need the model's output, so your eval_step must call ORTTrainer.eval_step.")
        output = _output_of(self._step, trainer)
        label = _label_of(self._step.batch)
        devices = [tensor.device for tensor in _tensors_in(output)]
        return output, _moved(label, devices[0]) if devices else label

    @torch.no_grad()
    def apply(self, key: str, function: Callable[[Any, Any], Any], pair: Pair) -> float:
        value = function(*pair)
        if isinstance(value, Tensor):
            value = value.cpu().double().mean()
        elif isinstance(value, np.ndarray):
            value = value.mean()
        return self.as_number(key, value)

    @torch.no_grad()
    def update(self, metric: Any, pair: Pair) -> None:
        output, label = pair
        if _is_from_torchmetrics(metric.update):
            output = _prediction_in(output)
        if isinstance(device := getattr(metric, "device", None), torch.device):
            output, label = _moved((output, label), device)
        metric.update(output, label)

    def as_number(self, key: str, value: Any) -> float:
        try:
            return float(value.item() if isinstance(value, Tensor | np.ndarray) else value)
        except (TypeError, ValueError, RuntimeError):
            shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
            raise ConfigError(
                f"The metric for {key!r} gave a {type(value).__name__}{shape}. A function must return a number, or one "
                "for each sample. An object's compute must return a number, or a dict of numbers."
            ) from None

    def merges_ranks(self, metric: Any) -> bool:
        return any(map(_is_from_torchmetrics, type(metric).__mro__)) and getattr(metric, "sync_on_compute", True)

    def on_host(self, pair: Pair) -> Pair:
        moved: Pair = _moved(pair, torch.device("cpu"))
        return moved

    def gather(self, pairs: list[Pair]) -> list[list[Pair]]:
        shares: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(shares, pairs)
        return shares


def _output_of(step: _Step, trainer: Trainer) -> Any:
    """Returns what loss_fn takes. Without one, it is what the model returns, or the described outputs but the loss."""
    desc = trainer.model_desc
    if desc is None and trainer.loss_fn is None:
        return step.results
    outputs = list(step.results) if isinstance(step.results, list) else [step.results]
    loss_index = 0 if desc is None else desc.loss_index
    del outputs[loss_index]
    if desc is None and step.graph.model_layout is not None:
        return nesting.join(step.graph.model_layout, iter(outputs))
    if len(outputs) == 1:
        return outputs[0]
    places = step.graph.named_outputs.items()
    return Outputs(outputs, {name: index - (index > loss_index) for name, index in places if index != loss_index})


def _label_of(batch: Batch) -> Any:
    """Returns the label of loss_fn. Without one, it is the input that is named like a label, or else the last."""
    # A copy, since the batch's memory is the loader's, which may use it again while a metric still holds it.
    tensors = [as_tensor(tensor).clone() for tensor in batch.tensors]
    call = batch.call
    args, kwargs, *label = nesting.join(call.layout, iter(tensors), call.arguments.__getitem__)
    if label:
        return label[0]
    named = dict(zip(call.names, tensors, strict=True)) | kwargs
    inputs = [value for value in (*args, *kwargs.values()) if _tensors_in(value)]
    return next((named[name] for name in _LABEL_NAMES if name in named), inputs[-1] if inputs else None)


def _prediction_in(output: Any) -> Any:
    """Returns the one tensor that a classifier's or a regressor's metric takes, if the output holds more."""
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if isinstance(logits, Tensor):
        return logits
    candidates = [tensor for tensor in _tensors_in(output) if tensor.ndim]
    return candidates[0] if len(candidates) == 1 else output


def _is_from_torchmetrics(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] == "torchmetrics"


def _sort_leaf(leaf: Any) -> nesting.Constant | None:
    return None if isinstance(leaf, Tensor) else nesting.Constant(type(leaf), leaf)


def _tensors_in(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    nesting.split(value, tensors, _sort_leaf)
    return tensors


def _moved(value: Any, device: torch.device) -> Any:
    tensors: list[Tensor] = []
    layout = nesting.split(value, tensors, _sort_leaf)
    if all(tensor.device == device for tensor in tensors):
        return value
    return nesting.join(layout, (tensor.to(device) for tensor in tensors))
