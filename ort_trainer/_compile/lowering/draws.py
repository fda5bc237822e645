"""The draws of `_runtime/noise.py` in standard operators, for bundles and for sizes that only a run knows."""

import math

import onnx_ir as ir

from ort_trainer._graph import attribute, operands
from ort_trainer._graph.builder import INT64, Builder, Dim
from ort_trainer._graph.noise import DRAWS, MASK_LEVELS, MULTIPLIERS, PINNED_KEY, UNIFORM_BITS, Distribution
from ort_trainer._graph.passes import Rewrite

_WORD = ir.DataType.UINT32
_FLOAT = ir.DataType.FLOAT


def hashed_draws(op: Builder, distribution: Distribution, low: ir.Value, high: ir.Value, count: Dim) -> ir.Value:
    """Returns a float32 vector of draws, given the two halves of the key as int64."""

    def words(length: ir.Value) -> ir.Value:
        return _hashed(op, op.Add(op.Range(0, length, 1), low), op.cast(high, _WORD))

    if distribution == "bits":
        return _halves(op, words(op.Div(op.Add(op.size(count), 1), 2)), count)
    if distribution == "uniform":
        return _uniform(op, words(op.size(count)))
    pairs = op.reshape(_uniform(op, words(op.Mul(op.size(count), 2))), [count, 2])
    first, second = (op.Gather(pairs, op.constant(column), axis=1) for column in (0, 1))
    return op.Mul(op.Sqrt(op.Mul(op.Log(op.Sub(1.0, first)), -2.0)), op.Cos(op.Mul(second, math.tau)))


def _draws(op: Builder, node: ir.Node) -> ir.Value:
    keys, like = operands(node)
    distribution = attribute(node, "distribution")
    key = op.Gather(keys, op.constant(attribute(node, "site")))
    low = op.cast(op.cast(key, _WORD), INT64)
    high = op.cast(op.BitShift(key, 32, direction="RIGHT"), INT64)
    dims = op.dims(like)
    count = op.product(dims)
    flat = hashed_draws(op, distribution, low, high, count)
    if distribution == "uniform":  # pinned ones follow dropout's bits
        bits = hashed_draws(op, "bits", low, high, count)
        flat = op.Where(op.Equal(op.cast(key, INT64), PINNED_KEY), op.Div(op.Add(bits, 0.5), float(MASK_LEVELS)), flat)
    return op.reshape(flat, dims)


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


RULES: dict[str, Rewrite] = {DRAWS: _draws}
