"""The public way to add a gradient rule."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from ort_trainer._base.errors import ConfigError
from ort_trainer._compile.autodiff.rules import RULES, Gradients, Rule, gradient_rule
from ort_trainer._graph.builder import Builder


class _Operators:
    """Shows a user's rule the builder's ONNX operators, and nothing else of it."""

    def __init__(self, builder: Builder) -> None:
        self.__builder = builder

    def __getattr__(self, op_type: str) -> Any:
        return self.__builder.__getattr__(op_type)


class _UserRule:
    """Calls a user's rule, and checks what it returns."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule

    def __call__(self, op: Builder, node: ir.Node, *grads: ir.Value | None) -> Gradients:
        results = self._rule(_Operators(op), node, *grads)
        if not isinstance(results, list | tuple) or len(results) != len(node.inputs):
            raise ConfigError(f"The gradient rule for {node.op_type} must return a list with one item for each input.")
        return results


def has_user_rule(op_type: str) -> bool:
    return isinstance(RULES.get(op_type), _UserRule)


def with_user_rules() -> list[str]:
    return list(filter(has_user_rule, RULES))


def has_user_rules() -> bool:
    return bool(with_user_rules())


def register_gradient(op_type: str) -> Callable[[Rule], Rule]:
    """Makes the decorated function the gradient rule of an ONNX operator, for models that are built from now on.

    It is called as `rule(op, node, *output_gradients)`. `op.Mul(a, b)` adds a node of opset 20, `node` is the
    `onnx_ir.Node` to differentiate, and an output that the loss does not depend on has None for its gradient. It
    returns a list with a gradient, or None, for each input. Broadcasting is undone for it.
    """
    if not isinstance(op_type, str):
        raise ConfigError('register_gradient takes the name of an ONNX operator: write @register_gradient("Det").')

    def register(rule: Rule) -> Rule:
        gradient_rule(op_type, broadcasts=True)(_UserRule(rule))
        return rule

    return register
