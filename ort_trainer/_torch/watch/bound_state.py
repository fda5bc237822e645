from typing import Any

from ort_trainer._torch.model_watch import ModelWatch


def BoundState(functional: Any) -> ModelWatch:
    return ModelWatch(functional, {})
