"""Checks and normalizes the arguments of `ORTTrainer`."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ort_trainer import _native
from ort_trainer._errors import ConfigError, DeviceError
from ort_trainer._options import ORTTrainerOptions
from ort_trainer._runtime.session import SessionSettings
from ort_trainer._validation import suggestion

_logger = logging.getLogger("ort_trainer")

_LOSSES: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": F.cross_entropy,
    "mse": F.mse_loss,
    "bce_with_logits": F.binary_cross_entropy_with_logits,
    "l1": F.l1_loss,
}


def unwrap_model(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ConfigError(
            f"model must be a plain torch.nn.Module, not {type(model).__name__}. ONNX and TorchScript models "
            "cannot be trained yet."
        )
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif isinstance(compiled := model._modules.get("_orig_mod"), nn.Module):
            model = compiled
        else:
            unwrapped: nn.Module = model
            return unwrapped


def resolve_loss(loss_fn: Any) -> Callable[[Any, Any], Tensor] | None:
    if isinstance(loss_fn, str):
        if loss_fn not in _LOSSES:
            raise ConfigError(f"loss_fn {loss_fn!r} is none of {list(_LOSSES)}.{suggestion(loss_fn, _LOSSES)}")
        return _LOSSES[loss_fn]
    if loss_fn is None:
        return None
    if inspect.isclass(loss_fn) or not callable(loss_fn):
        raise ConfigError(f"loss_fn must be a function, a module instance or a loss's name, not {loss_fn!r}.")
    try:
        inspect.signature(loss_fn.forward if isinstance(loss_fn, nn.Module) else loss_fn).bind("output", "label")
    except TypeError as error:
        raise ConfigError(f"loss_fn must take the model's output and the label: {error}.") from None
    except ValueError:
        pass  # a built-in without a signature
    resolved: Callable[[Any, Any], Tensor] = loss_fn
    return resolved


def session_settings(options: ORTTrainerOptions) -> SessionSettings:
    if str(options.device.id).startswith("cuda"):
        raise DeviceError("Training on CUDA is not built yet. Set the option device.id to 'cpu', or leave it out.")
    if (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    ):
        raise ConfigError("Training on several ranks is not built yet: each would go its own way. Use one process.")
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
