"""Connects the frontend for ONNX files to PyTorch's tensors, losses and optimizers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor, nn

from ort_trainer._base.errors import ConfigError, InputError
from ort_trainer._base.model_desc import ModelDesc
from ort_trainer._engine.settings import CurrentSettings
from ort_trainer._engine.weights import FixedTensors
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._onnx.batches import Conversions
from ort_trainer._onnx.file import OnnxFile
from ort_trainer._onnx.frontend import FileFrontend, place_tensors
from ort_trainer._onnx.interface import Interface
from ort_trainer._onnx.loss import Loss
from ort_trainer._onnx.named_losses import NamedLoss
from ort_trainer._runtime.device import Device
from ort_trainer._torch.arguments import LOSSES
from ort_trainer._torch.loss_graph import TorchLoss
from ort_trainer._torch.optimizers import wrap_optimizer
from ort_trainer._torch.tensors import as_ref, as_tensor, bindable, is_bindable, sort_input
from ort_trainer._torch.weights import ModuleWeights

# The `train` command imports no torch itself.
default_threads = torch.get_num_threads
seed_torch = torch.manual_seed


def file_frontend(
    file: OnnxFile,
    loss_fn: Callable[[Any, Any], Tensor] | None,
    desc: ModelDesc | None,
    optim_config: Any,
    device: Device,
    settings: CurrentSettings,
) -> tuple[ModuleWeights, FileFrontend]:
    """Returns the weights of a file and its loss, and a frontend whose steps take and return PyTorch's tensors."""
    optimizer = wrap_optimizer(optim_config)
    weights = ModuleWeights(None, loss_fn, optimizer, device, settings, _file_tensors(file, optim_config, device))
    name = next((name for name, function in LOSSES.items() if function is loss_fn), None)
    interface = Interface(file, name or loss_fn, desc)
    if file.weights and optimizer.group_of.keys().isdisjoint(file.weights):
        raise ConfigError(
            "An ONNX model has no parameters to make a torch.optim optimizer from. "
            "Pass a config from ort_trainer.optim, such as optim.AdamConfig(lr=1e-3)."
        )
    loss: Loss | None = None
    if name is not None:
        loss = NamedLoss(interface)
    elif loss_fn is not None:
        loss = TorchLoss(loss_fn, interface.scored, weights, device)
    conversions = Conversions(functools.partial(_to_ref, device.name), as_tensor, _cast, sort_input)
    return weights, FileFrontend(interface, loss, weights, device, conversions)


def torch_optimizer(file: OnnxFile, name: str, **settings: float) -> torch.optim.Optimizer:
    """Returns the `torch.optim` optimizer of this name, for the memory of the file's weights."""
    weights = [nn.Parameter(torch.from_numpy(file.arrays[key]), key not in file.tables) for key in file.weights]
    optimizer: torch.optim.Optimizer = getattr(torch.optim, name)(weights, **settings)
    return optimizer


def _file_tensors(file: OnnxFile, optim_config: Any, device: Device) -> FixedTensors:
    """Puts the file's state on the device. The weights of a `torch_optimizer` go with it, and become its owners."""
    fixed = place_tensors(file, device)
    if not isinstance(optim_config, torch.optim.Optimizer):
        return fixed
    refs = dict(fixed.refs)
    names = {array.ctypes.data: name for name, array in file.arrays.items()}
    for weight in optim_config.param_groups[0]["params"]:
        if (name := names.get(weight.data_ptr())) is not None:
            weight.data = as_tensor(refs[name])
            refs[name] = dataclasses.replace(refs[name], owner=weight)
    return dataclasses.replace(fixed, refs=refs)


def _to_ref(device: str, value: Any, name: str, training: bool) -> TensorRef:
    if type(value) is not Tensor or not is_bindable(value):
        if not isinstance(value, Tensor | np.ndarray | np.generic | int | float):
            raise InputError(f"Input {name!r} must be a tensor or a NumPy array, not {type(value).__name__}.")
        value = bindable(value, name, training, device)
    try:
        return as_ref(value)
    except TypeError:
        raise InputError(f"Input {name!r} has the dtype {value.dtype}, which ONNX has no tensors of.") from None


def _cast(tensor: TensorRef, dtype: ir.DataType) -> TensorRef:
    return as_ref(as_tensor(tensor).to(to_torch_dtype(dtype)))
