"""Names and feeds the inputs and outputs of a module's exported graph."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ort_trainer._base import nesting
from ort_trainer._base.nesting import Container, Layout
from ort_trainer._deploy.interface import Interface
from ort_trainer._deploy.standalone import run_plainly
from ort_trainer._engine.frontend import Call
from ort_trainer._graph.half_ports import widened
from ort_trainer._graph.ports import Port, Role
from ort_trainer._torch.capture.functional_model import FunctionalModel
from ort_trainer._torch.check import matches_pytorch
from ort_trainer._torch.tensors import as_real, as_ref


def parts_of(call: Call) -> tuple[Layout, ...]:
    """Returns the layouts of the positional arguments, the keywords and, if there is one, the label for loss_fn."""
    assert isinstance(call.layout, Container)
    return call.layout.children


def has_label(call: Call) -> bool:
    return len(parts_of(call)) > 2


def count_tensors(layout: Layout) -> int:
    return len(list(nesting.leaf_paths(layout, "")))


def output_names(functional: FunctionalModel, layout: Layout, loss_index: int | None) -> list[str]:
    """Names all that a step returns in this layout."""
    if functional.desc is not None and (has_label(functional.call) or functional.loss_fn is None):
        return [output.name for output in functional.desc.outputs]
    if isinstance(layout, Container) and layout.keys is not None:
        pairs = zip(layout.keys, layout.children, strict=True)
        return [path for key, child in pairs for path in nesting.leaf_paths(child, str(key))]
    count = count_tensors(layout) - (loss_index is not None)
    names = ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
    if loss_index is not None:
        names.insert(loss_index, "loss")
    return names


def interface_of(functional: FunctionalModel, outputs: Sequence[str]) -> Interface:
    return Interface(functional.call.names, outputs, functional.desc, functional.state.keys())


def feeds_of(functional: FunctionalModel, inputs: Sequence[Tensor]) -> dict[str, np.ndarray]:
    """Returns the state and the batch, by the names of their ports. A portable model has none of 16 bits."""
    tensors = {Port(Role.STATE, name): tensor for name, tensor in functional.state.items()}
    tensors |= {Port(Role.BATCH, index): tensor for index, tensor in enumerate(inputs)}
    return {port.name: widened(as_ref(as_real(x.detach().cpu()).contiguous()).numpy()) for port, x in tensors.items()}


def computes_evaluation(model: ir.Model, functional: FunctionalModel, inputs: Sequence[Tensor], threads: int) -> bool:
    """Tells whether a portable model with dropout off gives what a functional model in evaluation mode does."""
    outputs = run_plainly(model, feeds_of(functional, inputs), threads).values()
    return matches_pytorch(functional, inputs, list(map(torch.from_numpy, outputs)))
