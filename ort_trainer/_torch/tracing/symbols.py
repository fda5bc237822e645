"""The sizes of a trace as symbols, and the conditions on them under which the trace is right."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import sympy
import torch

from ort_trainer._torch import compat
from ort_trainer._torch.tracing import askers
from ort_trainer._torch.tracing.values import SYMBOLIC_NUMBERS, Size

# PyTorch tries to prove each guard and to learn from it. On longer formulas that takes seconds, and finds nothing.
_MAX_REASONED_LENGTH = 14

_Result = TypeVar("_Result")


class Symbols(compat.ShapeEnvWithoutPlaces):
    """PyTorch's reasoning about sizes, except that it does not rule out size 1 where that changes nothing.

    PyTorch asks whether a size is 1 all the time, to choose strides or a shortcut. A graph has no strides, and the
    general way gives the same values. So such a question is answered with no, and leaves no guard.
    """

    def __init__(self) -> None:
        super().__init__(specialize_zero_one=False, duck_shape=False)
        self.asked_by_model: list[sympy.Basic] = []  # the guards that are branches in the user's code
        self.long_guards: list[sympy.Basic] = []  # those that PyTorch does not know of
        self.answer_on_data: Callable[[Any], Any] = lambda question: None  # None if it has no answer
        self.readings: dict[sympy.Symbol, float] = {}  # what an eager run has had for those that depend on data
        self._unanswered: list[Exception] = []
        self._is_inferring = False
        self._may_pretend = False  # that a size is not 1, although it is in the example
        self._has_pretended = False
        self._is_strict = False

    def new_size(self, name: str, example: int) -> Size:
        return compat.new_size(self, name, example)

    def generally(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Calls a function as if no size were 1, or else, if that fails, with true answers."""
        if self._may_pretend or self._is_strict:
            return function(*args)
        self._may_pretend, self._has_pretended = True, False
        try:
            return function(*args)
        except Exception:
            if not self._has_pretended:
                raise
            with self.strictly():
                return function(*args)
        finally:
            self._may_pretend = False

    @contextlib.contextmanager
    def strictly(self) -> Iterator[None]:
        """Answers every question truly, and guards the answer."""
        before, self._is_strict = self._is_strict, True
        try:
            yield
        finally:
            self._is_strict = before

    @contextlib.contextmanager
    def inferring(self) -> Iterator[None]:
        """Surrounds code that only works out the type of a result."""
        before, self._is_inferring = self._is_inferring, True
        try:
            yield
        finally:
            self._is_inferring = before

    def raise_if_caught(self) -> None:
        """Raises again for a question without an answer, if the model's own `except` has hidden that."""
        unanswered, self._unanswered = self._unanswered, []
        for error in filter(askers.has_reached_the_model, unanswered):
            raise error

    def evaluate_expr(self, question: Any, hint: Any = None, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        answer = self._general_answer(question, hint, kwargs.get("fallback_value"))
        if answer is not None:
            return answer
        if isinstance(hint, bool) and _is_long(question):
            answer = sympy.sympify(hint)
            guards = [question if hint else sympy.Not(question)]
            self.long_guards += guards
        else:
            known = len(self.guards)
            try:
                answer = super().evaluate_expr(question, hint, *args, **kwargs)
            except compat.GuardOnDataDependentSymNode as error:
                if (answer := self.answer_on_data(question)) is None:
                    self._unanswered.append(error)
                    raise
            guards = [guard.expr for guard in self.guards[known:]]
        if guards and askers.is_model_asking():
            self.asked_by_model += guards
        return answer

    def _general_answer(self, question: Any, hint: Any, default: bool | None) -> Any:
        """PyTorch gives a `default` answer with a question where its code is right for all sizes with that answer."""
        if self._is_strict or not isinstance(hint, bool) or (default is None and not self._is_inferring):
            return None
        is_about_strides = self._is_inferring and default is not None
        comparisons = question.atoms(sympy.Rel)
        tests = [test for test in comparisons if _tests_for_one(test) or (is_about_strides and _tests_for_few(test))]
        answer = sympy.sympify(question.xreplace({test: test.func in (sympy.Ne, sympy.Ge) for test in tests}))
        if not tests or answer not in (sympy.true, sympy.false):
            return None
        if not self._is_inferring and bool(answer) != default:
            return None
        if bool(answer) != hint:
            if not self._may_pretend:
                return None
            self._has_pretended = True
        return answer


def _is_long(formula: sympy.Basic) -> bool:
    return sum(1 for _ in sympy.preorder_traversal(formula)) > _MAX_REASONED_LENGTH


def _tests_for_one(test: Any) -> bool:
    if test.func not in (sympy.Eq, sympy.Ne) or sympy.S.One not in test.args:
        return False
    return not any("Mod" in type(part).__name__ for part in sympy.preorder_traversal(test))


def _tests_for_few(test: Any) -> bool:
    """Tells whether it asks if a tensor has too few elements for its strides to matter."""
    return test.rhs == 0 if test.func in (sympy.Eq, sympy.Ne) else test.func in (sympy.Lt, sympy.Ge) and test.rhs == 2


def expression_of(number: Any) -> Any:
    """Returns a symbolic number's formula, with all that is known by now applied. A plain number stays as it is."""
    if not isinstance(number, SYMBOLIC_NUMBERS):
        return number
    expression = number.node.expr
    return int(expression) if expression.is_Integer and isinstance(number, torch.SymInt) else expression


def example_of(number: Any) -> Any:
    """Returns the number's value for the example batch, or None if it depends on data."""
    return number.node.hint if isinstance(number, SYMBOLIC_NUMBERS) else number


def is_same(a: Size, b: Size) -> bool:
    """Tells whether two sizes have the same formula. It leaves no guard."""
    return a is b or bool(expression_of(a) == expression_of(b))


def require_same(a: Size, b: Size) -> None:
    """Guards that two sizes are equal. Raises if they differ in the example."""
    if not is_same(a, b):
        compat.assume(a == b, lambda: f"the sizes {example_of(a)} and {example_of(b)} must be equal")


def is_one(size: Size) -> bool:
    """Asks where the answer matters, and so guards it."""
    if isinstance(size, int):
        return size == 1
    with size.node.shape_env.strictly():
        return bool(size == 1)
