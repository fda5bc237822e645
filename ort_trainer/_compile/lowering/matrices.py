"""Factorizations as loops over rows, so that one graph serves every size. Each takes one batch axis."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from ort_trainer._graph import Dim, attribute, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.passes import Rewrite

_BOOL = ir.DataType.BOOL
_MAX_SWEEPS = 60  # ten are usual
_ORTHOGONAL = 1e-28  # the squared cosine at which two columns need no rotation
_NEGLIGIBLE = 1e-72  # and the squared product, for a matrix of about size 1, whose zero columns are rounding errors

# Takes the body's builder, the number of the round and the state. Returns the next state.
_Round = Callable[..., Sequence[ir.Value]]


def _loop(
    op: Builder, rounds: ir.Value, state: Sequence[ir.Value], step: _Round, goes_on: _Round | None = None
) -> list[ir.Value]:
    def new_input(like: ir.Value) -> ir.Value:
        return op.typed_as(ir.Value(name=op.names.numbered("carried/")), like)

    true = op.constant(True, _BOOL)
    number, condition, *carried = inputs = list(map(new_input, (op.constant(0), true, *state)))
    body = op.subgraph("round", inputs)
    results = step(body, number, *carried)
    conditions = [condition] if goes_on is None else goes_on(body, *results)
    for result, like in zip((*conditions, *results), inputs[1:], strict=True):
        body.graph.outputs.append(op.typed_as(body.Identity(result), like))
    last = op.node("Loop", [rounds, true, *state], {"body": body.graph}, outputs=len(state))
    return list(map(op.typed_as, last, state))


def _least(op: Builder, first: Dim, second: Dim) -> ir.Value:
    return op.Min(op.size(first), op.size(second))


def _line(op: Builder, x: ir.Value, index: ir.Value, axis: int) -> ir.Value:
    """Returns one row or column, and keeps its axis."""
    return op.Gather(x, op.Unsqueeze(index, [0]), axis=axis)


def _identity(op: Builder, rows: Dim, columns: Dim, dtype: ir.DataType | None) -> ir.Value:
    return op.cast(op.Equal(op.Unsqueeze(op.positions(rows), [1]), op.positions(columns)), dtype)


def _diagonal_row(op: Builder, x: ir.Value) -> ir.Value:
    batch, _, columns = op.dims(x)
    return op.GatherElements(x, op.expand(op.positions(columns), [batch, 1, columns]), axis=1)


def _or_one(op: Builder, divisor: ir.Value) -> ir.Value:
    return op.Where(op.Equal(divisor, 0.0), 1.0, divisor)


def _triangular_solve(op: Builder, node: ir.Node) -> ir.Value:
    """Substitutes one unknown in each round, into all other equations."""
    a, b = operands(node)
    is_upper = attribute(node, "upper")
    size = op.size(op.dims(a)[1])
    diagonal = _diagonal_row(op, a)
    multiples = op.Trilu(op.Div(a, diagonal), op.constant(1 if is_upper else -1), upper=is_upper)

    def substitute(body: Builder, number: ir.Value, rest: ir.Value) -> list[ir.Value]:
        index = body.Sub(-1, number) if is_upper else number
        return [body.Sub(rest, body.Mul(_line(body, multiples, index, 2), _line(body, rest, index, 1)))]

    return op.Div(_loop(op, size, [b], substitute)[0], op.swap(diagonal, 1, 2))


def _exchanged(op: Builder, order: ir.Value, index: ir.Value, other: ir.Value, positions: ir.Value) -> ir.Value:
    """Exchanges two entries along the last axis: the one at `index`, and for each row its own `other`."""
    moved = op.Where(op.Equal(positions, other), _line(op, order, index, -1), order)
    return op.Where(op.Equal(positions, index), op.GatherElements(order, other, axis=-1), moved)


def _exchanges(op: Builder, node: ir.Node) -> ir.Value:
    start, pivots = operands(node)
    positions = op.positions(op.dims(start)[2])

    def exchange(body: Builder, index: ir.Value, order: ir.Value) -> list[ir.Value]:
        return [_exchanged(body, order, index, _line(body, pivots, index, 2), positions)]

    return _loop(op, op.size(op.dims(pivots)[2]), [start], exchange)[0]


def _elimination(op: Builder, node: ir.Node) -> list[ir.Value]:
    """Gaussian elimination of a matrix that is not wide. Its rows stay in place until the end."""
    (a,) = operands(node)
    batch, rows, columns = op.dims(a)
    row_numbers, column_numbers = op.positions(rows), op.positions(columns)
    row_shape, whole_shape = op.shape([batch, 1, columns]), op.shape([batch, rows, columns])

    def eliminate(
        body: Builder, index: ir.Value, rest: ir.Value, is_open: ir.Value, pivots: ir.Value, order: ir.Value
    ) -> list[ir.Value]:
        column = body.Gather(rest, index, axis=2)
        if attribute(node, "pivot"):
            sizes = body.Abs(body.GatherElements(column, order, axis=1))
            place = body.ArgMax(body.Where(body.Less(row_numbers, index), -1.0, sizes), axis=1)
            order = _exchanged(body, order, index, place, row_numbers)
            pivots = body.Where(body.Equal(column_numbers, index), place, pivots)
        chosen = _line(body, order, index, 1)
        is_open = body.Where(body.Equal(row_numbers, chosen), 0.0, is_open)
        row = body.GatherElements(rest, body.Expand(body.Unsqueeze(chosen, [2]), row_shape), axis=1)
        multiples = body.Div(body.Mul(column, is_open), _or_one(body, body.GatherElements(column, chosen, axis=1)))
        ahead = body.Where(body.Greater(column_numbers, index), row, 0.0)
        return [body.Sub(rest, body.Mul(body.Unsqueeze(multiples, [2]), ahead)), is_open, pivots, order]

    all_open = op.expand(op.constant(1, a.dtype), [batch, rows])
    start = [a, all_open, op.expand(column_numbers, [batch, columns]), op.expand(row_numbers, [batch, rows])]
    rest, _, pivots, order = _loop(op, op.size(columns), start, eliminate)
    ordered = op.typed_as(op.GatherElements(rest, op.Expand(op.Unsqueeze(order, [2]), whole_shape), axis=1), a)
    lower = op.Div(ordered, _or_one(op, _diagonal_row(op, ordered)))
    return [op.Where(op.Greater(op.Unsqueeze(row_numbers, [1]), column_numbers), lower, ordered), pivots, order]


def _reflections(op: Builder, node: ir.Node) -> list[ir.Value]:
    """Householder's QR, with the signs and the storage of LAPACK's geqrf."""
    (a,) = operands(node)
    batch, rows, columns = op.dims(a)
    row_numbers, column_numbers = op.Unsqueeze(op.positions(rows), [1]), op.positions(columns)

    def reflect(body: Builder, index: ir.Value, packed: ir.Value, scales: ir.Value) -> list[ir.Value]:
        column = _line(body, packed, index, 2)
        head = _line(body, column, index, 1)
        is_below, is_head = body.Greater(row_numbers, index), body.Equal(row_numbers, index)
        tail = body.Where(is_below, column, 0.0)
        squares = body.ReduceSum(body.Mul(tail, tail), [1])
        length = body.Sqrt(body.Add(squares, body.Mul(head, head)))
        new_head = body.Where(
            body.Equal(squares, 0.0), head, body.Where(body.Less(head, 0.0), length, body.Neg(length))
        )
        gap = body.Sub(head, new_head)
        scale = body.Neg(body.Div(gap, _or_one(body, new_head)))
        vector = body.Where(is_head, 1.0, body.Div(tail, _or_one(body, gap)))
        shares = body.Mul(body.MatMul(body.Transpose(vector, perm=[0, 2, 1]), packed), scale)
        reflected = body.Sub(packed, body.Mul(vector, body.Where(body.Greater(column_numbers, index), shares, 0.0)))
        stored = body.Where(is_below, vector, body.Where(is_head, new_head, column))
        is_current = body.Equal(column_numbers, index)
        return [body.Where(is_current, stored, reflected), body.Where(is_current, scale, scales)]

    count = _least(op, rows, columns)
    packed, scales = _loop(op, count, [a, op.zeros([batch, 1, columns], a.dtype)], reflect)
    return [packed, op.Slice(op.Squeeze(scales, [1]), [0], op.Unsqueeze(count, [0]), [1])]


def _rotations(op: Builder, node: ir.Node) -> ir.Value:
    """One-sided Jacobi: rotates pairs of columns until all are orthogonal, and returns the product of the rotations.

    Half of the columns face the others, and all but one move on in each round, as in a tournament.
    """
    (a,) = operands(node)
    batch, rows, columns = op.dims(a)
    count, height = op.shape([columns]), op.shape([rows])
    half = op.Div(op.Add(count, 1), 2)
    seats = op.Squeeze(op.Mul(half, 2))
    lines = op.Concat(
        op.swap(a, 1, 2), op.expand(_identity(op, columns, columns, a.dtype), [batch, columns, columns]), axis=2
    )
    lines = op.Pad(lines, op.Concat([0, 0, 0, 0], op.Mod(count, 2), [0], axis=0))  # a column of zeros never rotates
    seat = op.Range(0, seats, 1)
    circle = op.Max(op.Sub(seats, 1), 1)
    next_seats = op.Where(op.Equal(seat, 0), 0, op.Add(op.Mod(seat, circle), 1))
    near = op.Range(0, op.Squeeze(half), 1)
    far = op.Sub(op.Sub(seats, 1), near)
    new_places = op.Gather(op.Concat(near, far, axis=0), next_seats)

    def rotate(body: Builder, _: ir.Value, lines: ir.Value, quiet_rounds: ir.Value) -> list[ir.Value]:
        first, second = (body.Gather(lines, side, axis=1) for side in (near, far))
        x, y = (body.Slice(side, [0], height, [2]) for side in (first, second))
        xx, yy, xy = (body.ReduceSum(body.Mul(*pair), [2]) for pair in ((x, x), (y, y), (x, y)))
        square, gap = body.Mul(xy, xy), body.Mul(body.Sub(yy, xx), 0.5)
        is_needed = body.Greater(square, body.Add(body.Mul(body.Mul(xx, yy), _ORTHOGONAL), _NEGLIGIBLE))
        root = body.Sqrt(body.Add(body.Mul(gap, gap), square))
        divisor = body.Add(gap, body.Where(body.Less(gap, 0.0), body.Neg(root), root))
        tangent = body.Where(is_needed, body.Div(xy, divisor), 0.0)
        cosine = body.Div(1.0, body.Sqrt(body.Add(body.Mul(tangent, tangent), 1.0)))
        sine = body.Mul(tangent, cosine)
        turned = (
            body.Sub(body.Mul(first, cosine), body.Mul(second, sine)),
            body.Add(body.Mul(first, sine), body.Mul(second, cosine)),
        )
        is_quiet = body.Equal(body.ReduceSum(body.cast(is_needed, a.dtype), keepdims=0), 0.0)
        moved = body.Gather(body.Concat(*turned, axis=1), new_places, axis=1)
        return [moved, body.Where(is_quiet, body.Add(quiet_rounds, 1), 0)]

    def goes_on(body: Builder, _: ir.Value, quiet_rounds: ir.Value) -> list[ir.Value]:
        return [body.Less(quiet_rounds, circle)]

    lines, _ = _loop(op, op.Mul(circle, _MAX_SWEEPS), [lines, op.constant(0)], rotate, goes_on)
    vectors = op.Slice(lines, height, op.Add(height, count), [2])
    # The spare column is the one without a vector.
    _, real = op.node("TopK", [op.ReduceSum(op.Mul(vectors, vectors), [2]), count], {"axis": 1}, outputs=2)
    return op.Transpose(
        op.GatherElements(vectors, op.Expand(real, op.shape([batch, columns, columns])), axis=1), perm=[0, 2, 1]
    )


RULES: dict[str, Rewrite] = {
    "TriangularSolve": _triangular_solve,
    "Elimination": _elimination,
    "Exchanges": _exchanges,
    "Reflections": _reflections,
    "Rotations": _rotations,
}
