"""The forward graph: an exported model, with all that later stages need to know of it."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ort_trainer._base import nesting
from ort_trainer._graph.assumptions import Assumption
from ort_trainer._graph.guards import ProbeGuards, ShapeGuards

_DESCRIPTION = "ort_trainer.forward_graph"  # in a serialized model's metadata
_UNUSED = "ort_trainer.unused_output."  # starts the names that a serialized model has in place of empty ones


@dataclass(frozen=True)
class DeferredModel:
    """A model that is made when it is first read, which a step from the build cache never does."""

    make: Callable[[], ir.Model]
    digest: str  # two of these share it only if they make the same model
    copied: Sequence[np.ndarray]  # the arrays and lists that the forward has made constants of

    @functools.cached_property
    def model(self) -> ir.Model:
        return self.make()


@dataclass(frozen=True)
class Split:
    """Asks for the two passes as graphs of their own, for a caller that supplies the gradients of the outputs.

    If the forward pass edits the batch's tensor i in place, its new value is the output `output_count + i`.
    """

    seeded: tuple[int, ...]  # the outputs that get gradients
    differentiable: tuple[int, ...]  # those that could
    inputs: tuple[int, ...]  # the tensors of the batch that should get gradients
    edited_inputs: tuple[int, ...]
    weights: tuple[int, ...] = ()  # the tensors of the batch that are parameters
    feeders: tuple[tuple[int, ...], ...] = ()  # for each differentiable output, the others that it is computed from


@dataclass(frozen=True)
class ForwardGraph:
    """One forward pass and its loss, in one mode. It holds no weights, and no reference to the user's model.

    The model's inputs have the roles STATE and BATCH. Its outputs have the role OUTPUT, and then NEXT for each state
    tensor that the forward pass changes. Nobody changes the model: a stage that rewrites it works on a clone.
    """

    source: ir.Model | DeferredModel
    guards: ShapeGuards
    output_count: int
    written: tuple[str, ...] = ()  # the state that the forward pass changes
    loss_index: int | None = None  # among the outputs
    trainable: frozenset[str] = frozenset()  # the state that should get gradients
    parameters: frozenset[str] = frozenset()  # the state that is weights, trainable or not
    layout: nesting.Layout = None  # nests the outputs as the model returns them
    model_layout: nesting.Layout = None  # the model's own, where `layout` is a flat list with the loss. Not serialized
    python_outputs: frozenset[int] = frozenset()  # the outputs that the model returns as Python numbers
    complex_outputs: frozenset[int] = frozenset()  # the graph gives these with a last axis for the two parts
    varying_numbers: str | None = None  # the state tensor that holds the Python numbers which change between steps
    split: Split | None = None  # in the place of a loss
    assumptions: tuple[Assumption, ...] = ()  # if there are any, the model's last output is ANSWERS
    may_train_nothing: bool = False  # whether it is a side whose loss is a constant that PyTorch can call `backward` on
    # Only a graph that was made from an ONNX file has these.
    probe: ProbeGuards | None = None  # judges batches, in the place of `guards.admit`
    named_outputs: Mapping[str, int] = field(default_factory=dict)  # the position of the output for each name

    @property
    def model(self) -> ir.Model:
        return self.source.model if isinstance(self.source, DeferredModel) else self.source

    @functools.cached_property
    def digest(self) -> str:
        """Covers all that compiling reads of the graph, so it is the graph's key in the build cache."""
        fields = self.loss_index, sorted(self.trainable), sorted(self.parameters), sorted(self.guards.dims), self.split
        digest = hashlib.sha256(repr(fields).encode())
        if isinstance(self.source, DeferredModel):
            digest.update(self.source.digest.encode())
        else:
            digest.update(ir.to_proto(self.source).SerializeToString(deterministic=True))
        return digest.hexdigest()

    def among_tensors(self, index: int) -> int:
        """Returns an output's position if the `python_outputs` are left out, as a run in PyTorch leaves them."""
        return index - sum(number < index for number in self.python_outputs)

    def to_bytes(self) -> bytes:
        """Serializes the graph as an ONNX model, with the other fields as JSON in its metadata.

        Raises ValueError if the outputs are nested in a class or a constant that has no importable name.
        """
        description = {
            "guards": vars(self.guards),
            "output_count": self.output_count,
            "written": self.written,
            "loss_index": self.loss_index,
            "trainable": sorted(self.trainable),
            "parameters": sorted(self.parameters),
            "layout": nesting.to_json(self.layout),
            "python_outputs": sorted(self.python_outputs),
            "complex_outputs": sorted(self.complex_outputs),
            "varying_numbers": self.varying_numbers,
            "split": None if self.split is None else vars(self.split),
            "assumptions": self.assumptions,
            "may_train_nothing": self.may_train_nothing,
            "probe": None if self.probe is None else self.probe.to_json(),
            "named_outputs": self.named_outputs,
        }
        model = self.model.clone()
        # A file has no type for an output without a name, but a gradient rule may need that output.
        for index, value in enumerate(value for value in _node_outputs(model) if not value.name):
            value.name = f"{_UNUSED}{index}"
        proto = ir.to_proto(model)
        proto.metadata_props.add(key=_DESCRIPTION, value=json.dumps(description))
        serialized: bytes = proto.SerializeToString()
        return serialized

    @classmethod
    def from_bytes(cls, serialized: bytes) -> "ForwardGraph":
        """Restores what `to_bytes` gave. It imports and runs nothing that the bytes name."""
        model = ir.from_proto(onnx.load_from_string(serialized))
        description = json.loads(model.metadata_props.pop(_DESCRIPTION))
        split = description.get("split")
        for value in _node_outputs(model):
            if str(value.name).startswith(_UNUSED):
                value.name = ""
        return cls(
            source=model,
            guards=ShapeGuards.from_json(description["guards"]),
            output_count=description["output_count"],
            written=tuple(description["written"]),
            loss_index=description["loss_index"],
            trainable=frozenset(description["trainable"]),
            parameters=frozenset(description["parameters"]),
            layout=nesting.from_json(description["layout"]),
            python_outputs=frozenset(description["python_outputs"]),
            complex_outputs=frozenset(description.get("complex_outputs", ())),
            varying_numbers=description["varying_numbers"],
            split=None if split is None else Split(**{name: _as_tuples(items) for name, items in split.items()}),
            assumptions=tuple(Assumption(*_as_tuples(fields)) for fields in description.get("assumptions", ())),
            may_train_nothing=description.get("may_train_nothing", False),
            probe=None if description["probe"] is None else ProbeGuards.from_json(description["probe"]),
            named_outputs=description["named_outputs"],
        )


def _as_tuples(data: Any) -> Any:
    return tuple(map(_as_tuples, data)) if isinstance(data, list) else data


def _node_outputs(model: ir.Model) -> list[ir.Value]:
    return [value for node in model.graph.all_nodes() for value in node.outputs]
