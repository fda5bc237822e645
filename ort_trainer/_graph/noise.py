"""Turns a graph's randomness into inputs.

The runtime's own generators restart with each session or follow a process-wide seed, so neither can resume exactly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from ort_trainer._graph import Dim, UnsupportedNodeError, add_input, attribute, operands, passes, scalar_of
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.ports import Port, Role

# Dropout compares 16 random bits an element, so its ratio is rounded to a multiple of 1/65536.
MASK_LEVELS = 1 << 16

# An input with each site's key, for kernels that make their own draws.
NOISE_KEYS = Port(Role.SETTING, "noise_keys").name

Distribution = Literal["bits", "uniform", "normal"]


@dataclass(frozen=True)
class NoiseSite:
    """A graph input that takes one fresh draw for each element."""

    name: str
    distribution: Distribution
    dims: tuple[Dim, ...]
    origin: str
    ratio_position: int | None = None  # among the numbers that vary, for a dropout whose ratio is one


# supply(op, site, index) computes a site's draws inside the graph, which then has no input for them.
NoiseSupply = Callable[[Builder, NoiseSite, int], ir.Value]


def drop_out(op: Builder, x: ir.Value, bits: ir.Value, threshold: int, scale: float) -> ir.Value:
    """Adds a dropout that scales the elements whose bits reach the threshold, and zeroes the others."""
    return op.high_level("DropoutWithBits", x, bits, like=x, threshold=threshold, scale=scale)


def feed_noise(model: ir.Model, supply: NoiseSupply | None = None) -> list[NoiseSite]:
    """Replaces every Dropout, which must be in training mode, and every random node. Returns their sites, in order."""
    sites: list[NoiseSite] = []

    def draw(op: Builder, like: ir.Value, distribution: Distribution, position: int | None = None) -> ir.Value:
        name = Port(Role.NOISE, len(sites)).name
        site = NoiseSite(name, distribution, tuple(op.dims(like)), op.origin or "", position)
        sites.append(site)
        if supply is not None:
            return supply(op, site, len(sites) - 1)
        dtype = ir.DataType.UINT16 if distribution == "bits" else ir.DataType.FLOAT
        return add_input(op.graph, site.name, dtype, site.dims)

    def dropout(op: Builder, node: ir.Node) -> ir.Value:
        ratio = scalar_of(node.inputs[1])
        if ratio is None:
            raise UnsupportedNodeError("its dropout ratio is computed at run time")
        bits = draw(op, node.outputs[0], "bits")
        return drop_out(op, operands(node)[0], bits, threshold=round(ratio * MASK_LEVELS), scale=1 / (1 - ratio))

    def sample(op: Builder, node: ir.Node) -> ir.Value:
        result = node.outputs[0]
        distribution: Distribution = "normal" if node.op_type == "RandomNormalLike" else "uniform"
        return op.cast(draw(op, result, distribution), result.dtype)

    def dropout_bits(op: Builder, node: ir.Node) -> ir.Value:
        return op.cast(draw(op, node.outputs[0], "bits", attribute(node, "position")), ir.DataType.FLOAT)

    samplers = {"RandomUniformLike": sample, "RandomNormalLike": sample}
    passes.rewrite(model, {"Dropout": dropout, "DropoutBits": dropout_bits, **samplers})
    return sites
