"""Offers a file's graphs for writing out."""

import dataclasses
from typing import Any

from ort_trainer._base.errors import ConfigError
from ort_trainer._deploy.source import NamedGraph, PortableModel
from ort_trainer._engine.frontend import Batch, Call
from ort_trainer._torch.exporting import _named
from ort_trainer._torch.exporting.ports import has_label
from ort_trainer._torch.frontend import cpu_tensors
from ort_trainer._torch.tensors import as_ref

_NO_BATCH = Batch(Call(None, ()), [])


class FileSource:
    def __init__(self, frontend: Any) -> None:
        self._frontend = frontend

    def needs_example(self, *, with_loss: bool) -> bool:
        return with_loss and self._frontend._loss_fn is not None

    def trainable_model(self, example: Batch | None) -> PortableModel:
        batch = example if example is not None and self.needs_example(with_loss=True) else _NO_BATCH
        return self._portable(self._frontend.trainable_model(batch.call, cpu_tensors(batch)), example)

    def inference_model(self, example: Batch | None, *, check: bool) -> PortableModel:
        return self._portable(self._frontend.inference_model(), example)

    def bundle_graphs(self, example: Batch) -> tuple[Batch, NamedGraph, NamedGraph]:
        call, inputs = example.call, cpu_tensors(example)
        if self._frontend._loss_fn is not None and not has_label(call):
            raise ConfigError("A bundle needs the loss, but no batch so far had a label. Call train_step first.")
        names = self._frontend.output_names(call)
        evaluation, training = (_named(*self._frontend.forward(call, inputs, mode), names) for mode in (False, True))
        return (
            Batch(call, list(map(as_ref, inputs))),
            dataclasses.replace(training, has_measured_sizes=True),
            evaluation,
        )

    def _portable(self, model: Any, example: Batch | None) -> PortableModel:
        batch = example or _NO_BATCH
        return PortableModel(
            model, {n: as_ref(x).numpy() for n, x in zip(batch.call.names, cpu_tensors(batch), strict=True)}
        )
