"""The ways out of the trainer."""

import dataclasses
import os

from torch import Tensor

from ort_trainer._convert import check_opset
from ort_trainer._errors import ConfigError
from ort_trainer._export.subject import Call
from ort_trainer._graph import OPSET
from ort_trainer._options import ORTTrainerOptions
from ort_trainer._trainer import inference, saving
from ort_trainer._trainer.programs import Programs
from ort_trainer._trainer.progress import Progress
from ort_trainer._trainer.weights import Weights

Path = str | os.PathLike[str]


class Exports:
    def __init__(self, programs: Programs, weights: Weights, progress: Progress, options: ORTTrainerOptions) -> None:
        self._programs, self._weights, self._progress, self._options = programs, weights, progress, options

    def save_as_onnx(self, path: Path, opset: int | None = None) -> None:
        opset = self._opset(opset)
        call, inputs = self._example("save_as_onnx")
        subject = self._programs.subject_for(call, inputs, training=False)
        # With the trainable weights marked, the file also records where gradients stop.
        saving.save_trainable(path, dataclasses.replace(subject, trainable=self._weights.trainable), inputs, opset)

    def export_for_inference(self, path: Path, opset: int | None = None) -> None:
        opset = self._opset(opset)
        call, inputs = self._example("export_for_inference")
        call, inputs = inference.without_labels(self._programs.subject_for(call, inputs, training=False), inputs)
        subject = self._programs.subject_for(call, inputs, training=False)
        inference.export(path, subject, inputs, opset, self._options.debug.check_model_export)

    def _opset(self, given: int | None) -> int:
        opset: int = (self._options._internal_use.onnx_opset_version or OPSET) if given is None else given
        check_opset(opset)
        return opset

    def _example(self, method: str) -> tuple[Call, list[Tensor]]:
        if self._programs.example is None:
            raise ConfigError(f"The model is exported from a batch. Call train_step or eval_step before {method}.")
        self._weights.refresh()
        return self._programs.example[1:]
