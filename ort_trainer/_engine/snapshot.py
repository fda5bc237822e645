"""The trainer's state as a nested dict, in the original ORTTrainer's schema plus `resume`."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ort_trainer._base.validation import warn
from ort_trainer._engine.train_state import TrainState
from ort_trainer._engine.weights import Weights
from ort_trainer.checkpoint._dtypes import from_name

# Slots of `torch.optim` that the original had names for. Others keep theirs.
SLOT_NAMES = {"exp_avg": "Moment_1", "exp_avg_sq": "Moment_2"}
# Both counts are the number of the coming update. Lamb has one for all weights.
COUNT, SHARED, SHARED_COUNT = "Update_Count", "shared_optimizer_state", "Step"
LAMB = "LambOptimizer"


def as_array(tensor: Tensor) -> np.ndarray:
    """A view of the tensor's memory, or a copy if that is on a GPU."""
    tensor, name = tensor.detach().cpu(), str(tensor.dtype).removeprefix("torch.")
    if name.startswith(("bfloat", "float8")):  # NumPy has these only from ml_dtypes
        return tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8).numpy().view(from_name(name))
    return tensor.numpy()


def pytorch_weights(weights: Weights) -> dict[str, Any]:
    saved = weights.module_state.saved
    copies = {name: weights.tensors[name].detach().clone() for name in set(saved.values())}
    return {key: copies[name] for key, name in saved.items()} | _extra_state(weights)


def _extra_state(weights: Weights) -> dict[str, Any]:
    return {key: deepcopy(module.get_extra_state()) for key, module in weights.module_state.extra_state.items()}


def take(weights: Weights, progress: TrainState, *, copy: bool) -> dict[str, Any]:
    """Without `copy`, the arrays may be views of the live tensors."""

    def array(tensor: Tensor) -> np.ndarray:
        return as_array(tensor).copy() if copy and tensor.is_cpu else as_array(tensor)

    if any(name.startswith("outside.") and name not in weights.tensors for name in progress.written):
        warn(
            "The forward changes a tensor that is not a buffer, so the saved state lacks it and a resume will differ. "
            "Register it with register_buffer."
        )
    module_state, info, window = weights.module_state, progress.info, progress.window
    arrays = {name: array(weights.tensors[name]) for name in set(module_state.saved.values())}
    optimizer = _optimizer_state(weights, array)
    # What trains or changes, but is not in model.state_dict(): weights of loss_fn, and buffers that do not persist.
    others = [name for name in weights.tensors if name in weights.optimizer.weights or name in progress.written]
    return {
        "model": {"full_precision": {key: arrays[name] for key, name in module_state.saved.items()}},
        "optimizer": optimizer,
        "trainer_options": {
            "mixed_precision": progress.scaling.is_mixed,
            "optimizer_name": weights.optimizer.name,
            "zero_stage": int(weights.optimizer.partition.is_sharded),
            "world_rank": progress.ranks.rank,
            **dict.fromkeys(("world_size", "data_parallel_size"), progress.ranks.size),
            "horizontal_parallel_size": 1,
        },
        **({"partition_info": _partition_info(weights)} if weights.optimizer.partition.is_sharded else {}),
        "train_step_info": {"step": int(info.step), "optimization_step": int(info.optimization_step)},
        "resume": {
            "seed": progress.seed,
            "lr": info.lr,
            "grad_norm": info.grad_norm,
            "all_finite": info.all_finite,
            "accumulated": window.count,
            "spoiled": window.spoiled,
            "gradients": {name: array(total) for name, total in window.sums.items()},
            "loop": deepcopy(progress.loop) if copy else progress.loop,
            "schedule": progress.schedule.state(),
            **({} if (scaler := progress.scaling.state()) is None else {"loss_scaler": scaler}),
            "stateless": [name for name in weights.optimizer.weights if name not in optimizer],
            "other_tensors": {name: array(weights.tensors[name]) for name in others if name not in arrays},
            "extra_state": _extra_state(weights),
            "aliases": {key: name for key, name in module_state.saved.items() if key != name},
            "buffers": [key for key, name in module_state.saved.items() if name not in module_state.parameters],
        },
    }


def _partition_info(weights: Weights) -> dict[str, Any]:
    shapes = {name: list(weight.shape) for name, weight in weights.optimizer.weights.items()}
    return {name: {"original_dim": shape, "megatron_row_partition": [-1]} for name, shape in shapes.items()}


def _optimizer_state(weights: Weights, array: Callable[[Tensor], np.ndarray]) -> dict[str, Any]:
    optimizer, entries = weights.optimizer, {}
    for names, group in zip(optimizer.members, optimizer.settings(), strict=True):
        algorithm = optimizer.algorithm(group)
        for name in names:
            state = optimizer.states.get(optimizer.state_key(name), {})
            slots = {key: optimizer.own_part(name, t) for key, t in state.items() if key != "step" and t is not None}
            entry = {SLOT_NAMES.get(key, key): array(tensor) for key, tensor in slots.items()}
            if not entry and algorithm.counts_steps and name in weights.trainable:
                shape = optimizer.own_part(name, weights.tensors[name]).shape
                start = group.get("initial_accumulator_value", 0)
                for slot in algorithm.slots:
                    # np.zeros takes no memory until it is written to.
                    fresh = np.full(shape, start, np.float32) if start else np.zeros(shape, np.float32)
                    entry[SLOT_NAMES.get(slot, slot)] = fresh
            if entry:
                count = {COUNT: np.array([int(state.get("step", 0)) + 1], np.int64)}
                entries[name] = entry | count if algorithm.counts_steps else entry
    if optimizer.name == LAMB and entries:
        entries[SHARED] = {SHARED_COUNT: max([entry.pop(COUNT) for entry in entries.values()], key=np.sum)}
    return entries
