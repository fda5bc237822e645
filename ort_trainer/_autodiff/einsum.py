"""Einsum. Each operand's gradient is another Einsum, of the result's gradient and the other operands."""

import string

import onnx_ir as ir

from ort_trainer._autodiff.rules import Gradients, gradient_rule, unbroadcast
from ort_trainer._graph import UnsupportedNodeError, attribute, operands
from ort_trainer._graph.builder import Builder, Dim


def _spelled_out(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with no ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    spare = "".join(letter for letter in string.ascii_lowercase if letter not in equation)
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms = [
        term.replace("...", spare[max(counts) - count : max(counts)]) for term, count in zip(terms, counts, strict=True)
    ]
    return terms, result.replace("...", spare[: max(counts)])


@gradient_rule("Einsum")
def _einsum(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    inputs = operands(node)
    terms, result = _spelled_out(attribute(node, "equation"), list(map(op.rank, inputs)))
    if any(len(set(term)) < len(term) for term in terms):
        raise UnsupportedNodeError("the gradient of an Einsum that takes a diagonal is not built")
    sizes: dict[str, Dim] = {}
    for term, value in zip([result, *terms], [grad, *inputs], strict=True):
        sizes |= {letter: dim for letter, dim in zip(term, op.dims(value), strict=True) if sizes.get(letter, 1) == 1}
    grads = []
    for index, (term, value) in enumerate(zip(terms, inputs, strict=True)):
        others = [result, *terms[:index], *terms[index + 1 :]]
        shared = "".join(letter for letter in term if letter in "".join(others))
        equation = f"{','.join(others)}->{shared}"
        partial = op.Einsum(grad, *inputs[:index], *inputs[index + 1 :], equation=equation)
        if alone := [axis for axis, letter in enumerate(term) if letter not in shared]:
            partial = op.Unsqueeze(partial, alone)
        spread = op.Expand(partial, op.shape(op.dims(value)))
        spread.shape = ir.Shape([sizes[letter] for letter in term])
        grads.append(unbroadcast(op, spread, value))
    return grads
