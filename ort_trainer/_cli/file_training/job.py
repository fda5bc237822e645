"""Makes a trainer and loaders of the command's settings, runs `fit`, and writes the trained file."""

import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from ort_trainer import optim
from ort_trainer._base.errors import ConfigError, InputError
from ort_trainer._base.model_desc import ModelDesc
from ort_trainer._base.validation import suggestion, warn
from ort_trainer._cli.file_training.arrays import Arrays, Batches, read_arrays, sample_count, settle_labels, take
from ort_trainer._cli.file_training.samples import check_order_is_free
from ort_trainer._deploy.standalone import write_file
from ort_trainer._fit.starting_model import began_without_note, check_starting_model, has_held_a_run
from ort_trainer._onnx.batch_size import BuiltInSizeError, fit_batch_size
from ort_trainer._onnx.file import FileModule, batch_inputs
from ort_trainer._onnx.frontend import FileFrontend
from ort_trainer._onnx.interface import Interface
from ort_trainer._torch.arguments import resolve_loss
from ort_trainer._torch.compat import own_parameters
from ort_trainer._trainer import ORTTrainer

_OPTIMIZERS: dict[str, Any] = {
    name.lower(): getattr(torch.optim, name) for name in ("AdamW", "Adam", "SGD", "RMSprop", "Adagrad", "Adadelta")
}
_SCHEDULES: dict[str, Any] = {
    "constant": optim.ConstantWarmupLRScheduler,
    "linear": optim.LinearWarmupLRScheduler,
    "cosine": optim.CosineWarmupLRScheduler,
}
_NAMES_SHOWN = 12
_ROWS_REORDERED = 8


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
    check: bool
    progress: bool


def run_job(job: Job) -> None:
    result = job.folder / "model.onnx"
    _check(job, result)
    for seed in (random.seed, np.random.seed, torch.manual_seed):  # so that equal runs give equal checkpoints
        seed(job.seed)
    module = FileModule(job.model, without_loss=job.loss is not None)
    check_starting_model(job.folder, module.fingerprint)
    # A run of the first release goes on as it began: with that release's batches, and its clipping for lamb.
    is_old_run = began_without_note(job.folder)
    arrays, held_out = _read_data(job, module)
    fixed, why_fixed = _fixed_batch_size(module, arrays, is_old_run)
    if job.shuffle and job.check and not is_old_run:
        check_order_is_free(module, arrays, min(fixed or _ROWS_REORDERED, sample_count(arrays)))
    size, accumulate = (
        (fixed, job.accumulate * max(1, job.batch_size // fixed)) if fixed else (job.batch_size, job.accumulate)
    )
    least = 2 if module.statistics else 1  # one sample has no batch statistics
    loader = Batches(arrays, size, job.seed if job.shuffle else None, min(least, size), is_fixed=bool(fixed))
    if fixed and (fixed != job.batch_size or sample_count(arrays) % fixed):
        warn(
            f"The model takes batches of exactly {fixed}, so an update has {accumulate} of those, and an epoch has "
            f"{len(loader) * fixed} of the {sample_count(arrays)} samples. {why_fixed}."
        )
    epochs = job.epochs or (None if job.steps else 1)
    total = min(filter(None, (job.steps, epochs and len(loader) * epochs // accumulate)), default=0)
    if not total or not len(loader):
        raise ConfigError(f"{sample_count(arrays)} samples are too few for one update of {accumulate} x {size}.")
    options = _options(job, module, accumulate, total, is_old_run)
    trainer = ORTTrainer(module, _description(job, module, _ranks(arrays)), _optimizer(job, module), job.loss, options)
    source = trainer._frontend
    assert isinstance(source, FileFrontend)
    if job.progress:
        click.echo(source.plan(_NAMES_SHOWN), err=True)
    if is_old_run and job.optimizer == "lamb" and job.max_grad_norm is None:
        warn("This run began with lamb's gradients clipped to a norm of 1, and goes on so. A new run does not clip.")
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
    if result.exists() and not has_held_a_run(job.folder):
        raise ConfigError(f"The trained model would replace {str(result)!r}, which no run wrote. Choose another --dir.")
    if job.momentum and job.optimizer not in ("sgd", "rmsprop"):
        raise ConfigError(f"--momentum is for sgd and rmsprop, not for {job.optimizer}.")
    for name in ("lr", "weight_decay", "momentum", "warmup", "max_grad_norm"):
        if not math.isfinite(getattr(job, name) or 0):
            raise ConfigError(f"--{name.replace('_', '-')} must be a finite number.")


def _read_data(job: Job, module: FileModule) -> tuple[Arrays, Arrays | None]:
    """The arrays for training, and those for evaluation."""
    inputs, loss = batch_inputs(module.model.graph), resolve_loss(job.loss)
    interface = Interface(module.model, loss, None)
    label = interface.label
    if described := _description(job, module, dict.fromkeys(filter(None, [*interface.inputs, label]), 0)):
        interface = Interface(module.model, loss, ModelDesc(described))
    paths = filter(None, [job.data, job.eval_data])
    classes = interface.classes()
    sets = [read_arrays(path, inputs, label, job.loss, classes) for path in paths]
    if label is not None:
        settle_labels(sets, label, job.loss, classes)
    return sets[0], sets[1] if job.eval_data else None


def _fixed_batch_size(module: FileModule, arrays: Arrays, is_old_run: bool) -> tuple[int | None, str]:
    """The file's batch size if that cannot be freed, and the reason."""
    inputs = batch_inputs(module.model.graph)
    declared = next((value.shape[0] for value in inputs if value.shape), None)
    if not isinstance(declared, int):
        return None, ""
    batch = take(arrays, np.arange(2 * declared) % sample_count(arrays))
    tensors = [torch.from_numpy(batch[str(value.name)]) for value in inputs]
    try:
        fit_batch_size(module, tensors, dict(module.state_dict()), trusts_losses=is_old_run)
    except BuiltInSizeError as reason:
        return declared, str(reason)
    return None, ""


def _ranks(arrays: Arrays) -> dict[str, int]:
    return {name: array.ndim for name, array in arrays.items()}


def _description(job: Job, module: FileModule, ranks: dict[str, int]) -> dict[str, Any] | None:
    if job.output is None:
        return None
    values = [value.name for node in module.model.graph for value in node.outputs if value.name]
    if job.output not in values:
        raise ConfigError(f"--output {job.output!r} is no tensor of the model.{suggestion(job.output, values)}")
    inputs = [(name, [f"{name} {axis}" for axis in range(rank)]) for name, rank in ranks.items()]
    names = [job.output] if job.loss is None else [f"loss of {job.output}", job.output]
    return {"inputs": inputs, "outputs": [(name, [], name == names[0]) for name in names]}


def _optimizer(job: Job, module: FileModule) -> Any:
    if not (weights := list(module.parameters())):
        problem = f"{module.title} has no weights: none of its initializers is a floating tensor with axes."
        if linear := {node.op_type for node in module.model.graph} & {"LinearClassifier", "LinearRegressor"}:
            problem += f" Its coefficients are attributes of a node. Export it with skl2onnx's black_op={linear}."
        raise ConfigError(problem)
    if job.optimizer == "lamb":
        return optim.LambConfig(lr=job.lr, lambda_coef=job.weight_decay)
    momentum = {"momentum": job.momentum} if job.momentum else {}
    return _OPTIMIZERS[job.optimizer](weights, lr=job.lr, weight_decay=job.weight_decay, **momentum)


def _options(job: Job, module: FileModule, accumulate: int, total: int, is_old_run: bool) -> dict[str, Any]:
    return {
        "batch": {"gradient_accumulation_steps": accumulate},
        "debug": {"check_model_export": job.check},
        "device": {"id": job.device, "threads": job.threads},
        "lr_scheduler": _SCHEDULES[job.schedule](total, warmup=job.warmup),
        "utils": {
            "frozen_weights": _frozen(job, module),
            "grad_norm_clip": is_old_run,  # LambConfig's own clipping
            "max_grad_norm": job.max_grad_norm,
            "seed": job.seed,
        },
    }


def _frozen(job: Job, module: FileModule) -> list[str]:
    names, frozen = list(own_parameters(module)), []
    for given in job.freeze:
        if not (found := module.weights_under(given)):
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
