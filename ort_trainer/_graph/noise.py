"""Turns a graph's randomness into inputs.

The runtime's own generators restart with each session or follow a process-wide seed, so neither can resume exactly.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir

from ort_trainer._graph import Dim, UnsupportedNodeError, add_input, attribute, operands, passes, produced_by, scalar_of
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.ports import Port, Role, port_of

# Dropout compares 16 random bits an element, so its ratio is rounded to a multiple of 1/65536.
MASK_LEVELS = 1 << 16

# An input with each site's key, for kernels that make their own draws.
NOISE_KEYS = Port(Role.SETTING, "noise_keys").name

PINNED_KEY = 0x5851F42D4C957F2D  # of every site, in a run that is checked

# Of the hash from a key and a position to a draw.
MULTIPLIERS = 0x7FEB352D, 0x846CA68B
UNIFORM_BITS = 24

# `Draws(keys, x, site=, distribution=)` has a float32 draw for each element of x, whose size the host cannot know.
DRAWS = "Draws"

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


def keys_input(graph: ir.Graph) -> ir.Value:
    """Returns the input NOISE_KEYS, which it adds if the graph lacks it."""
    found = next((value for value in reversed(graph.inputs) if value.name == NOISE_KEYS), None)
    return found or add_input(graph, NOISE_KEYS, ir.DataType.UINT64, ["noise sites"])


def site_of(draws: ir.Value) -> int | None:
    """Returns the index of the site whose key gives these draws, unless they have been supplied."""
    if node := produced_by(draws, DRAWS):
        return int(attribute(node, "site"))
    port = port_of(draws)
    return int(port.key) if port is not None and port.role is Role.NOISE else None


def feed_noise(
    model: ir.Model, supply: NoiseSupply | None = None, is_known: Callable[[Sequence[Dim]], bool] = lambda dims: True
) -> list[NoiseSite]:
    """Replaces every Dropout, which must be in training mode, and every random node. Returns their sites, in order.

    The graph itself draws for a site unless its shape `is_known` before a run. To the host, such a site is empty.
    """
    sites: list[NoiseSite] = []

    def draw(op: Builder, node: ir.Node, distribution: Distribution, position: int | None = None) -> ir.Value:
        name = Port(Role.NOISE, len(sites)).name
        site = NoiseSite(name, distribution, tuple(op.dims(node.outputs[0])), op.origin or "", position)
        sites.append(site)
        if supply is not None:
            return supply(op, site, len(sites) - 1)
        if not is_known(site.dims):
            sites[-1] = replace(site, dims=(0,))
            attributes = {"site": len(sites) - 1, "distribution": distribution}
            typed = ir.val("", ir.DataType.FLOAT, ir.Shape(site.dims))
            return op.high_level(DRAWS, keys_input(op.graph), node.inputs[0], like=typed, **attributes)
        dtype = ir.DataType.UINT16 if distribution == "bits" else ir.DataType.FLOAT
        return add_input(op.graph, site.name, dtype, site.dims)

    def dropout(op: Builder, node: ir.Node) -> ir.Value:
        ratio = scalar_of(node.inputs[1])
        if ratio is None:
            raise UnsupportedNodeError("its dropout ratio is computed at run time")
        bits = draw(op, node, "bits")
        return drop_out(op, operands(node)[0], bits, threshold=round(ratio * MASK_LEVELS), scale=1 / (1 - ratio))

    def sample(op: Builder, node: ir.Node) -> ir.Value:
        result = node.outputs[0]
        distribution: Distribution = "normal" if node.op_type == "RandomNormalLike" else "uniform"
        return op.cast(draw(op, node, distribution), result.dtype)

    def dropout_bits(op: Builder, node: ir.Node) -> ir.Value:
        return op.cast(draw(op, node, "bits", attribute(node, "position")), ir.DataType.FLOAT)

    samplers = {"RandomUniformLike": sample, "RandomNormalLike": sample}
    passes.rewrite(model, {"Dropout": dropout, "DropoutBits": dropout_bits, **samplers})
    return sites
