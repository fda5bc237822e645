"""The ways out of the trainer."""

import dataclasses
import os

from ort_trainer._errors import ConfigError
from ort_trainer._graph import OPSET
from ort_trainer._options import ORTTrainerOptions
from ort_trainer._trainer import saving
from ort_trainer._trainer.programs import Programs
from ort_trainer._trainer.progress import Progress
from ort_trainer._trainer.weights import Weights
from ort_trainer._validation import warn


class Exports:
    def __init__(self, programs: Programs, weights: Weights, progress: Progress, options: ORTTrainerOptions) -> None:
        self._programs, self._weights, self._progress, self._options = programs, weights, progress, options

    def save_as_onnx(self, path: str | os.PathLike[str]) -> None:
        if self._programs.example is None:
            raise ConfigError("The model is exported from a batch. Call train_step or eval_step before save_as_onnx.")
        self._weights.refresh()
        if self._options._internal_use.onnx_opset_version not in (None, OPSET):
            warn(f"Choosing the opset is not built yet. The file has opset {OPSET}.")
        _, call, inputs = self._programs.example
        subject = self._programs.subject_for(call, inputs, training=False)
        # With the trainable weights marked, the file also records where gradients stop.
        saving.save_forward(path, dataclasses.replace(subject, trainable=self._weights.trainable), inputs)
