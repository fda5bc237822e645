"""Chooses where and in which precision each call of a module runs."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor, nn

from ort_trainer._base.validation import warn
from ort_trainer._engine.finder import BuildSettings
from ort_trainer._engine.settings import CurrentSettings
from ort_trainer._runtime.step_cache import StepCache
from ort_trainer._torch import devices
from ort_trainer._torch.compat import tree_leaves
from ort_trainer._torch.module.frontend import has_half_weights
from ort_trainer._torch.module.runner import Runner

_CPU = torch.device("cpu")


class Runners:
    """Follows the module from device to device, and the caller into and out of `torch.autocast`."""

    def __init__(
        self,
        module: nn.Module,
        for_device: Callable[[], devices.DeviceSettings],
        for_step: CurrentSettings,
        for_build: Callable[[], BuildSettings],
        cache: StepCache,
    ) -> None:
        self._module = module
        self._for_device = for_device
        self._for_runner = for_step, for_build, cache
        self._place: torch.device | None = None
        self._runners: dict[ir.DataType | None, Runner] = {}  # on that device, by the type of autocast
        self._on_cpu: dict[torch.dtype, ir.DataType | None] = {}  # what stands for each type of autocast there
        if (settings := for_device()).id is not None:
            module.to(devices.training_device(module, settings))

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        place = self._place_of(args, kwargs)
        if place != self._place:
            self._runners = {}
            self._place = place
        half = self._autocast_type(place) if torch.is_autocast_enabled(place.type) else None
        if half not in self._runners:
            settings = self._for_device()
            named = str(place) if settings.id is None and not any(map(_is_tensor, self._tensors())) else settings.id
            settings = dataclasses.replace(settings, id=named, half=settings.half or half)
            self._runners[half] = Runner(self._module, devices.choose_device(self._module, settings), *self._for_runner)
        return self._runners[half](args, kwargs)

    def _tensors(self) -> "itertools.chain[Tensor]":
        return itertools.chain(self._module.parameters(), self._module.buffers())

    def _place_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
        """Returns the module's device. One without tensors computes where its inputs are."""
        for tensor in self._tensors():
            return tensor.device
        places = (leaf.device for leaf in tree_leaves((args, kwargs)) if _is_tensor(leaf))
        return next((place for place in places if place != _CPU), _CPU)

    def _autocast_type(self, place: torch.device) -> ir.DataType | None:
        dtype = torch.get_autocast_dtype(place.type)
        if place != _CPU:
            return from_torch_dtype(dtype)
        if dtype not in self._on_cpu:
            self._on_cpu[dtype] = self._choose_for_cpu(dtype)
        return self._on_cpu[dtype]

    def _choose_for_cpu(self, dtype: torch.dtype) -> ir.DataType | None:
        settings = self._for_device()
        if settings.half is not None or has_half_weights(self._module):
            return None
        if dtype is torch.bfloat16 and devices.gains_from_bfloat16(
            devices.largest_weight(self._module), settings.native_kernels
        ):
            return ir.DataType.BFLOAT16
        warn(
            "On the CPU, ONNX Runtime ignores the surrounding torch.autocast: the module computes and returns float32. "
            "Only bfloat16 can be faster, for large layers on a processor that has it. To have the products rounded to "
            "16 bits all the same, set the option mixed_precision.enabled."
        )
        return None


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)
