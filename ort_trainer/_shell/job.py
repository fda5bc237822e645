"""Makes a trainer and loaders of the command's settings, runs `fit`, and writes the trained file."""

import fnmatch
import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from ort_trainer import optim
from ort_trainer._errors import ConfigError, InputError
from ort_trainer._import.batch_size import fit_batch_size
from ort_trainer._import.file import FileModule, batch_inputs
from ort_trainer._import.interface import Interface
from ort_trainer._shell.arrays import Arrays, Batches, read_arrays, sample_count, take
from ort_trainer._torch_compat import own_parameters
from ort_trainer._trainer.standalone import write_file
from ort_trainer._trainer.trainer import ORTTrainer
from ort_trainer._validation import suggestion, warn

_OPTIMIZERS: dict[str, Any] = {
    name.lower(): getattr(torch.optim, name) for name in ("AdamW", "Adam", "SGD", "RMSprop", "Adagrad", "Adadelta")
}
_SCHEDULES: dict[str, Any] = {
    "constant": optim.ConstantWarmupLRScheduler,
    "linear": optim.LinearWarmupLRScheduler,
    "cosine": optim.CosineWarmupLRScheduler,
}
_NAMES_SHOWN = 12


@dataclass
class Job:
    """The options of `ort-trainer train`."""

    model: Path
    data: Path
    loss: str | None
    output: str | None
    folder: Path
    epochs: int | None
    steps: int | None
    batch_size: int
    accumulate: int
    optimizer: str
    lr: float
    weight_decay: float
    momentum: float
    max_grad_norm: float | None
    schedule: str
    warmup: float
    freeze: tuple[str, ...]
    eval_data: Path | None
    checkpoint_every: int | None
    keep: int
    shuffle: bool
    seed: int
    device: str
    threads: int | None
    progress: bool


def run_job(job: Job) -> None:
    result = job.folder / "model.onnx"
    _check(job, result)
    for seed in (random.seed, np.random.seed, torch.manual_seed):  # so that equal runs give equal checkpoints
        seed(job.seed)
    module = FileModule(job.model, without_loss=job.loss is not None)
    inputs, label = batch_inputs(module.model.graph), Interface(module.model, job.loss, None).label
    arrays = read_arrays(job.data, inputs, label, job.loss)
    held_out = job.eval_data and read_arrays(job.eval_data, inputs, label, job.loss)
    fixed = _fixed_batch_size(module, arrays)
    size, accumulate = (
        (fixed, job.accumulate * max(1, job.batch_size // fixed)) if fixed else (job.batch_size, job.accumulate)
    )
    least = 2 if module.statistics else 1  # one sample has no batch statistics
    loader = Batches(arrays, size, job.seed if job.shuffle else None, min(least, size), is_fixed=bool(fixed))
    if fixed and (fixed != job.batch_size or sample_count(arrays) % fixed):
        warn(
            f"The model takes batches of exactly {fixed}, so an update has {accumulate} of those, and an epoch has "
            f"{len(loader) * fixed} of the {sample_count(arrays)} samples."
        )
    epochs = job.epochs or (None if job.steps else 1)
    total = min(filter(None, (job.steps, epochs and len(loader) * epochs // accumulate)), default=0)
    if not total or not len(loader):
        raise ConfigError(f"{sample_count(arrays)} samples are too few for one update of {accumulate} x {size}.")
    options = _options(job, module, accumulate, total)
    trainer = ORTTrainer(module, _description(job, module, arrays), _optimizer(job, module), job.loss, options)
    source = trainer._programs.file
    assert source is not None
    if job.progress:
        click.echo(source.plan(_NAMES_SHOWN), err=True)
    history = trainer.fit(
        loader,
        epochs=epochs,
        max_steps=job.steps,
        eval_loader=Batches(held_out, size, None, is_fixed=bool(fixed)) if held_out else None,
        checkpoint_dir=job.folder,
        checkpoint_every=job.checkpoint_every,
        keep=job.keep,
        progress=job.progress,
    )
    if not (step := trainer.train_step_info.optimization_step):
        raise InputError("No gradient was finite, so nothing was trained. Check the scale of the data.")
    write_file(source.plain_model(), result)
    click.echo(f"Trained to step {step}{_losses(history, max(1, len(loader) // accumulate))}. Wrote {result}.")


def _check(job: Job, result: Path) -> None:
    if result.exists() and job.model.exists() and result.samefile(job.model):
        raise ConfigError(f"The trained model would replace {str(job.model)!r}. Choose another --dir.")
    if job.momentum and job.optimizer not in ("sgd", "rmsprop"):
        raise ConfigError(f"--momentum is for sgd and rmsprop, not for {job.optimizer}.")
    for name in ("lr", "weight_decay", "momentum", "warmup", "max_grad_norm"):
        if not math.isfinite(getattr(job, name) or 0):
            raise ConfigError(f"--{name.replace('_', '-')} must be a finite number.")


def _fixed_batch_size(module: FileModule, arrays: Arrays) -> int | None:
    """If the file has one that cannot be freed."""
    inputs = batch_inputs(module.model.graph)
    declared = next((value.shape[0] for value in inputs if value.shape), None)
    if not isinstance(declared, int):
        return None
    batch = take(arrays, np.arange(2 * declared) % sample_count(arrays))
    tensors = [torch.from_numpy(batch[str(value.name)]) for value in inputs]
    return None if fit_batch_size(module, tensors, dict(module.state_dict())) else declared


def _description(job: Job, module: FileModule, arrays: Arrays) -> dict[str, Any] | None:
    if job.output is None:
        return None
    values = [value.name for node in module.model.graph for value in node.outputs if value.name]
    if job.output not in values:
        raise ConfigError(f"--output {job.output!r} is no tensor of the model.{suggestion(job.output, values)}")
    inputs = [(name, [f"{name} {axis}" for axis in range(array.ndim)]) for name, array in arrays.items()]
    names = [job.output] if job.loss is None else [f"loss of {job.output}", job.output]
    return {"inputs": inputs, "outputs": [(name, [], name == names[0]) for name in names]}


def _optimizer(job: Job, module: FileModule) -> Any:
    if not (weights := list(module.parameters())):
        raise ConfigError(f"{module.title} has no weights: none of its initializers is a floating tensor with axes.")
    if job.optimizer == "lamb":
        return optim.LambConfig(lr=job.lr, lambda_coef=job.weight_decay)
    momentum = {"momentum": job.momentum} if job.momentum else {}
    return _OPTIMIZERS[job.optimizer](weights, lr=job.lr, weight_decay=job.weight_decay, **momentum)


def _options(job: Job, module: FileModule, accumulate: int, total: int) -> dict[str, Any]:
    return {
        "batch": {"gradient_accumulation_steps": accumulate},
        "device": {"id": job.device, "threads": job.threads},
        "lr_scheduler": _SCHEDULES[job.schedule](total, warmup=job.warmup),
        "utils": {"frozen_weights": _frozen(job, module), "max_grad_norm": job.max_grad_norm, "seed": job.seed},
    }


def _frozen(job: Job, module: FileModule) -> list[str]:
    names, frozen = list(own_parameters(module)), []
    for given in job.freeze:
        prefixes = tuple(f"{given.rstrip('./')}{separator}" for separator in "./")
        found = [
            name for name in names if name == given or name.startswith(prefixes) or fnmatch.fnmatchcase(name, given)
        ]
        if not found:
            raise ConfigError(f"--freeze {given!r} matches no weight of the model.{suggestion(given, names)}")
        frozen += found
    return list(dict.fromkeys(frozen))


def _losses(history: list[dict[str, Any]], epoch_length: int) -> str:
    recent = [row["loss"] for row in history[-epoch_length:] if row.get("loss") is not None]
    evaluation = history[-1].get("eval_loss") if history else None
    parts = [f"loss {np.mean(recent):.4g}"] if recent else []
    return "".join(
        f", {part}" for part in parts + ([] if evaluation is None else [f"evaluation loss {evaluation:.4g}"])
    )
