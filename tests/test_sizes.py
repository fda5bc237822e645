"""Terms of sizes compute what SymPy does, also after a round trip through JSON."""

import json
import operator
import random

import pytest
import sympy
from torch.utils._sympy import functions

from ort_trainer._graph import sizes
from ort_trainer._torch.tracing.guards import _term as term_of

SYMBOLS = sympy.symbols("s0:3", integer=True, positive=True)

# Each takes two integers and gives one. A divisor is kept from being 0.
ARITHMETIC = [
    operator.add,
    operator.sub,
    operator.mul,
    sympy.Min,
    sympy.Max,
    lambda a, b: abs(a - b),
    lambda a, b: a**2 - b,
    lambda a, b: sympy.Mod(a, abs(b) + 1),
    lambda a, b: sympy.floor(a / (abs(b) + 1)),
    lambda a, b: sympy.ceiling(a / 3 - b / 7),
    lambda a, b: sympy.Piecewise((a, SYMBOLS[0] > 4), (b, SYMBOLS[1] < 3), (a + b, True)),
    lambda a, b: functions.FloorDiv(a, SYMBOLS[2]) + b,
    lambda a, b: functions.PythonMod(a, -SYMBOLS[2]) + b,
]
COMPARISONS = [sympy.Eq, sympy.Ne, sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge]
LOGIC = [sympy.And, sympy.Or, lambda a, b: sympy.Not(sympy.And(a, b))]


def draw_integer(draw, depth):
    if depth == 0:
        return draw.choice([*SYMBOLS, sympy.Integer(draw.randint(-5, 9))])
    return draw.choice(ARITHMETIC)(draw_integer(draw, depth - 1), draw_integer(draw, draw.randrange(depth)))


def draw_condition(draw):
    sides = [draw.choice(COMPARISONS)(draw_integer(draw, 1), draw_integer(draw, 1)) for _ in range(2)]
    return draw.choice(LOGIC)(*sides)


@pytest.mark.parametrize("seed", range(40))
def test_random_terms_agree_with_sympy(seed):
    draw = random.Random(seed)
    for expression, kind in ((draw_integer(draw, 3), int), (draw_condition(draw), bool)):
        term = term_of(expression)
        assert sizes.from_json(json.loads(json.dumps(term))) == term
        assert sizes.symbols(term) == {symbol.name for symbol in expression.free_symbols}
        for _ in range(5):
            values = {symbol: sympy.Integer(draw.randint(1, 9)) for symbol in SYMBOLS}
            actual = sizes.evaluate(term, {symbol.name: int(value) for symbol, value in values.items()})
            assert actual == kind(expression.xreplace(values)), (expression, values)


def test_fractions_of_large_sizes_are_exact():
    term = term_of(sympy.floor(SYMBOLS[0] / SYMBOLS[1]))
    assert sizes.evaluate(term, {"s0": 3 * 2**60 - 1, "s1": 3}) == 2**60 - 1


def test_a_term_that_is_not_defined_raises():
    with pytest.raises(ArithmeticError):
        sizes.evaluate(term_of(1 / (SYMBOLS[0] - 2)), {"s0": 2})
