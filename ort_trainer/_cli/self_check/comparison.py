"""Trains one model with the trainer and with PyTorch, and compares their results and their speed."""

import contextlib
import copy
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ort_trainer._cli.self_check.trials import Finding, Trial
from ort_trainer._trainer import ORTTrainer

_STEPS = 8
_ROUNDS, _ROUND_SECONDS = 3, 0.3

LEGEND = (
    f"Each model trains for {_STEPS} steps beside eager PyTorch and its fused optimizer. Shown: the largest relative\n"
    "difference in loss, the weights' difference as a share of their change, and PyTorch's time for a step over ours."
)

Step = Callable[[Tensor, Tensor], Tensor]
Batches = list[tuple[Tensor, Tensor]]


def compare(trial: Trial, device: torch.device) -> Finding:
    initial = trial.model()
    model, reference = (copy.deepcopy(initial).to(device) for _ in range(2))
    batches = [(x.to(device), y.to(device)) for x, y in (trial.batch() for _ in range(_STEPS))]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=trial.tf32):
        steps = _our_step(trial, model), _pytorch_step(trial, reference)
        losses, expected = (torch.stack([step(*batch) for batch in batches]).cpu() for step in steps)
        loss_error = (losses / expected - 1).abs().max().item()
        weight_error = _weight_error(model, reference, initial)
        ours, theirs = _milliseconds(steps, batches)
    limits = trial.tolerances
    # Written so that a NaN does not hold.
    held = loss_error <= limits.loss and weight_error <= limits.weights
    differences = f"loss {loss_error:.0e}  weights {weight_error:.0e}"
    if not held:
        differences += f"  (at most {limits.loss:.0e} and {limits.weights:.0e})"
    return Finding(held, f"{differences}  speed {theirs / ours:.2f}x ({ours:.2f} ms, PyTorch {theirs:.2f} ms)")


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def _our_step(trial: Trial, model: nn.Module) -> Step:
    options = {
        "utils": {"max_grad_norm": trial.max_grad_norm},
        "mixed_precision": {"enabled": trial.bfloat16, "dtype": "bfloat16"},
    }
    trainer = ORTTrainer(model, optim_config=trial.optimizer(model.parameters()), loss_fn=_loss, options=options)
    return lambda x, y: trainer.train_step(x, y)[0]


def _pytorch_step(trial: Trial, model: nn.Module) -> Step:
    optimizer = trial.optimizer(model.parameters())

    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16) if trial.bfloat16 else contextlib.nullcontext():
            loss = _loss(model(x), y)
        loss.backward()
        if trial.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(model.parameters(), trial.max_grad_norm)
        optimizer.step()
        return loss.detach()

    return step


def _weight_error(model: nn.Module, reference: nn.Module, initial: nn.Module) -> float:
    """Returns the largest error of any tensor, so that one wrong bias does not hide among many right weights."""
    errors = []
    for name, start in initial.state_dict().items():
        ours, theirs = (module.state_dict()[name].cpu().double() for module in (model, reference))
        errors.append((ours - theirs).norm() / (theirs - start).norm())
    return torch.stack(errors).max().item()


def _milliseconds(steps: tuple[Step, Step], batches: Batches) -> list[float]:
    """Times each step. The two take turns, so that a busy moment on the machine hits both."""
    rounds = [[_time_round(step, batches) for step in steps] for _ in range(_ROUNDS)]
    return [1000 * statistics.median(times) for times in zip(*rounds, strict=True)]


def _time_round(step: Step, batches: Batches) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _ROUND_SECONDS:
        for batch in batches:
            loss = step(*batch)
        loss.item()  # waits for a GPU
        count += len(batches)
    return elapsed / count
