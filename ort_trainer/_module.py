"""The public module, for a loop that is not ours."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ort_trainer._base.options import ORTTrainerOptions
from ort_trainer._runtime.step_cache import StepCache
from ort_trainer._settings import Settings
from ort_trainer._torch import devices
from ort_trainer._torch.module.runner import Runner
from ort_trainer._torch.module.wrapper import Wrapper

if TYPE_CHECKING:
    from torch import nn


class ORTModule(Wrapper):
    """A module whose forward and backward passes run in ONNX Runtime, under any loop and any optimizer.

    It has the original's parameters under the same names, and passes other attributes through. `.module` is the
    original, which stays as it is.

    Args:
        module: The module, which is captured at the first call.
        options: `ORTTrainerOptions`, or the same nested dict.
    """

    _ort_runner: Runner | None

    def __init__(self, module: nn.Module, options: ORTTrainerOptions | Mapping[str, Any] | None = None) -> None:
        super().__init__(module)
        vars(self)["_ort_options"] = options if isinstance(options, ORTTrainerOptions) else ORTTrainerOptions(options)

    def _start(self) -> None:
        super()._start()
        vars(self)["_ort_runner"] = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_ort_runner": None}

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._ort_runner is None:
            settings = Settings(self._ort_options)
            device = devices.choose_device(self.module, settings.for_device())
            cache = StepCache(settings.cache_folder)
            self._ort_runner = Runner(self.module, device, settings.for_step, settings.for_build, cache)
        return self._ort_runner(args, kwargs)
