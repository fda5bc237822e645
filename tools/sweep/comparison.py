"""Trains one architecture beside a twin in PyTorch, and judges the results."""

import contextlib
import copy
import functools
import io
import logging
import time
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ort_trainer import ORTTrainer, ORTTrainerError
from tools.sweep.architecture import Architecture
from tools.sweep.batches import Batch
from tools.sweep.shrinking import remove_randomness

LOSS_TOLERANCE = 1e-4
TOLERANCE = 1e-3  # of a tensor's norm
# A gradient that is zero but for rounding, as that of a key's bias, is held against this share of the largest one.
FLOOR = 1e-3
# Rounding can tip a ReLU or a maximum. Then PyTorch gives our gradients too, from weights that differ by rounding.
NUDGE = 5e-7
NUDGED_RUNS = 32


class Result(NamedTuple):
    outcome: str  # match, refused, wrong or crashed; with randomness, trains in the place of match
    detail: str = ""
    seconds: float = 0.0
    error: float = 0.0  # the largest relative difference
    builds: int = 0


def crashed(reason: str, seconds: float) -> Result:
    return Result("crashed", reason, seconds)


class Tensors(NamedTuple):
    """What a step has computed."""

    loss: Tensor
    gradients: dict[str, Tensor]
    state: dict[str, Tensor]


class Gap(NamedTuple):
    name: str
    size: float  # relative
    tolerance: float

    @property
    def is_tolerable(self) -> bool:
        return self.size <= self.tolerance


def compare(architecture: Architecture) -> Result:
    with _trainers_log() as records:
        result = _compare(architecture)
    return result._replace(builds=sum(record.getMessage().startswith("Building") for record in records))


@contextlib.contextmanager
def _trainers_log() -> Iterator[list[logging.LogRecord]]:
    logger = logging.getLogger("ort_trainer")
    handler, level = BufferingHandler(capacity=10_000), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # or each build would show its progress
            yield handler.buffer
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)


def _compare(architecture: Architecture) -> Result:
    model, twin = architecture.model(), architecture.model()
    remove_randomness(model)
    remove_randomness(twin)
    trainer, optimizer = _trainer(architecture, model)
    seconds = worst = 0.0
    detail = ""
    for number, batch in enumerate(architecture.batches(model), 1):
        reference = functools.partial(_step_in_pytorch, architecture, twin, copy.deepcopy(model.state_dict()), batch)
        expected = reference()
        optimizer.state.clear()
        start = time.perf_counter()
        try:
            loss = _loss_of(architecture, trainer.train_step(**batch))
        except ORTTrainerError as error:
            return Result("refused", str(error), time.perf_counter() - start)
        seconds += time.perf_counter() - start
        actual = _tensors(loss, model, optimizer)
        gap = _largest_gap(actual, expected)
        if not gap.is_tolerable:
            nudged = (_largest_gap(actual, reference(nudge=NUDGE)) for _ in range(NUDGED_RUNS))
            if (near := next((gap for gap in nudged if gap.is_tolerable), None)) is None:
                return Result("wrong", f"batch {number}: {gap.name} is off by {gap.size:.1e}", seconds, gap.size)
            gap, detail = near, "nudged"
        worst = max(worst, gap.size)
    return Result("match", detail, seconds, worst)


def train_with_randomness(architecture: Architecture) -> Result | None:
    """Trains the model with its default rates, if it has any. The trainer's own check is the only comparison."""
    if not remove_randomness(architecture.model()):
        return None
    model = architecture.model()
    trainer, _ = _trainer(architecture, model)
    start = time.perf_counter()
    for batch in architecture.batches(model):
        try:
            loss = _loss_of(architecture, trainer.train_step(**batch))
        except ORTTrainerError as error:
            return Result("refused", str(error), time.perf_counter() - start)
        if not (loss.isfinite() and trainer.train_step_info.all_finite):
            return Result("wrong", "the loss or a gradient is not finite")
    return Result("trains", "", time.perf_counter() - start)


def _optimizer(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.5)  # its first buffers are the gradients


def _trainer(architecture: Architecture, model: nn.Module) -> tuple[ORTTrainer, torch.optim.SGD]:
    optimizer = _optimizer(model)
    options = {"utils": {"cache_dir": False}}
    return ORTTrainer(model, optim_config=optimizer, loss_fn=architecture.loss_fn, options=options), optimizer


def _loss_of(architecture: Architecture, results: Any) -> Tensor:
    return results.loss if architecture.loss_fn is None else results[0]


def _step_in_pytorch(
    architecture: Architecture, model: nn.Module, state: dict[str, Tensor], batch: Batch, nudge: float = 0.0
) -> Tensors:
    model.load_state_dict(state)
    with torch.no_grad():
        for weight in model.parameters():
            weight.addcmul_(weight, torch.randn_like(weight), value=nudge)
    inputs = {name: copy.deepcopy(value) for name, value in batch.items() if name != "label"}
    outputs = model(**inputs)
    loss = outputs.loss if architecture.loss_fn is None else architecture.loss_fn(outputs, batch["label"])
    optimizer = _optimizer(model)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    tensors = _tensors(loss.detach(), model, optimizer)
    if not 0 < sum(gradient.norm() for gradient in tensors.gradients.values()) < torch.inf:
        raise ValueError("PyTorch's own gradients are zero or not finite, so a comparison would prove nothing")
    return tensors


def _tensors(loss: Tensor, model: nn.Module, optimizer: torch.optim.SGD) -> Tensors:
    gradients = {
        name: optimizer.state.get(weight, {}).get("momentum_buffer", torch.zeros_like(weight))
        for name, weight in model.named_parameters()
    }
    return Tensors(loss, gradients, model.state_dict())


def _largest_gap(actual: Tensors, expected: Tensors) -> Gap:
    gaps = [Gap("the loss", _relative(actual.loss, expected.loss, 1e-6), LOSS_TOLERANCE)]
    floor = FLOOR * max(float(gradient.norm()) for gradient in expected.gradients.values())
    for name, gradient in expected.gradients.items():
        gaps.append(Gap(f"the gradient of {name}", _relative(actual.gradients[name], gradient, floor), TOLERANCE))
    for name, tensor in expected.state.items():
        gaps.append(Gap(name, _relative(actual.state[name], tensor, FLOOR), TOLERANCE))
    return max(gaps, key=lambda gap: (not gap.is_tolerable, gap.size))


def _relative(actual: Tensor, expected: Tensor, floor: float) -> float:
    actual, expected = actual.double(), expected.double()
    return float((actual - expected).norm()) / max(float(expected.norm()), floor)
