"""Graphs as a session takes them: serialized, beside the little that binding and running them needs to know."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import onnx
import onnx_ir as ir

from ort_trainer import _native
from ort_trainer._compile.sharing import Lodger, Sharing
from ort_trainer._compile.step import StepGraph
from ort_trainer._graph import ports
from ort_trainer._graph.noise import NoiseSite
from ort_trainer._graph.ports import Role
from ort_trainer._graph.target import Target


@dataclass(frozen=True)
class PackedModel:
    serialized: bytes
    types: Mapping[str, ir.DataType]  # of the inputs and outputs, by name
    inputs: list[str]
    outputs: list[str]
    scalars: list[str]  # the outputs that are known to have no axes

    @classmethod
    def of(cls, model: ir.Model, target: Target) -> "PackedModel":
        graph = model.graph
        for node in graph.all_nodes():
            if node.domain == _native.DOMAIN:  # the runtime does not tell a kernel the size of its pool
                node.attributes.add(ir.AttrInt64("threads", target.threads))
        return cls(
            serialized=ir.serde.serialize_model(model).SerializeToString(),
            types={str(value.name): value.dtype for value in (*graph.inputs, *graph.outputs) if value.dtype},
            inputs=[str(value.name) for value in graph.inputs],
            outputs=[str(value.name) for value in graph.outputs],
            scalars=[str(value.name) for value in graph.outputs if value.shape == [] and value.dtype is not None],
        )

    def unpack(self) -> ir.Model:
        return ir.from_proto(onnx.load_from_string(self.serialized))

    def with_graph_of(self, model: ir.Model) -> "PackedModel":
        """Packs again what `unpack` has returned, after a change that has left its ports alone."""
        return replace(self, serialized=ir.serde.serialize_model(model).SerializeToString())

    def names(self, role: Role) -> dict[str, str]:
        """Returns the names of the inputs or outputs of this role, by their keys."""
        return ports.with_role([*self.inputs, *self.outputs], role)

    def numbered(self, role: Role) -> dict[int, str]:
        """Returns the names of the inputs or outputs of a numbered role, by their positions."""
        return {int(key): name for key, name in self.names(role).items()}


@dataclass(frozen=True)
class PackedStep:
    """A `StepGraph`, which explains the fields."""

    model: PackedModel
    noise: list[NoiseSite]
    index_origins: list[str]
    multiplies_masks: bool
    nothing_to_recompute: list[str]
    rounded_doubles: list[str]
    optional_gradients: list[str]
    optional_outputs: list[int]
    sharing: Sharing
    backward: PackedModel | None = None

    @classmethod
    def of(cls, step: StepGraph, target: Target) -> "PackedStep":
        model = PackedModel.of(step.model, target)
        backward = None if step.backward is None else PackedModel.of(step.backward, target)
        notes = step.index_origins, step.multiplies_masks, step.nothing_to_recompute, step.rounded_doubles
        return cls(model, step.noise, *notes, step.optional_gradients, step.optional_outputs, step.sharing, backward)

    def to_bytes(self) -> bytes:
        """Returns a line of JSON, followed by the ONNX models."""
        models = [self.model] if self.backward is None else [self.model, self.backward]
        description = {name: value for name, value in vars(self).items() if name not in ("model", "backward")} | {
            "models": [vars(model) | {"serialized": len(model.serialized)} for model in models],
            "noise": [vars(site) | {"dims": list(map(_dim_to_json, site.dims))} for site in self.noise],
        }
        return json.dumps(description).encode() + b"\n" + b"".join(model.serialized for model in models)

    @classmethod
    def from_bytes(cls, stored: bytes) -> "PackedStep":
        line, _, serialized = stored.partition(b"\n")
        description = json.loads(line)
        models: dict[str, Any] = {}
        for name, fields in zip(("model", "backward"), description.pop("models"), strict=False):
            types = {port: ir.DataType(number) for port, number in fields.pop("types").items()}
            length = fields.pop("serialized")
            models[name] = PackedModel(serialized[:length], types, **fields)
            serialized = serialized[length:]
        noise = [NoiseSite(**site | {"dims": ir.Shape(site["dims"]).dims}) for site in description.pop("noise")]
        hosts, lodgers = description.pop("sharing")
        sharing = Sharing(hosts, [Lodger(*fields) for fields in lodgers])
        return cls(noise=noise, sharing=sharing, **models, **description)


def _dim_to_json(dim: int | ir.SymbolicDim) -> int | str:
    return dim if isinstance(dim, int) else str(dim)
