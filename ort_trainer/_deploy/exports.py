"""The ways out of the trainer, and the way back from a bundle."""

import os
import pathlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from ort_trainer._base.errors import ConfigError
from ort_trainer._base.options import ORTTrainerOptions
from ort_trainer._base.validation import is_integer, require
from ort_trainer._convert import check_opset
from ort_trainer._deploy.bundle.exporting import BundleExport
from ort_trainer._deploy.bundle.loading import find_bundle, open_bundle
from ort_trainer._deploy.bundle.writing import require_free
from ort_trainer._deploy.source import Source
from ort_trainer._deploy.standalone import write_portable
from ort_trainer._engine.frontend import Batch
from ort_trainer._engine.programs import Programs
from ort_trainer._engine.train_state import TrainState
from ort_trainer._engine.weights import Weights
from ort_trainer._graph import OPSET
from ort_trainer._torch.exporting import ModuleSource
from ort_trainer._torch.exporting.for_now import FileSource
from ort_trainer._torch.releases import must_check_export

Path = str | os.PathLike[str]


class Exports:
    def __init__(self, programs: Programs, weights: Weights, progress: TrainState, options: ORTTrainerOptions) -> None:
        self._programs, self._weights, self._progress, self._options = programs, weights, progress, options
        frontend: Any = programs.frontend
        self._source: Source = FileSource(frontend) if hasattr(frontend, "plan") else ModuleSource(frontend)
        self._threads = frontend.device.target.threads

    def save_as_onnx(self, path: Path, opset: int | None = None) -> None:
        opset = self._opset(opset)
        example = self._example("save_as_onnx", is_needed=self._source.needs_example(with_loss=True))
        write_portable(self._source.trainable_model(example), path, opset, self._threads)

    def export_for_inference(self, path: Path, opset: int | None = None) -> None:
        opset = self._opset(opset)
        example = self._example("export_for_inference", is_needed=self._source.needs_example(with_loss=False))
        check = must_check_export(self._options.debug.check_model_export)
        write_portable(self._source.inference_model(example, check=check), path, opset, self._threads)

    def export_training_bundle(self, folder: Path, updates: int | None, overwrite: bool) -> None:
        require(updates is None or (is_integer(updates) and updates > 0), "updates", updates, "a whole number above 0")
        if not overwrite:
            require_free(pathlib.Path(folder))
        example = self._example("export_training_bundle", is_needed=True)
        assert example is not None
        self._weights.check_hooks()
        with self._weights.on_host():
            export = BundleExport(self._programs, self._weights, self._progress, self._options)
            export.write(pathlib.Path(folder), self._source, example, updates, self._threads)

    def open_bundle(self, paths: Sequence[Path], restore_lr: bool) -> AbstractContextManager[dict[str, Any]] | None:
        """Opens a bundle as a state dict. Returns None if the paths are not those of one."""
        if len(paths) != 1 or (folder := find_bundle(paths[0])) is None:
            return None
        return open_bundle(folder, self._progress, self._options, restore_lr=restore_lr)

    def _opset(self, given: int | None) -> int:
        opset: int = (self._options._internal_use.onnx_opset_version or OPSET) if given is None else given
        check_opset(opset)
        return opset

    def _example(self, method: str, *, is_needed: bool) -> Batch | None:
        if is_needed and self._programs.example is None:
            raise ConfigError(f"The model is exported from a batch. Call train_step or eval_step before {method}.")
        self._weights.refresh()
        return self._programs.example
