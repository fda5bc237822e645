"""Chooses the device, threads and kernels that sessions run with."""

import functools
import logging

import torch
from torch import nn

from ort_trainer import _native
from ort_trainer._errors import DeviceError
from ort_trainer._options import ORTTrainerOptions
from ort_trainer._runtime.session import SessionSettings

_logger = logging.getLogger("ort_trainer")


def session_settings(model: nn.Module, options: ORTTrainerOptions) -> SessionSettings:
    if str(options.device.id).startswith("cuda"):
        raise DeviceError("Training on CUDA is not built yet. Set the option device.id to 'cpu', or leave it out.")
    given = options.session_options
    threads = options.device.threads or (given and given.intra_op_num_threads) or torch.get_num_threads()
    native = _use_native_kernels(options.utils.native_kernels)
    return SessionSettings(threads, native, options._internal_use.enable_onnx_contrib_ops, given)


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
