"""A trace of one sample is often right for one sample only, as PyTorch's operators treat that size apart."""

import torch
from torch import Tensor

from ort_trainer._base.errors import ORTTrainerError
from ort_trainer._onnx.frontend import FileFrontend
from ort_trainer._torch.capture.functional_model import Call
from ort_trainer._torch.frontend import ModuleFrontend


def widened(frontend: ModuleFrontend, call: Call, inputs: list[Tensor]) -> list[Tensor]:
    """A batch of one sample becomes one of two, if the graph traced with those is right for both."""
    if isinstance(frontend, FileFrontend) or {len(tensor) for tensor in inputs if tensor.dim()} != {1}:
        return inputs
    doubled = [torch.cat([tensor, tensor]) if tensor.dim() else tensor for tensor in inputs]
    try:
        functional, captured = frontend.forward(call, doubled, training=False)
        if functional.desc is not None:
            functional.desc.check_shapes({name: tensor.shape for name, tensor in zip(call.names, doubled, strict=True)})
    except ORTTrainerError:
        return inputs
    return inputs if captured.guards.admit([x.shape for x in inputs], cautious=False) is None else doubled
