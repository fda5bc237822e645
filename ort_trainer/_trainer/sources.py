"""Where forward graphs come from, and what they are checked against: here, for PyTorch modules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from ort_trainer._errors import InputError, UnsupportedModelError
from ort_trainer._export.capture import Capture, capture
from ort_trainer._export.rehearsal import rehearsed
from ort_trainer._export.subject import Call, PythonState, Subject
from ort_trainer._live.places import Path
from ort_trainer._model_desc import ModelDesc
from ort_trainer._options import ORTTrainerOptions
from ort_trainer._trainer import heap
from ort_trainer._trainer.check import check_against_pytorch
from ort_trainer._trainer.program import NoiseShapes, Outcome, Program, RunError
from ort_trainer._trainer.weights import Weights


@dataclass
class ModuleSource:
    model: nn.Module
    loss_fn: Any
    desc: ModelDesc | None
    weights: Weights
    options: ORTTrainerOptions
    usual: Mapping[str, str]  # describes the inputs of earlier batches, for error messages

    def subject_for(self, call: Call, inputs: Sequence[Tensor], training: bool) -> Subject:
        """Raises InputError if PyTorch cannot run the batch."""
        return self._rehearsed(self._plain_subject(call, training), inputs)

    def forward(
        self, call: Call, inputs: Sequence[Tensor], training: bool, varying: Sequence[Path] = ()
    ) -> tuple[Subject, Capture]:
        """The numbers in the `varying` places become inputs of the graph."""
        subject = self._rehearsed(replace(self._plain_subject(call, training), python=PythonState([*varying])), inputs)
        return subject, capture(subject, inputs)

    def noise_shapes(self, program: Program, inputs: Sequence[Tensor]) -> NoiseShapes | None:
        """None if the program is not right for this batch."""
        return program.noise_shapes([tensor.shape for tensor in inputs])

    def check(self, program: Program, inputs: Sequence[Tensor], run_pinned: Callable[[], Outcome]) -> bool:
        """Raises ExportMismatchError. Returns False if this batch proves nothing."""
        return check_against_pytorch(program, inputs, run_pinned)

    def explain(self, program: Program, inputs: Sequence[Tensor], error: RunError) -> Exception:
        """PyTorch has the better account of what is wrong with a batch."""
        try:
            with self.weights.sparing_memory():
                rehearsed(program.subject, inputs, self.usual)
        except InputError as diagnosis:
            return diagnosis
        return UnsupportedModelError(f"ONNX Runtime failed on a batch that PyTorch can run: {error}")

    def _plain_subject(self, call: Call, training: bool) -> Subject:
        weights = self.weights
        weights.check_kinds()
        trainable = weights.trainable if training else frozenset()
        keep_eval_mode = self.options.utils.keep_eval_mode
        return Subject(
            self.model,
            self.loss_fn,
            self.desc,
            weights.inventory,
            call,
            training,
            weights.tensors,
            trainable,
            keep_eval_mode,
        )

    def _rehearsed(self, subject: Subject, inputs: Sequence[Tensor]) -> Subject:
        with self.weights.sparing_memory():
            subject = rehearsed(subject, inputs, self.usual)
        heap.trim()
        return subject
