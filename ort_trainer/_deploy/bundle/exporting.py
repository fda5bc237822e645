"""Builds a bundle from the trainer's parts, and tries it before it is written."""

import copy
import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_trainer._base.errors import ExportMismatchError
from ort_trainer._base.options import ORTTrainerOptions
from ort_trainer._base.validation import warn
from ort_trainer._compile.update.graph import TrainedGroup, update_graph
from ort_trainer._deploy.bundle import layout, schedule
from ort_trainer._deploy.bundle.graphs import BatchGraph, batch_graph
from ort_trainer._deploy.bundle.state import State
from ort_trainer._deploy.bundle.writing import write_bundle
from ort_trainer._deploy.source import NamedGraph, Source
from ort_trainer._deploy.standalone import run_plainly
from ort_trainer._engine.frontend import Batch
from ort_trainer._engine.programs import Programs
from ort_trainer._engine.train_state import Groups, TrainState
from ort_trainer._engine.weights import Weights
from ort_trainer._graph import OPSET
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._torch.releases import must_check_export

# As a share of the gradients' norm. Rounding that tips a ReLU can move them by 3e-3.
_TOLERANCE = 2e-2


class BundleExport:
    def __init__(self, programs: Programs, weights: Weights, progress: TrainState, options: ORTTrainerOptions) -> None:
        self._programs, self._weights, self._progress, self._options = programs, weights, progress, options
        self._state = State(weights, progress)

    def write(self, folder: Path, source: Source, example: Batch, updates: int | None, threads: int) -> None:
        state = self._state
        self._warn_of_differences()
        batch, training, evaluating = source.bundle_graphs(example)
        gradient, evaluation = self._batch_graphs(training, evaluating)
        if not gradient.trained:
            raise self._weights.nothing_trains()
        groups = self._groups(set(gradient.trained), updates)
        state.add_window(gradient.trained)
        update = update_graph(groups, gradient.written, state, self._options.batch.reduction)
        graphs = {"gradient": gradient.model, "update": update, "evaluation": evaluation.model}
        if must_check_export(self._options.debug.check_model_export):
            self._check(graphs, gradient, batch, threads)
        manifest = {
            "format": layout.FORMAT,
            "format_version": layout.FORMAT_VERSION,
            "opset": OPSET,
            "graphs": layout.GRAPHS,
            "state": layout.STATE,
            "inputs": list(map(_describe, gradient.inputs)),
            "outputs": list(map(_describe, gradient.outputs)),
            "evaluation_outputs": list(map(_describe, evaluation.outputs)),
            "loss": gradient.outputs[training.graph.loss_index or 0].name,
            "optimizer": self._weights.optimizer.name,
            "reduction": self._options.batch.reduction,
            "trainable": gradient.trained,
        }
        notes = {"places": state.places, "steps_scheduler": schedule.steps_itself(self._options)}
        notes["tensors"] = {name: [array.dtype.name, array.shape] for name, array in state.tensors.items()}
        write_bundle(folder, manifest, graphs, state.tensors, state.rest | {"user_dict": notes})

    def _warn_of_differences(self) -> None:
        if self._progress.scaling.is_mixed:
            warn("The bundle trains in float32, without mixed precision or a loss scale.")
        if self._options.lr_scheduler is not None and not schedule.steps_itself(self._options):
            warn(
                "The scheduler is not stepped at each update, so the bundle keeps today's learning rates. "
                f"Its runner can change them, in the state tensor {layout.setting(0, 'lr')!r} and its like."
            )

    def _batch_graphs(self, training: NamedGraph, evaluating: NamedGraph) -> tuple[BatchGraph, BatchGraph]:
        progress = copy.copy(self._progress)
        progress.evaluations = 0
        training_stream = progress.training_conditions().stream
        evaluation_stream = progress.evaluation_conditions().stream
        assert training_stream is not None and evaluation_stream is not None
        return (
            batch_graph(training, training_stream, self._state, training=True),
            batch_graph(evaluating, evaluation_stream, self._state, training=False),
        )

    def _groups(self, trained: set[str], updates: int | None) -> list[TrainedGroup]:
        optimizer, state = self._weights.optimizer, self._state
        first, rows = self._coming_settings(updates)
        groups = []
        for index, (names, settings) in enumerate(zip(optimizer.members, first, strict=True)):
            columns = schedule.columns([row[index] for row in rows])
            state.tensors |= {layout.setting(index, key): column for key, column in columns.items()}
            algorithm = optimizer.algorithm(settings)
            members = {name: state.add_moments(name, algorithm, settings) for name in names if name in trained}
            limit, margin = self._progress.norm_limit(settings)
            groups.append(TrainedGroup(algorithm, settings, list(columns), members, limit, margin))
        return groups

    def _coming_settings(self, updates: int | None) -> tuple[Groups, list[list[dict[str, float]]]]:
        """The groups at the next update, and their numbers at each update that the bundle's schedule covers."""
        optimizer, progress, options = self._weights.optimizer, self._progress, self._options
        self._state.tensors[layout.POSITION] = np.array(0, np.int64)
        settings = optimizer.settings()
        if not schedule.steps_itself(options):
            return settings, [list(map(schedule.numbers_of, settings))]
        count = updates or schedule.usual_length(progress, options)
        rows: list[list[dict[str, float]]] = []
        for groups in schedule.coming_settings(progress, options, settings, count):
            if not rows:
                settings, algorithms = groups, list(map(optimizer.algorithm, groups))
            elif list(map(optimizer.algorithm, groups)) != algorithms:  # as when a momentum leaves zero
                break
            rows.append(list(map(schedule.numbers_of, groups)))
        if updates is not None and len(rows) < updates:
            warn(f"The scheduler cannot be followed for {updates} updates. The bundle ends after {len(rows)}.")
        self._state.tensors[layout.LIMIT] = np.array(len(rows), np.int64)
        return settings, rows

    def _check(self, graphs: dict[str, ir.Model], gradient: BatchGraph, batch: Batch, threads: int) -> None:
        """Runs all three, and holds the gradients against the trainer's, which are held against PyTorch's."""
        arrays = self._state.tensors | dict(zip(batch.call.names, map(TensorRef.numpy, batch.tensors), strict=True))
        arrays |= run_plainly(graphs["gradient"], arrays, threads)
        run_plainly(graphs["update"], arrays, threads)
        run_plainly(graphs["evaluation"], arrays, threads)
        if self._progress.scaling.is_mixed or self._weights.device.type != "cpu" or self._progress.ranks.size > 1:
            return
        _, outcome = self._programs.run(batch, True, self._progress.training_conditions())
        gaps = {
            name: float(np.linalg.norm(arrays[f"gradient/{name}"] - outcome.gradients[name].numpy()))
            for name in gradient.trained
        }
        if math.isfinite(outcome.gradient_norm) and not math.hypot(*gaps.values()) <= (
            _TOLERANCE * outcome.gradient_norm + 1e-6
        ):
            raise ExportMismatchError(
                f"The bundle's gradient of {max(gaps, key=gaps.__getitem__)!r} differs from the trainer's, so nothing "
                "was written. If the difference is one you accept, set the option debug.check_model_export to False."
            )


def _describe(value: ir.Value) -> dict[str, Any]:
    assert value.dtype is not None
    shape = None if value.shape is None else [dim if isinstance(dim, int) else dim.value for dim in value.shape]
    return {"name": value.name, "dtype": value.dtype.numpy().name, "shape": shape}
