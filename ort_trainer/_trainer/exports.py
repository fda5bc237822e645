"""The ways out of the trainer, and the way back from a bundle."""

import dataclasses
import os
import pathlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import onnx_ir as ir
from torch import Tensor

from ort_trainer._convert import check_opset
from ort_trainer._errors import ConfigError
from ort_trainer._export.subject import Call
from ort_trainer._graph import OPSET
from ort_trainer._options import ORTTrainerOptions
from ort_trainer._torch_releases import must_check_export
from ort_trainer._trainer import inference, saving, standalone
from ort_trainer._trainer.bundle.exporting import BundleExport
from ort_trainer._trainer.bundle.loading import find_bundle, open_bundle
from ort_trainer._trainer.bundle.writing import require_free
from ort_trainer._trainer.programs import Programs
from ort_trainer._trainer.progress import Progress
from ort_trainer._trainer.weights import Weights
from ort_trainer._trainer.widening import widened
from ort_trainer._validation import is_integer, require

Path = str | os.PathLike[str]

_NO_CALL = Call(None, ())


class Exports:
    def __init__(self, programs: Programs, weights: Weights, progress: Progress, options: ORTTrainerOptions) -> None:
        self._programs, self._weights, self._progress, self._options = programs, weights, progress, options

    def save_as_onnx(self, path: Path, opset: int | None = None) -> None:
        opset = self._opset(opset)
        if (file := self._programs.file) is not None:
            self._weights.refresh()
            needs_batch = file.subject_for(_NO_CALL, [], training=False).loss_fn is not None
            batch = self._example("save_as_onnx") if needs_batch else (_NO_CALL, [])
            return self._write_file(file.trainable_model(*batch), path, opset)
        call, inputs = self._example("save_as_onnx")
        with self._weights.on_host():
            subject = self._programs.subject_for(call, inputs, training=False)
            # With the trainable weights marked, the file also records where gradients stop.
            saving.save_trainable(path, dataclasses.replace(subject, trainable=self._weights.trainable), inputs, opset)

    def export_for_inference(self, path: Path, opset: int | None = None) -> None:
        opset = self._opset(opset)
        if self._programs.file is not None:
            self._weights.refresh()
            return self._write_file(self._programs.file.inference_model(), path, opset)
        call, inputs = self._example("export_for_inference")
        with self._weights.on_host():
            call, inputs = inference.without_labels(self._programs.subject_for(call, inputs, training=False), inputs)
            subject = self._programs.subject_for(call, inputs, training=False)
            inference.export(path, subject, inputs, opset, must_check_export(self._options.debug.check_model_export))

    def export_training_bundle(self, folder: Path, updates: int | None, overwrite: bool) -> None:
        require(updates is None or (is_integer(updates) and updates > 0), "updates", updates, "a whole number above 0")
        if not overwrite:
            require_free(pathlib.Path(folder))
        call, inputs = self._example("export_training_bundle")
        self._weights.check_hooks()
        with self._weights.on_host():
            export = BundleExport(self._programs, self._weights, self._progress, self._options)
            export.write(pathlib.Path(folder), call, inputs, updates)

    def open_bundle(self, paths: Sequence[Path], restore_lr: bool) -> AbstractContextManager[dict[str, Any]] | None:
        """The bundle as a state dict, or None if the paths are not those of one."""
        if len(paths) != 1 or (folder := find_bundle(paths[0])) is None:
            return None
        return open_bundle(folder, self._progress, self._options, restore_lr=restore_lr)

    def _write_file(self, model: ir.Model, path: Path, opset: int) -> None:
        """For a trainer of an ONNX file."""
        _, call, inputs = self._programs.example or (False, _NO_CALL, [])
        standalone.move_to_opset(model, opset, dict(zip(call.names, inputs, strict=True)))
        standalone.write_file(model, path)

    def _opset(self, given: int | None) -> int:
        opset: int = (self._options._internal_use.onnx_opset_version or OPSET) if given is None else given
        check_opset(opset)
        return opset

    def _example(self, method: str) -> tuple[Call, list[Tensor]]:
        if self._programs.example is None:
            raise ConfigError(f"The model is exported from a batch. Call train_step or eval_step before {method}.")
        self._weights.refresh()
        _, call, inputs = self._programs.example
        return call, widened(self._programs, call, inputs)
