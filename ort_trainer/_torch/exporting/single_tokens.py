"""Lets the file of a language model take one token or one sequence, where its graph is right for that.

Such models test for a size of 1 to take a shortcut, such as leaving out the causal mask, and so the trace is guarded
against it. The long way usually gives the same results, which a comparison with PyTorch has to show.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir
import torch
from torch import Tensor

from ort_trainer._deploy.standalone import plain_runner
from ort_trainer._graph.guards import ShapeGuards, Shapes
from ort_trainer._graph.sizes import Formula, Sizes, Term, evaluate, symbols
from ort_trainer._torch.capture.functional_model import FunctionalModel
from ort_trainer._torch.check import matches_pytorch
from ort_trainer._torch.exporting.ports import feeds_of

_MAX_AXES = 4  # as each combination is tried


def has_tokens(inputs: Sequence[Tensor]) -> bool:
    return any(x.dim() == 2 and x.dtype in (torch.int32, torch.int64) for x in inputs)


def admits(guards: ShapeGuards, conditions: Sequence[Term], shapes: Shapes) -> bool:
    """Tells whether a file that checks these conditions takes these shapes."""
    return replace(guards, branches=tuple(conditions)).admit(shapes, cautious=False) is not None


def find_right_sizes(
    model: ir.Model, guards: ShapeGuards, functional: FunctionalModel, inputs: Sequence[Tensor], threads: int
) -> list[Sizes]:
    """Returns sizes with ones among them that the guards refuse, but at which the model gives PyTorch's results."""
    if not has_tokens(inputs):
        return []
    run = plain_runner(model, threads)

    def is_right(batch: list[Tensor]) -> bool:
        try:
            outputs = run(feeds_of(functional, batch)).values()
            return matches_pytorch(functional, batch, list(map(torch.from_numpy, outputs)))
        except Exception:  # the model or the graph does not take these sizes
            return False

    found = []
    for cut in _cuts(guards, functional.call.names):
        batches = list(_batches(guards, inputs, functional.call.names, cut))
        shapes = [x.shape for x in batches[0]]
        sizes = replace(guards, branches=()).admit(shapes, cautious=False)
        if sizes is not None and guards.admit(shapes, cautious=False) is None and all(map(is_right, batches)):
            found.append(sizes)
    return found


def loosened(conditions: list[Term], right_sizes: Sequence[Sizes], known: Collection[str]) -> list[Term]:
    """Also admits batches that have their ones on the same axes as these sizes, and keep to the other conditions."""
    if not conditions or not right_sizes:
        return conditions
    choices = [Formula("and", tuple(conditions))]
    for sizes in right_sizes:
        ones = {name for name, size in sizes.items() if size == 1}
        axes = [Formula("eq" if name in ones else "ne", (name, 1)) for name in sizes if name in known]
        others = [term for term in conditions if _holds(term, sizes) or ones.isdisjoint(symbols(term))]
        choices.append(Formula("and", (*axes, *others)))
    return [Formula("or", tuple(choices))]


def _holds(condition: Term, sizes: Sizes) -> bool:
    try:
        return bool(evaluate(condition, sizes))
    except (ArithmeticError, ValueError):
        return False


def _cuts(guards: ShapeGuards, names: Sequence[str]) -> Iterator[set[str]]:
    """Yields sets of symbols to make 1. Ids, masks and labels have a symbol each, but must be cut together."""
    axes: dict[object, set[str]] = {}
    for name, terms, shape in zip(names, guards.shapes, guards.example, strict=True):
        for axis, (term, size) in enumerate(zip(terms[:2], shape, strict=False)):
            if isinstance(term, str) and size > 1:
                is_decoders = axis == 1 and name.startswith("decoder_")  # even if it is as long as the encoder's input
                axes.setdefault((axis, size, is_decoders), set()).add(term)
    groups = list(axes.values())[:_MAX_AXES]
    for count in range(1, len(groups) + 1):
        for chosen in itertools.combinations(groups, count):
            yield set().union(*chosen)


def _batches(
    guards: ShapeGuards, inputs: Sequence[Tensor], names: Sequence[str], cut: set[str]
) -> Iterator[list[Tensor]]:
    """Yields the example's first part and its last, and the first with masks inverted, since those are often all 1."""
    first, last = (
        [_narrowed(x, terms, dict.fromkeys(cut, index)) for x, terms in zip(inputs, guards.shapes, strict=True)]
        for index in (0, -1)
    )
    yield first
    yield last
    masks = [x.dtype == torch.bool or "mask" in name for x, name in zip(first, names, strict=True)]
    if any(masks):
        yield [(x == 0).to(x.dtype) if is_mask else x for x, is_mask in zip(first, masks, strict=True)]


def _narrowed(tensor: Tensor, terms: Sequence[Term], starts: Mapping[Term, int]) -> Tensor:
    for axis, term in enumerate(terms):
        if term in starts:
            tensor = tensor.narrow(axis, starts[term], 1)
    return tensor.clone(memory_format=torch.contiguous_format)
