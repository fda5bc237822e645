"""Gives and takes state dicts in PyTorch's own form."""

from typing import Any

import torch

from ort_trainer._engine import restoring
from ort_trainer._engine.train_state import TrainState
from ort_trainer._engine.weights import Weights
from ort_trainer._torch.compat import COMPILED_MODULE
from ort_trainer._torch.tensors import as_array, as_tensor

_DIALECT = restoring.Dialect(as_array, wrapper_prefixes=("module.", f"{COMPILED_MODULE}."))


def pytorch_state_dict(weights: Weights) -> dict[str, Any]:
    """Returns a copy of what `model.state_dict()` holds."""
    refs = weights.refs()
    copies = {name: as_tensor(refs[name]).clone() for name in set(weights.saved.values())}
    copies |= {name: torch.view_as_complex(copy) for name, copy in copies.items() if weights.is_complex(name)}
    return {key: copies[name] for key, name in weights.saved.items()} | weights.extra_state()


def load_state_dict(state: TrainState, saved: Any, strict: bool, parts: restoring.Parts) -> None:
    """Does `restoring.restore`, for a state dict that may hold tensors."""
    with torch.inference_mode(False), torch.no_grad():  # the modules' and the scheduler's own code runs in it
        restoring.restore(state, saved, strict, parts, _DIALECT)


def load_weights(state: TrainState, saved: Any) -> None:
    """Does `restoring.restore_weights`, for a state dict that may hold tensors."""
    with torch.inference_mode(False), torch.no_grad():
        restoring.restore_weights(state, saved, _DIALECT)
