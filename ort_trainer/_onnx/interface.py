"""What a file takes and gives, seen together with the trainer's `model_desc` and `loss_fn`."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
from torch import Tensor

from ort_trainer._base.errors import ConfigError, InputError
from ort_trainer._base.model_desc import ModelDesc
from ort_trainer._base.validation import suggestion, warn
from ort_trainer._deploy.portable import LOSS
from ort_trainer._graph import is_floating, operands
from ort_trainer._onnx.file import batch_inputs, is_numeric
from ort_trainer._onnx.named_losses import is_named, takes_logits
from ort_trainer._onnx.scores import Classes, are_normalized, listed_classes, squashing_node
from ort_trainer._torch.capture.eager_run import describe


class Interface:
    def __init__(self, model: ir.Model, loss_fn: Any, desc: ModelDesc | None) -> None:
        graph = model.graph
        self._values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
        self._desc, self._noted_loss = desc, model.metadata_props.get(LOSS)
        self.inputs = [str(value.name) for value in batch_inputs(graph)]
        self._loss_fn = loss_fn
        self.label = None if loss_fn is None else _name_for_label(self.inputs)
        self.order = self.inputs  # of positional arguments
        # Strings and sequences, such as scikit-learn's class names, are left out.
        self.outputs = list(dict.fromkeys(str(value.name) for value in graph.outputs if is_numeric(value)))
        self.returned = self.outputs  # by a step, besides the loss of loss_fn
        if desc is not None:
            self._follow(desc)
        if not self.outputs:
            raise ConfigError("The model has no output that is a tensor of numbers.")
        self.scored = [] if loss_fn is None else [self._prediction(loss_fn)] if is_named(loss_fn) else self.outputs

    def own_loss(self, examples: Mapping[str, Tensor]) -> int:
        """Without loss_fn: the place of the loss among the returned outputs."""
        values = [examples[name] for name in self.returned]
        single = [index for index, value in enumerate(values) if value.is_floating_point() and value.numel() == 1]
        if self._desc is not None:
            if self._desc.loss_index not in single:
                given = describe(values[self._desc.loss_index])
                raise ConfigError(f"The is_loss output of model_desc must be a floating scalar, not {given}.")
            return self._desc.loss_index
        named = [index for index in single if self.returned[index] in (self._noted_loss, "loss")]
        # One number that the file has for each sample is a prediction, even in a batch of one.
        fixed = [index for index in single if not values[index].dim() or self._is_one_for_any_batch(index)]
        if not (candidates := named or sorted(fixed, key=lambda index: values[index].dim())):
            outputs = ", ".join(f"{name!r} ({describe(examples[name])})" for name in self.returned)
            raise ConfigError(
                f"The model has no loss among its outputs: {outputs}. Pass loss_fn, and a label with each batch."
            )
        if not named and len(candidates) > 1:
            names = [self.returned[index] for index in candidates]
            warn(
                f"Each of the outputs {names} could be the loss, and {names[0]!r} is taken. To choose, mark one with "
                "is_loss in model_desc, or name it with --output."
            )
        return candidates[0]

    def _is_one_for_any_batch(self, index: int) -> bool:
        shape, first = self._values[self.returned[index]].shape, self._values[self.inputs[0]].shape
        return shape is not None and shape.is_static() and (first is None or list(first[:1]) != [1])

    def _follow(self, desc: ModelDesc) -> None:
        self.order = [entry.name for entry in desc.inputs]
        if self.label is not None:
            *self.order, self.label = self.order
        if sorted(self.order) != sorted(self.inputs):
            label = "" if self.label is None else ", then the label for loss_fn"
            raise ConfigError(
                f"model_desc lists the inputs {[entry.name for entry in desc.inputs]}, but must list the model's, "
                f"which are {self.inputs}{label}."
            )
        names = [entry.name for entry in desc.outputs if self.label is None or not entry.is_loss]
        if unknown := [name for name in names if name not in self._values or not is_numeric(self._values[name])]:
            raise ConfigError(
                f"model_desc lists the output {unknown[0]!r}, but the model's are {self.outputs}."
                + suggestion(unknown[0], self.outputs)
            )
        self.returned = names

    def _prediction(self, loss_fn: Any) -> str:
        """The output that a named loss is for."""
        floating = [self._values[name] for name in (*self.returned, *self.outputs) if is_floating(self._values[name])]
        if not (candidates := [value for value in floating if value.shape is None or len(value.shape)] or floating):
            raise ConfigError(
                f"None of the model's outputs {self.outputs} is floating. Name one in model_desc that is."
            )
        return str(candidates[0].name)

    def classes(self) -> Classes:
        """Those that the file lists for the columns of the output that a classifier's loss takes."""
        if not takes_logits(self._loss_fn):
            return []
        return listed_classes(self._values[self.scored[0]]) or []

    def mention_probabilities(self, example: Tensor | None = None) -> None:
        """Warns if a loss for logits gets probabilities. An example of the output shows those that the graph hides."""
        if not takes_logits(self._loss_fn):
            return
        name = self.scored[0]
        squash = squashing_node(self._values[name])
        if squash is not None and example is None:
            is_softmax = squash.op_type == "Softmax"
            loss = "cross_entropy" if is_softmax else "bce_with_logits"
            warn(
                f"The loss takes logits, but {name!r} comes out of a {squash.op_type}. It holds probabilities, and so "
                f"will train poorly. Train on {operands(squash)[0].name!r} instead, with {loss}: name it in "
                "model_desc, or with --output."
            )
        elif squash is None and example is not None and are_normalized(self._values[name], example):
            warn(
                f"The loss takes logits, but {name!r} holds probabilities, and so will train poorly. Train on the "
                "scores that they are made from: name those in model_desc, or with --output."
            )


def _name_for_label(inputs: Sequence[str]) -> str:
    names = itertools.chain(["label", "target"], (f"label_{number}" for number in itertools.count(1)))
    return next(name for name in names if name not in inputs)


def other_batch_size(graph: ir.Graph, inputs: Sequence[Tensor]) -> list[int]:
    """The inputs whose first axis has another size than the file fixes. Raises InputError for any other misfit."""
    differing: list[int] = []
    first_axes: dict[str, tuple[ir.Value, int]] = {}
    for index, (value, tensor) in enumerate(zip(batch_inputs(graph), inputs, strict=True)):
        if value.shape is None:
            continue
        pairs = list(zip(value.shape, tensor.shape, strict=False))
        if len(value.shape) != tensor.dim() or any(isinstance(dim, int) and dim != size for dim, size in pairs[1:]):
            raise misfit(value, tensor)
        if not pairs:
            continue
        dim, size = pairs[0]
        if isinstance(dim, int) and dim != size:
            differing.append(index)
        elif isinstance(dim, int) or dim.value is None:
            continue
        other, known = first_axes.setdefault(str(dim), (value, size))
        if size != known:
            raise InputError(f"Input {value.name!r} has {size} samples, but {other.name!r} has {known}.")
        if isinstance(dim, int) and (not math.prod(tensor.shape) or batch_inputs(graph)[differing[0]] is not other):
            raise misfit(value, tensor)
    return differing


def misfit(value: ir.Value, tensor: Tensor, remark: str = "") -> InputError:
    declared = ", ".join(str(dim) if isinstance(dim, int) else dim.value or "?" for dim in value.shape or ())
    return InputError(f"Input {value.name!r} has shape {list(tensor.shape)}, but the model takes [{declared}].{remark}")
