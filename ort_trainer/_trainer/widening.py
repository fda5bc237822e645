"""A trace of one sample is often right for one sample only, as PyTorch's operators treat that size apart."""

from collections.abc import Sequence

import sympy
import torch
from torch import Tensor

from ort_trainer._errors import ORTTrainerError
from ort_trainer._export.guards import ShapeGuards
from ort_trainer._export.subject import Call
from ort_trainer._lowering.sizes import deciding
from ort_trainer._trainer.programs import Programs


def widened(programs: Programs, call: Call, inputs: list[Tensor]) -> list[Tensor]:
    """A batch of one sample becomes one of two, if the graph traced with those is right for both."""
    if programs.file is not None or {len(tensor) for tensor in inputs if tensor.dim()} != {1}:
        return inputs
    doubled = [torch.cat([tensor, tensor]) if tensor.dim() else tensor for tensor in inputs]
    try:
        subject, captured = programs.forward(call, doubled, training=False)
        if subject.desc is not None:
            subject.desc.check_shapes({name: tensor.shape for name, tensor in zip(call.names, doubled, strict=True)})
    except ORTTrainerError:
        return inputs
    return doubled if _serves(captured.guards, inputs) else inputs


def _serves(guards: ShapeGuards, inputs: Sequence[Tensor]) -> bool:
    pairs = [pair for dims, x in zip(guards.shapes, inputs, strict=True) for pair in zip(dims, x.shape, strict=True)]
    sizes = {dim: sympy.Integer(size) for dim, size in pairs if dim.is_Symbol}
    try:
        fits = all(dim.xreplace(sizes) == size for dim, size in pairs)
        return fits and all(term.xreplace(sizes) is sympy.true for term in deciding(guards.conditions, guards.branches))
    except ZeroDivisionError:
        return False
