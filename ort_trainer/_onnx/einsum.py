"""Einsum as sums and matrix products. The kernel of ONNX Runtime 1.19 overruns its memory on some equations."""

import string

import onnx_ir as ir

from ort_trainer._graph import attribute, operands
from ort_trainer._graph.builder import Builder

# A tensor, with a letter for each axis.
Lettered = tuple[ir.Value, str]


def as_products(op: Builder, node: ir.Node) -> ir.Value | None:
    """Rewrites an Einsum, unless it takes a diagonal."""
    inputs = operands(node)
    terms, result = _spelled_out(attribute(node, "equation"), list(map(op.rank, inputs)))
    if any(len(set(term)) < len(term) for term in terms):
        return None
    joined = _summed(op, (inputs[0], terms[0]), "".join([*terms[1:], result]))
    for index in range(1, len(inputs)):
        needed = "".join([*terms[index + 1 :], result])
        joined = _product(op, joined, _summed(op, (inputs[index], terms[index]), joined[1] + needed), needed)
    return _ordered(op, joined, result)


def _spelled_out(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Returns the letters of each operand and of the result, with no ellipsis."""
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


def _summed(op: Builder, tensor: Lettered, kept: str) -> Lettered:
    value, letters = tensor
    axes = [axis for axis, letter in enumerate(letters) if letter not in kept]
    return op.sum(value, axes), "".join(letter for letter in letters if letter in kept)


def _ordered(op: Builder, tensor: Lettered, letters: str) -> ir.Value:
    return op.transpose(tensor[0], map(tensor[1].index, letters))


def _product(op: Builder, first: Lettered, second: Lettered, needed: str) -> Lettered:
    """Multiplies two tensors, and sums over the letters that both have and that nothing needs afterwards."""
    shared = [letter for letter in first[1] if letter in second[1]]
    batch = "".join(letter for letter in shared if letter in needed)
    inner = "".join(letter for letter in shared if letter not in needed)
    rows, columns = ("".join(letter for letter in letters if letter not in shared) for _, letters in (first, second))
    left, right = (dict(zip(letters, op.dims(value), strict=True)) for value, letters in (first, second))
    for letter in inner:  # which broadcasts as well
        if 1 in (left[letter], right[letter]):
            left[letter] = right[letter] = right[letter] if left[letter] == 1 else left[letter]
    matrices = []
    for tensor, sizes, groups in ((first, left, (rows, inner)), (second, right, (inner, columns))):
        letters = batch + "".join(groups)
        value = op.expand(_ordered(op, tensor, letters), [sizes[letter] for letter in letters])
        flat = [op.product(sizes[letter] for letter in group) for group in groups]
        matrices.append(op.reshape(value, [*(sizes[letter] for letter in batch), *flat]))
    product = op.MatMul(*matrices)
    dims = [*op.dims(product)[:-2], *(left[letter] for letter in rows), *(right[letter] for letter in columns)]
    return op.reshape(product, dims), batch + rows + columns
