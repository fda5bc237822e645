"""Finds the strides that a traced tensor has in PyTorch, for the example batch.

Few models depend on them, so they are worked out only when someone asks, by going through the calls again.
"""

import contextlib
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ort_trainer._torch import compat
from ort_trainer._torch.tracing.symbols import example_of, expression_of
from ort_trainer._torch.tracing.tensor import Alias, TracedTensor, View
from ort_trainer._torch.tracing.values import SYMBOLIC_NUMBERS, as_key, leaves, mapped

_ANY_SIZE = 2  # stands for a size that depends on data


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Layouts:
    def __init__(self) -> None:
        self._pending: list[tuple[Any, Any, Any]] = []
        self._known: dict[Alias, Layout] = {}
        self._results: dict[Hashable, list[Layout]] = {}

    def note_input(self, alias: Alias, example: Tensor) -> None:
        self._known[alias] = _layout_of(example)

    def note_call(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Any) -> None:
        self._pending.append(
            (operator, mapped(TracedTensor, _alias_of, (args, kwargs)), mapped(TracedTensor, _alias_of, results))
        )

    def example(self, alias: Alias) -> Tensor:
        """Returns a tensor on the meta device with the alias's layout."""
        with compat.plain_tensors():
            for operator, arguments, results in self._pending:
                self._follow(operator, arguments, results)
            self._pending.clear()
            return _empty(self._layout(alias), "meta")

    def is_copy(self, base: Alias, view: View) -> bool:
        """Tells whether this call of `reshape` or `contiguous` copies in PyTorch."""
        example = self.example(base)
        with compat.plain_tensors():
            result = view.operator(example, *mapped(SYMBOLIC_NUMBERS, _example_size, view.args), **view.kwargs)
            return result.untyped_storage() is not example.untyped_storage()

    def _follow(self, operator: Any, arguments: Any, results: Any) -> None:
        arguments = mapped(SYMBOLIC_NUMBERS, _example_size, arguments)
        key = operator, as_key(arguments, self._key_of)
        if key not in self._results:
            self._results[key] = []
            # It fails where a shape depends on data, or a composite has relied on contiguity. The result is contiguous.
            with contextlib.suppress(RuntimeError, ValueError), self._fake_mode:
                args, kwargs = mapped(Alias, lambda alias: _empty(self._layout(alias), "cpu"), arguments)
                fakes = leaves(operator(*args, **kwargs))
                self._results[key] = [_layout_of(fake) for fake in fakes if isinstance(fake, Tensor)]
        aliases = [alias for alias in leaves(results) if isinstance(alias, Alias)]
        self._known.update(zip(aliases, self._results[key], strict=False))

    def _key_of(self, operand: Any) -> Hashable:
        return self._layout(operand) if isinstance(operand, Alias) else id(operand)

    def _layout(self, alias: Alias) -> Layout:
        if alias in self._known:
            return self._known[alias]
        if alias.parent is not None and alias.parent.type is alias.type:  # detached by no_grad
            return self._layout(alias.parent)
        shape, strides = (tuple(map(_example_size, sizes)) for sizes in (alias.type.shape, alias.type.strides))
        return Layout(alias.type.dtype, shape, strides)

    @functools.cached_property
    def _fake_mode(self) -> Any:
        return compat.fake_mode(None)


def _alias_of(tensor: TracedTensor) -> Alias:
    return tensor.alias


def _example_size(size: Any) -> Any:
    example = example_of(size)
    if example is not None:
        return example
    if not isinstance(size, torch.SymInt):
        return _ANY_SIZE
    formula, symbols = expression_of(size), size.node.shape_env
    if not isinstance(formula, int):  # such sizes must still fit one another, as in a reshape
        guesses = {symbol: max(symbols.readings.get(symbol, 0), _ANY_SIZE) for symbol in formula.free_symbols}
        formula = formula.xreplace(guesses | symbols.backed_var_to_val)
    return int(formula)


def _layout_of(tensor: Tensor) -> Layout:
    return Layout(tensor.dtype, tuple(tensor.shape), tensor.stride())


def _empty(layout: Layout, device: str) -> Tensor:
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)
