"""Takes the calls of the user's own model to ONNX Runtime, with no wrapper around it.

The trainer and its subclasses ask what class the model is, and call `self.model` as readily as the one that they are
given. A wrapper would change the answers, and miss those calls.
"""

import contextlib
import inspect
import logging
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ort_trainer._backend import onnxrt
from ort_trainer._base.errors import ExportMismatchError, UnsupportedModelError
from ort_trainer._base.validation import warn
from ort_trainer._module import ORTModule
from ort_trainer._torch.compat import FORWARD_HOOK_TABLES, redirected_calls
from ort_trainer.huggingface._arguments import BACKEND

_logger = logging.getLogger("ort_trainer")

_INPUT_HOOK = "PreTrainedModel.enable_input_require_grads.<locals>.make_inputs_require_grads"


class ModelCalls:
    """Runs them in an ORTModule, or through `torch.compile` if the model cannot be captured whole."""

    def __init__(self, model: nn.Module, options: dict[str, Any], *, compiles: bool) -> None:
        self.model = model
        self.options = options
        self.count = 0  # of the calls that it has taken
        self._compiles = compiles
        self._target: Callable[..., Any] | None = None
        self._has_mentioned_generate = False

    @property
    def way(self) -> str:
        return f"the torch.compile backend {BACKEND!r}" if self._compiles else "ORTModule"

    def mention_generate(self) -> None:
        if not self._has_mentioned_generate:
            self._has_mentioned_generate = True
            _logger.warning("generate runs in PyTorch. The model's other calls run in ONNX Runtime.")

    def redirected(self) -> contextlib.AbstractContextManager[None]:
        return redirected_calls(self.model, self._call)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        with redirected_calls(self.model, None):
            if self._is_generating():
                self.mention_generate()
                return self.model(*args, **kwargs)
            self.count += 1
            _drop_repeated_hooks(self.model)
            return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._compiles:
            try:
                if self._target is None:
                    self._target = ORTModule(self.model, self.options)
                return self._target(*args, **kwargs)
            except (UnsupportedModelError, ExportMismatchError) as error:
                warn(
                    f"The model cannot be captured whole, so it runs in parts, through the torch.compile backend "
                    f"{BACKEND!r}. To start that way, pass torch_compile_backend={BACKEND!r}. {error}"
                )
                self._compiles = True
                self._target = None
        if self._target is None:
            self._target = torch.compile(self.model, backend=onnxrt, options=self.options)
        return self._target(*args, **kwargs)

    def _is_generating(self) -> bool:
        """Tells whether `generate` is calling. Its cache is an object that each call changes, which no graph can."""
        generate = getattr(inspect.unwrap(getattr(type(self.model), "generate", None) or object), "__code__", None)
        return any(frame.f_code is generate for frame, _ in traceback.walk_stack(sys._getframe()))


def _drop_repeated_hooks(model: nn.Module) -> None:
    """Keeps one of the hooks that have an embedding's output require a gradient, since more change nothing.

    A model adds one whenever checkpointing is turned on, which TRL does in every step. Each would cost a build.
    """
    tables = (vars(module)[name] for module in model.modules() for name in FORWARD_HOOK_TABLES)
    for table in filter(None, tables):
        keys = [key for key, hook in table.items() if getattr(hook, "__qualname__", "") == _INPUT_HOOK]
        for key in keys[1:]:
            del table[key]
