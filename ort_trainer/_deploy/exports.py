"""The ways out of the trainer, and the way back from a bundle."""

import dataclasses
import os
import pathlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import onnx_ir as ir
from torch import Tensor

from ort_trainer._base.errors import ConfigError
from ort_trainer._base.options import ORTTrainerOptions
from ort_trainer._base.validation import is_integer, require
from ort_trainer._convert import check_opset
from ort_trainer._deploy import inference, saving, standalone
from ort_trainer._deploy.bundle.exporting import BundleExport
from ort_trainer._deploy.bundle.loading import find_bundle, open_bundle
from ort_trainer._deploy.bundle.writing import require_free
from ort_trainer._deploy.widening import widened
from ort_trainer._engine.frontend import Batch
from ort_trainer._engine.programs import Programs
from ort_trainer._engine.train_state import TrainState
from ort_trainer._engine.weights import Weights
from ort_trainer._graph import OPSET
from ort_trainer._onnx.frontend import FileFrontend
from ort_trainer._torch.capture.functional_model import Call
from ort_trainer._torch.frontend import ModuleFrontend, cpu_tensors
from ort_trainer._torch.releases import must_check_export

Path = str | os.PathLike[str]

_NO_CALL = Call(None, ())


class Exports:
    def __init__(self, programs: Programs, weights: Weights, progress: TrainState, options: ORTTrainerOptions) -> None:
        self._programs, self._weights, self._progress, self._options = programs, weights, progress, options
        assert isinstance(programs.frontend, ModuleFrontend)
        self._frontend = programs.frontend
        self._file = self._frontend if isinstance(self._frontend, FileFrontend) else None

    def save_as_onnx(self, path: Path, opset: int | None = None) -> None:
        opset = self._opset(opset)
        if (file := self._file) is not None:
            self._weights.refresh()
            needs_batch = file.functional_for(_NO_CALL, [], training=False).loss_fn is not None
            batch = self._example("save_as_onnx") if needs_batch else (_NO_CALL, [])
            return self._write_file(file.trainable_model(*batch), path, opset)
        call, inputs = self._example("save_as_onnx")
        with self._weights.on_host():
            functional = self._frontend.functional_for(call, inputs, training=False)
            # With the trainable weights marked, the file also records where gradients stop.
            saving.save_trainable(
                path, dataclasses.replace(functional, trainable=self._weights.trainable), inputs, opset
            )

    def export_for_inference(self, path: Path, opset: int | None = None) -> None:
        opset = self._opset(opset)
        if self._file is not None:
            self._weights.refresh()
            return self._write_file(self._file.inference_model(), path, opset)
        call, inputs = self._example("export_for_inference")
        with self._weights.on_host():
            call, inputs = inference.without_labels(self._frontend.functional_for(call, inputs, training=False), inputs)
            functional = self._frontend.functional_for(call, inputs, training=False)
            inference.export(path, functional, inputs, opset, must_check_export(self._options.debug.check_model_export))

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
        example = self._programs.example or Batch(_NO_CALL, [])
        call, inputs = example.call, cpu_tensors(example)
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
        example = self._programs.example
        return example.call, widened(self._frontend, example.call, cpu_tensors(example))
