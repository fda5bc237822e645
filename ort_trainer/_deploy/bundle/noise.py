"""The keys of a bundle's noise, from which it computes the draws that the trainer would make."""

import onnx_ir as ir

from ort_trainer._compile.lowering.draws import hashed_draws
from ort_trainer._deploy.bundle import layout
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.noise import NoiseSite
from ort_trainer._runtime.noise import KEY_STRIDES


def input_named(graph: ir.Graph, name: str) -> ir.Value:
    return next(value for value in graph.inputs if value.name == name)


def draws(keys_name: str, op: Builder, site: NoiseSite, index: int) -> ir.Value:
    """Computes one site's draws. The input `keys_name` has a row for each site: its key's two halves at step 0."""
    keys = input_named(op.graph, keys_name)
    step = input_named(op.graph, layout.STEP)
    halves = op.Add(op.Gather(keys, op.constant(index)), op.Mul(step, list(KEY_STRIDES)))
    low, high = (op.Gather(halves, op.constant(half)) for half in (0, 1))
    return op.reshape(hashed_draws(op, site.distribution, low, high, op.product(site.dims)), site.dims)
