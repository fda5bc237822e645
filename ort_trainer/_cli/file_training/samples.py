"""Verifies that the first axis of the arrays counts samples, before it is shuffled."""

import numpy as np
import torch

from ort_trainer._base.errors import InputError
from ort_trainer._cli.file_training.arrays import Arrays, take
from ort_trainer._graph import is_floating
from ort_trainer._onnx.file import FileModule, batch_inputs, is_numeric
from ort_trainer._onnx.interface import other_batch_size
from ort_trainer._onnx.shape_probe import ProbeError, ShapeProbe


def check_order_is_free(module: FileModule, arrays: Arrays, count: int) -> None:
    """Raises InputError if the first `count` rows give other numbers in another order, as steps in time do."""
    if count < 2:
        return
    graph = module.model.graph
    outputs = [value for value in graph.outputs if is_numeric(value) and is_floating(value)]
    probe = ShapeProbe(module.model, outputs, dict(module.state_dict()))

    def sorted_outputs(rows: np.ndarray) -> list[np.ndarray]:
        batch = take(arrays, rows)
        inputs = [torch.from_numpy(batch[str(value.name)]) for value in batch_inputs(graph)]
        other_batch_size(graph, inputs)
        return [np.sort(values, axis=None) for values in probe.run(inputs).values]

    rows = np.arange(count)
    try:
        expected = sorted_outputs(rows)
        if _are_close(sorted_outputs(np.concatenate([rows[1::2], rows[::2]])), expected):
            return
        if not _are_close(sorted_outputs(rows), expected):  # the model samples, so nothing can be told
            return
    except ProbeError:  # the first step gives the better account
        return
    raise InputError(
        "The model's results depend on the order along the first axis of its inputs, so that axis does not count "
        "samples. Export the model with the batch first. If the rows are steps in time, pass --no-shuffle."
    )


def _are_close(actual: list[np.ndarray], expected: list[np.ndarray]) -> bool:
    for found, wanted in zip(actual, expected, strict=True):
        room = 1e-3 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0) + 1e-5
        if found.shape == wanted.shape and not np.allclose(found, wanted, 0, room, equal_nan=True):
            return False
    return True
