"""Runs a trainer's `training_step` and `prediction_step` in ONNX Runtime, and chooses the way for each update."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ort_trainer._base.errors import ConfigError, ExportMismatchError, InputError, UnsupportedModelError
from ort_trainer._base.validation import warn
from ort_trainer.huggingface import _arguments
from ort_trainer.huggingface._calls import ModelCalls
from ort_trainer.huggingface._fused import FusedStep
from ort_trainer.huggingface._obstacles import find_obstacle

_logger = logging.getLogger("ort_trainer")

# After these nothing has changed, and the next way may do better, or else fail with the trainer's own message.
_REFUSALS = (UnsupportedModelError, ExportMismatchError, InputError, ConfigError)


@dataclass
class _Run:
    """What lasts for one call of `train`."""

    state: object  # the trainer's, which is new whenever its loop starts
    fused: FusedStep | None = None  # None while the updates go through `.grad`
    failure: str = ""  # why the fused step cannot take this model
    way: str = ""  # as the log has last described it
    is_in_window: bool = False
    grad_norm: float | None = None  # of a fused update, until the trainer asks for it


class Steps:
    def __init__(self) -> None:
        self._trainer: Any = None  # while it is installed
        self._run = _Run(None)
        self._calls: ModelCalls | None = None
        self._is_current = False  # whether `_calls` has been held against the model's settings since the installation

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a trainer, as a search for hyperparameters makes, starts without sessions."""
        return Steps, ()

    @contextlib.contextmanager
    def installed(self, trainer: Any) -> Iterator[None]:
        """Surrounds the steps from outside, since a subclass's own need not call those of its base."""
        if self._trainer is not None:
            yield
            return
        self._trainer = trainer
        self._is_current = False
        prepare = functools.partial(_arguments.prepare_plainly, trainer.accelerator)
        try:
            with (
                _shadowed(trainer, "training_step", self._training_step),
                _shadowed(trainer, "prediction_step", self._prediction_step),
                _shadowed(trainer.accelerator, "clip_grad_norm_", self._clip_grad_norm),
                _shadowed(trainer.accelerator, "prepare_model", prepare),
            ):
                yield
        finally:
            self._trainer = None
            self._run = _Run(None)

    def _training_step(self, step: Callable[..., Tensor], model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        trainer = self._trainer
        if self._run.state is not trainer.state:
            _arguments.check_model(trainer.model)
            self._run = _Run(trainer.state)
        run = self._run
        if not run.is_in_window:
            self._open_window(model)
        closes = trainer.accelerator.sync_gradients
        run.is_in_window = not closes
        run.grad_norm = None
        if run.fused is not None:
            try:
                loss = run.fused.run(lambda: step(trainer.model, *args, **kwargs), closes)
            except _REFUSALS as error:  # on all ranks, if on one
                run.fused.hand_over_gradients()
                self._give_up_fused(error)
            else:
                run.grad_norm = run.fused.grad_norm if closes else None
                return loss
        return self._redirected("training_step", step, model, *args, **kwargs)

    def _prediction_step(self, step: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._trainer.args, "predict_with_generate", False):
            self._model_calls().mention_generate()
            with self._model_calls().redirected():  # without labels, it calls nothing but `generate`
                return step(model, *args, **kwargs)
        return self._redirected("prediction_step", step, model, *args, **kwargs)

    def _clip_grad_norm(self, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Answers with the fused step's norm, if that has already clipped and updated."""
        norm, self._run.grad_norm = self._run.grad_norm, None
        return clip(*args, **kwargs) if norm is None else torch.tensor(norm)

    def _open_window(self, wrapped: nn.Module) -> None:
        """Chooses the way anew, since callbacks may come and go, and change the model or the optimizer."""
        trainer = self._trainer
        run = self._run
        obstacle = self._agreed(run.failure or self._compile_obstacle() or find_obstacle(trainer, wrapped))
        if obstacle:
            run.fused = None
            self._log_way(obstacle)
            return
        if run.fused is None or run.fused.optimizer is not trainer.optimizer:
            try:
                run.fused = FusedStep(trainer.model, trainer.optimizer, self._model_calls().options, trainer.args.seed)
            except _REFUSALS as error:
                self._give_up_fused(error)
                return
        first_step = trainer.state.global_step * trainer.args.gradient_accumulation_steps
        run.fused.open_window(first_step, trainer.args.max_grad_norm)
        self._log_way("")

    def _compile_obstacle(self) -> str:
        return "the arguments ask for that" if _arguments.compile_backend(self._trainer.accelerator) else ""

    def _agreed(self, obstacle: str) -> str:
        """All processes must go the same way, though one may have a callback that the others lack."""
        accelerator = self._trainer.accelerator
        if accelerator.num_processes == 1:
            return obstacle
        count = accelerator.reduce(torch.tensor(int(bool(obstacle)), device=accelerator.device), "sum")
        return obstacle or ("another process cannot take the fused step" if count else "")

    def _give_up_fused(self, error: Exception) -> None:
        self._run.fused = None
        self._run.failure = f"the fused step has failed: {error}"
        self._log_way(self._run.failure)

    def _log_way(self, obstacle: str) -> None:
        way = "the fused step: both passes, the clipping and the update run in ONNX Runtime"
        if obstacle:
            way = f"{self._model_calls().way}, and the clipping and the update in PyTorch, because {obstacle}"
        if way != self._run.way:
            self._run.way = way
            _logger.info("Training with %s", way)

    def _redirected(self, name: str, step: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        calls = self._model_calls()
        count = calls.count
        with calls.redirected():
            result = step(model, *args, **kwargs)
        if calls.count == count:
            warn(
                f"{name} has run in PyTorch, as it has not called the model. Only `model(...)` runs in ONNX Runtime, "
                "and neither `model.forward(...)` nor a call of one of its parts."
            )
        return result

    def _model_calls(self) -> ModelCalls:
        trainer = self._trainer
        calls = self._calls
        if calls is None or calls.model is not trainer.model or not self._is_current:
            _arguments.check_model(trainer.model)
            if trainer.is_in_train:
                _arguments.settle_config(trainer.model, trainer.args)
            options = _arguments.model_options(trainer.model, trainer.args, trainer.accelerator)
            if calls is None or calls.model is not trainer.model or calls.options != options:
                _arguments.explain_precision_for(trainer.model, trainer.accelerator)
                compiles = _arguments.compile_backend(trainer.accelerator) is not None
                calls = self._calls = ModelCalls(trainer.model, options, compiles=compiles)
            self._is_current = True
        return calls


@contextlib.contextmanager
def _shadowed(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Has calls of one object's method go to `function(method, ...)`."""
    method = getattr(owner, name)
    own = vars(owner).get(name)
    shadow: Any = functools.partial(function, method)
    shadow.shadowed = method
    setattr(owner, name, shadow)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
