"""The draws of `_runtime/noise.py` in standard operators, so that a bundle drops what the trainer would."""

import math

import onnx_ir as ir

from ort_trainer._deploy.bundle import layout
from ort_trainer._graph.builder import INT64, Builder, Dim
from ort_trainer._graph.noise import NoiseSite
from ort_trainer._runtime.noise import KEY_STRIDES, MULTIPLIERS, UNIFORM_BITS

_WORD = ir.DataType.UINT32
_FLOAT = ir.DataType.FLOAT


def input_named(graph: ir.Graph, name: str) -> ir.Value:
    return next(value for value in graph.inputs if value.name == name)


def draws(keys_name: str, op: Builder, site: NoiseSite, index: int) -> ir.Value:
    """Computes one site's draws. The input `keys_name` has a row for each site: its key's two halves at step 0."""
    keys = input_named(op.graph, keys_name)
    step = input_named(op.graph, layout.STEP)
    halves = op.Add(op.Gather(keys, op.constant(index)), op.Mul(step, list(KEY_STRIDES)))
    low, high = (op.Gather(halves, op.constant(half)) for half in (0, 1))
    count = op.product(site.dims)

    def words(length: ir.Value) -> ir.Value:
        return _hashed(op, op.Add(op.Range(0, length, 1), low), op.cast(high, _WORD))

    if site.distribution == "bits":
        flat = _halves(op, words(op.Div(op.Add(op.size(count), 1), 2)), count)
    elif site.distribution == "uniform":
        flat = _uniform(op, words(op.size(count)))
    else:
        pairs = op.reshape(_uniform(op, words(op.Mul(op.size(count), 2))), [count, 2])
        first, second = (op.Gather(pairs, op.constant(column), axis=1) for column in (0, 1))
        flat = op.Mul(op.Sqrt(op.Mul(op.Log(op.Sub(1.0, first)), -2.0)), op.Cos(op.Mul(second, math.tau)))
    return op.reshape(flat, site.dims)


def _hashed(op: Builder, positions: ir.Value, high: ir.Value) -> ir.Value:
    x = _times(op, _folded(op, op.cast(positions, _WORD), 16), MULTIPLIERS[0])
    x = _times(op, _folded(op, op.BitwiseXor(x, high), 15), MULTIPLIERS[1])
    return _folded(op, x, 16)


def _folded(op: Builder, x: ir.Value, places: int) -> ir.Value:
    return op.BitwiseXor(x, op.BitShift(x, places, direction="RIGHT"))


def _times(op: Builder, x: ir.Value, factor: int) -> ir.Value:
    # ONNX defines a narrowing cast, but not overflow. As a signed word, the factor keeps the product within int64.
    return op.cast(op.Mul(op.cast(x, INT64), (factor + 2**31) % 2**32 - 2**31), _WORD)


def _halves(op: Builder, words: ir.Value, count: Dim) -> ir.Value:
    parts = op.BitwiseAnd(words, 0xFFFF), op.BitShift(words, 16, direction="RIGHT")
    pairs = op.Concat(*(op.Unsqueeze(op.cast(part, _FLOAT), [1]) for part in parts), axis=1)
    return op.Slice(op.Reshape(pairs, [-1]), [0], op.shape([count]))


def _uniform(op: Builder, words: ir.Value) -> ir.Value:
    return op.Mul(op.cast(op.BitShift(words, 32 - UNIFORM_BITS, direction="RIGHT"), _FLOAT), 2.0**-UNIFORM_BITS)
