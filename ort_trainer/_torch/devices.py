"""Chooses the device, threads, kernels and precision that sessions run with."""

import functools
import itertools
import logging
import os
from collections.abc import Sequence

import onnx_ir as ir
import torch
from torch import nn

from ort_trainer import _native
from ort_trainer._base.errors import DeviceError
from ort_trainer._base.options import ORTTrainerOptions
from ort_trainer._base.validation import warn
from ort_trainer._graph.target import Recompute, Target
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.device import CpuDevice, Device
from ort_trainer._torch.cuda import TorchCudaDevice, cuda_settings, require_cuda
from ort_trainer._torch.tensors import mark_written

_logger = logging.getLogger("ort_trainer")


class TorchCpuDevice(CpuDevice):
    def mark_written(self, tensors: Sequence[TensorRef]) -> None:
        mark_written(tensors)


def choose_device(model: nn.Module, options: ORTTrainerOptions) -> Device:
    place = training_device(model, options)
    if place.type == "cpu":
        return TorchCpuDevice(target_for(options, cuda=False), options.session_options)
    settings = cuda_settings(place.index, options)
    return TorchCudaDevice(settings, target_for(options, cuda=True), options.session_options)


def target_for(options: ORTTrainerOptions, *, cuda: bool) -> Target:
    if cuda and options.utils.native_kernels:
        raise DeviceError("The native kernels are for the CPU. Leave the option utils.native_kernels out on a GPU.")
    given = options.session_options
    mixed = options.mixed_precision
    transformer = options.graph_transformer
    return Target(
        cuda=cuda,
        threads=options.device.threads or (given and given.intra_op_num_threads) or torch.get_num_threads(),
        native=not cuda and _use_native_kernels(options.utils.native_kernels),
        contrib=options._internal_use.enable_onnx_contrib_ops,
        half=ir.DataType[mixed.dtype.upper()] if mixed.enabled else None,
        recompute=Recompute(
            layers=transformer.transformer_layer_recompute,
            layer_count=transformer.number_recompute_layers,
            gelu=transformer.gelu_recompute,
            attention_dropout=transformer.attn_dropout_recompute,
        ),
        # A GPU selects as fast as it multiplies, and in mixed precision a non-finite gradient is routine.
        exact_masks=cuda or mixed.enabled,
    )


def training_device(model: nn.Module, options: ORTTrainerOptions) -> torch.device:
    """The option device.id, or else where the model is. A GPU always has its index."""
    places = list(dict.fromkeys(tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())))
    if foreign := [place for place in places if place.type not in ("cpu", "cuda")]:
        raise DeviceError(f"The model is on {foreign[0]}, but only the CPU and CUDA train. Move it to one of them.")
    if options.device.id is None and len(places) > 1:
        raise DeviceError(f"The model is spread over {', '.join(map(str, places))}. Set the option device.id to one.")
    device = torch.device(options.device.id or next(iter(places), "cpu"))
    if device.type == "cpu":
        return torch.device("cpu")
    require_cuda()
    local_rank = _local_rank(options)
    if device.index is None:
        gpus = [place for place in places if place.type == "cuda"]
        device = gpus[0] if gpus else torch.device("cuda", _default_gpu(local_rank))
    if not 0 <= device.index < (count := torch.cuda.device_count()):
        raise DeviceError(f"There is no {options.device.id}: PyTorch sees {count} GPUs, numbered from 0.")
    if local_rank > 0 and device.index == 0 and not _has_its_own_gpu():
        warn(
            f"Local rank {local_rank} trains on cuda:0. If local rank 0 does too, NCCL will refuse them. Start one "
            "process for each GPU, leave the model on the CPU and set the option device.id to 'cuda'."
        )
    return device


def _local_rank(options: ORTTrainerOptions) -> int:
    launched_as = os.environ.get("LOCAL_RANK", "")
    return int(launched_as) if launched_as.isdecimal() else max(options.distributed.local_rank, 0)


def _has_its_own_gpu() -> bool:
    """Some launchers, as Slurm can, show each process one GPU, which is then number 0 to all of them."""
    return torch.cuda.device_count() == 1 and "CUDA_VISIBLE_DEVICES" in os.environ


def _default_gpu(local_rank: int) -> int:
    """PyTorch's current GPU if the user has chosen one, and otherwise the local rank's."""
    if (current := torch.cuda.current_device()) != 0 or _has_its_own_gpu():
        return current
    if local_rank >= (count := torch.cuda.device_count()):
        raise DeviceError(
            f"Local rank {local_rank} has no GPU of its own: PyTorch sees {count}. Start one process for each GPU."
        )
    return local_rank


def _use_native_kernels(wanted: bool | None) -> bool:
    if wanted is False or _native.library_path() is not None:
        return wanted is not False
    if wanted:
        raise DeviceError(f"ort_trainer was installed without its native kernels. {_native.HOW_TO_GET}")
    _mention_missing_kernels()
    return False


@functools.cache
def _mention_missing_kernels() -> None:
    _logger.warning("ort_trainer has no native kernels, so it trains more slowly. %s", _native.HOW_TO_GET)
